"""Overloads a server that has a tight pool while clients hang up, and then watches it idle.

With --kill-every, it has two replicas, which are killed in turn.
"""

import asyncio
import itertools
import json
import re
import time
from collections import Counter
from statistics import mean
from typing import Any, NamedTuple

import aiohttp
import numpy as np
import psutil
import uvloop

from benchmark.harness import (
    MIB,
    TIMEOUT_S,
    BenchmarkError,
    Server,
    ledgerserve,
    load_tokenizer,
    positive,
    run_script,
    script_parser,
)
from ledgerserve.bench.datasets import BenchConversation
from ledgerserve.bench.dialects import ReplyError, RequestFormat, error_message
from ledgerserve.bench.load import open_session

OVERLOAD, HANG_UP_SHARE = 3, 0.2
# With the default bound, ten minutes of overload on a CPU would only lengthen the queue, and nothing would be refused.
POOL_TOKENS, QUEUED_REQUESTS = 1024, 32
PREFIXES, PREFIX_TOKENS, OWN_TOKENS, OUTPUT_TOKENS = 8, 48, (8, 64), (16, 160)
WINDOWS, IDLE_S = 30, 30
REPLAYED_REPLIES, RESTART_TIMEOUT_S = 40, 300


class Memory(NamedTuple):
    resident_mib: float
    anonymous_mib: float  # Without file pages, whose eviction could hide a leak.


class Clients:
    def __init__(self, server: Server) -> None:
        self.outcomes: Counter[str] = Counter()
        self.asked_tokens = self.received_tokens = 0
        self.kills = 0
        self.disturbed: list[tuple[dict[str, Any], list[int]]] = []  # The body and output of replies that met a kill.
        self.rng = np.random.default_rng(0)
        self._url, self._tokenizer = server.url, load_tokenizer(server.model)
        self._format = RequestFormat("/generate", server.model, self._tokenizer)
        self._prefixes = [self._tokenizer.random_words(self.rng, PREFIX_TOKENS) for _ in range(PREFIXES)]

    def conversation(self) -> BenchConversation:
        own = self._tokenizer.random_words(self.rng, int(self.rng.integers(*OWN_TOKENS, endpoint=True)))
        prompt = self._prefixes[self.rng.integers(PREFIXES)] + own
        return BenchConversation(self._tokenizer.decode(prompt), int(self.rng.integers(*OUTPUT_TOKENS, endpoint=True)))

    async def visit(self, session: aiohttp.ClientSession) -> None:
        one, fate = self.conversation(), self.rng.random()
        self.asked_tokens += one.output_tokens
        # Half of those who hang up do so within seconds, mostly in the queue, and half in the middle of the reply.
        patience_s = self.rng.uniform(0.1, 3) if fate < HANG_UP_SHARE / 2 else None
        enough = int(self.rng.integers(1, one.output_tokens)) if fate < HANG_UP_SHARE else None
        try:
            async with asyncio.timeout(patience_s) as patience:
                outcome = await self._read(session, one, enough)
        except TimeoutError:
            outcome = "hung up early" if patience.expired() else f"failed: nothing came for {TIMEOUT_S} s"
        except (ReplyError, aiohttp.ClientError) as error:
            outcome = f"failed: {error}"
        self.outcomes[outcome] += 1

    async def _read(self, session: aiohttp.ClientSession, one: BenchConversation, enough: int | None) -> str:
        body, tokens = self._format.body(one.prompt, one), 0
        last, kills_before = b"", 0
        async with session.post(f"{self._url}/generate", json=json.loads(body)) as reply:
            if reply.status == 503 and "Retry-After" in reply.headers:
                return "refused"
            if reply.status != 200:
                raise ReplyError(f"HTTP {reply.status}: {error_message(await reply.read())}")
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    last, kills_before = line[6:], kills_before if tokens else self.kills
                    so_far = self._format.parse(line[6:]).output_tokens or tokens
                    self.received_tokens += so_far - tokens
                    tokens = so_far
                    if enough and enough <= tokens < one.output_tokens:
                        return "hung up in the reply"
        if tokens != one.output_tokens:
            raise ReplyError("a reply ended early")
        if self.kills > kills_before:
            self.disturbed.append((json.loads(body) | {"stream": False}, json.loads(last)["output_ids"]))
        return "completed"


