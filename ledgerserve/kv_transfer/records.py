"""What copies carry. A record is one rank's page of a cache group, or its state: blocks, one after the other."""

import asyncio
import hashlib
from array import array
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from typing import Annotated, Any, Literal, NamedTuple, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from ledgerserve.protocol.errors import LedgerserveError
from ledgerserve.protocol.groups import FULL, STATE, WINDOW
from ledgerserve.protocol.inputs import Inputs

Records = NDArray[np.uint8]  # [count, width]
Identity = dict[str, str]  # By setting: all that must be equal for one server's KV to mean the same to another.
KV_DTYPE, PAGE_SIZE = "kv_cache_dtype (--kv-cache-dtype)", "page_size (--page-size)"


class CopyError(LedgerserveError):
    """A copy that failed for a reason outside this process."""


class BootstrapError(CopyError):
    """A KV transfer that failed before the two sides had agreed on it."""


class Block(msgspec.Struct, frozen=True, array_like=True):
    """Some neighbouring heads of one tensor. Names and head numbers are those of the whole model."""

    name: str
    # A peer states these. Within the bounds, every offset that is computed from them fits a message.
    first_head: Annotated[int, msgspec.Meta(ge=0, le=2**14)]
    heads: Annotated[int, msgspec.Meta(ge=0, le=2**14)]
    head_bytes: Annotated[int, msgspec.Meta(ge=0, le=2**28)]


class KvLayout(msgspec.Struct, frozen=True):
    """What one rank's records hold."""

    page: tuple[Block, ...] = ()  # Of both groups that have pages.
    state: tuple[Block, ...] = ()
    windowed: frozenset[str] = frozenset()  # The names of the window group's blocks.

    def of(self, group: int) -> tuple[Block, ...]:
        if group == STATE:
            return self.state
        return tuple(block for block in self.page if (block.name in self.windowed) == (group == WINDOW))


class Span(NamedTuple):
    """Bytes that go from one rank's record to another's."""

    source: int
    target: int
    size: int


class Staging(NamedTuple):
    """Memory that a pool gathers into and scatters from, and that a network card can read."""

    kind: Literal["DRAM", "VRAM"]
    device: int
    address: int
    bytes: Any  # A flat array or tensor. A part of it, in the shape of records, serves as `Records`.


class Pool(Protocol):
    """A rank's records of one cache group."""

    width: int
    at_once: int  # How many records should be moved at a time.

    def buffer(self, count: int) -> Records: ...

    def reserve(self, count: int) -> Records:
        """For records that stay. Raises MemoryError."""

    def staging(self, size: int, *, on_device: bool) -> Staging | None:
        """None if the pool is on no device. Raises MemoryError."""

    async def gather(self, ids: Sequence[int], records: Records, rows: Sequence[int]) -> None: ...

    async def scatter(self, ids: Sequence[int], records: Records, rows: Sequence[int]) -> None: ...

    async def read(self, ids: Sequence[int]) -> Records: ...

    async def write(self, ids: Sequence[int], records: Records) -> None: ...


def width_of(blocks: Sequence[Block]) -> int:
    return sum(block.heads * block.head_bytes for block in blocks)


def slices(count: int, at_once: int) -> list[slice]:
    return [slice(first, min(first + at_once, count)) for first in range(0, count, at_once)]


def spans_by_group(layout: KvLayout) -> dict[int, list[Span]]:
    """From each group's record into a page of all layers. By position, since a rank may hold a head twice."""
    spans: dict[int, list[Span]] = {FULL: [], WINDOW: []}
    for block, target in _with_offsets(layout.page):
        own = spans[WINDOW if block.name in layout.windowed else FULL]
        _extend(own, Span(own[-1].source + own[-1].size if own else 0, target, width_of([block])))
    return spans


def resplit(senders: Sequence[Sequence[Block]], wanted: Sequence[Block]) -> list[list[Span]]:
    """For each sender, in the order of their heads, its part in a record of `wanted`. Replicas give nothing."""
    held: dict[tuple[str, int], list[tuple[int, Block, int]]] = {}
    for sender, blocks in enumerate(senders):  # Their counts are a peer's, so nothing is done for each of their heads.
        for block, offset in _with_offsets(blocks):
            held.setdefault((block.name, block.head_bytes), []).append((sender, block, offset))
    parts: list[list[Span]] = [[] for _ in senders]
    for block, target in _with_offsets(wanted):
        head, end, size = block.first_head, block.first_head + block.heads, block.head_bytes
        for sender, theirs, offset in held.get((block.name, size), []):
            if theirs.first_head <= head < (stop := min(theirs.first_head + theirs.heads, end)):
                source = offset + (head - theirs.first_head) * size
                _extend(parts[sender], Span(source, target + (head - block.first_head) * size, (stop - head) * size))
                head = stop
        if head < end:
            raise CopyError(f"The two sides lay out KV differently: prefill lacks head {head} of {block.name}.")
    return parts


def _with_offsets(blocks: Sequence[Block]) -> Iterator[tuple[Block, int]]:
    offset = 0
    for block in blocks:
        yield block, offset
        offset += block.heads * block.head_bytes


def _extend(spans: list[Span], span: Span) -> None:
    if spans and (last := spans[-1]).source + last.size == span.source and last.target + last.size == span.target:
        spans[-1] = last._replace(size=last.size + span.size)
    else:
        spans.append(span)


def prefix_keys(root: bytes, inputs: Inputs, page_size: int) -> list[bytes]:
    """The key at index d stands for the first d pages."""
    keys = [hashlib.sha256(root + inputs.salt.encode(errors="surrogatepass")).digest()]
    packed, size, extras = array("i", inputs.tokens).tobytes(), 4 * page_size, inputs.extra_keys(page_size)
    for page, end in enumerate(range(size, len(packed) + 1, size)):
        keys.append(hashlib.sha256(keys[-1] + packed[end - size : end] + extras.get(page, b"")).digest())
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
