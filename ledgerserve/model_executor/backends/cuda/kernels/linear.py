"""A matrix product that sums in one order. cuBLAS picks its order by the number of rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_OUTPUTS = 64
_TILE_ROWS = 64


def tile_inputs(x: Tensor) -> int:
    return 128 // x.element_size()


@triton.jit
def product(
    x_rows: tl.tensor, real: tl.tensor, weight: tl.tensor, outputs: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`x_rows` is a column of pointers, and `outputs` a row of indices into the weight, [OUTPUTS, INPUTS]."""
    total = tl.zeros((x_rows.shape[0], outputs.shape[1]), tl.float32)
    weight_rows = weight + outputs.to(tl.int64) * INPUTS
    for first in range(0, INPUTS, DEPTH):
        inputs = first + tl.arange(0, DEPTH)
        a = tl.load(x_rows + inputs[None, :], real & (inputs[None, :] < INPUTS), 0.0)
        b = tl.load(weight_rows + inputs[:, None], (outputs < OUTPUTS) & (inputs[:, None] < INPUTS), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The result takes the place of the residual."""
    count, (outputs, inputs) = len(x), weight.shape
    out = x.new_empty(count, outputs, dtype=dtype) if residual is None else residual
    grid = (triton.cdiv(count, _TILE_ROWS), triton.cdiv(outputs, TILE_OUTPUTS))
    sizes = outputs, inputs, _TILE_ROWS, TILE_OUTPUTS, tile_inputs(x)
    _linear[grid](out, x, weight, bias, count, residual is not None, *sizes, num_stages=4)
    return out


@triton.jit(do_not_specialize=["count"])
def _linear(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, count: tl.tensor, ADD: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    outputs = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = product(x + rows * INPUTS, rows < count, weight, outputs, OUTPUTS, INPUTS, DEPTH)
    where, inside = out + rows * OUTPUTS + outputs, (rows < count) & (outputs < OUTPUTS)
    if bias is not None:
        total += tl.load(bias + outputs, outputs < OUTPUTS, 0.0).to(tl.float32)
    if ADD:
        total += tl.load(where, inside, 0.0).to(tl.float32)
    tl.store(where, total, inside)
