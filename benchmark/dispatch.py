"""Cache-aware dispatch beside round robin: on two real ranks, and on a trace for more ranks in the simulator."""

import random
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from benchmark.harness import (
    BenchmarkError,
    Server,
    checked_rate,
    ledgerserve,
    load_tokenizer,
    median_and_range,
    positive,
    run_script,
    script_parser,
    table,
)
from benchmark.workloads import WORKLOADS
from ledgerserve.bench.datasets import BenchConversation
from ledgerserve.bench.traces import TraceRequest, read_trace
from ledgerserve.commands.simulate import DEFAULT_COST
from ledgerserve.config.parse import make_config
from ledgerserve.config.settings import Config
from ledgerserve.controller.dispatch import Dispatcher
from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.protocol.messages import Finished, Report, Started, Submit, Token
from ledgerserve.scheduler.loop import StepLoop
from ledgerserve.scheduler.scheduler import Scheduler
from ledgerserve.simulator.executor import Clock, TimedExecutor
from ledgerserve.simulator.planner import trace_script
from ledgerserve.simulator.world import ScriptedMailbox

METHODS = ("cache_aware", "round_robin")
WORKLOAD = WORKLOADS["shared-prefix"]


def serve_shuffled(server: Server, seed: int) -> tuple[float, float]:
    """Tokens/s and the hit rate. In the workload's own order, round robin would keep each group on one rank by luck."""
    prompts = WORKLOAD.prompts(load_tokenizer(server.model), seed)
    random.Random(seed).shuffle(prompts)
    run = server.run([BenchConversation(text, WORKLOAD.output_tokens) for text in prompts], WORKLOAD.concurrency)
    rate = checked_rate(WORKLOAD, [(reply.prompt_tokens, reply.output_tokens) for reply in run.replies], run.duration_s)
    return rate, sum(reply.cached_tokens or 0 for reply in run.replies) / (WORKLOAD.requests * WORKLOAD.prompt_tokens)


def compare_servers(model: str, ranks: int, rounds: int) -> None:
    with ExitStack() as stack:
        flags = "--dp-size", str(ranks), "--load-balance-method"
        servers = [stack.enter_context(ledgerserve(model, flags=[*flags, method])) for method in METHODS]
        results = [[serve_shuffled(server, seed) for server in servers] for seed in range(1, rounds + 1)]
    rows = [
        [method, median_and_range([rate for rate, _ in own]), f"{median(hits for _, hits in own):.1%}"]
        for method, own in zip(METHODS, zip(*results, strict=True), strict=True)
    ]
    print(f"shared-prefix, shuffled, on {ranks} ranks: {WORKLOAD.describe()}\n")
    print(table(("Method", "Output tokens/s", "Hit rate"), rows))
    print(f"Ratio in each round: {median_and_range([ours[0] / theirs[0] for ours, theirs in results], 2)}\n")


class Cluster:
    """Real schedulers behind the real dispatcher. Each rank has a clock, which runs up to the next arrival."""

    def __init__(self, config: Config, pool_tokens: int) -> None:
        self._dispatcher, self._pools = Dispatcher(config, config.dp_size), [pool_tokens] * config.dp_size
        self._ranks: list[tuple[Clock, ScriptedMailbox, StepLoop]] = []
        self.first_token_s: dict[int, float] = {}
        self.ended_s: dict[int, float] = {}
        self.cached_tokens, self.requests = 0, [0] * config.dp_size
        for rank in range(config.dp_size):
            clock = Clock()
            mailbox = ScriptedMailbox((), clock, partial(self._hear, clock))
            scheduler = Scheduler(config, PoolSizes(pool_tokens // config.page_size), pool_tokens, dp_rank=rank)
            loop = StepLoop(scheduler, TimedExecutor(clock, DEFAULT_COST), mailbox, partial(_read, clock))
            self._ranks.append((clock, mailbox, loop))

    def replay(self, trace: Sequence[TraceRequest]) -> None:
        for arrival_s, submit in trace_script(trace):
            assert isinstance(submit, Submit)
            self._run_until(arrival_s)
            rank = self._dispatcher.place(submit.id, submit.sequence, self._pools)
            clock, mailbox, _ = self._ranks[rank]
            clock.advance_to(arrival_s)
            mailbox.injected.append(submit)
            self.requests[rank] += 1
        self._run_until(float("inf"))

    def _run_until(self, moment_s: float) -> None:
        for clock, mailbox, loop in self._ranks:
            while clock.now_s < moment_s and (mailbox.injected or not loop.idle):
                loop.turn()

    def _hear(self, clock: Clock, report: Report) -> None:
        self._dispatcher.hear(report.stats.dp_rank, report.events)
        for event in report.events:
            if isinstance(event, Token):
                self.first_token_s.setdefault(event.id, clock.now_s)
            elif isinstance(event, Started):
                self.cached_tokens += event.cached_tokens
            elif isinstance(event, Finished) and event.reason == "length":
                self.ended_s[event.id] = clock.now_s


def _read(clock: Clock) -> float:
    return clock.now_s


def simulate(trace: Sequence[TraceRequest], method: str, ranks: int, pool_tokens: int) -> list[str]:
    config = make_config({"model_path": "simulated", "dp_size": ranks, "load_balance_method": method})
    cluster = Cluster(config, pool_tokens)
    cluster.replay(trace)
    if len(cluster.ended_s) != len(trace):
        raise BenchmarkError(f"{len(cluster.ended_s)} of {len(trace)} requests completed. Raise --pool-tokens.")

    def spread(moments_s: dict[int, float]) -> str:
        waits = [moment_s - trace[id].arrival_s for id, moment_s in moments_s.items()]
        return ", ".join(f"{value:.2f}" for value in (np.mean(waits), *np.percentile(waits, (50, 99))))

    hit_rate = cluster.cached_tokens / sum(request.prompt_tokens for request in trace)
    share = f"{min(cluster.requests)} to {max(cluster.requests)}"
    return [method, f"{hit_rate:.1%}", spread(cluster.first_token_s), spread(cluster.ended_s), share]


def main() -> None:
    parser = script_parser("dispatch", __doc__, rounds=3)
    parser.add_argument("--ranks", type=positive, help="(default: 2 real ones, or 8 in the simulator)")
    parser.add_argument("--trace", type=Path, help="simulate this Mooncake trace instead of starting servers")
    parser.add_argument("--requests", type=positive, default=3000, help="of the trace (default: the first 3000)")
    parser.add_argument("--pool-tokens", type=positive, default=2**20, help="of a simulated rank (default: 1048576)")
    args = parser.parse_args()
    if args.trace is None:
        compare_servers(args.model, args.ranks or 2, args.rounds)
        return
    trace, ranks = read_trace(args.trace)[: args.requests], args.ranks or 8
    print(f"{args.trace.name}: {len(trace):,} requests on {ranks} ranks of {args.pool_tokens:,} tokens\n")
    header = "Method", "Hit rate", "TTFT mean, p50, p99 (s)", "Whole request (s)", "Requests on a rank"
    print(table(header, [simulate(trace, method, ranks, args.pool_tokens) for method in METHODS]))


if __name__ == "__main__":
    run_script(main)
