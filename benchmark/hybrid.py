"""A random hybrid of 0.55B parameters: its decode rate beside transformers', and the wait for a second turn.

It has the layers of Qwen3.5-0.8B and the vocabulary of --model, whose tokenizer it borrows.
"""

import json
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random
from statistics import median
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmark.harness import (
    BenchmarkError,
    Server,
    ledgerserve,
    median_and_range,
    model_folder,
    run_script,
    script_parser,
)
from benchmark.limits import usable_cpus

SHAPE = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "num_hidden_layers": 24,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
SHORT_PROMPT, DECODED = 16, 32
FIRST_TURN, ANSWER, FOLLOW_UP = 2000, 32, 32


class Answer(NamedTuple):
    tokens: list[int]
    seconds: float
    cached: int = 0


def ask_server(server: Server, prompt: list[int], count: int, salt: str) -> Answer:
    sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
    started = time.perf_counter()
    reply = json.loads(server.call("/generate", {"input_ids": prompt, "sampling_params": sampling, "cache_salt": salt}))
    return Answer(reply["output_ids"], time.perf_counter() - started, reply["meta_info"]["cached_tokens"])


def ask_transformers(network: Any, prompt: list[int], count: int) -> Answer:
    ids, started = torch.tensor([prompt]), time.perf_counter()
    output = network.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count)
    return Answer(output[0, len(prompt) :].tolist(), time.perf_counter() - started)


def decode_rate(ask: Callable[[list[int], int], Answer], draw: Callable[[int], list[int]]) -> float:
    """Tokens/s after the first: the time for the prompt and one token is taken off."""
    short, long = ask(draw(SHORT_PROMPT), 1), ask(draw(SHORT_PROMPT), 1 + DECODED)
    if len(long.tokens) != 1 + DECODED:
        raise BenchmarkError(f"An answer has {len(long.tokens)} tokens, not {1 + DECODED}.")
    return DECODED / (long.seconds - short.seconds)


def second_turn(server: Server, draw: Callable[[int], list[int]]) -> tuple[Answer, Answer]:
    """Its first token, after the first turn and with nothing cached."""
    first = draw(FIRST_TURN)
    second = first + ask_server(server, first, ANSWER, "conversation").tokens + draw(FOLLOW_UP)
    warm, cold = ask_server(server, second, 1, "conversation"), ask_server(server, second, 1, "stranger")
    if cold.cached or warm.tokens != cold.tokens:
        raise BenchmarkError(f"The second turn gave {warm}, and in an empty cache {cold}.")
    return warm, cold


def write_model(folder: Path, donor: Path) -> int:
    """Gives the size of the vocabulary."""
    for file in donor.glob("*token*.json"):
        shutil.copy(file, folder)
    vocab_size = int(json.loads((donor / "config.json").read_bytes())["vocab_size"])
    (folder / "config.json").write_text(json.dumps(SHAPE | {"vocab_size": vocab_size}))
    return vocab_size


def main() -> None:
    args, random = script_parser("hybrid", __doc__, rounds=3).parse_args(), Random(0)
    torch.set_num_threads(usable_cpus())
    with tempfile.TemporaryDirectory() as folder:
        vocab_size = write_model(Path(folder), model_folder(args.model))

        def draw(count: int) -> list[int]:
            return random.choices(range(vocab_size), k=count)

        build: Any = AutoModelForCausalLM.from_config
        peers = {
            dtype: build(AutoConfig.from_pretrained(folder), dtype=dtype).eval() for dtype in ("float32", "bfloat16")
        }
        print(f"{peers['float32'].num_parameters() / 1e9:.2f}B parameters")
        with ledgerserve(folder, flags=["--load-format", "dummy"]) as server:
            engines: dict[str, Callable[[list[int], int], Answer]] = {
                "ledgerserve": partial(ask_server, server, salt="decode")
            }
            engines |= {f"transformers in {dtype}": partial(ask_transformers, peer) for dtype, peer in peers.items()}
            for ask in engines.values():
                ask(draw(SHORT_PROMPT), 2)
            rounds = [[decode_rate(ask, draw) for ask in engines.values()] for _ in range(args.rounds)]
            turns = [second_turn(server, draw) for _ in range(args.rounds)]
    report(dict(zip(engines, zip(*rounds, strict=True), strict=True)), turns)


def report(rates: dict[str, tuple[float, ...]], turns: list[tuple[Answer, Answer]]) -> None:
    print("Decode tokens/s: " + ", ".join(f"{name} {median_and_range(own, 1)}" for name, own in rates.items()))
    ours, *theirs = map(median, rates.values())
    print(f"{ours / max(theirs):.2f} times transformers at its faster type")
    warm, cold = ([1000 * answer.seconds for answer in answers] for answers in zip(*turns, strict=True))
    cached = f"{min(answer.cached for answer, _ in turns)} of {FIRST_TURN + ANSWER + FOLLOW_UP} tokens cached"
    print(f"Second turn's first token, ms: {median_and_range(warm)} with {cached}, {median_and_range(cold)} with none")
    share = median(warm) / median(cold)
    print(f"{share:.3f} of the uncached time")


if __name__ == "__main__":
    run_script(main)
