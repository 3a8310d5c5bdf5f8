"""The scan of long rows, a chunk of tokens at a time, as matrix products. It rounds otherwise than the plain scan.

With g a chunk's running sum of rate * dt, and S the state before it, token i adds outer(k[i], u[i]) to the state:

    Mamba2    u[i] = dt[i] * v[i]
    DeltaNet  u[i] = b[i] * (v[i] - exp(g[i]) * k[i] @ S - sum(exp(g[i] - g[j]) * (k[i] . k[j]) * u[j] for j < i))
    y[i]      = exp(g[i]) * q[i] @ S + sum(exp(g[i] - g[j]) * (q[i] . k[j]) * u[j] for j <= i)

DeltaNet's triangular systems do not depend on S, so all chunks' are inverted at once beforehand.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ledgerserve.architectures.parts import StateShape
from ledgerserve.model_executor.backends.cuda.kernels.rows import sigmoid, softplus
from ledgerserve.model_executor.backends.cuda.tables import DeviceBatch
from ledgerserve.model_executor.backends.ops import DeltaNet, Mamba2

_VALUES = 32  # Columns of a head's state that one program keeps.


def chunk_size(shape: StateShape, dtype: torch.dtype) -> int:
    """16 KiB each of queries and keys fit the shared memory of every card."""
    return min(max(2**14 // (_keys(shape) * dtype.itemsize), 16), 64)


def _keys(shape: StateShape) -> int:
    return max(int(triton.next_power_of_2(shape.key_dim)), 16)


def scan_chunks(
    y: Tensor, convolved: Tensor, x: Tensor, matrices: Tensor, step: DeviceBatch, layer: DeltaNet | Mamba2,
    shape: StateShape,
) -> None:  # fmt: skip
    tables, size, inverses = step.tables, step.paging.scan_chunk, None
    sizes = x.shape[1], shape.key_heads, shape.value_heads, shape.key_dim, shape.value_dim, _keys(shape), size
    if isinstance(layer, DeltaNet):
        inverses = x.new_empty(len(x), shape.value_heads, size)
        _invert[len(tables.chunks) // 2, shape.value_heads](
            inverses, convolved, x, layer.dt_bias, layer.rate, tables.chunks, size.bit_length() - 1, *sizes
        )
    _scan_chunks[len(tables.states) - step.short_rows, shape.value_heads, triton.cdiv(shape.value_dim, _VALUES)](
        y, convolved, x, inverses, matrices, layer.dt_bias, layer.rate,
        layer.skip if isinstance(layer, Mamba2) else None, tables.firsts, tables.positions, tables.states, tables.kept,
        step.short_rows, matrices.stride(0), *sizes, _VALUES, num_warps=8, num_stages=1,
    )  # fmt: skip


@triton.jit
def _steps(scalars: tl.tensor, real: tl.tensor, dt_bias: tl.tensor, rate: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """dt and g. A token that does not exist changes no state."""
    dt = tl.where(real, softplus(tl.load(scalars, real, 0.0).to(tl.float32) + dt_bias), 0.0)
    return dt, tl.cumsum(rate * dt, 0)


@triton.jit
def _unit(rows: tl.tensor) -> tl.tensor:
    return rows * tl.rsqrt(tl.sum(rows * rows, 1) + 1e-6)[:, None]


@triton.jit
def _invert(
    inverses: tl.tensor, convolved: tl.tensor, x: tl.tensor, dt_biases: tl.tensor, rates: tl.tensor, chunks: tl.tensor,
    LEVELS: tl.constexpr, WIDTH: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Gives each token its row of the matrix that takes v - exp(g) * k @ S to u."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    head, place, key = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, KEYS)[None, :]
    token = tl.load(chunks + 2 * tl.program_id(0)).to(tl.int64) + place
    real, i, j = token < tl.load(chunks + 2 * tl.program_id(0) + 1), place[:, None], place[None, :]
    scalars = x + token * WIDTH + CHANNELS + HEADS * VALUE_DIM + head
    _, g = _steps(scalars, real, tl.load(dt_biases + head), tl.load(rates + head))
    b = tl.where(real, sigmoid(tl.load(scalars + HEADS, real, 0.0).to(tl.float32)), 0.0)
    keys = convolved + token[:, None] * CHANNELS + (KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_DIM + key
    # Nothing here is large, and float16 has three more bits than bfloat16.
    dtype: tl.constexpr = tl.float32 if x.dtype.element_ty == tl.float32 else tl.float16
    k = _unit(tl.load(keys, real[:, None] & (key < KEY_DIM), 0.0)).to(dtype)
    below = tl.dot(k, tl.trans(k), input_precision="ieee") * b[:, None]
    below *= tl.exp(tl.where(j < i, g[:, None] - g[None, :], float("-inf")))
    # The inverse of the blocks on the diagonal, which double in size. A power series would cancel badly.
    inverse = tl.where(i == j, 1.0, 0.0) - tl.where(i // 2 == j // 2, below, 0.0)
    for level in tl.static_range(1, LEVELS):
        corner, blocks = tl.where((i ^ j) >> level == 1, below, 0.0).to(dtype), inverse.to(dtype)
        half = tl.dot(blocks, corner, input_precision="ieee").to(dtype)
        inverse -= tl.dot(half, blocks, input_precision="ieee")
    tl.store(inverses + (token[:, None] * HEADS + head) * CHUNK + j, inverse * b[None, :], real[:, None])


@triton.jit(do_not_specialize=["first_row"])
def _scan_chunks(
    y: tl.tensor, convolved: tl.tensor, x: tl.tensor, inverses: tl.tensor, matrices: tl.tensor, dt_biases: tl.tensor,
    rates: tl.tensor, skips: tl.tensor, firsts: tl.tensor, positions: tl.tensor, states: tl.tensor, kept: tl.tensor,
    first_row: tl.tensor, SLOT: tl.constexpr, WIDTH: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, CHUNK: tl.constexpr, VALUES: tl.constexpr,
) -> None:  # fmt: skip
    """A program keeps some columns of one head's matrix in registers. With `skips` it is Mamba2."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    dtype: tl.constexpr = x.dtype.element_ty
    row, head, place = first_row + tl.program_id(0), tl.program_id(1), tl.arange(0, CHUNK)
    key, value = tl.arange(0, KEYS), tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
    inside = (key < KEY_DIM)[:, None] & (value < VALUE_DIM)
    first, end = tl.load(firsts + row), tl.load(firsts + row + 1)
    kept_end = first + tl.load(kept + row)
    stored = matrices + tl.load(states + row).to(tl.int64) * SLOT + (head * KEY_DIM + key[:, None]) * VALUE_DIM + value
    state = tl.where(tl.load(positions + first) == 0, 0.0, tl.load(stored, inside, 0.0))
    tl.debug_barrier()
    if first == kept_end:  # Even so, a row from position 0 leaves zeros.
        tl.store(stored, state, inside)
    dt_bias, rate = tl.load(dt_biases + head), tl.load(rates + head)
    while first < end:
        stop = tl.minimum(first + CHUNK, tl.where(first < kept_end, kept_end, end))
        token = first.to(tl.int64) + place
        real, channels = token < stop, convolved + token[:, None] * CHANNELS
        is_key, is_value = real[:, None] & (key < KEY_DIM)[None, :], real[:, None] & (value < VALUE_DIM)
        queries = channels + head // (HEADS // KEY_HEADS) * KEY_DIM + key[None, :]
        q, k = tl.load(queries, is_key, 0.0), tl.load(queries + KEY_HEADS * KEY_DIM, is_key, 0.0)
        v = tl.load(channels + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + value, is_value, 0.0)
        dt, g = _steps(x + token * WIDTH + CHANNELS + HEADS * VALUE_DIM + head, real, dt_bias, rate)
        if skips is None:
            q, k = _unit(q) * KEY_DIM**-0.5, _unit(k)
        q, k, before = q.to(dtype), k.to(dtype), state.to(dtype)
        if skips is None:
            inverse = tl.load(inverses + (token[:, None] * HEADS + head) * CHUNK + place[None, :], real[:, None], 0.0)
            missing = v - tl.exp(g)[:, None] * tl.dot(k, before, input_precision="ieee")
            u = tl.dot(inverse, missing.to(dtype), input_precision="ieee")
        else:
            u = v * dt[:, None]
        fades = tl.exp(tl.where(place[None, :] <= place[:, None], g[:, None] - g[None, :], float("-inf")))
        scores = (tl.dot(q, tl.trans(k), input_precision="ieee") * fades).to(dtype)
        result = tl.dot(q, before, input_precision="ieee") * tl.exp(g)[:, None]
        result = tl.dot(scores, u.to(dtype), result, input_precision="ieee")
        if skips is not None:
            result += tl.load(skips + head) * v
        tl.store(y + (token[:, None] * HEADS + head) * VALUE_DIM + value, result, is_value)
        last = tl.min(g, 0)
        u = (u * tl.exp(last - g)[:, None]).to(dtype)
        state = tl.dot(tl.trans(k), u, state * tl.exp(last), input_precision="ieee")
        first = stop
        if first == kept_end:
            tl.store(stored, state, inside)
