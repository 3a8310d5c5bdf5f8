"""A matrix product that sums in one order. cuBLAS picks its order by the number of rows, and takes only floats."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ledgerserve.model_executor.backends.cuda.kernels.weights import load_weights
from ledgerserve.model_executor.backends.cuda.packing import Matrix


class Tile(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int


PLAIN_TILE = Tile(64, 64, 4, 4)
LARGE_TILE = Tile(128, 128, 8, 3)  # Each byte that it loads does twice the work.
LARGE_TILE_ROWS = 512  # The fewest that fill a device with such.
_NARROW_TILE = Tile(16, 32, 4, 4)  # A few rows are bound by memory, so every processor must have weights to read.


def _sized_tile(x: Tensor) -> Tile:
    if len(x) <= _NARROW_TILE.rows:
        return _NARROW_TILE
    return LARGE_TILE if len(x) >= LARGE_TILE_ROWS and x.element_size() == 2 else PLAIN_TILE


def tile_inputs(x: Tensor) -> int:
    return 128 // x.element_size()


@triton.jit
def product(
    x_rows: tl.tensor, real: tl.tensor, weight: tl.tensor, groups: tl.tensor, outputs: tl.tensor, exist: tl.tensor,
    LAYOUT: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`x_rows` is a column of pointers, and `outputs` a row of int64 indices into the weight, of which some `exist`."""
    total = tl.zeros((x_rows.shape[0], outputs.shape[1]), tl.float32)
    for first in range(0, LAYOUT.inputs, DEPTH):
        inputs = first + tl.arange(0, DEPTH)[None, :]
        a = tl.load(x_rows + inputs, real & (inputs < LAYOUT.inputs), 0.0)
        b = load_weights(weight, groups, outputs, exist, first, LAYOUT, DEPTH, a.dtype)
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


def linear(x: Tensor, matrix: Matrix, residual: Tensor | None, dtype: torch.dtype, *, sized_tiles: bool) -> Tensor:
    """The result takes the place of the residual."""
    count, width, first = len(x), sum(len(weight.rows) for weight in matrix.weights), 0
    out = x.new_empty(count, width, dtype=dtype) if residual is None else residual
    tile = _sized_tile(x) if sized_tiles else PLAIN_TILE
    for weight in matrix.weights:
        outputs = len(weight.rows)
        _linear[triton.cdiv(count, tile.rows), triton.cdiv(outputs, tile.outputs)](
            out, x, weight.rows, weight.groups, matrix.bias, count, residual is not None, width, first, outputs,
            weight.layout, tile.rows, tile.outputs, tile_inputs(x), num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        first += outputs
    return out


@triton.jit(do_not_specialize=["count"])
def _linear(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, groups: tl.tensor, bias: tl.tensor, count: tl.tensor,
    ADD: tl.constexpr, WIDTH: tl.constexpr, FIRST: tl.constexpr, OUTPUTS: tl.constexpr, LAYOUT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Fills OUTPUTS of the result's WIDTH columns, from FIRST on."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    outputs = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real, exist, columns = rows < count, outputs < OUTPUTS, FIRST + outputs
    total = product(x + rows * LAYOUT.inputs, real, weight, groups, outputs, exist, LAYOUT, DEPTH)
    where, inside = out + rows * WIDTH + columns, real & exist
    if bias is not None:
        total += tl.load(bias + columns, exist, 0.0).to(tl.float32)
    if ADD:
        total += tl.load(where, inside, 0.0).to(tl.float32)
    tl.store(where, total, inside)


def head_products(x: Tensor, stack: Matrix) -> Tensor:
    """Multiplies each head of [tokens, heads, inputs], whose rows may have strides, by its own weight."""
    (count, heads, _), weight = x.shape, stack.weight
    outputs, tile = len(weight.rows) // heads, PLAIN_TILE
    out = x.new_empty(count, heads, outputs)
    _head_products[triton.cdiv(count, tile.rows), triton.cdiv(outputs, tile.outputs), heads](
        out, x, weight.rows, weight.groups, count, x.stride(0), x.stride(1), outputs, weight.layout, tile.rows,
        tile.outputs, tile_inputs(x),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _head_products(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, groups: tl.tensor, count: tl.tensor,
    ROW_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, OUTPUTS: tl.constexpr, LAYOUT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    rows, head = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(2)
    own = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real, exist, outputs = rows < count, own < OUTPUTS, head * OUTPUTS + own
    total = product(x + rows * ROW_STRIDE + head * HEAD_STRIDE, real, weight, groups, outputs, exist, LAYOUT, DEPTH)
    tl.store(out + rows * (tl.num_programs(2) * OUTPUTS) + outputs, total, real & exist)
