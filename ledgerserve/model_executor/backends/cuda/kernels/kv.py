"""Norms and rotates queries and keys, and stores keys and values, in one launch.

A pool of uint8 holds e4m3 floats. We convert them by hand, since an A100 has no instruction for it.
"""

import triton
import triton.language as tl
from torch import Tensor

from ledgerserve.architectures.layers import QueryScaling
from ledgerserve.model_executor.backends.cuda.tables import Tables
from ledgerserve.model_executor.backends.ops import Attention


def rotate_and_store(qkv: Tensor, pool: Tensor, tables: Tables[Tensor], layer: Attention) -> Tensor:
    """`pool` is [pages, 2, page_size, kv_heads, head_dim]. Gives the queries, [tokens, heads, head_dim]."""
    count, heads, (_, _, page_size, kv_heads, dim) = len(qkv), layer.heads, pool.shape
    queries = qkv.new_empty(count, heads, dim)
    columns, tile_heads = triton.next_power_of_2(dim), min(triton.next_power_of_2(heads), 8)
    tokens = min(max(2048 // (columns * tile_heads), 1), 32)
    frequencies, scaling = layer.rotary.inverse_frequencies, layer.query_scaling or QueryScaling(0, 0)
    axes = layer.rotary.axes
    _rotate_and_store[triton.cdiv(count, tokens), triton.cdiv(heads, tile_heads)](
        queries, pool, qkv, tables.positions, tables.cells, frequencies if len(frequencies) else None,
        axes, None if axes is None else tables.places, layer.q_norm, layer.k_norm, count,
        float(layer.rotary.scale), layer.norm_eps,
        float(scaling.strength), scaling.period, scaling.offset, layer.value_norm, layer.stores,
        qkv.shape[1], heads, kv_heads, dim, len(frequencies), page_size, tokens, tile_heads, columns,
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=["count"])
def _rotate_and_store(
    queries: tl.tensor, pool: tl.tensor, qkv: tl.tensor, positions: tl.tensor, cells: tl.tensor,
    frequencies: tl.tensor, axes: tl.tensor, places: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor,
    count: tl.tensor, scale: tl.tensor, eps: tl.tensor,
    strength: tl.tensor, PERIOD: tl.constexpr, OFFSET: tl.constexpr, VALUE_NORM: tl.constexpr, STORES: tl.constexpr,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr,
    PAGE: tl.constexpr, TOKENS: tl.constexpr, TILE_HEADS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[None, :, None]
    column = tl.arange(0, COLUMNS)[None, None, :]
    real, turns = token < count, column < 2 * PAIRS
    partner = tl.where(column < PAIRS, column + PAIRS, tl.where(turns, column - PAIRS, column))
    angle = tl.zeros((TOKENS, 1, COLUMNS), tl.float32)
    if frequencies is not None:
        frequency = tl.load(frequencies + tl.minimum(column, partner), turns, 0.0)
        if axes is not None:
            axis = tl.load(axes + tl.minimum(column, partner), turns, 0.0).to(tl.int32)
            angle = tl.load(places + 3 * token + axis, real & turns, 0).to(tl.float32) * frequency
        else:
            angle = tl.load(positions + token, real, 0).to(tl.float32) * frequency
    cos = tl.where(turns, tl.cos(angle) * scale, 1.0)
    sin = tl.sin(angle) * tl.where(column < PAIRS, -scale, scale)

    source = qkv + token * WIDTH + head * DIM
    inside = real & (head < HEADS) & (column < DIM)
    q = _turned(source, column, partner, inside, q_norm, eps, cos, sin, DIM)
    if PERIOD:
        periods = (tl.load(positions + token, real, 0) + OFFSET) // PERIOD
        q *= 1 + strength * tl.log(periods.to(tl.float32) + 1)
    tl.store(queries + (token * HEADS + head) * DIM + column, q, inside)

    if STORES and tl.program_id(1) * TILE_HEADS < KV_HEADS:
        inside = real & (head < KV_HEADS) & (column < DIM)
        k = _turned(source + HEADS * DIM, column, partner, inside, k_norm, eps, cos, sin, DIM)
        v = tl.load(source + (HEADS + KV_HEADS) * DIM + column, inside, 0.0)
        if VALUE_NORM:
            v = v.to(tl.float32)
            v *= tl.rsqrt(tl.sum(v * v, 2)[:, :, None] / DIM + eps)
        cell = tl.load(cells + token, real, 0).to(tl.int64)
        target = pool + ((cell // PAGE * (2 * PAGE) + cell % PAGE) * KV_HEADS + head) * DIM + column
        if pool.dtype.element_ty == tl.uint8:
            k, v = to_fp8(k), to_fp8(v.to(tl.float32))
        tl.store(target, k, inside)
        tl.store(target + PAGE * KV_HEADS * DIM, v, inside)


@triton.jit
def _turned(
    heads: tl.tensor, column: tl.tensor, partner: tl.tensor, inside: tl.tensor, norm: tl.tensor, eps: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    own = tl.load(heads + column, inside, 0.0).to(tl.float32)
    other = tl.load(heads + partner, inside, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(own * own, 2)[:, :, None] / DIM + eps)
        own = own * scale * tl.load(norm + column, column < DIM, 0.0)
        other = other * scale * tl.load(norm + partner, column < DIM, 0.0)
    return own * cos + other * sin


@triton.jit
def to_fp8(x: tl.tensor) -> tl.tensor:
    """Rounds to the nearest, ties to even, and saturates."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    # The sum is rounded to a multiple of 2**-9, which is the step of the subnormals.
    subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 0xF
    return (tl.where(size < 2.0**-6, subnormal, normal) | tl.where(x < 0, 0x80, 0)).to(tl.uint8)


@triton.jit
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """As float16, the same fields have an exponent bias that is larger by 8."""
    bits = codes.to(tl.int32)
    return (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True) * 256


@triton.jit
def load_kv(cells: tl.tensor, inside: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    values = tl.load(cells, inside, 0)
    if cells.dtype.element_ty == tl.uint8:
        values = from_fp8(values)
    return values.to(dtype)
