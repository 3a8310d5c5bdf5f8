"""Random models of about 1B parameters, with experts, with latent attention and hybrid: ours beside llama.cpp.

Both read the same GGUF file, which has SmolLM2's vocabulary.
"""

import argparse
import math
from dataclasses import replace
from pathlib import Path

from benchmark import trials
from benchmark.compare import take_turns
from benchmark.engines import OURS, Engine, Ledgerserve, LlamaCpp
from benchmark.harness import MODELS, median_and_range, model_folder, positive, run_script, table
from benchmark.peers import DEFAULT_CACHE, PeerCache, building
from benchmark.random_gguf import SHAPES, write_gguf
from benchmark.results import Row
from benchmark.workloads import TRIAL_WORKLOADS

DONOR, PEER, BITS = MODELS["135M"], "llama.cpp", 4
WORKLOADS = "single", "batch"


def model_file(cache: PeerCache, name: str) -> Path:
    if not (target := cache.root / "models" / f"random-{name}.gguf").exists():
        with building(target) as partial:
            write_gguf(partial, SHAPES[name], model_folder(DONOR))
    return target


def measure(cache: PeerCache, name: str, workloads: list[str], rounds: int) -> list[Row]:
    """The peer has the settings that are fastest for SmolLM2."""
    file, rows = model_file(cache, name), [Row(name, BITS, TRIAL_WORKLOADS[one], math.nan) for one in workloads]
    engines: list[dict[str, Engine]] = []
    for peer in trials.fastest(cache, PEER, BITS, workloads).values():
        assert isinstance(peer, LlamaCpp)
        engines.append({OURS: Ledgerserve(BITS, file=file), PEER: replace(peer, file=file)})
    take_turns(cache, DONOR, rows, engines, rounds)
    return rows


def cells(row: Row) -> list[str]:
    rates = (median_and_range(row.rates[name], 1) for name in (OURS, PEER))
    return [row.model, row.workload.name, *rates, row.ratio_and_range(PEER)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.families", description=__doc__)
    parser.add_argument("--cache-dir", type=Path, default=DEFAULT_CACHE, help="where llama.cpp and the files are kept")
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES), help="(default: all)")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="(default: both)")
    parser.add_argument("--rounds", type=positive, default=3, help="the median is given (default: 3)")
    args = parser.parse_args()
    cache, workloads = PeerCache(args.cache_dir.resolve()), list(dict.fromkeys(args.workloads))
    rows = [row for name in args.models for row in measure(cache, name, workloads, args.rounds)]
    print("\nOutput tokens/s, as the median and range of the rounds.\n")
    print(table(["Model", "Workload", OURS, PEER, "Ratio"], list(map(cells, rows))))


if __name__ == "__main__":
    run_script(main)
