"""Granite 3: Llama with four multipliers."""

from typing import ClassVar

from msgspec.structs import replace

from ledgerserve.architectures.dense.llama import Llama
from ledgerserve.architectures.files import Positive
from ledgerserve.architectures.layers import AttentionSpec
from ledgerserve.architectures.rope import Rope
from ledgerserve.architectures.spec import ModelSpec


class Granite(Llama):
    model_types: ClassVar = {"GraniteForCausalLM": "granite"}

    attention_multiplier: Positive | None = 1.0
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        return replace(super().attention(index, rope), scale=self.attention_multiplier)

    def spec(self, rope: Rope) -> ModelSpec:
        return replace(
            super().spec(rope),
            embedding_scale=self.embedding_multiplier,
            residual_scale=self.residual_multiplier,
            logits_scale=1 / self.logits_scaling,
        )
