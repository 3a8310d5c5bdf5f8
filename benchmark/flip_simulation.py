"""The phase flip against both fixed layouts, simulated with the rates that htsglang's authors published.

Those are for a 27B model on an RTX 5090 and two RTX 3080, over PCIe. The costs below were fitted to them.
"""

import argparse
import random
from collections.abc import Iterator, Sequence
from statistics import median

from benchmark.harness import positive, run_script, table
from ledgerserve.bench.traces import TraceRequest
from ledgerserve.commands.simulate_cards import layouts_of
from ledgerserve.config.settings import Config
from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.scheduler.pacing import StepCost
from ledgerserve.scheduler.phase.costs import FlipCost
from ledgerserve.simulator.cards import Layouts
from ledgerserve.simulator.executor import Link, Pipeline
from ledgerserve.simulator.planner import Forecast, replay

WEIGHT_BYTES, PAGE_BYTES, POOL_TOKENS = 27 * 10**9, 16 * 32 * 1024, 278_000
HTSGLANG = Layouts(
    tp=StepCost(11e-3, 0.548e-3, 0, 6.4e-9),
    pp=Pipeline(StepCost(57e-3, 0.237e-3, 0, 6.6e-9), (1 / 3,) * 3, Link(3.7e9, 20e-6), row_bytes=2 * 5120),
    flip=FlipCost(WEIGHT_BYTES, PoolSizes(PAGE_BYTES), 1.6 / WEIGHT_BYTES),
)
# A request's prompt and output, how many there are, and the published tokens a second in TP and in PP.
PUBLISHED = {
    "Prefill of 2k": (2048, 1, 1, "2,134", "4,237"),
    "Prefill of 8k": (8192, 1, 1, "1,681", "7,246"),
    "Prefill of 32k": (32768, 1, 1, "1,484", "6,843"),
    "One stream": (1, 1000, 1, "79 to 103", "not given"),
    "Two streams": (1, 1000, 2, "not given", "35"),
}
# The prompt, the output, and how many are served at once.
MIXES = {
    "32k prompts, 1,000 out, one at a time": (32768, 1000, 1),
    "32k prompts, 1,000 out, four at a time": (32768, 1000, 4),
    "32k prompts, 2,000 out, four at a time": (32768, 2000, 4),
    "16k prompts, 500 out, one at a time": (16384, 500, 1),
    "8k prompts, 250 out, one at a time": (8192, 250, 1),
    "32k prompts, 10 out, four at a time": (32768, 10, 4),
    "100-token prompts, 500 out, four at a time": (100, 500, 4),
}


def compare(
    trace: Sequence[TraceRequest], at_once: int, layouts: Layouts = HTSGLANG, chunk_tokens: int = 1024
) -> dict[str, Forecast]:
    config = Config(
        tp_size=3, chunked_prefill_size=chunk_tokens, max_total_tokens=POOL_TOKENS, max_running_requests=at_once
    )
    return {name: replay(trace, one, POOL_TOKENS, layouts) for name, one in layouts_of(config).items()}


def gain(forecasts: dict[str, Forecast]) -> float:
    """Over the better fixed layout."""
    return min(forecasts["tp"].duration_s, forecasts["pp"].duration_s) / forecasts["flip"].duration_s


def alike(prompt: int, output: int, count: int) -> list[TraceRequest]:
    return [TraceRequest(0.0, prompt, output, ())] * count


def random_mix(seed: int, seconds: float = 600) -> tuple[list[TraceRequest], int]:
    """Up to three kinds of request, shuffled or in phases, queued or arriving. Also gives how many run at once."""
    rng, trace, busy_s = random.Random(seed), list[TraceRequest](), 0.0
    kinds = [(int(2 ** rng.uniform(6, 16)), int(2 ** rng.uniform(0, 11))) for _ in range(rng.randint(1, 3))]
    at_once, load, stays = rng.choice([1, 2, 4, 4, 16]), rng.choice([0, 0, 0.7, 1.5, 3]), rng.choice([0, 0.9])
    kind, now_s = kinds[0], 0.0
    while busy_s < seconds and len(trace) < 5000:
        kind = kind if rng.random() < stays else rng.choice(kinds)
        prompt, output = (max(int(size * rng.uniform(0.5, 1.5)), 1) for size in kind)
        trace.append(TraceRequest(now_s, prompt, output, ()))
        taken_s = 0.0002 * prompt + 0.012 * output / at_once + 0.02
        busy_s, now_s = busy_s + taken_s, now_s + (rng.expovariate(load / taken_s) if load else 0)
    return trace, at_once


def rate_rows() -> Iterator[list[str]]:
    for name, (prompt, output, count, *published) in PUBLISHED.items():
        forecasts = compare(alike(prompt, output, count), count)
        tp, pp = (f"{max(prompt, output) * count / forecasts[one].duration_s:,.0f}" for one in ("tp", "pp"))
        yield [name, published[0], tp, published[1], pp]


def mix_rows() -> Iterator[list[str]]:
    for name, (prompt, output, at_once) in MIXES.items():
        forecasts = compare(alike(prompt, output, 40), at_once)
        seconds = (f"{one.duration_s:,.0f}" for one in forecasts.values())
        yield [name, *seconds, str(forecasts["flip"].flips), f"{gain(forecasts):.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.flip_simulation", description=__doc__)
    parser.add_argument("--mixes", type=positive, default=60, help="random ones (default: 60)")
    count = parser.parse_args().mixes
    print(
        table(
            ("Tokens a second", "TP, published", "TP, simulated", "PP, published", "PP, simulated"), list(rate_rows())
        )
    )
    print(table(("40 requests, simulated", "TP (s)", "PP (s)", "Flip (s)", "Flips", "Gain"), list(mix_rows())))
    gains = sorted((gain(compare(*random_mix(seed))), seed) for seed in range(count))
    (worst, seed), middle, (best, _) = gains[0], median(one for one, _ in gains), gains[-1]
    print(f"{count} random mixes, simulated: gains from {worst:.3f} (seed {seed}) to {best:.2f}, median {middle:.2f}")


if __name__ == "__main__":
    run_script(main)