def checked_ledger(server: Server) -> Counter[str]:
    """Sums over the ranks."""
    sums = Counter[str]()
    for stats in json.loads(server.call("/ledger"))["ranks"]:
        sums.update({name: stats[name] for name in ("running", "waiting", "retractions")})
        for pool in stats["pools"].values():
            unheld = pool["free"] + pool["cached"]
            if unheld + pool["held"] != pool["capacity"] or pool["committed"] > unheld:
                raise BenchmarkError(f"The ledger does not balance: {stats}")
            sums["tied up"] += pool["held"] + pool["committed"]
    return sums


def await_replicas(server: Server) -> None:
    deadline_s = time.monotonic() + RESTART_TIMEOUT_S
    while any(replica["state"] != "serving" for replica in server.info()["replicas"]):
        if time.monotonic() > deadline_s:
            raise BenchmarkError(f"A replica has not come back: {server.info()['replicas']}")
        time.sleep(0.2)


async def kill_in_turn(server: Server, clients: Clients, period_s: int, seconds: int) -> None:
    """It does not wait for the other replica to be back."""
    for rank in itertools.islice(itertools.cycle("01"), (seconds - 1) // period_s):
        await asyncio.sleep(period_s)
        for process in server.processes():
            if process.cmdline()[-1:] == [rank] and "ledgerserve.runtime.rank_main" in process.cmdline():
                process.kill()
                clients.kills += 1


def changed_replies(server: Server, clients: Clients) -> int:
    """Asks again for some of the replies that were under way at a kill."""
    replayed = clients.disturbed[:: len(clients.disturbed) // REPLAYED_REPLIES + 1]
    changed = sum(json.loads(server.call("/generate", body))["output_ids"] != output for body, output in replayed)
    moved = re.findall(r"^ledgerserve:moved_requests_total\S* (\S+)", server.call("/metrics").decode(), re.MULTILINE)
    print(f"{clients.kills} kills moved {float(moved[0]):.0f} sequences")
    print(f"{changed} of {len(replayed)} replies that were under way at a kill differ when they are asked for again")
    return changed


def memory(processes: list[psutil.Process]) -> Memory:
    sizes = [process.memory_info() for process in processes]
    return Memory(sum(size.rss for size in sizes) / MIB, sum(size.rss - size.shared for size in sizes) / MIB)


async def overload(
    server: Server, clients: Clients, seconds: int, tokens_per_s: float, kill_every_s: int | None
) -> list[Memory]:
    """Poisson arrivals, whose rate follows what the server delivers: a shared machine's capacity varies."""
    samples, started_s = [], time.monotonic()
    next_s = started_s
    async with open_session({}, TIMEOUT_S) as session, asyncio.TaskGroup() as visits:
        if kill_every_s:
            visits.create_task(kill_in_turn(server, clients, kill_every_s, seconds))
        for window in range(1, WINDOWS + 1):
            before, window_started_s = clients.received_tokens, time.monotonic()
            while next_s < started_s + seconds * window / WINDOWS:
                visits.create_task(clients.visit(session))
                next_s += clients.rng.exponential(mean(OUTPUT_TOKENS) / (OVERLOAD * tokens_per_s))
                await asyncio.sleep(next_s - time.monotonic())
            await asyncio.to_thread(server.call, "/health")
            stats = await asyncio.to_thread(checked_ledger, server)
            samples.append(memory(server.processes()[: 1 if kill_every_s else None]))  # Ranks come and go.
            now_s = time.monotonic()
            recent = (clients.received_tokens - before) / (now_s - window_started_s)
            tokens_per_s = max(recent, clients.received_tokens / (now_s - started_s)) or tokens_per_s
            queue = f"{stats['running']} running, {stats['waiting']} waiting"
            print(f"{now_s - started_s:4.0f} s: {recent:.0f} tokens/s, {queue}, {samples[-1].resident_mib:.1f} MiB")
        asked, received = clients.asked_tokens / seconds, clients.received_tokens / seconds
        print(f"Output tokens/s: {asked:.0f} asked for, {received:.0f} delivered: {asked / received:.2f} times")
    return samples


def idle_share(processes: list[psutil.Process]) -> float:
    def cpu_s() -> float:
        return sum(times.user + times.system for times in map(psutil.Process.cpu_times, processes))

    before_s = cpu_s()
    time.sleep(IDLE_S)
    return (cpu_s() - before_s) / IDLE_S


def report_memory(samples: list[Memory]) -> float:
    """Gives the relative growth after the first fifth: a pool's pages become resident only when they are first used."""
    settled = samples[WINDOWS // 5 :]
    first, last = settled[0], settled[-1]
    growth = max(sample.anonymous_mib for sample in settled) - first.anonymous_mib
    figure = f"Resident MiB: {first.resident_mib:.1f} after a fifth of the run, {last.resident_mib:.1f} at its end"
    print(f"{figure}; at most {growth:+.1f} anonymous")
    return growth / first.anonymous_mib


def faults(
    lost_requests: int, tied_up_tokens: int, memory_growth: float, idle_core_share: float, changed: int = 0
) -> list[str]:
    found = {
        "lost requests": lost_requests > 0,
        "leaked pages": tied_up_tokens > 0,
        "leaked memory": memory_growth >= 0.01,
        "spins while idle": idle_core_share >= 0.01,
        "changed replies": changed > 0,
    }
    return [fault for fault, happened in found.items() if happened]


def main() -> None:
    parser = script_parser("soak", __doc__)
    parser.add_argument("--seconds", type=positive, default=600, help="of overload (default: 600)")
    parser.add_argument("--cpu-threads", type=positive, help="(default: the server's)")
    parser.add_argument("--kill-every", type=positive, metavar="SECONDS", help="a replica (default: never)")
    args = parser.parse_args()
    flags = ["--max-total-tokens", str(POOL_TOKENS), "--max-queued-requests", str(QUEUED_REQUESTS)]
    flags += ["--cpu-threads", str(args.cpu_threads)] if args.cpu_threads else []
    flags += ["--dp-size", "2"] if args.kill_every else []
    with ledgerserve(args.model, flags=flags) as server:
        clients = Clients(server)
        run = server.run([clients.conversation() for _ in range(QUEUED_REQUESTS)], QUEUED_REQUESTS)
        tokens_per_s = sum(reply.output_tokens or 0 for reply in run.replies) / run.duration_s
        print(f"Capacity at the start: {tokens_per_s:.0f} output tokens/s")
        samples = uvloop.run(overload(server, clients, args.seconds, tokens_per_s, args.kill_every))
        await_replicas(server)
        changed = changed_replies(server, clients) if args.kill_every else 0
        time.sleep(5)  # For the last hang-up to reach the scheduler.
        idle, stats = idle_share(server.processes()), checked_ledger(server)
    print(f"{clients.outcomes.total()} requests: {dict(clients.outcomes)}; {stats['retractions']} retractions")
    failed = sum(count for outcome, count in clients.outcomes.items() if outcome.startswith("failed"))
    left, tied_up = stats["running"] + stats["waiting"], stats["tied up"]
    print(f"{failed} requests failed and {left} never ended")
    print(f"{tied_up} tokens are still held or committed")
    growth = report_memory(samples)
    print(f"Idle, it uses {idle:.2%} of a core")
    if found := faults(failed + left, tied_up, growth, idle, changed):
        raise BenchmarkError(f"The server {' and '.join(found)}.")


if __name__ == "__main__":
    run_script(main)
