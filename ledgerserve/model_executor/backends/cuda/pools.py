"""The KV pages and the recurrent states. Each pool has one more row than was asked for: row 0 is scratch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ledgerserve.architectures.parts import KvShape, StateShape
from ledgerserve.model_executor.backends.cuda.device import Device


class KvPool:
    """A region for each stored row, so that its pages lie close together and the last pages end every region."""

    def __init__(self, device: Device, shapes: Sequence[KvShape], page_size: int, dtype: torch.dtype) -> None:
        self.row_bytes = [shape.parts * shape.kv_heads * shape.head_dim * dtype.itemsize for shape in shapes]
        self._groups, self._pages = [shape.group for shape in shapes], [0] * len(shapes)
        self.regions = [
            device.region(size / sum(self.row_bytes[row] for row in self.rows_of(group)))
            for size, group in zip(self.row_bytes, self._groups, strict=True)
        ]
        self.layers = [
            region.rows((shape.parts, page_size, shape.kv_heads, shape.head_dim), dtype)
            for region, shape in zip(self.regions, shapes, strict=True)
        ]
        for group in set(self._groups):
            self.resize(0, group)

    def rows_of(self, group: int) -> list[int]:
        return [row for row, own in enumerate(self._groups) if own == group]

    def resize(self, pages: int, group: int) -> None:
        for row in self.rows_of(group):
            self.regions[row].resize((pages + 1) * self.layers[row].stride(0) * self.layers[row].element_size())
            self._pages[row] = pages

    def as_bytes(self, row: int) -> Tensor:
        return self.layers[row][1 : self._pages[row] + 1].view(torch.uint8).movedim(3, 1)


class StatePool:
    """A slot is contiguous, so one copy moves it."""

    def __init__(self, device: Device, shape: StateShape) -> None:
        self.shape, self.region = shape, device.region()
        self._rows = self.region.rows((shape.slot_floats,), torch.float32)
        by_layer, inputs = self._rows.view(len(self._rows), shape.layers, -1), (shape.conv_width - 1) * shape.channels
        self.inputs, self.matrices = by_layer[:, :, :inputs].unbind(1), by_layer[:, :, inputs:].unbind(1)
        self.resize(0)

    def resize(self, slots: int) -> None:
        self.region.resize((slots + 1) * 4 * self.shape.slot_floats)
        self._slots = slots

    def copy(self, source: int, target: int) -> None:
        self._rows[target + 1].copy_(self._rows[source + 1])

    def as_bytes(self) -> Tensor:
        return self._rows[1 : self._slots + 1].view(torch.uint8)
