"""The one request that every dialect is translated into, and the one output that each is translated from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from ledgerserve.frontend.images.marks import ImageSource
from ledgerserve.frontend.lora.choice import LoraPath
from ledgerserve.protocol.copies import KvTransfer
from ledgerserve.protocol.errors import LedgerserveError
from ledgerserve.protocol.messages import Acceptance
from ledgerserve.protocol.sampling import Logprobs


@dataclass(frozen=True)
class Bootstrap:
    """What a router adds for a prefill/decode pair. A list covers all the prompts, or sequences, of the request."""

    host: str | list[str | None] | None = None
    port: int | list[int | None] | None = None
    room: int | list[int] | None = None
    prefill_rank: int | None = None


@dataclass(kw_only=True, slots=True)
class Generation:
    """One prompt and how to continue it. None means "not given".

    Numbers arrive within the ranges of `limits`. What depends on the model is checked by `Frontend.generate`.
    Whoever made it fills it in, and from then on it is only read: copying so many fields at each step would be slow.
    """

    prompt: str | Sequence[int]
    images: Sequence[ImageSource] = ()
    add_special_tokens: bool = True  # False for a rendered chat, whose template writes them.
    n: int = 1
    max_tokens: int | None = None
    default_max_tokens: int | None = None  # Lowered to what fits. With neither, output runs to what fits.
    lowers_max_tokens: bool = False  # To what fits, where it would otherwise be refused.
    min_tokens: int | None = None

    use_model_defaults: bool = False  # Chat takes unset sampling fields from --sampling-defaults.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[str, float] | None = None
    seed: int | None = None
    grammar: str | None = None  # In llguidance's form, already validated.

    stop: str | Sequence[str] | None = None
    stop_regex: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    shown_token_ids: frozenset[int] = frozenset()  # Special tokens that a parser needs to see in the text.

    logprobs: bool = False
    top_logprobs: int = 0
    token_ids_logprob: Sequence[int] = ()
    score_from: int | None = None  # Prompt tokens from this position on are scored too.
    experts_from: int | None = None  # The experts of the tokens from this position on are reported.

    stream_interval: int | None = None  # The fewest tokens in a streamed delta, but for the last.
    rid: str | None = None  # What /abort_request knows it by. The prompts of one request may share one.
    priority: int | None = None
    dp_rank: int | None = None  # Otherwise --load-balance-method chooses.
    cache_salt: str | None = None
    model: str | None = None  # These two choose adapters, and are alike in all the prompts of a request.
    lora_path: LoraPath = None
    bootstrap: Bootstrap = Bootstrap()
    kv_transfers: tuple[KvTransfer, ...] = ()  # One for each choice, or none. Made from `bootstrap`.
    # The dialect's names for the fields above, where they differ. Errors use them.
    names: Mapping[str, str] = field(default_factory=dict)

    def name(self, field: str) -> str:
        return self.names.get(field, field)


class Score(msgspec.Struct, gc=False):
    """One token's logprobs, all finite."""

    token_id: int
    raw: bytes  # The token's bytes, which may be part of a character. Empty for a special token left out of the text.
    logprobs: Logprobs | None = None  # None for a prompt's first token, which nothing predicts.

    @property
    def logprob(self) -> float | None:
        return self.logprobs.logprob if self.logprobs else None

    @property
    def top(self) -> list[tuple[int, float]]:
        return self.logprobs.top if self.logprobs else []

    @property
    def of_token_ids(self) -> list[float]:
        return self.logprobs.of_token_ids if self.logprobs else []


class Finish(msgspec.Struct, gc=False):
    reason: Literal["stop", "length", "abort"]
    matched: int | str | None = None  # The stop token, string or pattern.
    retractions: int = 0
    message: str = ""  # Why it was aborted.
    acceptance: Acceptance = Acceptance()


class Delta(msgspec.Struct, gc=False):
    """What one choice has gained since its last delta. Joined, the deltas do not depend on how they were cut."""

    index: int  # Choices are numbered through the request: each prompt's n in turn.
    text: str  # Whole characters that can no longer become part of a stop. It may lag behind the tokens.
    token_ids: list[int]
    scores: list[Score]  # One for each of `token_ids`, if asked for.
    prompt_scores: list[Score]  # From `score_from` on, all in the choice's first delta.
    completion_tokens: int  # So far.
    cached_tokens: int
    finish: Finish | None  # In the choice's last delta.
    dp_rank: int = 0

    def logprob_count(self) -> int:
        """How many logprobs a dialect has to write out, at most."""
        scores = self.scores or self.prompt_scores
        each = scores[-1].logprobs.count if scores and scores[-1].logprobs else 1
        return (len(self.scores) + len(self.prompt_scores)) * each


class Usage(msgspec.Struct, gc=False):
    """A prompt counts once, whatever its n."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class GenerationError(LedgerserveError):
    """An accepted request that could not be finished."""

    def __init__(self, message: str, status: int = 500) -> None:
        super().__init__(message)
        self.status = status
