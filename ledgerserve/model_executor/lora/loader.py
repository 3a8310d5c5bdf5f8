"""Layers know nothing of adapters: the matrices that they load come with their slots."""

from typing import Any

from ledgerserve.model_executor.backends.ops import M
from ledgerserve.model_executor.lora.slots import WorkerAdapters
from ledgerserve.model_executor.weights.loader import TensorSlice, WeightLoader


class AdaptingLoader(WeightLoader[M]):
    def __init__(self, slots: WorkerAdapters[Any, M], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._slots = slots
        slots.allocate()

    def matrix(self, *pieces: TensorSlice, bias: bool = False, qkv: bool = False) -> M:
        return self._slots.attach(super().matrix(*pieces, bias=bias, qkv=qkv), pieces)

    def gated_matrix(self, gate: TensorSlice, up: TensorSlice, *, bias: bool = False) -> M:
        return self._slots.attach(super().gated_matrix(gate, up, bias=bias), (gate, up))
