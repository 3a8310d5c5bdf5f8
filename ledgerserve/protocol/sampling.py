"""How one sequence is sampled or pooled, and what is reported about each token."""

from array import array
from collections.abc import Mapping

import msgspec


class Sampling(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Validated by the front end: every number is finite and in range, every id is in the vocabulary."""

    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0
    min_p: float = 0.0
    # Noise is a function of (seed, choice, position, token id), and of nothing else.
    seed: int = 0  # Unsigned, 64 bits.
    choice: int = 0
    frequency_penalty: float = 0.0  # This and the presence penalty count output tokens only.
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0  # Counts the prompt too.
    logit_bias: bytes = b""  # From `pack_biases`.
    stop_token_ids: frozenset[int] = frozenset()  # The model's end tokens are among them, unless ignored.
    min_new_tokens: int = 0  # Stop tokens are masked until this many are out.
    grammar: str | None = None  # In llguidance's form. Once it is complete, only stop tokens are allowed.
    logprobs: bool = False  # For output tokens.
    experts_from: int | None = None  # The experts of the tokens from this position on are reported.
    top_logprobs: int = 0  # Alternatives at each scored position, of the prompt too.
    token_ids_logprob: tuple[int, ...] = ()  # Ids to score at each scored position, of the prompt too.


class Pool(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Asks for one vector, made of the hidden states of a prompt. The model says how."""

    first: int = 0  # The first position whose hidden state is needed, and so the most that the cache may give.
    whole: bool = False  # For an encoder: the prompt is one row of one step, and no cache has a part in it.
    types: bytes = b""  # The type of each token, unless all are 0.
    dimensions: int | None = None  # The result is cut to these.


def pack_biases(biases: Mapping[int, float]) -> bytes:
    """The token ids as int32, and then their biases as float32: a tenth of the dictionary's size."""
    return array("i", biases).tobytes() + array("f", biases.values()).tobytes()


class ExpertChoices(msgspec.Struct, array_like=True, gc=False):
    """The experts of some tokens. They replace any that came earlier for these positions, such as a proposal's."""

    first: int
    tokens: int
    ids: bytes  # As int32 [tokens, layers, experts per token].


class Logprobs(msgspec.Struct, array_like=True, gc=False):
    """One position under the model's own distribution, unless it is output and --logprobs-after-temperature is on.

    The lists stay packed until they are written out, because as objects they take fifteen times the memory.
    """

    logprob: float
    top_ids: bytes = b""  # As int32,
    top_logprobs: bytes = b""  # and these two as float32.
    listed_logprobs: bytes = b""

    @property
    def top(self) -> list[tuple[int, float]]:
        """(token id, logprob), likeliest first; the lower id wins a tie."""
        return list(zip(array("i", self.top_ids), array("f", self.top_logprobs), strict=True))

    @property
    def of_token_ids(self) -> list[float]:
        """In the order of `Sampling.token_ids_logprob`."""
        return array("f", self.listed_logprobs).tolist()

    @property
    def count(self) -> int:
        return 1 + (len(self.top_logprobs) + len(self.listed_logprobs)) // 4
