"""What copies carry. A record is one page, or one recurrent state, of one rank: its blocks, one after the other."""

import asyncio
import hashlib
from array import array
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from ledgerserve.protocol.errors import LedgerserveError

Records = NDArray[np.uint8]  # [count, width]
Identity = dict[str, str]  # By setting: all that must be equal for one server's KV to mean the same to another.
KV_DTYPE, PAGE_SIZE = "kv_cache_dtype (--kv-cache-dtype)", "page_size (--page-size)"


class CopyError(LedgerserveError):
    """A copy that failed for a reason outside this process."""


class BootstrapError(CopyError):
    """A hand-off that failed before the two sides had agreed on it."""


class Block(msgspec.Struct, frozen=True, array_like=True):
    """Some neighbouring heads of one tensor. Names and head numbers are those of the whole model."""

    name: str
    first_head: int
    heads: int
    head_bytes: int


class Share(msgspec.Struct, frozen=True):
    """What one rank's records hold."""

    page: tuple[Block, ...] = ()
    state: tuple[Block, ...] = ()


class Span(NamedTuple):
    """Bytes that go from one rank's record to another's."""

    source: int
    target: int
    size: int


class Pool(Protocol):
    """A rank's pages, or its states."""

    width: int
    at_once: int  # How many records should be moved at a time.

    def buffer(self, count: int) -> Records: ...

    async def read(self, ids: Sequence[int]) -> Records: ...

    async def write(self, ids: Sequence[int], records: Records) -> None: ...


def width_of(blocks: Sequence[Block]) -> int:
    return sum(block.heads * block.head_bytes for block in blocks)


def slices(count: int, at_once: int) -> list[slice]:
    return [slice(first, min(first + at_once, count)) for first in range(0, count, at_once)]


def resplit(senders: Sequence[Sequence[Block]], wanted: Sequence[Block]) -> list[list[Span]]:
    """For each sender, its part in a record of `wanted`. A head that several hold comes from the first."""
    places: dict[tuple[str, int, int], tuple[int, int]] = {}
    for sender, blocks in enumerate(senders):
        for head, offset in _heads(blocks):
            places.setdefault(head, (sender, offset))
    parts: list[list[Span]] = [[] for _ in senders]
    for head, target in _heads(wanted):
        name, number, size = head
        if head not in places:
            raise CopyError(f"The two sides lay out KV differently: prefill lacks head {number} of {name}.")
        sender, source = places[head]
        spans = parts[sender]
        if spans and (last := spans[-1]).source + last.size == source and last.target + last.size == target:
            spans[-1] = last._replace(size=last.size + size)
        else:
            spans.append(Span(source, target, size))
    return parts


def _heads(blocks: Sequence[Block]) -> list[tuple[tuple[str, int, int], int]]:
    found, offset = [], 0
    for block in blocks:
        for head in range(block.first_head, block.first_head + block.heads):
            found.append(((block.name, head, block.head_bytes), offset))
            offset += block.head_bytes
    return found


def prefix_keys(root: bytes, salt: str, tokens: Sequence[int], page_size: int) -> list[bytes]:
    """The key at index d stands for the first d pages."""
    keys = [hashlib.sha256(root + salt.encode(errors="surrogatepass")).digest()]
    packed, size = array("i", tokens).tobytes(), 4 * page_size
    for end in range(size, len(packed) + 1, size):
        keys.append(hashlib.sha256(keys[-1] + packed[end - size : end]).digest())
    return keys


def difference(first: Identity, second: Identity, first_side: str, second_side: str) -> str | None:
    """Names the first setting on which they disagree."""
    for name in first | second:
        if first.get(name) != second.get(name):
            return f"{name} is {first.get(name)} on {first_side} and {second.get(name)} on {second_side}"
    return None


@asynccontextmanager
async def deadline(seconds: float, message: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise CopyError(message) from None
