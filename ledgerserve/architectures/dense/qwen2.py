"""Qwen2 and Qwen2.5: biases on q, k and v, and perhaps a window in the later layers."""

from typing import ClassVar

from msgspec.structs import replace

from ledgerserve.architectures.family import SLIDING, TypedTransformer
from ledgerserve.architectures.files import Count, Size
from ledgerserve.architectures.gguf.facts import GgufFacts
from ledgerserve.architectures.layers import AttentionSpec
from ledgerserve.architectures.rope import Rope


class Qwen2(TypedTransformer):
    model_types: ClassVar = {"Qwen2ForCausalLM": "qwen2"}
    gguf: ClassVar = GgufFacts(("qwen2",))

    max_position_embeddings: Size = 32768
    num_key_value_heads: Size | None = 32
    sliding_window: Count | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        slides = self.use_sliding_window and self.has_type(index, SLIDING, untyped=index >= self.max_window_layers)
        window = self.sliding_window if slides else 0
        return replace(super().attention(index, rope), qkv_bias=True, window=window or 0)
