"""What adapters cost: `batch` with an adapter of its own on each stream, and with many more that are only registered.

The adapters are random, of rank 16, on all linear layers but the head. Three servers take turns.
"""

import json
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmark.harness import (
    Server,
    checked_rate,
    ledgerserve,
    load_tokenizer,
    median_and_range,
    model_folder,
    positive,
    run_script,
    script_parser,
    table,
)
from benchmark.workloads import WORKLOADS, Workload
from ledgerserve.architectures.lora.modules import adaptable_modules
from ledgerserve.architectures.lora.options import CONFIG
from ledgerserve.architectures.lora.reader import WEIGHTS
from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.bench.datasets import BenchConversation
from ledgerserve.config.settings import Config

RANK, STREAMS = 16, WORKLOADS["batch"].concurrency
LOADS = WORKLOADS["batch"], replace(WORKLOADS["batch"].one_wave(), name="decode", own_tokens=16, output_tokens=128)
FILLING = Workload("filling", concurrency=STREAMS, requests=STREAMS, own_tokens=4, output_tokens=1)


def write_adapter(folder: Path, spec: ModelSpec, seed: int) -> None:
    rng, tensors = np.random.default_rng(seed), {}
    for module, (outputs, inputs) in adaptable_modules(spec).items():
        if ".layers." in module:
            for factor, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
                tensors[f"base_model.model.{module}.lora_{factor}.weight"] = (rng.random(shape, np.float32) - 0.5) / 16
    save_file(tensors, folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))


def register(model: str, counts: dict[Server, int]) -> None:
    """Adapter i is named i on each server. They keep copies of their own, so one folder serves for all."""
    spec = read_model_spec(model_folder(model), Config())
    with tempfile.TemporaryDirectory() as folder:
        for index in range(max(counts.values())):
            write_adapter(Path(folder), spec, index)
            for server in (server for server, count in counts.items() if index < count):
                server.call("/load_lora_adapter", {"lora_name": str(index), "lora_path": folder})


def rate(server: Server, workload: Workload, seed: int, adapters: range) -> float:
    prompts, names = workload.prompts(load_tokenizer(server.model), seed), cycle([*map(str, adapters)] or [None])
    conversations = [BenchConversation(text, workload.output_tokens, adapter=next(names)) for text in prompts]
    run = server.run(conversations, workload.concurrency)
    return checked_rate(workload, [(one.prompt_tokens, one.output_tokens) for one in run.replies], run.duration_s)


def main() -> None:
    parser = script_parser("lora", __doc__, rounds=5)
    parser.add_argument("--registered", type=positive, default=200, help="on the third server (default: 200)")
    parser.add_argument("--bits", type=int, choices=[16, 8], default=16, help="of the model's weights (default: 16)")
    args = parser.parse_args()
    if args.registered < 3 * STREAMS:
        parser.error(f"--registered must be at least {3 * STREAMS}")
    slots = f"--enable-lora --max-lora-rank {RANK} --lora-target-modules all --max-loras-per-batch {STREAMS}".split()
    with ExitStack() as stack:
        plain, few, many = (stack.enter_context(ledgerserve(args.model, args.bits, one)) for one in ([], slots, slots))
        register(args.model, {few: STREAMS, many: args.registered})
        cases = {
            "The base, without --enable-lora": (plain, range(0)),
            f"{STREAMS} adapters": (few, range(STREAMS)),
            f"{STREAMS} of {args.registered} that are registered": (many, range(STREAMS)),
            "Each request loads one into a slot": (many, range(STREAMS, args.registered)),
        }
        rates: dict[str, list[list[float]]] = {name: [[] for _ in LOADS] for name in cases}
        for seed in range(args.rounds):
            for index, workload in enumerate(LOADS):
                for name, (server, adapters) in cases.items():
                    rate(server, FILLING, 0, range(STREAMS) if adapters else adapters)  # The first are in the slots.
                    rates[name][index].append(rate(server, workload, 1 + seed, adapters))
    report(rates)


def report(rates: dict[str, list[list[float]]]) -> None:
    base, rows = next(iter(rates.values())), []
    for name, by_load in rates.items():
        shares = [list(np.divide(own, of_base)) for own, of_base in zip(by_load, base, strict=True)]
        pairs = zip(by_load, shares, strict=True)
        rows.append(
            [name, *(cell for own, share in pairs for cell in (median_and_range(own), median_and_range(share, 2)))]
        )
    print("\n".join(f"{workload.name}: {workload.describe()}" for workload in LOADS))
    print(table(["", *(title for one in LOADS for title in (f"`{one.name}`, tokens/s", "To the base"))], rows), end="")


if __name__ == "__main__":
    run_script(main)
