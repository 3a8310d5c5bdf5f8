"""What every kind of layer is made with."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

import torch
from torch import Tensor

from ledgerserve.architectures.layers import AttentionSpec, NormSpec
from ledgerserve.architectures.parts import Shard
from ledgerserve.architectures.rope import Rope
from ledgerserve.model_executor.backends.ops import M, Rotary
from ledgerserve.model_executor.layers.rope import rotary_frequencies
from ledgerserve.model_executor.weights.loader import Loader, TensorSlice


@dataclass(frozen=True)
class LayerContext(Generic[M]):
    load: Loader[M]
    hidden_size: int
    shard: Shard
    first_position: int = 0  # That attention sees.
    axes: tuple[int, ...] = ()  # Of the rotary pairs.
    carried: dict[str, Any] = field(default_factory=dict)  # Activations that a layer leaves for later ones in a pass.
    _rotaries: dict[tuple[Rope, int], Rotary] = field(default_factory=dict)

    def norm(
        self, spec: NormSpec, module: str, size: int | None = None, scale: float = 1.0, order: Sequence[range] = ()
    ) -> Tensor:
        stored = TensorSlice(f"{module}.weight", (size or self.hidden_size,), order)
        if not spec.weighted:
            return self.load.constant(torch.full(stored.kept, scale))
        return self.load.vector(stored, lambda weight: (weight + spec.offset) * scale)

    def rotary(self, spec: AttentionSpec) -> Rotary:
        """Layers that turn alike share one, so that a back end computes its angles once in a pass."""
        if (key := (spec.rope, spec.head_dim)) not in self._rotaries:
            frequencies, scale = rotary_frequencies(*key)
            axes = self.load.constant(torch.tensor(self.axes, dtype=torch.float32)) if self.axes else None
            self._rotaries[key] = Rotary(self.load.constant(frequencies), scale, axes)
        return self._rotaries[key]
