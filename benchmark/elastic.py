"""What sleep gives back, how soon a model wakes, and two models that share a budget against a fixed split."""

import json
import random
import sys
import time
from contextlib import ExitStack
from statistics import median
from typing import Any

from benchmark.harness import (
    MIB,
    BenchmarkError,
    Server,
    http_server,
    launch_command,
    median_and_range,
    run_script,
    script_parser,
)

POOL_TOKENS, IDLE_S = 4096, 2
SHARED_POOL_BYTES, DWELL_S = 96 * MIB, 1
DOCUMENT_TOKENS, QUESTION_TOKENS, PASSES, BURSTS = 256, 8, 6, 4
WORKING_SET = 0.75  # Of the shared pool: a burst's documents fit in the whole of it, and not in half.


def ask(server: Server, model: str, tokens: list[int]) -> int:
    """Gives the tokens that were found in the cache."""
    body = {"model": model, "input_ids": tokens, "sampling_params": {"max_new_tokens": 1}}
    return int(json.loads(server.call("/generate", body))["meta_info"]["cached_tokens"])


def read(server: Server, route: str) -> Any:
    return json.loads(server.call(route))


def text(rng: random.Random, tokens: int) -> list[int]:
    return rng.choices(range(100, 10_000), k=tokens)


def sleep_and_wake(model: str) -> tuple[float, float, float]:
    """The share of weights and full pools that the processes lose; seconds to a first token, woken and cold."""
    flags, rng = ["--max-total-tokens", str(POOL_TOKENS), "--sleep-after-idle", str(IDLE_S)], random.Random(0)
    started = time.perf_counter()
    with http_server(launch_command(model, 16, flags), model) as server:
        ask(server, model, text(rng, QUESTION_TOKENS))
        cold_s = time.perf_counter() - started
        for _ in range(POOL_TOKENS // DOCUMENT_TOKENS):
            ask(server, model, text(rng, DOCUMENT_TOKENS))
        awake = sum(process.memory_info().rss for process in server.processes())
        time.sleep(IDLE_S + 0.5)
        memory = read(server, "/memory_budget")
        if read(server, "/tenants")["tenants"][0]["state"] != "asleep":
            raise BenchmarkError("The model did not fall asleep.")
        asleep = sum(process.memory_info().rss for process in server.processes())
        started = time.perf_counter()
        ask(server, model, text(rng, QUESTION_TOKENS))
        return (awake - asleep) / memory["budget_bytes"], time.perf_counter() - started, cold_s


def bursts(servers: dict[str, Server], documents: dict[str, int], seed: int) -> tuple[float, float]:
    """The models take turns. A burst asks about each of a model's documents several times, in a random order.

    Gives the seconds that it all takes, and the cached share of the prompts.
    """
    rng, models = random.Random(seed), list(servers)
    texts = {model: [text(rng, DOCUMENT_TOKENS) for _ in range(documents[model])] for model in models}
    started, cached = time.perf_counter(), []
    for model in models * (BURSTS // len(models)):
        for document in rng.sample(texts[model] * PASSES, documents[model] * PASSES):
            cached.append(ask(servers[model], model, document + text(rng, QUESTION_TOKENS)))
    return time.perf_counter() - started, sum(cached) / (len(cached) * (DOCUMENT_TOKENS + QUESTION_TOKENS))


def compare_sharing(models: list[str], rounds: int) -> None:
    with ExitStack() as stack:
        split, documents, budget = {}, {}, 0
        for model in models:
            split[model] = server = stack.enter_context(http_server(launch_command(model, 16, []), model))
            half = read(server, "/memory_budget")["floor_bytes"] + SHARED_POOL_BYTES // 2
            budget += json.loads(server.call("/memory_budget", {"budget_bytes": half}))["budget_bytes"]
            documents[model] = int(2 * WORKING_SET * server.info()["max_total_num_tokens"] / DOCUMENT_TOKENS)
        flags = ["--memory-budget", str(budget), "--tenant-dwell", str(DWELL_S)]
        joint = stack.enter_context(http_server([sys.executable, "-m", "ledgerserve", "serve", *models, *flags], ""))
        ways = {"shared": dict.fromkeys(models, joint), "split": split}
        results = [{name: bursts(way, documents, seed) for name, way in ways.items()} for seed in range(rounds)]
    print(f"{BURSTS} bursts within {budget / MIB:.0f} MiB. Split, each model has its weights and half of the rest.")
    for name in ways:
        seconds, hits = zip(*(result[name] for result in results), strict=True)
        print(f"  {name}: {median_and_range(seconds, 1)} s, {median(hits):.0%} of the prompts cached")
    gain = median(result["split"][0] / result["shared"][0] for result in results)
    print(f"Sharing is {gain:.2f}x as fast")


def main() -> None:
    parser = script_parser("elastic", __doc__, rounds=3)
    parser.add_argument("--second-model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="shares with --model")
    args = parser.parse_args()
    # One round more: the first downloads the model and fills the caches of files and bytecode.
    _, *rounds = [sleep_and_wake(args.model) for _ in range(args.rounds + 1)]
    shares, woken, cold = zip(*rounds, strict=True)
    print(f"Sleep returns {median(shares):.1%} of weights and full pools")
    print(f"Seconds to the first token: woken {median_and_range(woken, 2)}, from launch {median_and_range(cold, 2)}")
    ratio = median(woken) / median(cold)
    print(f"Waking takes {ratio:.2f} of a cold start")
    compare_sharing([args.model, args.second_model], args.rounds)


if __name__ == "__main__":
    run_script(main)
