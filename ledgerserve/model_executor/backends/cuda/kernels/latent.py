"""Latent attention. Lanes hold some heads of some tokens of one row, which all read the same stored rows.

As in `attention`, keys are taken in fixed blocks, so without splitting, prefill and decode give a token the same bits.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ledgerserve.model_executor.backends.cuda.kernels.kv import load_kv, to_fp8
from ledgerserve.model_executor.backends.cuda.kernels.linear import head_products
from ledgerserve.model_executor.backends.cuda.kernels.splits import launch_over_tiles, own_tile
from ledgerserve.model_executor.backends.cuda.packing import Matrix
from ledgerserve.model_executor.backends.cuda.tables import DeviceBatch, Tables
from ledgerserve.model_executor.backends.ops import Latent, Rotary


def lanes_of(rank: int, dtype: torch.dtype) -> int:
    """Also the keys in a block. 32 KiB each of queries and keys fit the shared memory of every card."""
    return min(max(2**15 // (columns_of(rank) * dtype.itemsize), 16), 64)


def columns_of(size: int) -> int:
    return max(int(triton.next_power_of_2(size)), 16)


def turn(
    heads: Tensor, tables: Tables[Tensor], rotary: Rotary | None, pool: Tensor | None = None,
    norm: Tensor | None = None, bias: Tensor | None = None, eps: float = 0.0,
) -> Tensor:  # fmt: skip
    """Norms and rotates [tokens, heads, size], into `pool` if it is given. With `bias`, the norm is a layer norm."""
    count, each, size = heads.shape
    out, columns = heads.new_empty(heads.shape) if pool is None else pool, columns_of(size)
    frequencies, tile = rotary.inverse_frequencies if rotary else None, min(max(1024 // columns, 1), 32)
    _turn[(triton.cdiv(count * each, tile),)](
        out, heads, tables.positions, None if pool is None else tables.cells, frequencies, norm, bias, count * each,
        float(rotary.scale) if rotary else 1.0, eps, heads.stride(0), heads.stride(1), each, size,
        0 if frequencies is None else len(frequencies), tile, columns,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _turn(
    out: tl.tensor, heads: tl.tensor, positions: tl.tensor, cells: tl.tensor, frequencies: tl.tensor, norm: tl.tensor,
    bias: tl.tensor, count: tl.tensor, scale: tl.tensor, eps: tl.tensor,
    TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr,
    TILE: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    head, column = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, COLUMNS)[None, :]
    real, token, exists = head < count, head // HEADS, column < DIM
    partner = tl.where(column < PAIRS, column + PAIRS, tl.where(column < 2 * PAIRS, column - PAIRS, column))
    source, inside = heads + token * TOKEN_STRIDE + head % HEADS * HEAD_STRIDE, real & exists
    own = tl.load(source + column, inside, 0.0).to(tl.float32)
    other = tl.load(source + partner, inside, 0.0).to(tl.float32)
    if bias is not None:
        mean = tl.sum(own, 1)[:, None] / DIM
        own, other = tl.where(exists, own - mean, 0.0), other - mean
    if norm is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1)[:, None] / DIM + eps)
        own = own * factor * tl.load(norm + column, exists, 0.0)
        other = other * factor * tl.load(norm + partner, exists, 0.0)
    if bias is not None:
        own, other = own + tl.load(bias + column, exists, 0.0), other + tl.load(bias + partner, exists, 0.0)
    if frequencies is not None:
        frequency = tl.load(frequencies + tl.minimum(column, partner), column < 2 * PAIRS, 0.0)
        angle = tl.load(positions + token, real, 0).to(tl.float32) * frequency
        cos = tl.where(column < 2 * PAIRS, tl.cos(angle) * scale, 1.0)
        own = own * cos + other * (tl.sin(angle) * tl.where(column < PAIRS, -scale, scale))
    if cells is not None:
        head = tl.load(cells + token, real, 0).to(tl.int64)
    if out.dtype.element_ty == tl.uint8:
        own = to_fp8(own)
    tl.store(out + head * DIM + column, own, inside)


def absorb_and_store(
    queries: Tensor, keys: Tensor, pools: list[Tensor], tables: Tables[Tensor], layer: Latent[Matrix]
) -> tuple[Tensor, Tensor]:
    """`pools` hold the vectors and the keys that turn. Gives each query's part for either."""
    rank, dim = (pool.shape[4] for pool in pools)
    turn(keys[:, None, :rank], tables, None, pools[0], layer.norm, eps=layer.norm_eps)
    turn(keys[:, None, rank:], tables, layer.rotary, pools[1])
    queries = torch.unflatten(queries, 1, (layer.heads, -1))
    return head_products(queries[:, :, :-dim], layer.absorb), turn(queries[:, :, -dim:], tables, layer.rotary)


