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
from ledgerserve.model_executor.backends.cuda.kernels.splits import launch_over_tiles, own_tile
from ledgerserve.model_executor.backends.cuda.tables import DeviceBatch
from ledgerserve.model_executor.backends.ops import Attention

_LOG2_E = tl.constexpr(math.log2(math.e))  # Scores are in powers of 2.


class Tiling(NamedTuple):
    columns: int
    block: int  # Of keys.
    short_lanes: int
    lanes: int


@cache
def tiling(group: int, head_dim: int, dtype: torch.dtype) -> Tiling:
    """`group` query heads share a KV head."""
    columns, short_lanes = (max(triton.next_power_of_2(size), 16) for size in (head_dim, group))
    # 16 KiB each of queries, keys and values, with those that are fetched ahead, fit the shared memory of every card.
    block = min(max(2**14 // (columns * dtype.itemsize), 16), 64)
    return Tiling(columns, block, short_lanes, max(block, short_lanes))


def attend(out: Tensor, queries: Tensor, pool: Tensor, step: DeviceBatch, layer: Attention) -> None:
    tables, (page_size, kv_heads, head_dim) = step.tables, pool.shape[2:]
    sizes = tiling(layer.heads // kv_heads, head_dim, queries.dtype)

    def launch(results: Tensor, weights: Tensor | None, programs: range) -> None:
        _attend[len(programs), kv_heads](
            results, weights, queries, pool, tables.tile_firsts, tables.splits, tables.token_splits, tables.token_rows,
            tables.positions, step.last_seen, tables.page_origins, tables.pages, programs.start,
            layer.window or 2**31 - 1, layer.first_position, layer.scale * _LOG2_E.value, layer.sinks,
            layer.cap * _LOG2_E.value or None, layer.chunk, kv_heads, layer.heads // kv_heads, head_dim, page_size,
            sizes.lanes if weights is None else sizes.short_lanes, sizes.block, sizes.columns,
        )  # fmt: skip

    launch_over_tiles(out, step, launch)


@triton.jit(do_not_specialize=["first_program", "window", "first_position"])
def _attend(
    out: tl.tensor, weights: tl.tensor, queries: tl.tensor, pool: tl.tensor, tile_firsts: tl.tensor, splits: tl.tensor,
    token_splits: tl.tensor, token_rows: tl.tensor, positions: tl.tensor, last_seen: tl.tensor,
    page_origins: tl.tensor, pages: tl.tensor, first_program: tl.tensor, window: tl.tensor, first_position: tl.tensor,
    scale: tl.tensor, sinks: tl.tensor, cap: tl.tensor, CHUNK: tl.constexpr, KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """With `weights`, it takes one split of the keys."""
    first_token, tokens, split = own_tile(tile_firsts, splits, first_program, weights is not None)
    if tokens == 0:
        return
    kv_head, start = tl.program_id(1), tl.load(positions + first_token)
    table = pages + tl.load(page_origins + tl.load(token_rows + first_token))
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
    begin, stop = oldest // BLOCK * BLOCK, end
    if weights is not None:
        first_split = tl.load(token_splits + first_token)
        count = tl.load(token_splits + first_token + 1) - first_split
        share = tl.cdiv(tl.cdiv(tl.maximum(end - begin, 0), BLOCK), count) * BLOCK
        begin += split * share
        stop = tl.minimum(begin + share, end)
        head = ((first_split + lane // GROUP * count + split).to(tl.int64) * KV_HEADS + kv_head) * GROUP + lane % GROUP
    # Finite, so that a lane that has seen nothing yet gets no NaN from the difference of two infinities.
    largest = tl.full((LANES,), -1e30, tl.float32)
    total, mixed = tl.zeros((LANES,), tl.float32), tl.zeros((LANES, COLUMNS), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + kv_head * GROUP + lane % GROUP) * _LOG2_E
        largest = tl.where(split == 0, tl.maximum(largest, sink), largest)
        total = tl.where(split == 0, 1.0, total)
    for first in range(begin, stop, BLOCK):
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

    total = tl.where(total == 0, 1.0, total)
    if weights is not None:
        tl.store(weights + head, largest + tl.log2(total), real)
    tl.store(out + head[:, None] * DIM + column, mixed / total[:, None], real[:, None] & (column < DIM))
