"""A batch as the kernels read it: a few tables of int32, which reach the device in one copy.

Page 0 and state slot 0 of the pools are scratch, for padding. The scheduler's ids are stored one further on.
"""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from ledgerserve.model_executor.backends.low_rank import BASE
from ledgerserve.model_executor.backends.ops import Batch, Ints
from ledgerserve.protocol.groups import FULL, Window

T = TypeVar("T")
ADAPTER_TILE = 16


class Tables(NamedTuple, Generic[T]):
    tokens: T
    token_rows: T
    positions: T
    places: T  # Three for each token, if the model's rotary embeddings have axes.
    cells: T  # Where a token's KV goes: page * page_size + entry.
    outputs: T
    firsts: T  # Each row's first token, and then the number of tokens.
    states: T  # By row, as is
    kept: T
    tile_rows: T  # Attention cuts each row into tiles.
    tile_tokens: T  # A tile's first token.
    last_page_sizes: T  # By row: from 1 to the page size.
    page_firsts: T  # Where each row's pages begin, and then the number of pages. Those before a window are left out.
    page_origins: T  # Where each row's page 0 would be.
    token_adapters: T  # Both from `adapter_tiles`.
    output_adapters: T
    pages: T  # Last, because it alone changes size between two batches of one graph.


class DeviceBatch(NamedTuple):
    host: Tables[Ints]
    tables: Tables[Tensor]
    decodes: int  # The rows before this one have one token each.
    fed: Tensor | None
    fixed: bool  # Whether a graph may hold its addresses.
    group: int = FULL  # Whose pages the tables name.
    others: tuple["DeviceBatch", ...] = ()  # The first group's has the same batch for each later group.
    # These are `Batch`'s, and never in a graph.
    indices: Tensor | None = None
    angles: Tensor | None = None
    span_firsts: Tensor | None = None  # As `firsts` is for rows.
    last_seen: Tensor | None = None

    def of_group(self, group: int) -> "DeviceBatch":
        return self.others[group - 1] if group else self


class Paging(NamedTuple):
    """How one cache group's tables are made."""

    group: int
    page_size: int
    tile_tokens: int
    window: Window | None
    has_axes: bool = False
    adapter_slots: int = 0


def look_up(batch: Batch, paging: Paging, padding: int = 0) -> Tables[Ints]:
    """`padding` adds rows that each hold token 0 at position 0, on the scratch page and in the scratch state."""

    def padded(values: Ints, filler: int, more: int = padding) -> Ints:
        return np.concatenate([values, np.full(more, filler, np.int32)]) if more else values

    group, page_size, tile_tokens, window, has_axes, adapter_slots = paging
    skipped = np.zeros_like(batch.starts)
    if window:
        skipped[:] = [window.oldest(start) // page_size for start in batch.starts.tolist()]
    page_counts = -(-(batch.starts + batch.counts) // page_size) - skipped
    page_rows, page_places = _spread(page_counts)
    if window:
        page_places += skipped[page_rows]
    pages = padded(batch.page_table[group][batch.slots[page_rows], page_places] + 1, 0)
    starts, counts = padded(batch.starts, 0), padded(batch.counts, 1)
    firsts, page_firsts = firsts_of(counts), firsts_of(padded(page_counts, 1))
    page_origins = page_firsts[:-1] - padded(skipped, 0)
    token_rows, token_places = _spread(counts)
    positions = starts[token_rows] + token_places
    places = positions.repeat(3 * has_axes)
    if has_axes and batch.places is not None:
        places[: batch.places.size] = batch.places.ravel()
    tile_rows, tile_places = _spread(-(-counts // tile_tokens))
    # Even where they are not given, so that the places of the tables depend only on the numbers of rows and tokens.
    states = np.zeros_like(counts) if batch.states is None else padded(batch.states + 1, 0)
    kept = counts if batch.kept is None else padded(batch.kept, 1)
    adapters = (np.full_like(counts, BASE) if batch.adapters is None else padded(batch.adapters, BASE))[token_rows]
    return Tables(
        tokens=padded(batch.tokens, 0),
        token_rows=token_rows,
        positions=positions,
        places=places,
        cells=pages[page_origins[token_rows] + positions // page_size] * page_size + positions % page_size,
        outputs=batch.outputs,
        firsts=firsts,
        states=states,
        kept=kept,
        tile_rows=tile_rows,
        tile_tokens=firsts[tile_rows] + tile_places * tile_tokens,
        last_page_sizes=(starts + counts - 1) % page_size + 1,
        page_firsts=page_firsts,
        page_origins=page_origins,
        token_adapters=adapter_tiles(adapters, adapter_slots),
        output_adapters=adapter_tiles(adapters[batch.outputs], adapter_slots),
        pages=pages,
    )


def adapter_tiles(adapters: Ints, slots: int) -> Ints:
    """Each tile is a slot, and then up to ADAPTER_TILE of the rows that have it. The rest of the table is -1.

    There is room for any batch of so many rows.
    """
    if not slots:
        return adapters[:0]
    tiles = np.full((min(len(adapters), len(adapters) // ADAPTER_TILE + slots), 1 + ADAPTER_TILE), -1, np.int32)
    rows = np.argsort(adapters, kind="stable")[np.count_nonzero(adapters == BASE) :]
    counts = np.bincount(adapters[rows], minlength=slots).astype(np.int32)
    own, places = _spread(counts)
    in_tiles = firsts_of(-(-counts // ADAPTER_TILE))[own] + places // ADAPTER_TILE
    tiles[in_tiles, 0], tiles[in_tiles, 1 + places % ADAPTER_TILE] = own, rows
    return tiles.ravel()


def pack(tables: Tables[Ints]) -> tuple[Ints, list[int]]:
    """One array, and where each table begins. Triton would compile again for a table that was not 16-byte aligned."""
    *offsets, size = np.cumsum([0, *(-(-len(table) // 4) * 4 for table in tables)]).tolist()
    packed = np.zeros(size, np.int32)
    for offset, table in zip(offsets, tables, strict=True):
        packed[offset : offset + len(table)] = table
    return packed, offsets


def unpack(packed: Tensor, offsets: list[int], host: Tables[Ints]) -> Tables[Tensor]:
    """`pages` runs to the end of `packed`."""
    views = [packed[offset : offset + len(table)] for offset, table in zip(offsets[:-1], host[:-1], strict=True)]
    return Tables._make([*views, packed[offsets[-1] :]])


def scratch_batch(counts: list[int], page_size: int, groups: int) -> Batch:
    """Rows of these sizes that touch only scratch memory. Every token is an output."""
    sizes, tokens = np.array(counts, np.int32), sum(counts)
    zeros, table = np.zeros_like(sizes), np.full((groups, 1, max(counts) // page_size + 1), -1, np.int32)
    return Batch(np.zeros(tokens, np.int32), zeros, zeros, sizes, np.arange(tokens, dtype=np.int32), table)


def firsts_of(counts: Ints) -> Ints:
    firsts = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(counts, out=firsts[1:])
    return firsts


def _spread(counts: Ints) -> tuple[Ints, Ints]:
    """For each of the items that the rows hold between them: its row, and its place in that row."""
    rows = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return rows, np.arange(len(rows), dtype=np.int32) - firsts_of(counts)[:-1].repeat(counts)
