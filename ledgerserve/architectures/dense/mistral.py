"""Mistral: a window in every layer."""

from typing import ClassVar

from msgspec.structs import replace

from ledgerserve.architectures.family import SLIDING, TypedTransformer
from ledgerserve.architectures.files import Count, Size
from ledgerserve.architectures.layers import AttentionSpec
from ledgerserve.architectures.rope import Rope


class MistralFamily(TypedTransformer):
    model_types: ClassVar = {"MistralForCausalLM": "mistral"}

    max_position_embeddings: Size = 131072
    num_key_value_heads: Size | None = 8
    sliding_window: Count | None = 4096

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        window = self.sliding_window if self.has_type(index, SLIDING, untyped=True) else 0
        return replace(super().attention(index, rope), window=window or 0)
