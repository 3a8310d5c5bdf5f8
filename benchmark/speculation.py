"""Our rate with a drafter over our rate without. Two servers take turns, and must give the same text."""

import argparse
import json
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmark.harness import (
    MODELS,
    BenchmarkError,
    Server,
    ledgerserve,
    load_tokenizer,
    positive,
    run_script,
    script_parser,
    table,
)
from benchmark.workloads import WORKLOADS, Workload
from ledgerserve.bench.datasets import BenchConversation

PROGRAM = '''def summarize(orders):
    """Totals by customer, largest first."""
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        name = order["customer"].strip().lower()
        amount = order["quantity"] * order["unit_price"]
        totals[name] = totals.get(name, 0) + amount
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    for position, (name, amount) in enumerate(ranked, start=1):
        print(f"{position:3}. {name:20} {amount:10.2f}")
    return ranked'''
PROSE = (
    "The harbour library opens at nine on weekdays and at ten on Saturdays. Members may borrow up to eight books for "
    "three weeks, and can renew them twice unless someone else is waiting. The reading room on the second floor is "
    "kept quiet, while the hall downstairs hosts a story hour for children every Tuesday. Maps and old photographs of "
    "the town are stored in the cellar, and the staff will bring them up on request. Late returns cost nothing, but "
    "we send a reminder after a week, and the library asks that lost books be replaced."
)
EDITS = {
    "program": f"Rename the variable `totals` to `sums` in this function. Give only the code.\n\n{PROGRAM}",
    "prose": f'Repeat this text, with "Tuesday" changed to "Friday" and "eight" to "ten". Add nothing.\n\n{PROSE}',
}
RANDOM_WORDS = Workload("unpredictable", concurrency=1, requests=1, own_tokens=64, output_tokens=64)


class Trial(NamedTuple):
    name: str
    conversations: list[BenchConversation]  # All at once. A single one is timed from its first token on.
    fields: dict[str, Any]


class Timing(NamedTuple):
    tokens: int
    seconds: float


def chat(args: argparse.Namespace, name: str, question: str, tokens: int) -> Trial:
    prompt = load_tokenizer(args.model).render_chat([{"role": "user", "content": question}])
    return Trial(name, [BenchConversation(prompt, tokens)], {"ignore_eos": False})


def spec_bench(args: argparse.Namespace) -> Iterator[Trial]:
    """The first turns of the first questions of every category."""
    categories: dict[str, list[str]] = {}
    try:
        for question in map(json.loads, (args.spec_bench / "question.jsonl").read_text("utf-8").splitlines()):
            categories.setdefault(question["category"], []).append(question["turns"][0])
    except (OSError, ValueError, LookupError) as error:
        raise BenchmarkError(f"--spec-bench must be the folder of Spec-Bench's question.jsonl: {error}") from None
    for category, questions in categories.items():
        for question in questions[: args.rounds]:
            yield chat(args, category, question, args.tokens or 64)


def edit(args: argparse.Namespace) -> Iterator[Trial]:
    for name, question in [*EDITS.items()] * args.rounds:
        yield chat(args, name, question, args.tokens or 200)


def batch(args: argparse.Namespace) -> Iterator[Trial]:
    wave = WORKLOADS["batch"].one_wave()
    for seed in range(args.rounds):
        prompts = wave.prompts(load_tokenizer(args.model), seed)
        yield Trial("batch", [BenchConversation(prompt, wave.output_tokens) for prompt in prompts], {})


def unpredictable(args: argparse.Namespace) -> Iterator[Trial]:
    """Nothing repeats in the first. The second is full of matches that lead nowhere, which only n-grams fall for."""
    tokenizer = load_tokenizer(args.model)
    for seed in range(args.rounds):
        one = [BenchConversation(RANDOM_WORDS.prompts(tokenizer, seed)[0], args.tokens or RANDOM_WORDS.output_tokens)]
        yield Trial("no word twice", one, {"repetition_penalty": 2, "presence_penalty": 2})
        if args.algorithm == "NGRAM":
            faces = dict.fromkeys(map(str, tokenizer.random_words(np.random.default_rng(seed), 10)), 100)
            yield Trial("dice", one, {"logit_bias": faces, "temperature": 2, "frequency_penalty": 2, "seed": seed})


