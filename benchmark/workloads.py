"""The workloads: streamed, greedy completions of exact lengths, on prompts of random one-token words or of prose."""

from dataclasses import dataclass, replace
from itertools import islice
from pydoc_data.topics import topics

import numpy as np

from ledgerserve.bench.tokenizer import BenchTokenizer


@dataclass(frozen=True)
class Workload:
    name: str
    concurrency: int
    requests: int
    own_tokens: int
    output_tokens: int
    shared_tokens: int = 0
    groups: int = 1
    counts_prompt: bool = False
    drafted: bool = False  # With the small model as a draft, and on prose: random words would have it repeat itself.

    @property
    def prompt_tokens(self) -> int:
        return self.shared_tokens + self.own_tokens

    @property
    def counted_tokens(self) -> int:
        """What the rate is a rate of."""
        return self.requests * (self.output_tokens + self.counts_prompt * self.prompt_tokens)

    def prompts(self, tokenizer: BenchTokenizer, seed: int) -> list[str]:
        """Another seed or workload gives other words, so nothing measured before is in a cache. Groups interleave."""
        rng = np.random.default_rng([seed, *self.name.encode()])
        if self.drafted:
            return _passages(tokenizer, rng, self.requests, self.own_tokens)
        prefixes = [tokenizer.random_words(rng, self.shared_tokens) for _ in range(self.groups)]
        own_tokens = self.own_tokens - tokenizer.added_to_prompts
        return [
            tokenizer.decode(prefixes[index % self.groups] + tokenizer.random_words(rng, own_tokens))
            for index in range(self.requests)
        ]

    def one_wave(self) -> "Workload":
        """Only as many requests as run at once."""
        return replace(self, requests=self.concurrency)

    def describe(self) -> str:
        shared = f"{self.shared_tokens} shared in {self.groups} groups + " if self.shared_tokens else ""
        lengths = f"{shared}{self.own_tokens} tokens in, {self.output_tokens} out"
        return f"{self.requests} request{'s' * (self.requests > 1)}, {self.concurrency} at once, {lengths}"


def _passages(tokenizer: BenchTokenizer, rng: np.random.Generator, count: int, tokens: int) -> list[str]:
    """The beginnings of paragraphs of Python's language reference."""
    paragraphs = {" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n")}
    long = sorted(text for text in paragraphs if text[:1].isupper() and len(text) > 8 * tokens)
    cut = (tokenizer.decode(tokenizer.encode(long[at])[:tokens]) for at in rng.permutation(len(long)))
    return list(islice((text for text in cut if len(tokenizer.encode(text, special=True)) == tokens), count))


WARM_UP = Workload("warm-up", concurrency=2, requests=2, own_tokens=16, output_tokens=3)

_SINGLE = Workload("single", concurrency=1, requests=4, own_tokens=128, output_tokens=128)
_BATCH = Workload("batch", concurrency=16, requests=32, own_tokens=128, output_tokens=64)
_PREFILL = Workload("prefill", concurrency=2, requests=4, own_tokens=2048, output_tokens=8, counts_prompt=True)
_SHARED = Workload("shared-prefix", 8, requests=32, own_tokens=32, output_tokens=32, shared_tokens=1024, groups=4)
WORKLOADS = {workload.name: workload for workload in (_SINGLE, _BATCH, _PREFILL, _SHARED)}

# Shorter, for choosing a peer's settings.
TRIAL_WORKLOADS = {
    "single": _SINGLE.one_wave(),
    "batch": _BATCH.one_wave(),
    "prefill": replace(_PREFILL, concurrency=1, requests=1),
    "shared-prefix": replace(_SHARED, requests=16, shared_tokens=512, own_tokens=16, output_tokens=24),
}

# A token of the larger model costs 13 times as much, so it gets one wave, with a quarter of the lengths.
_SHORT = {
    one.name: replace(one.one_wave(), own_tokens=one.own_tokens // 4, output_tokens=one.output_tokens // 4)
    for one in (_SINGLE, _BATCH, _PREFILL)
}
DRAFTED = Workload("drafted", concurrency=1, requests=4, own_tokens=32, output_tokens=48, drafted=True)
WORKLOADS_BY_MODEL = {"135M": WORKLOADS, "1.7B": _SHORT | {DRAFTED.name: DRAFTED}}
