"""How weights lie on the device. `kernels/weights.py` reads them.

A quantized row is bytes: the bit planes of its codes, then each part in the checkpoint's type. Since a row holds all
its own numbers, gates, ups and experts are stacked just as rows of floats are.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ledgerserve.model_executor.backends.cuda.regions import Region, round_up
from ledgerserve.model_executor.backends.low_rank import LowRank
from ledgerserve.model_executor.weights.weight import Encoding, Quantized, Weight

_PART_TYPES = {
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.int8: tl.int8,
    torch.uint8: tl.uint8,
    torch.float8_e4m3fn: tl.float8e4nv,
}
_WORD_BYTES, _ROW_ALIGNMENT = 4, 16  # The least and the most that a thread fetches ahead in one copy.


@dataclass(frozen=True)
class Plane:
    """Of each code, `bits` bits from `shift` up. They fill a word from its low end."""

    offset: int
    bits: int
    shift: int


@dataclass(frozen=True)
class Field:
    """Where a `Part` lies."""

    offset: int
    dtype: tl.dtype
    group: int


@dataclass(frozen=True)
class Layout:
    """Kernels are compiled for each of these. A row of floats has no planes."""

    inputs: int
    stride: int  # In elements of `StoredWeight.rows`.
    low: Plane | None = None
    high: Plane | None = None
    levels: str = "integer"
    zero: int = 0
    table_low: int = 0  # Of "iq4": eight int8 levels in each.
    table_high: int = 0
    zero_points: Field | None = None
    scales: Field | None = None
    super_scales: Field | None = None
    mins: Field | None = None
    super_mins: Field | None = None
    shared_rows: int = 0  # How many rows share each row of `StoredWeight.groups`.


class StoredWeight(NamedTuple):
    rows: Tensor  # [outputs, layout.stride]
    groups: Tensor | None  # int32 [weights, inputs], if they are scattered. Each gate, up and expert has its own order.
    layout: Layout


class Matrix(NamedTuple):
    weights: tuple[StoredWeight, ...]  # Their outputs go side by side. Only a mixed matrix has several.
    bias: Tensor | None
    gated: bool = False
    low_ranks: tuple[LowRank, ...] = ()

    @property
    def weight(self) -> StoredWeight:
        (only,) = self.weights
        return only

    @property
    def is_plain(self) -> bool:
        return len(self.weights) == 1 and self.weight.layout.low is None


def can_pack(encoding: Encoding) -> bool:
    return encoding.bits.bit_count() <= 2 and all(part.dtype in _PART_TYPES for part in encoding.parts)


def packed_bytes(outputs: int, inputs: int, encoding: Encoding) -> int:
    counts = [-(-inputs // (part.group or inputs)) for part in encoding.parts]
    return outputs * _layout(encoding, outputs, inputs, counts).stride + 4 * inputs * encoding.scattered


def store_weights(region: Region, dtype: torch.dtype, count: int, weights: Iterable[Weight]) -> StoredWeight:
    """Stacks `count` weights of one shape and encoding, taking one at a time. Floats are stored as `dtype`."""
    rest = iter(weights)
    first = next(rest)
    outputs, inputs = first.shape
    layout, groups = Layout(inputs, inputs), None
    if isinstance(first, Quantized):
        # A rank's share of a scattered weight keeps every group, so the counts cannot be told from `inputs`.
        layout, dtype = _layout(first.encoding, outputs, inputs, [part.shape[1] for part in first.parts]), torch.uint8
        groups = region.append((count, inputs), torch.int32) if first.encoding.scattered else None
    rows = region.append((count, outputs, layout.stride), dtype)
    for index, weight in zip(range(count), chain([first], rest), strict=True):
        rows[index].copy_(_pack(weight, layout) if isinstance(weight, Quantized) else weight)
        if groups is not None:
            assert isinstance(weight, Quantized) and weight.groups is not None
            groups[index].copy_(weight.groups)
    return StoredWeight(rows.flatten(0, 1), groups, layout)


def _layout(encoding: Encoding, outputs: int, inputs: int, counts: list[int]) -> Layout:
    """`counts` are how many numbers each part has in a row."""
    places: dict[str, Any] = {}
    end = shift = 0
    for name, bits in zip(("low", "high"), (bits for bits in (8, 4, 2, 1) if encoding.bits & bits), strict=False):
        places[name] = Plane(end, bits, shift)
        end, shift = end + round_up(inputs * bits, 8 * _WORD_BYTES) // 8, shift + bits
    for part, count in zip(encoding.parts, counts, strict=True):
        places[part.role] = Field(end, _PART_TYPES[part.dtype], part.group)
        end += round_up(count * part.dtype.itemsize, _WORD_BYTES)
    table = encoding.table().to(torch.int8).view(torch.int64).tolist() if encoding.levels == "iq4" else [0, 0]
    return Layout(
        inputs, round_up(end, _ROW_ALIGNMENT), levels=encoding.levels, zero=encoding.zero, table_low=table[0],
        table_high=table[1], shared_rows=outputs * encoding.scattered, **places,
    )  # fmt: skip


def _pack(weight: Quantized, layout: Layout) -> Tensor:
    rows = weight.codes.new_zeros(weight.shape[0], layout.stride)
    for plane in filter(None, (layout.low, layout.high)):
        for place in range(8 // plane.bits):
            bits = weight.codes[:, place :: 8 // plane.bits] >> plane.shift & 2**plane.bits - 1
            rows.narrow(1, plane.offset, bits.shape[1]).bitwise_or_(bits << place * plane.bits)
    for part, values in zip(weight.encoding.parts, weight.parts, strict=True):
        field: Field = getattr(layout, part.role)
        rows.narrow(1, field.offset, values.shape[1] * part.dtype.itemsize).view(part.dtype).copy_(values)
    return rows
