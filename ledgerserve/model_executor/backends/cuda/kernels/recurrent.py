"""Gated DeltaNet and Mamba2, as `ops.Recurrent` states them: convolve, scan each row in order, then gate and norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ledgerserve.architectures.parts import StateShape
from ledgerserve.model_executor.backends.cuda.kernels.rows import own_rows, sigmoid, softplus, tile
from ledgerserve.model_executor.backends.cuda.kernels.scan_chunks import scan_chunks
from ledgerserve.model_executor.backends.cuda.tables import DeviceBatch
from ledgerserve.model_executor.backends.ops import DeltaNet, Mamba2


def recurrent(
    out: Tensor, x: Tensor, inputs: Tensor, matrices: Tensor, step: DeviceBatch, layer: DeltaNet | Mamba2,
    shape: StateShape,
) -> None:  # fmt: skip
    """`inputs` and `matrices` are this layer's part of every state slot, indexed by slot first."""
    tables = step.tables
    (count, width), batch_rows, delta = x.shape, len(tables.states), isinstance(layer, DeltaNet)
    state = tables.firsts, tables.positions, tables.states
    convolved = x.new_empty(count, shape.channels, dtype=torch.float32)
    rows, columns = tile(shape.channels, 512)
    blocks, sizes = triton.cdiv(shape.channels, columns), (inputs.stride(0), width, shape.channels, shape.conv_width)
    _convolve[triton.cdiv(count, rows), blocks](
        convolved, x, inputs, layer.conv, layer.conv_bias, tables.token_rows, *state, count, *sizes, rows, columns
    )
    _keep_inputs[batch_rows, blocks](x, inputs, *state, tables.kept, *sizes, columns)

    y = convolved.new_empty(count, shape.values)
    keys = triton.next_power_of_2(shape.key_dim)
    values = min(triton.next_power_of_2(shape.value_dim), max(4096 // keys, 1))
    if plain_rows := step.short_rows if step.paging.scan_chunk else batch_rows:
        _scan[plain_rows, shape.value_heads, triton.cdiv(shape.value_dim, values)](
            y, convolved, x, matrices, layer.dt_bias, layer.rate, layer.skip if isinstance(layer, Mamba2) else None,
            *state, tables.kept, matrices.stride(0), width, shape.key_heads, shape.value_heads, shape.key_dim,
            shape.value_dim, keys, values,
        )  # fmt: skip
    if plain_rows < batch_rows:
        scan_chunks(y, convolved, x, matrices, step, layer, shape)

    groups = shape.value_heads if delta else shape.key_heads
    rows, columns = tile(shape.values // groups)
    _gate_and_norm[triton.cdiv(count, rows), groups](
        out, y, x, layer.norm, count, layer.norm_eps, delta, width, shape.channels, shape.values,
        shape.values // groups, rows, columns, num_warps=8 if columns >= 4096 else 4,
    )  # fmt: skip


@triton.jit
def _input(
    x: tl.tensor, stored: tl.tensor, first: tl.tensor, offset: tl.tensor, fresh: tl.tensor, inside: tl.tensor,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The input `offset` tokens after the first of its row. Those before the first are in the state."""
    given = tl.load(x + (first + offset).to(tl.int64) * WIDTH, inside & (offset >= 0), 0.0).to(tl.float32)
    earlier = tl.load(stored + (offset + TAPS - 1) * CHANNELS, inside & (offset < 0), 0.0)
    return tl.where(offset >= 0, given, tl.where(fresh, 0.0, earlier))


@triton.jit(do_not_specialize=["count"])
def _convolve(
    out: tl.tensor, x: tl.tensor, inputs: tl.tensor, taps: tl.tensor, bias: tl.tensor, token_rows: tl.tensor,
    firsts: tl.tensor, positions: tl.tensor, states: tl.tensor, count: tl.tensor, SLOT: tl.constexpr,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token, real = own_rows(count, ROWS)
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = real & (channel < CHANNELS)
    row = tl.load(token_rows + token, real, 0)
    first = tl.load(firsts + row)
    stored = inputs + tl.load(states + row).to(tl.int64) * SLOT + channel
    fresh = tl.load(positions + first) == 0
    total = tl.zeros((ROWS, COLUMNS), tl.float32) + tl.load(bias + channel, channel < CHANNELS, 0.0)
    for tap in tl.static_range(TAPS):
        u = _input(x + channel, stored, first, token - first - (TAPS - 1 - tap), fresh, inside, WIDTH, CHANNELS, TAPS)
        total += u * tl.load(taps + tap * CHANNELS + channel, channel < CHANNELS, 0.0)
    tl.store(out + token * CHANNELS + channel, total * sigmoid(total), inside)


@triton.jit
def _keep_inputs(
    x: tl.tensor, inputs: tl.tensor, firsts: tl.tensor, positions: tl.tensor, states: tl.tensor, kept: tl.tensor,
    SLOT: tl.constexpr, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, channel = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first, oldest = tl.load(firsts + row), tl.load(kept + row) - (TAPS - 1) + tl.zeros_like(channel)
    if first == tl.load(firsts + row + 1):
        return
    stored = inputs + tl.load(states + row).to(tl.int64) * SLOT + channel
    fresh = tl.load(positions + first) == 0
    for tap in tl.static_range(TAPS - 1):
        u = _input(x + channel, stored, first, oldest + tap, fresh, channel < CHANNELS, WIDTH, CHANNELS, TAPS)
        tl.debug_barrier()  # The state shifts in place, and two threads may hold the same channel.
        tl.store(stored + tap * CHANNELS, u, channel < CHANNELS)


@triton.jit
def _scan(
    y: tl.tensor, convolved: tl.tensor, x: tl.tensor, matrices: tl.tensor, dt_biases: tl.tensor, rates: tl.tensor,
    skips: tl.tensor, firsts: tl.tensor, positions: tl.tensor, states: tl.tensor, kept: tl.tensor, SLOT: tl.constexpr,
    WIDTH: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr,
) -> None:  # fmt: skip
    """A program keeps some columns of one head's matrix in registers. With `skips` it is Mamba2."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    row, head = tl.program_id(0), tl.program_id(1)
    key, value = tl.arange(0, KEYS), tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    is_key, is_value = key < KEY_DIM, value < VALUE_DIM
    inside = is_key[:, None] & is_value[None, :]
    token, end = tl.load(firsts + row).to(tl.int64), tl.load(firsts + row + 1)
    if token == end:
        return
    kept_end = token + tl.load(kept + row)
    stored = matrices + tl.load(states + row).to(tl.int64) * SLOT + (head * KEY_DIM + key[:, None]) * VALUE_DIM + value
    state = tl.where(tl.load(positions + token) == 0, 0.0, tl.load(stored, inside, 0.0))
    tl.debug_barrier()
    if token == kept_end:  # Even so, a row from position 0 leaves zeros.
        tl.store(stored, state, inside)
    dt_bias, rate = tl.load(dt_biases + head), tl.load(rates + head)
    key += head // (HEADS // KEY_HEADS) * KEY_DIM
    value += head * VALUE_DIM
    while token < end:
        channels, scalars = convolved + token * CHANNELS, x + token * WIDTH + CHANNELS + HEADS * VALUE_DIM + head
        q = tl.load(channels + key, is_key, 0.0)
        k = tl.load(channels + KEY_HEADS * KEY_DIM + key, is_key, 0.0)
        v = tl.load(channels + 2 * KEY_HEADS * KEY_DIM + value, is_value, 0.0)
        dt = softplus(tl.load(scalars).to(tl.float32) + dt_bias)
        state *= tl.exp(rate * dt)
        if skips is None:
            q *= tl.rsqrt(tl.sum(q * q, 0) + 1e-6) * KEY_DIM**-0.5
            k *= tl.rsqrt(tl.sum(k * k, 0) + 1e-6)
            new = (v - tl.sum(k[:, None] * state, 0)) * sigmoid(tl.load(scalars + HEADS).to(tl.float32))
        else:
            new = v * dt
        state += k[:, None] * new[None, :]
        result = tl.sum(q[:, None] * state, 0)
        if skips is not None:
            result += tl.load(skips + head) * v
        tl.store(y + token * (HEADS * VALUE_DIM) + value, result, is_value)
        token += 1
        if token == kept_end:
            tl.store(stored, state, inside)


@triton.jit(do_not_specialize=["count"])
def _gate_and_norm(
    out: tl.tensor, y: tl.tensor, x: tl.tensor, norm: tl.tensor, count: tl.tensor, eps: tl.tensor, DELTA: tl.constexpr,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, VALUES: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token, real = own_rows(count, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    value, inside = tl.program_id(1) * GROUP + column, real & (column < GROUP)
    result = tl.load(y + token * VALUES + value, inside, 0.0)
    z = tl.load(x + token * WIDTH + CHANNELS + value, inside, 0.0).to(tl.float32)
    if not DELTA:
        result *= z * sigmoid(z)
    if norm is not None:
        result *= tl.rsqrt(tl.sum(result * result, 1)[:, None] / GROUP + eps)
        result *= tl.load(norm + (column if DELTA else value), column < GROUP, 0.0)
    if DELTA:
        result *= z * sigmoid(z)
    tl.store(out + token * VALUES + value, result, inside)
