"""Paged attention. A tile is some tokens of one row times the query heads that share a KV head.

Keys are taken in blocks that start at fixed positions, and a block that a token cannot see leaves its sums exactly as
they were. So with one tile shape and no splitting, prefill and decode give a token the same bits.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ledgerserve.model_executor.backends.cuda.kernels.kv import load_kv
from ledgerserve.model_executor.backends.cuda.kernels.rows import capped
from ledgerserve.model_executor.backends.cuda.tables import DeviceBatch
from ledgerserve.model_executor.backends.ops import Attention

MOST_SPLITS = 16
_LOG2_E = tl.constexpr(math.log2(math.e))  # Scores are in powers of 2.


class Tiling(NamedTuple):
    columns: int
    block: int  # Of keys.
    decode_lanes: int
    lanes: int
    tokens: int  # The most that fit in a tile.


@cache
def tiling(heads: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> Tiling:
    group, columns = heads // kv_heads, max(triton.next_power_of_2(head_dim), 16)
    # 16 KiB each of queries, keys and values fit the shared memory of every card.
    block = min(max(2**14 // (columns * dtype.itemsize), 16), 64)
    decode_lanes = max(triton.next_power_of_2(group), 16)
    return Tiling(columns, block, decode_lanes, max(block, decode_lanes), max(block, decode_lanes) // group)


class TritonAttention:
    def __init__(self, tile_tokens: list[int], processors: int, *, deterministic: bool) -> None:
        """`tile_tokens` says, for each cache group, how its tables cut the rows."""
        self._tile_tokens, self._processors, self._deterministic = tile_tokens, processors, deterministic

    def attend(self, queries: Tensor, pool: Tensor, step: DeviceBatch, layer: Attention) -> Tensor:
        out, tiles = torch.empty_like(queries), len(step.tables.tile_rows)
        decodes = 0 if self._deterministic else step.decodes
        sizes = tiling(layer.heads, pool.shape[3], pool.shape[4], queries.dtype)
        if decodes:
            self._decode(out, queries, pool, step, layer, sizes._replace(lanes=sizes.decode_lanes))
        if tiles > decodes:
            self._launch(out, None, queries, pool, step, layer, range(decodes, tiles), sizes, 1)
        return out

    def _decode(
        self, out: Tensor, queries: Tensor, pool: Tensor, step: DeviceBatch, layer: Attention, sizes: Tiling
    ) -> None:
        """A few long sequences would leave most of the device idle, so each is split among several programs."""
        rows, (kv_heads, head_dim) = step.decodes, pool.shape[3:]
        # Rounded up, so that padding a batch does not change how it is split.
        splits = min(2 * self._processors // (triton.next_power_of_2(rows) * kv_heads), MOST_SPLITS)
        if splits < 2:
            self._launch(out, None, queries, pool, step, layer, range(rows), sizes, 1)
            return
        parts = queries.new_empty(rows, layer.heads, splits, head_dim, dtype=torch.float32)
        weights = parts.new_empty(rows, layer.heads, splits)
        self._launch(parts, weights, queries, pool, step, layer, range(rows), sizes, splits)
        merge(out, parts, weights)

    def _launch(
        self, out: Tensor, weights: Tensor | None, queries: Tensor, pool: Tensor, step: DeviceBatch, layer: Attention,
        tiles: range, sizes: Tiling, splits: int,
    ) -> None:  # fmt: skip
        tables, (page_size, kv_heads, head_dim) = step.tables, pool.shape[2:]
        _attend[len(tiles), kv_heads, splits](
            out, weights, queries, pool, tables.tile_rows, tables.tile_tokens, tables.firsts, tables.positions,
            step.last_seen, tables.page_origins, tables.pages, tiles.start, layer.window or 2**31 - 1,
            layer.first_position, layer.scale * _LOG2_E.value, layer.sinks, layer.cap * _LOG2_E.value or None,
            layer.chunk, kv_heads, layer.heads // kv_heads, head_dim, page_size,
            self._tile_tokens[step.group], sizes.lanes, sizes.block, sizes.columns,
        )  # fmt: skip


@triton.jit(do_not_specialize=["first_tile", "window", "first_position"])
def _attend(
    out: tl.tensor, weights: tl.tensor, queries: tl.tensor, pool: tl.tensor, tile_rows: tl.tensor,
    tile_tokens: tl.tensor, firsts: tl.tensor, positions: tl.tensor, last_seen: tl.tensor, page_origins: tl.tensor,
    pages: tl.tensor, first_tile: tl.tensor, window: tl.tensor, first_position: tl.tensor, scale: tl.tensor,
    sinks: tl.tensor, cap: tl.tensor, CHUNK: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, PAGE: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """With `weights`, it takes one split of the keys, and also gives the log2 of that split's share of the softmax."""
    tile, kv_head = first_tile + tl.program_id(0), tl.program_id(1)
    split, splits = tl.program_id(2), tl.num_programs(2)
    row, first_token = tl.load(tile_rows + tile), tl.load(tile_tokens + tile)
    tokens = tl.minimum(tl.load(firsts + row + 1) - first_token, TILE)
    start, table = tl.load(positions + first_token), pages + tl.load(page_origins + row)
    lane, column = tl.arange(0, LANES), tl.arange(0, COLUMNS)[None, :]
    real, position = lane // GROUP < tokens, (start + lane // GROUP)[:, None]
    head = ((first_token + lane // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + lane % GROUP
    q = tl.load(queries + head[:, None] * DIM + column, real[:, None] & (column < DIM), 0.0)

    oldest, end = tl.maximum(start - window + 1, first_position), start + tokens
    last = position
    if last_seen is not None:
        last = tl.load(last_seen + first_token + lane // GROUP, real, 0)[:, None]
        end = tl.load(last_seen + first_token + tokens - 1) + 1
    if CHUNK:
        oldest = tl.maximum(oldest, start - start % CHUNK)
        window = tl.minimum(window, position % CHUNK + 1)
    share = tl.maximum(tl.cdiv(end, BLOCK) - oldest // BLOCK + splits - 1, 0) // splits
    first = (oldest // BLOCK + split * share) * BLOCK
    stop = tl.minimum(first + share * BLOCK, end)
    # Finite, so that a lane that has seen nothing yet gets no NaN from the difference of two infinities.
    largest = tl.full((LANES,), -1e30, tl.float32)
    total, mixed = tl.zeros((LANES,), tl.float32), tl.zeros((LANES, COLUMNS), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + kv_head * GROUP + lane % GROUP) * _LOG2_E
        largest = tl.where(split == 0, tl.maximum(largest, sink), largest)
        total = tl.where(split == 0, 1.0, total)
    while first < stop:
        key = first + tl.arange(0, BLOCK)
        written = (key >= oldest) & (key < end)
        page = tl.load(table + key // PAGE, written, 0).to(tl.int64)
        cells = pool + ((page * (2 * PAGE) + key % PAGE) * KV_HEADS + kv_head)[:, None] * DIM + column
        inside = written[:, None] & (column < DIM)
        k = load_kv(cells, inside, q.dtype)
        v = load_kv(cells + PAGE * KV_HEADS * DIM, inside, q.dtype)
        age = position - key[None, :]
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if cap is not None:
            scores = capped(scores, cap)
        scores = tl.where(written[None, :] & (key[None, :] <= last) & (age < window), scores, float("-inf"))
        raised = tl.maximum(largest, tl.max(scores, 1))
        fade, p = tl.exp2(largest - raised), tl.exp2(scores - raised[:, None])
        total = total * fade + tl.sum(p, 1)
        mixed = tl.dot(p.to(q.dtype), v, mixed * fade[:, None], input_precision="ieee")
        largest = raised
        first += BLOCK

    total = tl.where(total == 0, 1.0, total)
    if weights is not None:
        head = head * splits + split
        tl.store(weights + head, largest + tl.log2(total), real)
    tl.store(out + head[:, None] * DIM + column, mixed / total[:, None], real[:, None] & (column < DIM))


def merge(out: Tensor, parts: Tensor, weights: Tensor) -> None:
    """`parts` is [rows, heads, splits, size]."""
    rows, heads, splits, size = parts.shape
    _merge[(rows * heads,)](out, parts, weights, splits, size, triton.next_power_of_2(size), MOST_SPLITS)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    out: tl.tensor, parts: tl.tensor, weights: tl.tensor, splits: tl.tensor,
    DIM: tl.constexpr, COLUMNS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    head, split, column = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, COLUMNS)
    weight = tl.load(weights + head * splits + split, split < splits, float("-inf"))
    weight = tl.exp2(weight - tl.max(weight, 0))
    inside = (split < splits)[:, None] & (column < DIM)[None, :]
    part = tl.load(parts + (head * splits + split)[:, None] * DIM + column[None, :], inside, 0.0)
    tl.store(out + head * DIM + column, tl.sum(part * weight[:, None], 0) / tl.sum(weight, 0), column < DIM)
