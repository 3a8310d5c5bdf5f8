"""The one request that the routes for embeddings and scores are translated into, and its result."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

from ledgerserve.frontend.lora.choice import LoraPath


class TokenIds(NamedTuple):
    """They are taken as they are, so they hold any special tokens."""

    ids: Sequence[int]
    types: Sequence[int] | None = None


Input = str | tuple[str, str] | TokenIds  # A pair is what a cross-encoder reads: the query, and then the document.


@dataclass(frozen=True, kw_only=True)
class PoolRequest:
    inputs: Sequence[Input]
    dimensions: int | None = None
    truncate: int | None = None  # To so many tokens, or with -1 to the model's limit. Otherwise long input is refused.
    document_tokens: int | None = None  # Cuts each pair's second text to so many, and then the pair to the limit.
    truncation_side: Literal["left", "right"] = "right"
    prompt_name: str | None = None  # Of the model's prompts, the one to put before each text. Otherwise its default.
    rids: Sequence[str] | None = None  # One for each input.
    priority: int | None = None
    dp_rank: int | None = None
    cache_salt: str | None = None
    model: str | None = None  # These two choose adapters.
    lora_path: LoraPath = None
    # The dialect's names for the fields above, where they differ. Errors use them.
    names: Mapping[str, str] = field(default_factory=dict)

    def name(self, field: str) -> str:
        return self.names.get(field, field)


class PoolResult(msgspec.Struct, gc=False):
    """Of one input."""

    rid: str
    prompt_tokens: int
    cached_tokens: int = 0
    packed: bytes = b""  # As float32: the embedding, or a classifier's output for each label, before any activation.

    @property
    def values(self) -> list[float]:
        return array("f", self.packed).tolist()
