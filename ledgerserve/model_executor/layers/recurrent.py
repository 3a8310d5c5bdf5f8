"""What the recurrent mixers share."""

import torch
from torch import Tensor

from ledgerserve.architectures.layers import RecurrentSpec
from ledgerserve.architectures.parts import Split
from ledgerserve.model_executor.backends.ops import M
from ledgerserve.model_executor.weights.loader import Loader, TensorSlice, span


class RecurrentHeads:
    """A shard's recurrent heads."""

    def __init__(self, spec: RecurrentSpec, split: Split) -> None:
        self._whole, self._conv_bias = spec.shape, spec.conv_bias
        self.of_keys, self.of_values = spec.shape.own_heads(split)

    def values(self, offset: int = 0) -> range:
        return span(self.of_values, self._whole.value_dim, offset)

    def keys(self, offset: int) -> range:
        return span(self.of_keys, self._whole.key_dim, offset)

    def scalars(self, name: str) -> TensorSlice:
        return TensorSlice(name, (self._whole.value_heads,), [self.of_values])

    def shared(self, load: Loader[M], prefix: str, channels: list[range]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The tensors of `Recurrent`. `channels` are where q, k and v lie among those that are stored."""
        conv = TensorSlice(f"{prefix}.conv1d.weight", (self._whole.channels, 1, self._whole.conv_width), channels)
        return (
            load.vector(conv, lambda weight: weight[:, 0].T),
            load.vector(conv.bias) if self._conv_bias else load.constant(torch.zeros(conv.kept[0])),
            load.vector(self.scalars(f"{prefix}.dt_bias")),
            load.vector(self.scalars(f"{prefix}.A_log"), lambda log: -log.exp()),
        )
