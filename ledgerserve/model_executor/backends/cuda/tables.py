"""A batch as the kernels read it: a few tables of int32, which reach the device in one copy.

Page 0 and state slot 0 of the pools are scratch, for padding. The scheduler's ids are stored one further on.
A batch begins with its short rows, which are decodes and verifications. Other kernels take the rest.
"""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from ledgerserve.model_executor.backends.low_rank import BASE
from ledgerserve.model_executor.backends.ops import Batch, Ints
from ledgerserve.protocol.groups import FULL, Window

T = TypeVar("T")
ADAPTER_TILE = 16
MOST_SPLITS, LEAST_SPLIT_KEYS = 32, 128


class Tables(NamedTuple, Generic[T]):
    # The sizes of the first TOKEN_TABLES follow from the numbers of tokens and outputs.
    tokens: T
    positions: T
    places: T  # Three for each token, if the model's rotary embeddings have axes.
    cells: T  # Where a token's KV goes: page * page_size + entry.
    outputs: T
    token_adapters: T  # Both from `adapter_tiles`.
    output_adapters: T
    # Those of the others, but for `pages`, follow from the number of tokens if there are as many rows, all short.
    token_rows: T
    firsts: T  # Each row's first token, and then the number of tokens.
    states: T  # By row, as is
    kept: T
    chunks: T  # The first token and the end of each run that the chunked scan takes.
    tile_firsts: T  # As `firsts`, for the tiles that attention cuts the rows into. The last tile is empty.
    splits: T  # A tile of a short row, and which split of its keys, for each program.
    token_splits: T  # Where the partial results of each token of the short rows begin, and then their number.
    last_page_sizes: T  # By row: from 1 to the page size.
    page_firsts: T  # Where each row's pages begin, and then the number of pages. Those before a window are left out.
    page_origins: T  # Where each row's page 0 would be.
    pages: T


TOKEN_TABLES = Tables._fields.index("token_rows")


class Paging(NamedTuple):
    """How one cache group's tables are made."""

    group: int
    page_size: int
    window: Window | None
    short_row: int  # The most tokens of one.
    tile_tokens: int
    short_tile_tokens: int
    splits: int  # How many would fill the device. With 0, short rows are tiled as the others are, and never split.
    scan_chunk: int = 0
    has_axes: bool = False
    adapter_slots: int = 0


class DeviceBatch(NamedTuple):
    host: Tables[Ints]
    tables: Tables[Tensor]
    paging: Paging
    short_rows: int
    whole: bool  # Whether it is for a graph that holds attention, and so the addresses of all its tables.
    fed: Tensor | None
    others: tuple["DeviceBatch", ...] = ()  # The first group's has the same batch for each later group.
    # These are `Batch`'s, and never in a graph.
    indices: Tensor | None = None
    angles: Tensor | None = None
    span_firsts: Tensor | None = None  # As `firsts` is for rows.
    last_seen: Tensor | None = None

    @property
    def short_tokens(self) -> int:
        return int(self.host.firsts[self.short_rows])

    @property
    def unsplit_tiles(self) -> range:
        """Those that `splits` does not name."""
        first = int(np.searchsorted(self.host.tile_firsts, self.short_tokens)) if self.paging.splits else 0
        return range(0 if self.whole and self.paging.splits else len(self.host.tile_firsts) - 2)[first:]

    def of_group(self, group: int) -> "DeviceBatch":
        return self if group == FULL else self.others[group - 1]


