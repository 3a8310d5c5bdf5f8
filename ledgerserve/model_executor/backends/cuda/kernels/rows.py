"""Kernels that treat each row by itself."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ledgerserve.architectures.layers import Activation
from ledgerserve.model_executor.backends.cuda.kernels.weights import LEAST_DEPTH, load_weights
from ledgerserve.model_executor.backends.cuda.packing import StoredWeight


def tile(width: int, most: int = 2**30) -> tuple[int, int]:
    """The rows and columns that one program takes. Narrow rows go several at a time."""
    columns = min(triton.next_power_of_2(width), most)
    return min(max(2048 // columns, 1), 32), columns


@triton.jit
def own_rows(count: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows as a column, and which of them exist."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return rows, rows < count


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    return tl.where(x < 0, small, 1.0) / (1 + small)


@triton.jit
def capped(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """limit * tanh(x / limit)."""
    return limit * (2 * sigmoid(x * (2 / limit)) - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """The ratio undoes the rounding of the sum. libdevice has this function, but the interpreter has not."""
    rounded = 1 + x
    gained = rounded - 1
    return tl.where(gained == 0, x, tl.log(rounded) * (x / tl.where(gained == 0, 1.0, gained)))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 20, x, log1p(tl.exp(tl.minimum(x, 20.0))))


def embed(table: StoredWeight, tokens: Tensor, sampled: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """A negative token t stands for `sampled[~t]`."""
    count, width = len(tokens), table.layout.inputs
    out, (rows, columns) = tokens.new_empty(count, width, dtype=dtype), tile(max(width, LEAST_DEPTH), 1024)
    grid = (triton.cdiv(count, rows), triton.cdiv(width, columns))
    _embed[grid](out, table.rows, table.groups, tokens, sampled, count, float(scale), table.layout, rows, columns)
    return out


@triton.jit(do_not_specialize=["count"])
def _embed(
    out: tl.tensor, table: tl.tensor, groups: tl.tensor, tokens: tl.tensor, sampled: tl.tensor, count: tl.tensor,
    scale: tl.tensor, LAYOUT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, real = own_rows(count, ROWS)
    token = tl.load(tokens + rows, real, 0)
    token = tl.where(token < 0, tl.load(sampled + (-1 - token), token < 0, 0), token)
    first = tl.program_id(1) * COLUMNS
    values = load_weights(table, groups, token.to(tl.int64).T, real.T, first, LAYOUT, COLUMNS, out.dtype.element_ty).T
    columns = first + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + rows * LAYOUT.inputs + columns, values.to(tl.float32) * scale, real & (columns < LAYOUT.inputs))


def rms_norm(x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None) -> Tensor:
    """With a bias, it is a layer norm."""
    count, width = x.shape
    out, (rows, columns) = torch.empty_like(x), tile(width)
    warps = 8 if columns >= 4096 else 4
    _rms_norm[(triton.cdiv(count, rows),)](out, x, weight, bias, count, eps, width, rows, columns, num_warps=warps)
    return out


@triton.jit(do_not_specialize=["count"])
def _rms_norm(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, count: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, real = own_rows(count, ROWS)
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = real & (columns < WIDTH)
    values = tl.load(x + rows * WIDTH + columns, inside, 0.0).to(tl.float32)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values, 1)[:, None] / WIDTH, 0.0)
    scale = tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps)
    values = values * scale * tl.load(weight + columns, columns < WIDTH, 0.0)
    if bias is not None:
        values += tl.load(bias + columns, columns < WIDTH, 0.0)
    tl.store(out + rows * WIDTH + columns, values, inside)


def gate(x: Tensor, gates: Tensor) -> Tensor:
    """x * sigmoid(gates). Both may be columns of wider tensors."""
    count, width = x.shape
    out, (rows, columns) = x.new_empty(count, width), tile(width, 1024)
    grid = (triton.cdiv(count, rows), triton.cdiv(width, columns))
    _gate[grid](out, x, gates, count, x.stride(0), gates.stride(0), width, rows, columns)
    return out


@triton.jit(do_not_specialize=["count"])
def _gate(
    out: tl.tensor, x: tl.tensor, gates: tl.tensor, count: tl.tensor, x_stride: tl.tensor, gates_stride: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, real = own_rows(count, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = real & (columns < WIDTH)
    factor = sigmoid(tl.load(gates + rows * gates_stride + columns, inside, 0.0).to(tl.float32))
    values = tl.load(x + rows * x_stride + columns, inside, 0.0).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, values * factor, inside)


def activate(x: Tensor, activation: Activation, *, gated: bool) -> Tensor:
    """Uses up `x`. A gated row is the gates, then as many values."""
    count, width = len(x), x.shape[1] // (1 + gated)
    out, (rows, columns) = x.new_empty(count, width) if gated else x, tile(width, 1024)
    _activate[triton.cdiv(count, rows), triton.cdiv(width, columns)](
        out, x, count, float(activation.limit), float(activation.slope), activation.kind, gated, width, rows, columns
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _activate(
    out: tl.tensor, x: tl.tensor, count: tl.tensor, limit: tl.tensor, slope: tl.tensor,
    KIND: tl.constexpr, GATED: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Limits are set with `where`, since `minimum` and `maximum` would hide a NaN."""
    rows, real = own_rows(count, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = real & (columns < WIDTH)
    x += rows * (2 * WIDTH if GATED else WIDTH) + columns
    y = tl.load(x, inside, 0.0).to(tl.float32)
    if KIND == "silu":
        y *= sigmoid(y)
    elif KIND == "gelu_tanh":
        y *= sigmoid(1.59576912 * y * (1 + 0.044715 * y * y))  # (1 + tanh(z)) / 2 is sigmoid(2 * z).
    elif KIND == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.70710678)
    elif KIND == "quick_gelu":
        y *= sigmoid(1.702 * y)
    elif KIND == "relu2":
        y = tl.where(y < 0, 0.0, y * y)
    elif KIND == "capped":
        y = capped(y, limit)
    else:
        y = tl.where(y > limit, limit, y)
        y *= sigmoid(slope * y)
    if GATED:
        up = tl.load(x + WIDTH, inside, 0.0).to(tl.float32)
        if KIND == "clamped_silu":
            up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1
        y *= up
    tl.store(out + rows * WIDTH + columns, y, inside)
