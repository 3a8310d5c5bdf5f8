"""Makes the requests of a run from the --dataset-* flags. Nothing is downloaded."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

import numpy as np

from ledgerserve.bench.images import make_images
from ledgerserve.bench.sharegpt import read_sharegpt
from ledgerserve.bench.tokenizer import BenchTokenizer
from ledgerserve.bench.traces import BLOCK_TOKENS, TraceRequest, read_trace
from ledgerserve.protocol.errors import ConfigError

TRACES = ("mooncake", "azure")
ADAPTER_DISTRIBUTIONS = ("uniform", "distinct", "skewed")


@dataclass(frozen=True, slots=True)
class BenchConversation:
    """Each turn is one request, sent with the history as soon as the turn before has been answered."""

    prompt: str | list[int]
    output_tokens: int
    follow_ups: tuple[str, ...] = ()
    arrival_s: float = 0.0
    images: tuple[str, ...] = ()  # Of the first turn, as data URLs.
    adapter: str | None = None


@dataclass(frozen=True)
class Records:
    """What --dataset-path holds. It needs no tokenizer, so a bad file is refused before any wait for the server."""

    chats: Sequence[tuple[str, str]] = ()
    trace: Sequence[TraceRequest] = ()

    @classmethod
    def read(cls, args: Namespace) -> "Records":
        if args.dataset_name in TRACES:
            return cls(trace=read_trace(args.dataset_path))
        return cls(chats=read_sharegpt(args.dataset_path)) if args.dataset_path else cls()


class Dataset:
    """Run n of a sweep has the lengths of run 0 with other words, so that it finds nothing of run 0 in a cache."""

    def __init__(
        self, args: Namespace, records: Records, tokenizer: BenchTokenizer, context_tokens: int | None, run: int = 0
    ) -> None:
        self._args, self._records, self._tokenizer, self._run = args, records, tokenizer, run
        self._context_tokens = args.sharegpt_context_len or context_tokens
        self._length_rng = np.random.default_rng([args.seed, 0])
        self._word_rng = np.random.default_rng([args.seed, 1, run])
        self.skipped = 0
        self.conversations = list(_MAKERS[args.dataset_name](self))
        if not self.conversations:
            raise ConfigError(
                f"None of the {self.skipped} requests in {args.dataset_path} is usable: each is empty or longer than "
                f"the context ({self._context_tokens or 'no limit'}). A trace can be shrunk with --trace-length-scale."
            )
        if args.lora_name:
            adapters = _adapters(args, len(self.conversations))
            self.conversations = [
                replace(one, adapter=name) for one, name in zip(self.conversations, adapters, strict=True)
            ]

    def _random(self) -> Iterator[BenchConversation]:
        args = self._args
        prompt_lengths = self._lengths(args.random_input_len, args.random_range_ratio, args.num_prompts)
        output_lengths = self._lengths(args.random_output_len, args.random_range_ratio, args.num_prompts)
        sources = self._sharegpt_prompt_ids() if args.dataset_path else None
        added = 0 if args.tokenize_prompt else self._tokenizer.added_to_prompts
        for prompt_length, output_length in zip(prompt_lengths, output_lengths, strict=True):
            length = max(prompt_length - added, 1)
            if sources:
                ids = list(islice(cycle(next(sources)), length))
            elif args.dataset_name == "random-ids":
                vocabulary = self._tokenizer.ordinary_ids
                first = self._word_rng.integers(len(vocabulary))
                ids = vocabulary.take(first + np.arange(length), mode="wrap").tolist()
            else:
                ids = self._words(length)
            yield BenchConversation(self._prompt(ids), output_length)

    def _images(self) -> Iterator[BenchConversation]:
        for conversation in self._random():
            yield replace(conversation, images=make_images(self._args, self._length_rng, self._word_rng))

    def _shared_prefix(self) -> Iterator[BenchConversation]:
        args, ratio = self._args, self._args.gsp_range_ratio
        conversations = []
        for prefix_length in self._lengths(args.gsp_system_prompt_len, ratio, args.gsp_num_groups):
            prefix = self._tokenizer.decode(self._words(prefix_length))
            for output_length in self._lengths(args.gsp_output_len, ratio, args.gsp_prompts_per_group):
                lengths = self._lengths(args.gsp_question_len, ratio, args.gsp_num_turns)
                first, *rest = ("\n\n" + self._tokenizer.decode(self._words(length)) for length in lengths)
                conversations.append(BenchConversation(prefix + first, output_length, tuple(rest)))
        order = np.arange(len(conversations)) if args.gsp_ordered else self._length_rng.permutation(len(conversations))
        return (conversations[i] for i in order)

    def _sharegpt(self) -> Iterator[BenchConversation]:
        def usable() -> Iterator[BenchConversation]:
            for question, answer in self._shuffled_sharegpt():
                prompt_length = len(self._tokenizer.encode(question))
                output_length = self._args.sharegpt_output_len or len(self._tokenizer.encode(answer))
                too_short = prompt_length < 2 or (output_length < 2 and not self._args.sharegpt_output_len)
                if too_short or not self._fits(prompt_length + output_length):
                    self.skipped += 1
                else:
                    yield BenchConversation(question, output_length)

        return islice(usable(), self._args.num_prompts)

    def _trace(self) -> Iterator[BenchConversation]:
        args, scale = self._args, self._args.trace_length_scale
        block_tokens = max(round(BLOCK_TOKENS * scale), 1)
        start_s = None
        for request in self._records.trace[: args.num_prompts]:
            prompt_length = -(-request.prompt_tokens * block_tokens // BLOCK_TOKENS)
            output_length = max(round(request.output_tokens * scale), 1)
            if not self._fits(prompt_length + output_length):
                self.skipped += 1
                continue
            ids = [token for block in request.blocks for token in self._block(block, block_tokens)]
            start_s = request.arrival_s if start_s is None else start_s
            arrival_s = (request.arrival_s - start_s) * args.mooncake_slowdown_factor
            prompt = self._prompt(ids[:prompt_length] or self._words(prompt_length))
            yield BenchConversation(prompt, output_length, arrival_s=arrival_s)

    def _block(self, block: int, length: int) -> list[int]:
        return self._tokenizer.random_words(np.random.default_rng([self._args.seed, 2, self._run, block]), length)

    def _shuffled_sharegpt(self) -> list[tuple[str, str]]:
        pairs = self._records.chats
        return [pairs[i] for i in self._length_rng.permutation(len(pairs))]

    def _sharegpt_prompt_ids(self) -> Iterator[list[int]]:
        questions = [question for question, _ in self._shuffled_sharegpt() if question.strip()]
        if not questions:
            raise ConfigError(f"Every first turn in {self._args.dataset_path} is empty. Leave out --dataset-path.")
        return map(self._tokenizer.encode, cycle(questions))

    def _lengths(self, most: int, ratio: float, count: int) -> list[int]:
        return list(self._length_rng.integers(max(int(most * ratio), 1), most, count, endpoint=True).tolist())

    def _words(self, count: int) -> list[int]:
        return self._tokenizer.random_words(self._word_rng, count)

    def _prompt(self, ids: list[int]) -> str | list[int]:
        as_ids = self._args.tokenize_prompt and not self._args.apply_chat_template
        return ids if as_ids else self._tokenizer.decode(ids)

    def _fits(self, tokens: int) -> bool:
        return self._context_tokens is None or tokens + self._tokenizer.added_to_prompts <= self._context_tokens


_MAKERS: dict[str, Callable[[Dataset], Iterator[BenchConversation]]] = {
    "random": Dataset._random,
    "random-ids": Dataset._random,
    "generated-shared-prefix": Dataset._shared_prefix,
    "sharegpt": Dataset._sharegpt,
    "image": Dataset._images,
    **dict.fromkeys(TRACES, Dataset._trace),
}
DATASET_NAMES = tuple(_MAKERS)


def _adapters(args: Namespace, count: int) -> list[str]:
    names = args.lora_name
    if args.lora_request_distribution == "distinct":
        return list(islice(cycle(names), count))
    weights = (args.lora_zipf_alpha if args.lora_request_distribution == "skewed" else 1.0) ** -np.arange(len(names))
    return [
        names[at] for at in np.random.default_rng([args.seed, 5]).choice(len(names), count, p=weights / weights.sum())
    ]


def with_poisson_arrivals(conversations: list[BenchConversation], rate: float, seed: int) -> list[BenchConversation]:
    gaps = np.random.default_rng([seed, 3]).exponential(1 / rate, len(conversations))
    arrivals = (np.cumsum(gaps) - gaps[0]).tolist()
    return [replace(one, arrival_s=arrival) for one, arrival in zip(conversations, arrivals, strict=True)]