def look_up(batch: Batch, paging: Paging, padding: Sequence[int] = (), *, whole: bool) -> tuple[Tables[Ints], int]:
    """Also gives the number of short rows. `padding` adds rows of so many tokens, even none, on scratch memory."""
    page_size, added = paging.page_size, np.array(padding, np.int32)

    def padded(values: Ints, filler: int, more: int = len(added)) -> Ints:
        return np.concatenate([values, np.full(more, filler, np.int32)]) if more else values

    skipped = np.zeros_like(batch.starts)
    if paging.window:
        skipped[:] = [paging.window.oldest(start) // page_size for start in batch.starts.tolist()]
    starts, counts, skipped = padded(batch.starts, 0), np.concatenate([batch.counts, added]), padded(skipped, 0)
    page_counts = -(-(starts + counts) // page_size) - skipped
    page_rows, page_places = _spread(page_counts[: len(batch.slots)])
    if paging.window:
        page_places += skipped[page_rows]
    firsts, page_firsts = firsts_of(counts), firsts_of(page_counts)
    pages = batch.page_table[paging.group][batch.slots[page_rows], page_places] + 1
    pages, page_origins = padded(pages, 0, page_firsts[-1] - len(pages)), page_firsts[:-1] - skipped
    token_rows, token_places = _spread(counts)
    positions = starts[token_rows] + token_places
    places = positions.repeat(3 * paging.has_axes)
    if paging.has_axes and batch.places is not None:
        places[: batch.places.size] = batch.places.ravel()
    # Even where they are not given, so that the places of the tables depend only on the numbers of rows and tokens.
    states = np.zeros_like(counts) if batch.states is None else padded(batch.states + 1, 0)
    kept = counts if batch.kept is None else np.concatenate([batch.kept, added])
    adapters = (np.full_like(counts, BASE) if batch.adapters is None else padded(batch.adapters, BASE))[token_rows]
    short = int(np.append(counts > paging.short_row, True).argmax())
    tile_firsts, splits, token_splits = _tiles(firsts, page_counts * page_size, short, paging, whole=whole)
    tables = Tables(
        tokens=padded(batch.tokens, 0, int(added.sum())),
        positions=positions,
        places=places,
        cells=pages[page_origins[token_rows] + positions // page_size] * page_size + positions % page_size,
        outputs=batch.outputs,
        token_adapters=adapter_tiles(adapters, paging.adapter_slots),
        output_adapters=adapter_tiles(adapters[batch.outputs], paging.adapter_slots),
        token_rows=token_rows,
        firsts=firsts,
        states=states,
        kept=kept,
        chunks=_chunks(firsts[short:], kept[short:], paging.scan_chunk),
        tile_firsts=tile_firsts,
        splits=splits,
        token_splits=token_splits,
        last_page_sizes=(starts + counts - 1) % page_size + 1,
        page_firsts=page_firsts,
        page_origins=page_origins,
        pages=pages,
    )
    return tables, short


def _tiles(firsts: Ints, keys: Ints, short: int, paging: Paging, *, whole: bool) -> tuple[Ints, Ints, Ints]:
    """A tile is split by its share of all keys, so that a long sequence among short ones does not hold up the step."""
    sizes, tokens = np.full(len(keys), paging.tile_tokens, np.int32), int(firsts[-1])
    sizes[:short] = paging.short_tile_tokens
    rows, places = _spread(-(-np.diff(firsts) // sizes))
    tile_firsts = np.full((tokens if whole else len(rows)) + 2, tokens, np.int32)
    tile_firsts[: len(rows)] = firsts[rows] + places * sizes[rows]
    if not (paging.splits and short):
        return tile_firsts, rows[:0], rows[:0]
    keys = keys[rows[rows < short]].astype(np.int64)
    fair = np.minimum(keys * paging.splits // keys.sum(), keys // LEAST_SPLIT_KEYS)
    counts = fair.clip(1, MOST_SPLITS).astype(np.int32)
    splits = np.full((tokens + paging.splits if whole else counts.sum(), 2), len(tile_firsts) - 2, np.int32)
    splits[: counts.sum()] = np.stack(_spread(counts), axis=1)
    return tile_firsts, splits.ravel(), firsts_of(counts.repeat(np.diff(tile_firsts[: len(counts) + 1])))


def _chunks(firsts: Ints, kept: Ints, size: int) -> Ints:
    """A run ends where a state is kept."""
    if not size or not len(kept):
        return kept[:0]
    bounds = np.append(np.stack([firsts[:-1], firsts[:-1] + kept], axis=1).ravel(), firsts[-1])
    parts, places = _spread(-(-np.diff(bounds) // size))
    starts = bounds[parts] + places * size
    return np.stack([starts, np.minimum(starts + size, bounds[parts + 1])], axis=1).ravel()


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


def pack(tables: Sequence[Ints]) -> tuple[Ints, list[slice]]:
    """One array, and each table's place. Triton would compile again for a table that was not 16-byte aligned."""
    *offsets, size = np.cumsum([0, *(-(-len(table) // 4) * 4 for table in tables)]).tolist()
    packed = np.zeros(size, np.int32)
    places = [slice(offset, offset + len(table)) for offset, table in zip(offsets, tables, strict=True)]
    for place, table in zip(places, tables, strict=True):
        packed[place] = table
    return packed, places


def firsts_of(counts: Ints) -> Ints:
    firsts = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(counts, out=firsts[1:])
    return firsts


def _spread(counts: Ints) -> tuple[Ints, Ints]:
    """For each of the items that the rows hold between them: its row, and its place in that row."""
    rows = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return rows, np.arange(len(rows), dtype=np.int32) - firsts_of(counts)[:-1].repeat(counts)
