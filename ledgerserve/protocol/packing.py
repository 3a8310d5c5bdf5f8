"""Sends once what neighbouring sequences share, such as the choices of a prompt, and has the receiver keep one copy."""

import copy
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

import msgspec

from ledgerserve.protocol.inputs import Image
from ledgerserve.protocol.sampling import Sampling

_LARGE_FIELDS = ("logit_bias", "stop_token_ids", "grammar", "token_ids_logprob")
_DEFAULTS = Sampling()


class Packed(msgspec.Struct, array_like=True, gc=False):
    tokens: bytes | None  # As int32. None repeats those of the sequence before, with its images,
    repeated: list[str]  # as do these fields of its sampling.


class Packable(Protocol):
    tokens: Sequence[int]
    images: tuple[Image, ...]
    sampling: Sampling
    packed: Packed | None


S = TypeVar("S", bound=Packable)


def pack(sequences: Iterable[S]) -> Iterator[S]:
    """Copies to send. The receiver must `unpack` them in the same order."""
    before = None
    for sequence in sequences:
        tokens, sampling, sent = sequence.tokens, sequence.sampling, copy.copy(sequence)
        same_images = before is not None and sequence.images == before.images
        same_tokens = before is not None and same_images and (tokens is before.tokens or tokens == before.tokens)
        earlier = before.sampling if before else _DEFAULTS
        repeated = [
            name for name in _LARGE_FIELDS if (own := getattr(sampling, name)) and own == getattr(earlier, name)
        ]
        sent.tokens, sent.sampling = (), _with_fields(sampling, repeated, _DEFAULTS)
        sent.images = () if same_tokens else sequence.images
        sent.packed = Packed(None if same_tokens else array("i", tokens).tobytes(), repeated)
        yield sent
        before = sequence


def unpack(sequences: Iterable[Packable]) -> None:
    tokens, earlier = array("i"), _DEFAULTS
    images: tuple[Image, ...] = ()
    for sequence in sequences:
        if (packed := sequence.packed) is not None:
            if packed.tokens is not None:
                tokens, images = array("i", packed.tokens), sequence.images
            earlier = _with_fields(sequence.sampling, packed.repeated, earlier)
            sequence.tokens, sequence.images, sequence.sampling, sequence.packed = tokens, images, earlier, None


def _with_fields(sampling: Sampling, names: list[str], source: Sampling) -> Sampling:
    return msgspec.structs.replace(sampling, **{name: getattr(source, name) for name in names})
