"""A stream's gaps while a 4,000-token prompt is prefilled, with `--target-itl-ms 100` and without."""

from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

import numpy as np

from benchmark.harness import BenchmarkError, Server, ledgerserve, load_tokenizer, run_script, script_parser
from benchmark.workloads import Workload
from ledgerserve.bench.datasets import BenchConversation

STREAM = Workload("stream", concurrency=1, requests=1, own_tokens=32, output_tokens=400)
LONG = Workload("long", concurrency=1, requests=1, own_tokens=4000, output_tokens=1)
LONG_ARRIVES_S = 0.4


def conversation(server: Server, workload: Workload, seed: int, arrival_s: float = 0.0) -> BenchConversation:
    [prompt] = workload.prompts(load_tokenizer(server.model), seed)
    return BenchConversation(prompt, workload.output_tokens, arrival_s=arrival_s)


@dataclass
class Interference:
    """Over all rounds: the stream's gaps that overlap a prefill, and the times of the prefills."""

    gaps_ms: list[float] = field(default_factory=list)
    prefills_s: list[float] = field(default_factory=list)

    def measure(self, server: Server, seed: int) -> None:
        server.call("/flush_cache", {})
        pair = [conversation(server, STREAM, seed), conversation(server, LONG, seed, LONG_ARRIVES_S)]
        # A skipped special token would leave no chunk, and pass for a gap.
        stream, long = server.run(pair, concurrency=2, skip_special_tokens=False).replies
        times = stream.token_times_s
        if not times[0] < long.sent_s < long.ended_s < times[-1]:
            raise BenchmarkError("The stream did not span the whole prefill. Use a smaller model or a quieter machine.")
        self.gaps_ms += [1000 * (b - a) for a, b in pairwise(times) if b > long.sent_s and a < long.ended_s]
        self.prefills_s.append(long.ended_s - long.sent_s)

    @property
    def p99_ms(self) -> float:
        return float(np.percentile(self.gaps_ms, 99))

    def describe(self) -> str:
        gaps = f"median {median(self.gaps_ms):.0f} ms, p99 {self.p99_ms:.0f}, longest {max(self.gaps_ms):.0f}"
        return f"{len(self.gaps_ms)} gaps, {gaps}; the prefill takes {median(self.prefills_s):.2f} s"


def main() -> None:
    args = script_parser("pacing", __doc__, rounds=3).parse_args()
    alone_s, unpaced, paced = [], Interference(), Interference()
    with ledgerserve(args.model) as default, ledgerserve(args.model, flags=["--target-itl-ms", "100"]) as targeted:
        for seed in range(1, args.rounds + 1):
            alone_s.append(default.run([conversation(default, LONG, seed)], concurrency=1).duration_s)
            paced.measure(targeted, seed)
            unpaced.measure(default, seed)
    print(f"Alone, unpaced: the prefill takes {median(alone_s):.2f} s")
    print(f"Beside a stream, unpaced: {unpaced.describe()}")
    print(f"Beside a stream, with --target-itl-ms 100: {paced.describe()}")
    print(f"The p99 gap is {paced.p99_ms:.0f} ms")
    kept = median(alone_s) / median(paced.prefills_s)
    print(f"The prefill keeps {kept:.0%} of its speed alone")


if __name__ == "__main__":
    run_script(main)
