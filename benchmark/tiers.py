"""What the host tier saves and costs, and what the disk tier saves after a restart."""

import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from random import Random
from statistics import fmean, median, stdev
from typing import Any, NamedTuple

from benchmark.harness import (
    BenchmarkError,
    Server,
    ledgerserve,
    median_and_range,
    model_folder,
    positive,
    run_script,
    script_parser,
)

POOL_TOKENS, CONVERSATIONS, FIRST_TURN, ANSWER, FOLLOW_UP = 2048, 8, 976, 16, 32
BURST, UNREUSED_PROMPT, UNREUSED_OUTPUT = 4, 256, 4  # Nearly all prefill, which makes the most KV in a second.
STORED_PROMPT, STORED_PROMPTS = 2000, 3
HOST_TIER = ["--enable-hierarchical-cache", "--hicache-ratio", "5"]

Draw = Callable[[int], list[int]]


class Answer(NamedTuple):
    tokens: list[int]
    ms: float
    sources: dict[str, Any]


def ask(server: Server, prompt: list[int], count: int) -> Answer:
    sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
    started = time.perf_counter()
    reply = json.loads(server.call("/generate", {"input_ids": prompt, "sampling_params": sampling}))
    took_ms = 1000 * (time.perf_counter() - started)
    return Answer(reply["output_ids"], took_ms, reply["meta_info"]["cached_tokens_details"] or {})


def ask_each(server: Server, prompts: list[list[int]], count: int) -> list[Answer]:
    """One after the other. Returns once the copies that follow them have ended too."""
    answers = [ask(server, prompt, count) for prompt in prompts]
    while json.loads(server.call("/ledger"))["ranks"][0]["running"]:
        time.sleep(0.0005)
    return answers


def later_turns(plain: Server, tiered: Server, draw: Draw) -> None:
    histories = [draw(FIRST_TURN) for _ in range(CONVERSATIONS)]
    for history in histories:
        answers = [ask_each(server, [history], ANSWER)[0] for server in (plain, tiered)]
        history += answers[0].tokens + draw(FOLLOW_UP)
    turns = list(zip(ask_each(plain, histories, 1), ask_each(tiered, histories, 1), strict=True))
    compare(turns, "host", f"Second turn, with a working set of {sum(map(len, histories)) / POOL_TOKENS:g} pools")


def cost(plain: Server, tiered: Server, draw: Draw, rounds: int) -> None:
    """The machine drifts by more than the cost, so short bursts are timed in pairs, each side first in turn."""
    logs = []
    for round in range(rounds):
        prompts, seconds = [draw(UNREUSED_PROMPT) for _ in range(BURST)], {}
        for server in (plain, tiered)[:: 1 if round % 2 else -1]:
            started = time.perf_counter()
            ask_each(server, prompts, UNREUSED_OUTPUT)
            seconds[server] = time.perf_counter() - started
        logs.append(math.log(seconds[tiered] / seconds[plain]))
    extra, error = math.expm1(fmean(logs)), stdev(logs) / math.sqrt(rounds) if rounds > 1 else math.nan
    print(
        f"With nothing reused, requests and their copies take {extra:+.1%} (standard error {error:.1%}, {rounds} pairs)"
    )


def after_restart(model: str, draw: Draw) -> None:
    prompts = [draw(STORED_PROMPT) for _ in range(STORED_PROMPTS)]
    with tempfile.TemporaryDirectory() as folder:
        runs = []
        for _ in range(2):
            with ledgerserve(
                model, flags=["--hicache-storage-backend", "file", "--hicache-storage-dir", folder]
            ) as server:
                drop_from_memory(Path(folder))
                runs.append(ask_each(server, prompts, 1))
    compare(list(zip(*runs, strict=True)), "storage", f"A prompt of {STORED_PROMPT} tokens after a restart")


def drop_from_memory(folder: Path) -> None:
    """So that entries come from the disk, and not from the system's cache of it."""
    if sys.platform == "linux":
        for path in folder.glob("*/*.kv"):
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def compare(pairs: list[tuple[Answer, Answer]], tier: str, what: str) -> None:
    if any(without.tokens != served.tokens or not served.sources.get(tier) for without, served in pairs):
        raise BenchmarkError(f"{what}: the {tier} tier missed, or changed the answer: {pairs}")
    computed, loaded = ([answer.ms for answer in answers] for answers in zip(*pairs, strict=True))
    print(
        f"{what}, ms to the first token: {median_and_range(computed)} computed, {median_and_range(loaded)} from {tier}"
    )
    print(f"{median(computed) / median(loaded):.1f} times sooner")


def main() -> None:
    parser = script_parser("tiers", __doc__)
    parser.add_argument("--pairs", type=positive, default=50, help="bursts timed for the cost (default: 50)")
    args, random = parser.parse_args(), Random(0)
    vocab_size = json.loads((model_folder(args.model) / "config.json").read_bytes())["vocab_size"]

    def draw(count: int) -> list[int]:
        return random.choices(range(vocab_size), k=count)

    pool = ["--max-total-tokens", str(POOL_TOKENS)]
    with ledgerserve(args.model, flags=pool) as plain, ledgerserve(args.model, flags=pool + HOST_TIER) as tiered:
        later_turns(plain, tiered, draw)
        cost(plain, tiered, draw, args.pairs)
    after_restart(args.model, draw)


if __name__ == "__main__":
    run_script(main)
