"""The CPU time that each of a server's processes takes for a request, a token and a chunk, on a simulated executor."""

import argparse
import asyncio
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import aiohttp
import numpy as np
import uvloop

from benchmark.harness import (
    BenchmarkError,
    Server,
    http_server,
    load_tokenizer,
    median_and_range,
    positive,
    run_script,
    script_parser,
    table,
)
from benchmark.workloads import Workload
from benchmark.worst_requests import SHAPE

ROOT = Path(__file__).parents[1]
FLAGS = ["--load-format", "dummy", "--json-model-override-args", json.dumps(SHAPE), "--kernel-backend", "reference"]
FLAGS += ["--cpu-threads", "1", "--max-total-tokens", "128k", "--chunked-prefill-size", "32k"]
SHORT = Workload("short", concurrency=32, requests=1024, own_tokens=16, output_tokens=1)
PROMPTS = Workload("prompts", concurrency=32, requests=128, own_tokens=512, output_tokens=1)
LONG = Workload("long", concurrency=512, requests=512, own_tokens=16, output_tokens=512)  # 256 rows a step.
STEP_S = 0.02
MAIN, WORKERS, RANKS = "main", "tokenizer workers", "ranks"


class Work(NamedTuple):
    requests: int
    prompt_tokens: int  # Beyond those of a short request.
    tokens: int
    chunks: int


@dataclass(frozen=True)
class Run:
    work: Work
    cpu_s: dict[str, float]  # By kind of process.


def unit_costs(runs: Sequence[Run], process: str) -> list[float]:
    """Seconds for each part of `Work`: four runs make four equations."""
    return list(np.linalg.solve([run.work for run in runs], [run.cpu_s[process] for run in runs]))


def cpu_seconds(server: Server) -> Counter[str]:
    seconds = Counter[str]()
    for process in server.processes():
        command = " ".join(process.cmdline())
        kind = MAIN if process.pid == server.pid else RANKS if "rank_main" in command else WORKERS
        seconds[kind] += sum(process.cpu_times()[:2])  # type: ignore[assignment]
    return seconds


@cache
def _prose(model: str) -> list[int]:
    return load_tokenizer(model).encode(" ".join(" ".join(topics.values()).split()))


def prompts_of(workload: Workload, model: str, seed: int) -> list[str]:
    """Passages of Python's language reference. Random words would cost the tokenizer more than real text does."""
    ids, length = _prose(model), workload.own_tokens
    starts = np.random.default_rng([seed, length]).integers(len(ids) - length, size=workload.requests)
    return [load_tokenizer(model).decode(ids[start : start + length]) for start in starts]


def run(server: Server, workload: Workload, seed: int, *, stream: bool) -> Run:
    prompts = prompts_of(workload, server.model, seed)
    fields = {"max_tokens": workload.output_tokens, "ignore_eos": True, "stream": stream}
    bodies = iter([{"messages": [{"role": "user", "content": prompt}], **fields} for prompt in prompts])

    async def send_all() -> int:
        async def client() -> int:
            chunks = 0
            for body in bodies:
                async with session.post(f"{server.url}/v1/chat/completions", json=body) as response:
                    reply = await response.read()
                if b'"finish_reason":"length"' not in reply:
                    raise BenchmarkError(f"A request ended with {reply[-300:]!r}.")
                chunks += max(reply.count(b'"delta":{"content"') - 1, 0)  # The first counts as the request's.
            return chunks

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            return sum(await asyncio.gather(*(client() for _ in range(workload.concurrency))))

    before = cpu_seconds(server)
    count, chunks = workload.requests, uvloop.run(send_all())
    work = Work(count, count * (workload.own_tokens - SHORT.own_tokens), count * workload.output_tokens, chunks)
    return Run(work, {kind: seconds - before[kind] for kind, seconds in cpu_seconds(server).items()})


def one_round(server: Server, seed: int) -> list[Run]:
    plan = (SHORT, True), (PROMPTS, True), (LONG, False), (LONG, True)
    return [run(server, workload, seed, stream=stream) for workload, stream in plan]


@contextmanager
def simulated(model: str, checkout: Path, flags: Sequence[str], step_s: float = STEP_S) -> Iterator[Server]:
    path = os.pathsep.join(map(str, (ROOT / "benchmark" / "simulated", checkout)))
    command = ["env", f"PYTHONPATH={path}", f"SIMULATED_STEP_S={step_s}", sys.executable, "-P", "-m"]
    with http_server([*command, "ledgerserve.launch_server", "--model-path", model, *FLAGS, *flags], model) as server:
        run(server, SHORT.one_wave(), seed=0, stream=True)
        yield server


@contextmanager
def checked_out(revision: str) -> Iterator[Path]:
    archive = subprocess.run(["git", "-C", ROOT, "archive", revision, "ledgerserve"], capture_output=True, check=False)
    if archive.returncode:
        raise BenchmarkError(f"git cannot give {revision}: {archive.stderr.decode().strip()}")
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
        yield Path(folder)


def rows_of(name: str, rounds: list[list[Run]]) -> Iterator[list[str]]:
    for process in rounds[0][0].cpu_s:
        costs = zip(*(unit_costs(runs, process) for runs in rounds), strict=True)
        cells = [median_and_range([1e6 * cost for cost in one], digits=1) for one in costs]
        yield [name, process, *cells]


def flat_out(model: str, flags: Sequence[str], rounds: int) -> Iterator[list[str]]:
    """Steps take no time. A process near its limit never sleeps, so its caches stay warm and each token costs less."""
    with simulated(model, ROOT, flags, step_s=0) as server:
        runs = [run(server, LONG, seed, stream=True) for seed in range(1, rounds + 1)]
    for process in runs[0].cpu_s:
        yield [process, median_and_range([one.work.tokens / one.cpu_s[process] for one in runs])]


def parse_arguments() -> argparse.Namespace:
    parser = script_parser("frontend", __doc__, rounds=3)
    parser.add_argument("--against", metavar="REV", help="also measure this git revision, in turns")
    parser.add_argument("--workers", type=positive, nargs="+", default=[1, 2], help="--tokenizer-worker-num to try")
    parser.add_argument("--dp", type=positive, default=2, help="replicas of each server (default: 2)")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    with ExitStack() as stack:
        setups = {args.against: (stack.enter_context(checked_out(args.against)), list[str]())} if args.against else {}
        for count in args.workers:
            setups[f"{count} worker{'s' * (count > 1)}"] = ROOT, [f"--tokenizer-worker-num={count}"] * (count > 1)
        servers = {
            name: stack.enter_context(simulated(args.model, checkout, [*flags, "--dp-size", str(args.dp)]))
            for name, (checkout, flags) in setups.items()
        }
        rounds = [{name: one_round(one, seed) for name, one in servers.items()} for seed in range(1, args.rounds + 1)]
    header = "Server", "Process", "Request, µs", "Prompt token", "Output token", "Chunk"
    print(table(header, [row for name in servers for row in rows_of(name, [one[name] for one in rounds])]))
    flags = ["--tokenizer-worker-num", str(max(args.workers)), "--dp-size", str(args.dp)]
    print(table(["Process, flat out", "Output tokens a CPU second"], list(flat_out(args.model, flags, args.rounds))))


if __name__ == "__main__":
    run_script(main)
