"""The output rate over HTTP against transformers' `generate` in float32, in-process, on the `single` workload."""

import time
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmark.harness import (
    checked_rate,
    ledgerserve,
    load_tokenizer,
    median_and_range,
    model_folder,
    run_script,
    script_parser,
)
from benchmark.limits import usable_cpus
from benchmark.workloads import WARM_UP, WORKLOADS, Workload


def generate_rate(network: Any, model: str, workload: Workload, seed: int) -> float:
    tokenizer, count = load_tokenizer(model), workload.output_tokens
    prompts = [torch.tensor([tokenizer.encode(text, special=True)]) for text in workload.prompts(tokenizer, seed)]
    options = {"do_sample": False, "min_new_tokens": count, "max_new_tokens": count}
    lengths = []
    started = time.perf_counter()
    for ids in prompts:
        output = network.generate(ids, attention_mask=torch.ones_like(ids), **options)
        lengths.append((ids.numel(), output.numel() - ids.numel()))
    return checked_rate(workload, lengths, time.perf_counter() - started)


def main() -> None:
    args = script_parser("against_transformers", __doc__, rounds=3).parse_args()
    torch.set_num_threads(usable_cpus())
    network = AutoModelForCausalLM.from_pretrained(model_folder(args.model), dtype=torch.float32)
    generate_rate(network, args.model, WARM_UP, seed=0)
    ours, theirs = [], []
    with ledgerserve(args.model) as server:
        for seed in range(1, args.rounds + 1):
            ours.append(server.rate(WORKLOADS["single"], seed))
            theirs.append(generate_rate(network, args.model, WORKLOADS["single"], seed))
    print(f"Output tokens/s: ledgerserve {median_and_range(ours, 1)}, transformers {median_and_range(theirs, 1)}")
    ratio = median(ours) / median(theirs)
    print(f"{ratio:.2f} times transformers")


if __name__ == "__main__":
    run_script(main)
