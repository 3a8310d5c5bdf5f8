"""The simulator at length: many seeds with every check on, and whole traces under three kinds of admission."""

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from benchmark.harness import BenchmarkError, positive, run_script, table
from ledgerserve.bench.traces import TraceRequest, read_trace
from ledgerserve.commands.simulate import DEFAULT_COST
from ledgerserve.config.settings import Config
from ledgerserve.scheduler.request import Request
from ledgerserve.simulator.fuzz import run_seed
from ledgerserve.simulator.planner import Forecast, replay

ADMISSIONS = ("ledger", "first chunk", "strict")
POOL_TO_LARGEST_REQUEST = 1.25
HEADER = ("Admission", "Retractions", "Tokens computed", "Hit rate", "Output tokens/s", "TTFT p50, p99 (s)")


def forecast(trace: Sequence[TraceRequest], admission: str, pool_tokens: int) -> Forecast:
    config = Config(admission="strict" if admission == "strict" else "ledger", max_total_tokens=pool_tokens)

    def first_chunk(request: Request, cached: int) -> int:
        """Later chunks take what is available then, and retract the youngest request when nothing is."""
        return min(len(request.tokens) - cached, config.chunk_tokens(pool_tokens))

    result = replay(
        trace, config, pool_tokens, DEFAULT_COST, promise=first_chunk if admission == "first chunk" else None
    )
    if result.completed != len(trace):
        raise BenchmarkError(f"{result.completed} of {len(trace)} requests completed. Raise --pool-tokens.")
    return result


def cells(admission: str, result: Forecast) -> list[str]:
    assert result.ttft_s
    counts = f"{result.retractions:,}", f"{result.computed_tokens:,}"
    first_token = f"{result.ttft_s['p50']:,.2f}, {result.ttft_s['p99']:,.2f}"
    return [admission, *counts, f"{result.hit_rate:.1%}", f"{result.output_tokens_per_s:,.1f}", first_token]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.simulation", description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path, metavar="TRACE", help="Mooncake JSON lines or an Azure CSV")
    parser.add_argument("--seeds", type=int, default=10_000, help="(default: 10000)")
    parser.add_argument("--requests", type=positive, help="replay only the first so many (default: all)")
    parser.add_argument("--pool-tokens", type=positive, help="(default: a quarter more than the largest request)")
    args = parser.parse_args()
    traces = {path: read_trace(path)[: args.requests] for path in args.traces}
    if args.seeds > 0:
        seen = sum(map(run_seed, range(args.seeds)), Counter[str]())
        counts = ", ".join(f"{what} {count:,}" for what, count in sorted(seen.items()))
        print(f"{args.seeds:,} seeds, no violation: {counts}\n")
    for path, trace in traces.items():
        largest = max(request.prompt_tokens + request.output_tokens for request in trace)
        pool_tokens = args.pool_tokens or int(largest * POOL_TO_LARGEST_REQUEST) + Config.page_size
        print(f"{path.name}: {len(trace):,} requests in {trace[-1].arrival_s:,.0f} s, {pool_tokens:,} tokens of pool\n")
        print(table(HEADER, [cells(admission, forecast(trace, admission, pool_tokens)) for admission in ADMISSIONS]))


if __name__ == "__main__":
    run_script(main)
