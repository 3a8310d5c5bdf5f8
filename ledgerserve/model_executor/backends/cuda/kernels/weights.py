"""Reads a tile of weights as `packing.py` stores them, and dequantizes it in registers."""

import triton
import triton.language as tl

from ledgerserve.model_executor.backends.cuda.kernels.kv import from_fp8

LEAST_DEPTH = 32  # A tile takes whole words of each plane.


@triton.jit
def load_weights(
    weight: tl.tensor, groups: tl.tensor, rows: tl.tensor, real: tl.tensor, first: tl.tensor,
    LAYOUT: tl.constexpr, DEPTH: tl.constexpr, dtype: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[DEPTH, rows], with the values of `Quantized.dequantize(dtype)`. Those beyond a row's end are finite.

    `rows` holds int64 indices, `real` says which exist, and input `first` is a multiple of DEPTH. Rows are the last
    axis since Triton spreads that one over threads: a thread then needs the scales of one row, and not of 32.
    """
    starts, inputs = weight + rows * LAYOUT.stride, first + tl.arange(0, DEPTH)[:, None]
    inside = real & (inputs < LAYOUT.inputs)
    if LAYOUT.low is None:
        values = tl.load(starts + inputs, inside, 0.0)
    else:
        if groups is not None:
            groups = tl.load(groups + rows // LAYOUT.shared_rows * LAYOUT.inputs + inputs, inside, 0)
        codes = _plane(starts, real, first, LAYOUT, "low", DEPTH)
        if LAYOUT.high is not None:
            codes |= _plane(starts, real, first, LAYOUT, "high", DEPTH)
        values = _levels(codes, LAYOUT)
        if LAYOUT.zero_points is not None:
            values -= _part(starts, groups, real, first, LAYOUT, "zero_points", DEPTH)
        scales = _part(starts, groups, real, first, LAYOUT, "scales", DEPTH)
        if LAYOUT.super_scales is not None:
            scales = scales * _part(starts, groups, real, first, LAYOUT, "super_scales", DEPTH)
        values *= scales
        if LAYOUT.mins is not None:
            mins = _part(starts, groups, real, first, LAYOUT, "mins", DEPTH)
            if LAYOUT.super_mins is not None:
                mins = mins * _part(starts, groups, real, first, LAYOUT, "super_mins", DEPTH)
            values -= mins
    return values.to(dtype)


@triton.jit
def _plane(
    starts: tl.tensor, real: tl.tensor, first: tl.tensor, LAYOUT: tl.constexpr, NAME: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    PLANE: tl.constexpr = getattr(LAYOUT, NAME)  # Triton 3.6 cannot pass such an attribute as an argument.
    EACH: tl.constexpr = 32 // PLANE.bits
    word = first // EACH + tl.arange(0, DEPTH // EACH)[:, None]
    words = (starts + PLANE.offset).to(tl.pointer_type(tl.int32))
    packed = tl.load(words + word, real & (word < (LAYOUT.inputs + EACH - 1) // EACH), 0)
    bits = (packed[:, None, :] >> (tl.arange(0, EACH) * PLANE.bits)[None, :, None]) & ((1 << PLANE.bits) - 1)
    return tl.reshape(bits, (DEPTH, starts.shape[1])) << PLANE.shift


@triton.jit
def _levels(codes: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    if LAYOUT.levels == "e4m3":
        levels = from_fp8(codes)
    elif LAYOUT.levels == "e2m1":
        # As float16, the same fields have an exponent bias that is larger by 14.
        levels = (((codes & 8) << 12) | ((codes & 7) << 9)).to(tl.uint16).to(tl.float16, bitcast=True) * 16384
    elif LAYOUT.levels == "iq4":
        table = tl.where(codes < 8, tl.full((), LAYOUT.table_low, tl.int64), tl.full((), LAYOUT.table_high, tl.int64))
        levels = (table >> ((codes & 7) * 8)).to(tl.int8)
    else:
        levels = codes - LAYOUT.zero
    return levels.to(tl.float32)


@triton.jit
def _part(
    starts: tl.tensor, groups: tl.tensor, real: tl.tensor, first: tl.tensor,
    LAYOUT: tl.constexpr, NAME: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each weight's number, or just one for each row if the tile's inputs share it."""
    FIELD: tl.constexpr = getattr(LAYOUT, NAME)
    if FIELD.group == 0:
        values = _numbers(starts, 0, real, FIELD)
    elif groups is not None:
        values = _numbers(starts, groups, real, FIELD)
    elif FIELD.group % DEPTH == 0:
        values = _numbers(starts, first // FIELD.group, real, FIELD)
    else:
        SPAN: tl.constexpr = FIELD.group & -FIELD.group  # The largest power of two that divides it.
        inputs = first + tl.arange(0, DEPTH // SPAN)[:, None] * SPAN
        few = _numbers(starts, inputs // FIELD.group, real & (inputs < LAYOUT.inputs), FIELD)
        values = tl.broadcast_to(few[:, None, :], (DEPTH // SPAN, SPAN, starts.shape[1]))
        values = tl.reshape(values, (DEPTH, starts.shape[1]))
    return values


@triton.jit
def _numbers(starts: tl.tensor, index: tl.tensor, inside: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    if FIELD.dtype == tl.float8e4nv:
        values = from_fp8(tl.load(starts + FIELD.offset + index, inside, 0))
    else:
        values = tl.load((starts + FIELD.offset).to(tl.pointer_type(FIELD.dtype)) + index, inside, 0)
    return values.to(tl.float32)
