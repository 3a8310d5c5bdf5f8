"""Sets up llama.cpp and OpenVINO, runs them and ledgerserve in turn, and writes a table, a chart and every rate."""

import argparse
import json
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from benchmark import trials
from benchmark.engines import DRAFTING_PEER, OURS, Engine, Ledgerserve, LlamaCpp
from benchmark.harness import MODELS, BenchmarkError, model_folder, positive, run_script
from benchmark.limits import Machine, limit, measure_machine, weight_counts
from benchmark.peers import PeerCache, add_peer_arguments
from benchmark.results import Row, markdown, read_results, write_results
from benchmark.workloads import DRAFTED, WORKLOADS, WORKLOADS_BY_MODEL, Workload


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmark.compare", description=__doc__)
    add_peer_arguments(parser)
    names = [*WORKLOADS, DRAFTED.name]
    parser.add_argument("--workloads", nargs="+", choices=names, default=names, help="(default: all)")
    parser.add_argument("--rounds", type=positive, default=3, help="the median is given (default: 3)")
    parser.add_argument("--redo-trials", action="store_true", help="choose the peers' settings anew")
    parser.add_argument("--resume", action="store_true", help="keep the rows in --output-dir, and add the missing")
    parser.add_argument("--output-dir", type=Path, default=Path(__file__).with_name("results"))
    return parser.parse_args()


def choose_engines(args: argparse.Namespace, cache: PeerCache, bits: int, workload: Workload) -> dict[str, Engine]:
    tried_on = "single" if workload.drafted else workload.name
    engines: dict[str, Engine] = {OURS: Ledgerserve(bits, drafts=workload.drafted)}
    engines |= {peer: trials.fastest(cache, peer, bits, [tried_on])[tried_on] for peer in args.peers}
    if workload.drafted and isinstance(plain := engines.get("llama.cpp"), LlamaCpp):
        engines[DRAFTING_PEER] = replace(plain, drafts=True)
    return engines


def measure_rows(
    args: argparse.Namespace, cache: PeerCache, machine: Machine, size: str, bits: int, workloads: Sequence[Workload]
) -> list[Row]:
    model, engines = MODELS[size], [choose_engines(args, cache, bits, workload) for workload in workloads]
    config = json.loads((model_folder(model) / "config.json").read_text())
    # A file of 4-bit types spends more than that on a weight. Both models' heads are their embeddings.
    spent = 8 * cache.gguf_model(model, "q4").stat().st_size / sum(weight_counts(config)) if bits == 4 else bits
    rows = [Row(size, bits, workload, limit(machine, config, spent, workload)) for workload in workloads]
    take_turns(cache, model, rows, engines, args.rounds)
    return rows


def take_turns(cache: PeerCache, model: str, rows: list[Row], engines: list[dict[str, Engine]], rounds: int) -> None:
    """Fills each row with its engines' rates. The first turn rotates, so that drift falls on all alike."""
    with ExitStack() as stack:
        distinct = dict.fromkeys(engine for chosen in engines for engine in chosen.values())
        running = {engine: stack.enter_context(engine.start(cache, model)) for engine in distinct}
        for seed in range(1, rounds + 1):
            for row, chosen in zip(rows, engines, strict=True):
                turns = deque(chosen.items())
                turns.rotate(1 - seed)
                for name, engine in turns:
                    measure, row.settings[name] = running[engine]
                    row.rates.setdefault(name, []).append(rate := measure(row.workload, seed))
                    print(f"Round {seed}, {row.label}, {name}: {rate:.1f} tokens/s", flush=True)


def main() -> None:
    args = parse_args()
    cache = PeerCache(args.cache_dir.resolve())
    plan = {
        size: workloads
        for size in args.models
        if (workloads := [one for one in WORKLOADS_BY_MODEL[size].values() if one.name in args.workloads])
    }
    if not plan:
        runs = "; ".join(f"{size} runs {', '.join(WORKLOADS_BY_MODEL[size])}" for size in args.models)
        raise BenchmarkError(f"{runs}. Add one to --workloads.")
    args.output_dir.mkdir(parents=True, exist_ok=True)
    cache.prepare(args.peers, [trials.TRIAL_MODEL, *(MODELS[size] for size in plan)], args.widths)
    if args.redo_trials:
        trials.trials_file(cache).unlink(missing_ok=True)
    resumes = args.resume and (args.output_dir / "compare.json").exists()
    machine, rows = read_results(args.output_dir) if resumes else (measure_machine(), [])
    if rows and len(rows[0].rates[OURS]) != args.rounds:
        raise BenchmarkError(f"The rows in {args.output_dir} have other --rounds. Leave out --resume.")
    print(machine.describe(), flush=True)
    for size, workloads in plan.items():
        for bits in args.widths:
            done = [row.workload for row in rows if (row.model, row.bits) == (size, bits)]
            if missing := [workload for workload in workloads if workload not in done]:
                rows += measure_rows(args, cache, machine, size, bits, missing)
                write_results(args.output_dir, machine, rows)
    print(f"\n{markdown(machine, rows)}\nThe table, the chart and every rate are in {args.output_dir}")


if __name__ == "__main__":
    run_script(main)
