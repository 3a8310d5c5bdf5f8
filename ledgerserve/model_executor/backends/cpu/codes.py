"""Describes quantized weights to the kernels: the layout that holds an encoding, and where a weight's parts are."""

import math

import numpy as np
import torch
from torch import Tensor

from ledgerserve.model_executor.backends.cpu import native
from ledgerserve.model_executor.backends.cpu.native import Format, Layout, Levels
from ledgerserve.model_executor.backends.ops import Ints
from ledgerserve.model_executor.weights.weight import LEAST_GROUP, Encoding, Quantized, Role
from ledgerserve.protocol.errors import ConfigError

FORMATS = {
    torch.float32: Format.FLOAT32,
    torch.float16: Format.FLOAT16,
    torch.bfloat16: Format.BFLOAT16,
    torch.float8_e4m3fn: Format.FLOAT8,
    torch.int8: Format.INT8,
    torch.uint8: Format.UINT8,
}
SLOTS: dict[Role, int] = {"scales": 0, "super_scales": 1, "zero_points": 2, "mins": 2, "super_mins": 3}
_LEVELS = {"integer": Levels.INTEGER, "e2m1": Levels.SMALL_TABLE, "iq4": Levels.TABLE, "e4m3": Levels.FLOAT8}


def has_kernels(encoding: Encoding) -> bool:
    parts, roles = encoding.parts, {part.role for part in encoding.parts}
    if any(part.dtype not in FORMATS or part.group % LEAST_GROUP for part in parts):
        return False
    if encoding.scattered and (len({part.group for part in parts}) > 1 or roles & {"super_scales", "super_mins"}):
        return False
    if encoding.levels != "integer":
        return roles <= {"scales", "super_scales"}
    return encoding.bits in (2, 3, 4, 5, 6, 8) and not ("zero_points" in roles and roles & {"mins", "super_mins"})


def layout_of(encoding: Encoding, inputs: int) -> Layout:
    """Its size depends on nothing else, so it can be planned, and all experts' are the same."""
    scattered = encoding.scattered and encoding.parts[0].group > 0
    spread = encoding.spread if scattered else 0
    halved = encoding.bits in (2, 3, 6) or encoding.levels == "e4m3" or any(part.group % 32 for part in encoding.parts)
    unit = 16 if halved or spread else 32
    # A rank's share of scattered inputs leaves groups of any size, and each is padded to whole units.
    width = native.padded(inputs + spread * (unit - 1))
    zero_points = any(part.role == "zero_points" for part in encoding.parts)
    layout = Layout(_LEVELS[encoding.levels], encoding.bits, encoding.zero, zero_points, width, unit, scattered)
    for part in encoding.parts:
        group, format = part.group or width, FORMATS[part.dtype]
        if part.role.startswith("super") and format != Format.FLOAT16:
            format = Format.FLOAT32
        if encoding.bits == 2 and format == Format.INT8:
            format = Format.UINT4  # Q2_K's would take a fifth more memory as bytes.
        layout.parts[SLOTS[part.role]] = native.Part(format, group, spread or math.ceil(width / group))
    layout.table_scale = 0.5 if encoding.levels == "e2m1" else 1
    if layout.levels in (Levels.SMALL_TABLE, Levels.TABLE):
        layout.table[:] = (encoding.table() / layout.table_scale).int().tolist()
    return layout


class CodedSource:
    """Keeps alive what `pointers` points to."""

    def __init__(self, weight: Quantized, layout: Layout) -> None:
        self.pointers, self._parts = native.Quantized(_strided(weight.codes)), []
        for part, values in zip(weight.encoding.parts, weight.parts, strict=True):
            stored = layout.parts[SLOTS[part.role]]
            assert len(values) == len(weight.codes) and values.shape[1] <= stored.count and values.dtype == part.dtype
            assert stored.format != Format.UINT4 or not (values.numpy() & -16).any(), "2-bit codes have 4-bit scales"
            self._parts.append(values.float() if stored.format == Format.FLOAT32 else values)
            self.pointers.parts[SLOTS[part.role]] = _strided(self._parts[-1])
        if layout.scattered:
            assert weight.groups is not None
            self.order = _order(weight.groups.numpy(), layout)
            self.pointers.order = native.address(self.order)


def _strided(tensor: Tensor) -> native.Strided:
    return native.Strided(tensor.data_ptr(), *(step * tensor.itemsize for step in tensor.stride()), tensor.shape[1])


def _order(groups: Ints, layout: Layout) -> Ints:
    """Sorts the inputs by group, and begins each group at a unit. abi.h says what the result holds."""
    sizes, unit, width = np.bincount(groups), layout.unit, layout.width
    units = -(-sizes // unit)
    if len(sizes) > layout.parts[0].count or units.sum() * unit > width:
        raise ConfigError(
            f"An act-order weight's g_idx gives groups of {sizes.min()} to {sizes.max()} inputs, but its config says "
            f"{layout.parts[0].group}. Quantize the model again, or use --kernel-backend reference."
        )
    order = np.concatenate([np.full(width, len(groups), np.int32), np.zeros(width // unit, np.int32)])
    padding = units * unit - sizes
    order[np.arange(len(groups)) + np.repeat(padding.cumsum() - padding, sizes)] = np.argsort(groups, kind="stable")
    order[width : width + units.sum()] = np.repeat(np.arange(len(sizes)), units)
    return order