CASES: dict[str, Callable[[argparse.Namespace], Iterator[Trial]]] = {
    "spec-bench": spec_bench,
    "edit": edit,
    "batch": batch,
    "unpredictable": unpredictable,
}


def measure(server: Server, trial: Trial) -> tuple[Timing, list[str]]:
    # With a fresh salt, neither a prefix nor an earlier answer can be reused.
    fields = trial.fields | {"cache_salt": uuid.uuid4().hex, "skip_special_tokens": False}
    run = server.run(trial.conversations, len(trial.conversations), **fields)
    texts, tokens = [reply.text for reply in run.replies], sum(reply.output_tokens or 0 for reply in run.replies)
    if len(run.replies) > 1:
        return Timing(tokens, run.duration_s), texts
    [reply] = run.replies
    return Timing(tokens - 1, reply.ended_s - (reply.token_times_s or [reply.ended_s])[0]), texts


def proposals(server: Server) -> np.ndarray[Any, Any]:
    """Proposed and accepted, since its start."""
    metrics = server.call("/metrics").decode()
    found = (
        re.findall(rf"^ledgerserve:{name}_tokens_total\S* (\S+)$", metrics, re.M) for name in ("proposed", "accepted")
    )
    return np.array([sum(map(float, values)) for values in found])


def compare(plain: Server, speculating: Server, trials: list[Trial]) -> float:
    """Prints a table, and gives the ratio of the overall rates."""
    sums: dict[str, np.ndarray[Any, Any]] = {}
    for turn, trial in enumerate(trials):
        before = proposals(speculating)
        results = {server: measure(server, trial) for server in (plain, speculating)[:: -1 if turn % 2 else 1]}
        (slow, expected), (fast, texts) = results[plain], results[speculating]
        if texts != expected and plain.info()["deterministic"]:
            raise BenchmarkError(f"Speculation changed the text of {trial.name}: {expected} became {texts}.")
        counts = np.array([*slow, *fast, *(proposals(speculating) - before)])
        sums[trial.name] = sums.get(trial.name, 0) + counts
    sums["all"] = np.sum(list(sums.values()), axis=0)
    rows, ratio = [], 0.0
    for name, (slow_tokens, slow_s, tokens, fast_s, proposed, accepted) in sums.items():
        ratio = (tokens / fast_s) / (slow_tokens / slow_s)
        rates = f"{slow_tokens / slow_s:.1f}", f"{tokens / fast_s:.1f}", f"{ratio:.2f}"
        rows.append([name, f"{tokens:.0f}", *rates, f"{accepted:.0f} of {proposed:.0f}"])
    print(table(["", "Tokens", "Tokens/s without", "With", "Ratio", "Accepted"], rows), end="")
    return ratio


def main() -> None:
    parser = script_parser("speculation", __doc__)
    parser.set_defaults(model=MODELS["1.7B"])
    parser.add_argument("algorithm", choices=["NGRAM", "STANDALONE", "EAGLE3"])
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--draft", default=MODELS["135M"], help="the draft model or head (default: the 135M)")
    parser.add_argument("--spec-bench", type=Path, default=Path("spec-bench"), help="the folder of question.jsonl")
    parser.add_argument("--rounds", type=positive, default=1, help="trials of each kind, summed (default: 1)")
    parser.add_argument("--tokens", type=positive, help="the output limit on one stream (default: 64; edit 200)")
    args = parser.parse_args()
    trials = {name: list(CASES[name](args)) for name in args.cases}
    flags = ["--speculative-algorithm", args.algorithm]
    flags += [] if args.algorithm == "NGRAM" else ["--speculative-draft-model-path", args.draft]
    with ledgerserve(args.model) as plain, ledgerserve(args.model, flags=flags) as speculating:
        for name, own in trials.items():
            ratio = compare(plain, speculating, own)
            print(f"{args.algorithm} on {name}: {ratio:.2f} times as fast")


if __name__ == "__main__":
    run_script(main)
