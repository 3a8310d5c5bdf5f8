"""GGUF's types of quantized block, decoded into `Quantized`.

NumPy is slow on short rows, so nothing here computes on a block's few bytes in place. A field is first copied out as
one wide element, its bits are moved 8 bytes at a time, and the result is copied to its place as wide elements again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from ledgerserve.model_executor.weights.gguf.scratch import Bytes, Scratch
from ledgerserve.model_executor.weights.weight import Encoding, Part, Quantized

_WEIGHTS_AT_ONCE = 1 << 19  # With its copies, a chunk stays in the cache.
_EACH_BYTE = 0x0101010101010101


class BlockType(NamedTuple):
    encoding: Encoding
    decode: Callable[[Bytes], tuple[Bytes, ...]]  # From a block in each row: the codes, then the bytes of each part.


def decode(rows: Bytes, kind: str, scratch: Scratch) -> Quantized:
    """From whole rows of blocks."""
    (encoding, decode_blocks), (weights, size) = BLOCK_TYPES[kind], GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    blocks, step = rows.reshape(-1, size), _WEIGHTS_AT_ONCE // weights
    widths = [weights, *(weights // part.group * part.dtype.itemsize for part in encoding.parts)]
    results = [scratch.take(len(blocks), width) for width in widths]
    for first in range(0, len(blocks), step):
        for result, decoded in zip(results, decode_blocks(blocks[first : first + step]), strict=True):
            result[first : first + step] = decoded
    codes, *parts = (torch.from_numpy(result).view(len(rows), -1) for result in results)
    typed = (values.view(part.dtype) for values, part in zip(parts, encoding.parts, strict=True))
    return Quantized(encoding, codes, tuple(typed))


def _wide(data: Bytes, size: int) -> NDArray[Any]:
    return data.view(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")


def _field(blocks: Bytes, start: int, size: int) -> Bytes:
    return _wide(blocks[:, start : start + size], size).copy().view(np.uint8)


def _spread(packed: Bytes, bits: int, run: int, shift: int = 0) -> Bytes:
    """Each `run` bytes hold several runs of codes, the first in their lowest `bits`. Codes are moved up by `shift`."""
    count, word = 8 // bits, min(run, 8)
    words, mask = _wide(packed, word), ((_EACH_BYTE >> 64 - 8 * word) * (2**bits - 1)) << shift
    result = np.empty((len(packed), packed.shape[1] * count), np.uint8)
    runs, moved = _wide(result, run).reshape(-1, count), np.empty_like(words)
    for index in range(count):
        down = index * bits - shift
        (np.right_shift if down > 0 else np.left_shift)(words, abs(down), out=moved)
        moved &= mask
        runs[:, index] = _wide(moved.view(np.uint8), run).reshape(-1)
    return result


def _nibbles(blocks: Bytes, start: int, size: int, run: int) -> Bytes:
    return _spread(_field(blocks, start, size), 4, run)


def _bits(packed: Bytes) -> Bytes:
    """Lowest first, one to a byte."""
    return np.unpackbits(packed.reshape(-1), bitorder="little").reshape(len(packed), -1)


def _five_bits(blocks: Bytes, start: int) -> Bytes:
    codes = _nibbles(blocks, start + 4, 16, 16)
    codes |= _bits(_field(blocks, start, 4)) * np.uint8(16)
    return codes


def _negated(halves: Bytes) -> Bytes:
    return (halves.view(np.uint16) ^ 0x8000).view(np.uint8)


def _k_parts(blocks: Bytes) -> tuple[Bytes, ...]:
    """Of 8 scales and 8 mins of 6 bits, the first 4 have a byte each, whose top bits complete the last 4."""
    first_scales, first_mins, low = (_field(blocks, start, 4).view(np.uint32) for start in (4, 8, 12))
    scales, mins = (
        np.hstack([first & 0x3F3F3F3F, last & 0x0F0F0F0F | first >> 2 & 0x30303030]).view(np.uint8)
        for first, last in ((first_scales, low), (first_mins, low >> 4))
    )
    return scales, _field(blocks, 0, 2), mins, _field(blocks, 2, 2)


def _q2_k(blocks: Bytes) -> tuple[Bytes, ...]:
    scales, mins = np.hsplit(_nibbles(blocks, 0, 16, 16), 2)
    return _spread(_field(blocks, 16, 64), 2, 32), scales, _field(blocks, 80, 2), mins, _field(blocks, 82, 2)


def _q3_k(blocks: Bytes) -> tuple[Bytes, ...]:
    codes = _spread(_field(blocks, 32, 64), 2, 32) | _spread(_field(blocks, 0, 32), 1, 32, shift=2)
    scales = _nibbles(blocks, 96, 8, 8) | _spread(_field(blocks, 104, 4), 2, 4, shift=4)
    return codes, scales - np.uint8(32), _field(blocks, 108, 2)


def _q5_k(blocks: Bytes) -> tuple[Bytes, ...]:
    return _nibbles(blocks, 48, 128, 32) | _spread(_field(blocks, 16, 32), 1, 32, shift=4), *_k_parts(blocks)


def _q6_k(blocks: Bytes) -> tuple[Bytes, ...]:
    codes = _nibbles(blocks, 0, 128, 64) | _spread(_field(blocks, 128, 64), 2, 32, shift=4)
    return codes, _field(blocks, 192, 16), _field(blocks, 208, 2)


def _iq4_xs(blocks: Bytes) -> tuple[Bytes, ...]:
    scales = _nibbles(blocks, 4, 4, 1) | _spread(_field(blocks, 2, 2), 2, 1, shift=4)
    return _nibbles(blocks, 8, 128, 16), scales - np.uint8(32), _field(blocks, 0, 2)


def _mxfp4(blocks: Bytes) -> tuple[Bytes, ...]:
    """The exponent becomes that of a bfloat16, in which the least, 2^-127, is subnormal."""
    scales = np.maximum(_field(blocks, 0, 1).astype(np.uint16) << 7, 64)
    return _nibbles(blocks, 1, 16, 16), scales.view(np.uint8)


def _four_bits(blocks: Bytes) -> tuple[Bytes, ...]:
    return _nibbles(blocks, 2, 16, 16), _field(blocks, 0, 2)


def _two_levels(bits: int, group: int) -> Encoding:
    scales, mins = Part("scales", torch.int8, group), Part("mins", torch.int8, group)
    return Encoding(bits, (scales, _SUPER, mins, _SUPER._replace(role="super_mins")))


_SCALES, _MINS = Part("scales", torch.float16, 32), Part("mins", torch.float16, 32)
_SUPER = Part("super_scales", torch.float16, 256)
BLOCK_TYPES = {
    "Q8_0": BlockType(Encoding(8, (_SCALES,), zero=128), lambda b: (_field(b, 2, 32) ^ np.uint8(128), _field(b, 0, 2))),
    "Q4_0": BlockType(Encoding(4, (_SCALES,), zero=8), _four_bits),
    "Q5_0": BlockType(Encoding(5, (_SCALES,), zero=16), lambda b: (_five_bits(b, 2), _field(b, 0, 2))),
    "Q4_1": BlockType(
        Encoding(4, (_SCALES, _MINS)), lambda b: (_nibbles(b, 4, 16, 16), _field(b, 0, 2), _negated(_field(b, 2, 2)))
    ),
    "Q5_1": BlockType(
        Encoding(5, (_SCALES, _MINS)), lambda b: (_five_bits(b, 4), _field(b, 0, 2), _negated(_field(b, 2, 2)))
    ),
    "Q2_K": BlockType(_two_levels(2, 16), _q2_k),
    "Q3_K": BlockType(Encoding(3, (Part("scales", torch.int8, 16), _SUPER), zero=4), _q3_k),
    "Q4_K": BlockType(_two_levels(4, 32), lambda b: (_nibbles(b, 16, 128, 32), *_k_parts(b))),
    "Q5_K": BlockType(_two_levels(5, 32), _q5_k),
    "Q6_K": BlockType(Encoding(6, (Part("scales", torch.int8, 16), _SUPER), zero=32), _q6_k),
    "IQ4_NL": BlockType(Encoding(4, (_SCALES,), "iq4"), _four_bits),
    "IQ4_XS": BlockType(Encoding(4, (Part("scales", torch.int8, 32), _SUPER), "iq4"), _iq4_xs),
    "MXFP4": BlockType(Encoding(4, (Part("scales", torch.bfloat16, 32),), "e2m1"), _mxfp4),
    # One bit, for -1 or 1. The gguf package cannot widen it.
    "Q1_0": BlockType(
        Encoding(2, (_SCALES._replace(group=128),), zero=1),
        lambda b: (_bits(_field(b, 2, 16)) * np.uint8(2), _field(b, 0, 2)),
    ),
}
