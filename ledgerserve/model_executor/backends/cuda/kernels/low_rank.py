"""What adapters add to a product. A program takes a tile of rows with one adapter, as `adapter_tiles` lists them.

The grids depend only on the number of rows, so one graph serves any mix of adapters. Other rows are never written.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ledgerserve.model_executor.backends.cuda.kernels.linear import tile_inputs
from ledgerserve.model_executor.backends.cuda.tables import ADAPTER_TILE
from ledgerserve.model_executor.backends.low_rank import BLOCK, LowRank

_SPLIT_INPUTS = 1024  # A few tiles would leave most of a GPU idle, so programs share the inputs too.
_TILE_OUTPUTS = 256


def add_to_product(out: Tensor, x: Tensor, low_ranks: Sequence[LowRank], tiles: Tensor) -> None:
    for own in low_ranks:
        (_, most, width), splits = own.a.shape, triton.cdiv(own.inputs, _SPLIT_INPUTS)
        shrunk = x.new_empty(len(x), splits, most, dtype=torch.float32)
        _shrink[_tile_count(tiles), splits](
            shrunk, x, own.a, own.ranks, tiles, own.a.stride(0), own.inputs, width, most, _SPLIT_INPUTS,
            tile_inputs(x), ADAPTER_TILE, BLOCK,
        )  # fmt: skip
        _add(out, shrunk, own, tiles, 1.0)


def add_to_embeddings(out: Tensor, tokens: Tensor, sampled: Tensor, scale: float, own: LowRank, tiles: Tensor) -> None:
    """The tokens are as `rows.embed` takes them."""
    _, most, width = own.a.shape
    shrunk = out.new_empty(len(out), 1, most, dtype=torch.float32)
    _look_up[(_tile_count(tiles),)](
        shrunk, tokens, sampled, own.a, own.ranks, tiles, own.a.stride(0), width, most, ADAPTER_TILE, BLOCK
    )
    _add(out, shrunk, own, tiles, scale)


def _add(out: Tensor, shrunk: Tensor, own: LowRank, tiles: Tensor, scale: float) -> None:
    _, splits, most = shrunk.shape
    _expand[_tile_count(tiles), triton.cdiv(own.outputs, _TILE_OUTPUTS)](
        out, shrunk, own.b, own.ranks, own.scales, tiles, float(scale), out.shape[1], own.first, own.outputs,
        own.b.stride(0), splits, most, _TILE_OUTPUTS, ADAPTER_TILE, BLOCK,
    )  # fmt: skip


def _tile_count(tiles: Tensor) -> int:
    return len(tiles) // (1 + ADAPTER_TILE)


@triton.jit
def _own_tile(
    tiles: tl.tensor, ranks: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's slot and rank, its rows as a column, and which of those exist."""
    tile = tiles + tl.program_id(0) * (1 + ROWS)
    slot, rows = tl.load(tile).to(tl.int64), tl.load(tile + 1 + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    return slot, tl.load(ranks + slot, slot >= 0, 0), rows, rows >= 0


@triton.jit
def _shrink(
    shrunk: tl.tensor, x: tl.tensor, a: tl.tensor, ranks: tl.tensor, tiles: tl.tensor, STRIDE: tl.constexpr,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, MOST: tl.constexpr, SPLIT: tl.constexpr, DEPTH: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    slot, rank, rows, real = _own_tile(tiles, ranks, ROWS)
    split, done = tl.program_id(1), 0
    while done < rank:
        own, total = done + tl.arange(0, BLOCK)[None, :], tl.zeros((ROWS, BLOCK), tl.float32)
        for first in range(0, min(SPLIT, INPUTS), DEPTH):
            inputs = split * SPLIT + first + tl.arange(0, DEPTH)
            values = tl.load(x + rows * INPUTS + inputs[None, :], real & (inputs[None, :] < INPUTS), 0.0)
            factors = tl.load(a + slot * STRIDE + own * WIDTH + inputs[:, None], inputs[:, None] < INPUTS, 0.0)
            total = tl.dot(values, factors, total, input_precision="ieee")
        tl.store(shrunk + (rows * tl.num_programs(1) + split) * MOST + own, total, real)
        done += BLOCK


@triton.jit
def _look_up(
    shrunk: tl.tensor, tokens: tl.tensor, sampled: tl.tensor, a: tl.tensor, ranks: tl.tensor, tiles: tl.tensor,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, MOST: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    slot, rank, rows, real = _own_tile(tiles, ranks, ROWS)
    token, done = tl.load(tokens + rows, real, 0), 0
    token = tl.where(token < 0, tl.load(sampled + (-1 - token), token < 0, 0), token)
    while done < rank:
        own = done + tl.arange(0, BLOCK)[None, :]
        tl.store(shrunk + rows * MOST + own, tl.load(a + slot * STRIDE + own * WIDTH + token).to(tl.float32), real)
        done += BLOCK


@triton.jit
def _expand(
    out: tl.tensor, shrunk: tl.tensor, b: tl.tensor, ranks: tl.tensor, scales: tl.tensor, tiles: tl.tensor,
    factor: tl.tensor, WIDTH: tl.constexpr, FIRST: tl.constexpr, OUTPUTS: tl.constexpr, STRIDE: tl.constexpr,
    SPLITS: tl.constexpr, MOST: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Adds to OUTPUTS of the result's WIDTH columns, from FIRST on."""
    slot, rank, rows, real = _own_tile(tiles, ranks, ROWS)
    outputs, scale = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.load(scales + slot, rank > 0, 0.0)
    columns = b + slot * STRIDE + outputs // BLOCK * rank * BLOCK + outputs % BLOCK
    total, done = tl.zeros((ROWS, COLUMNS), tl.float32), 0
    while done < rank:
        own, values = done + tl.arange(0, BLOCK), tl.zeros((ROWS, BLOCK), tl.float32)
        for split in range(SPLITS):
            values += tl.load(shrunk + (rows * SPLITS + split) * MOST + own[None, :], real & (own[None, :] < rank), 0.0)
        factors = tl.load(columns + own[:, None] * BLOCK, (own[:, None] < rank) & (outputs < OUTPUTS), 0.0)
        total = tl.dot((values * (scale * factor)).to(factors.dtype), factors, total, input_precision="ieee")
        done += BLOCK
    where, inside = out + rows * WIDTH + FIRST + outputs, real & (outputs < tl.where(rank > 0, OUTPUTS, 0))
    tl.store(where, tl.load(where, inside, 0.0).to(tl.float32) + total, inside)
