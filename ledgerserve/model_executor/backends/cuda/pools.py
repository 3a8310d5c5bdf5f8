"""The KV pages and the recurrent states. Each pool has one more row than was asked for: row 0 is scratch."""

import torch
from torch import Tensor

from ledgerserve.architectures.parts import KvShape, StateShape
from ledgerserve.model_executor.backends.cuda.device import Device


class KvPool:
    """A region for each layer, so that a layer's pages lie close together and the last pages end every region."""

    def __init__(self, device: Device, shape: KvShape, page_size: int, dtype: torch.dtype) -> None:
        self.regions = [device.region(1 / shape.layers) for _ in range(shape.layers)]
        self.layers = [region.rows((2, page_size, shape.kv_heads, shape.head_dim), dtype) for region in self.regions]
        self.resize(0)

    def resize(self, pages: int) -> None:
        for region, layer in zip(self.regions, self.layers, strict=True):
            region.resize((pages + 1) * layer.stride(0) * layer.element_size())
        self._pages = pages

    def as_bytes(self) -> list[Tensor]:
        return [layer[1 : self._pages + 1].view(torch.uint8).movedim(3, 1) for layer in self.layers]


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

    def as_bytes(self) -> list[Tensor]:
        return [self._rows[1 : self._slots + 1].view(torch.uint8)]