def attend(
    out: Tensor, absorbed: Tensor, turned: Tensor, chosen: Tensor | None, pools: list[Tensor], step: DeviceBatch,
    layer: Latent[Matrix],
) -> None:  # fmt: skip
    """With `chosen`, each token has a tile of its own."""
    tables, scaling, (rank, dim) = step.tables, layer.query_scaling, (pool.shape[4] for pool in pools)
    block, in_tile = lanes_of(rank, absorbed.dtype), step.paging.tile_tokens * layer.heads
    lanes = min(block, columns_of(in_tile))

    def launch(results: Tensor, weights: Tensor | None, programs: range) -> None:
        _attend_latent[len(programs), triton.cdiv(in_tile, lanes)](
            results, weights, absorbed, turned, *pools, chosen, tables.tile_firsts, tables.splits, tables.token_splits,
            tables.token_rows, tables.positions, tables.page_origins, tables.pages, programs.start,
            layer.first_position, layer.scale * math.log2(math.e),
            *((scaling.strength, scaling.period, scaling.offset) if scaling else (0.0, 0, 0)),
            0 if chosen is None else chosen.shape[1], layer.heads, rank, dim, pools[0].shape[2], lanes, block,
            columns_of(rank), columns_of(dim), num_warps=8 if lanes * rank > 2**13 else 4, num_stages=2,
        )  # fmt: skip

    launch_over_tiles(out, step, launch)


@triton.jit(do_not_specialize=["first_program", "oldest"])
def _attend_latent(
    out: tl.tensor, weights: tl.tensor, absorbed: tl.tensor, turned: tl.tensor, vectors: tl.tensor, keys: tl.tensor,
    chosen: tl.tensor, tile_firsts: tl.tensor, splits: tl.tensor, token_splits: tl.tensor, token_rows: tl.tensor,
    positions: tl.tensor, page_origins: tl.tensor, pages: tl.tensor, first_program: tl.tensor, oldest: tl.tensor,
    scale: tl.tensor, STRENGTH: tl.constexpr, PERIOD: tl.constexpr, OFFSET: tl.constexpr, BUDGET: tl.constexpr,
    HEADS: tl.constexpr, RANK: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, LANES: tl.constexpr,
    BLOCK: tl.constexpr, RANK_COLUMNS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """With `weights`, it takes one split of the keys."""
    first_token, tokens, split = own_tile(tile_firsts, splits, first_program, weights is not None)
    if tokens == 0:
        return
    start, table = tl.load(positions + first_token), pages + tl.load(page_origins + tl.load(token_rows + first_token))
    lane = tl.program_id(1) * LANES + tl.arange(0, LANES)
    wide, narrow = tl.arange(0, RANK_COLUMNS)[None, :], tl.arange(0, COLUMNS)[None, :]
    real, position, head = lane // HEADS < tokens, start + lane // HEADS, first_token.to(tl.int64) * HEADS + lane
    q = tl.load(absorbed + head[:, None] * RANK + wide, real[:, None] & (wide < RANK), 0.0)
    r = tl.load(turned + head[:, None] * DIM + narrow, real[:, None] & (narrow < DIM), 0.0)
    scales = tl.full((LANES,), 1.0, tl.float32) * scale
    if PERIOD:
        scales *= 1 + STRENGTH * tl.log(1 + ((position + OFFSET) // PERIOD).to(tl.float32))

    # Keys are counted from the oldest, or among the chosen.
    end = tl.maximum(start + tokens - oldest, 0)
    if chosen is not None:
        end = tl.minimum(end, BUDGET)
    begin, stop = 0, end
    if weights is not None:
        first_split = tl.load(token_splits + first_token)
        count = tl.load(token_splits + first_token + 1) - first_split
        share = tl.cdiv(tl.cdiv(end, BLOCK), count) * BLOCK
        begin, stop = split * share, tl.minimum((split + 1) * share, end)
        head = (first_split + lane // HEADS * count + split).to(tl.int64) * HEADS + lane % HEADS
    # Finite, so that a lane that has seen nothing yet gets no NaN from the difference of two infinities.
    largest = tl.full((LANES,), -1e30, tl.float32)
    total, mixed = tl.zeros((LANES,), tl.float32), tl.zeros((LANES, RANK_COLUMNS), tl.float32)
    for first in range(begin, stop, BLOCK):
        index = first + tl.arange(0, BLOCK)
        written, key = index < end, oldest + index
        if chosen is not None:
            key = tl.load(chosen + first_token.to(tl.int64) * BUDGET + index, written, 0)
        cell = (tl.load(table + key // PAGE, written, 0).to(tl.int64) * PAGE + key % PAGE)[:, None]
        c = load_kv(vectors + cell * RANK + wide, written[:, None] & (wide < RANK), q.dtype)
        k = load_kv(keys + cell * DIM + narrow, written[:, None] & (narrow < DIM), q.dtype)
        scores = tl.dot(q, tl.trans(c), tl.dot(r, tl.trans(k), input_precision="ieee"), input_precision="ieee")
        seen = written[None, :] & (key[None, :] <= position[:, None])
        scores = tl.where(seen, scores * scales[:, None], float("-inf"))
        raised = tl.maximum(largest, tl.max(scores, 1))
        fade, p = tl.exp2(largest - raised), tl.exp2(scores - raised[:, None])
        total = total * fade + tl.sum(p, 1)
        mixed = tl.dot(p.to(q.dtype), c, mixed * fade[:, None], input_precision="ieee")
        largest = raised

    total = tl.where(total == 0, 1.0, total)
    if weights is not None:
        tl.store(weights + head, largest + tl.log2(total), real)
    tl.store(out + head[:, None] * RANK + wide, mixed / total[:, None], real[:, None] & (wide < RANK))
