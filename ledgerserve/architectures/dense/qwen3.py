"""Qwen3: Qwen2 with a norm on queries and keys in place of its biases."""

from typing import ClassVar

from msgspec.structs import replace

from ledgerserve.architectures.dense.qwen2 import Qwen2
from ledgerserve.architectures.files import Size
from ledgerserve.architectures.gguf.facts import GgufFacts
from ledgerserve.architectures.layers import AttentionSpec
from ledgerserve.architectures.rope import Rope


class Qwen3(Qwen2):
    model_types: ClassVar = {"Qwen3ForCausalLM": "qwen3"}
    gguf: ClassVar = GgufFacts(("qwen3",))

    head_dim: Size | None = 128
    attention_bias: bool = False

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        bias = self.attention_bias
        return replace(super().attention(index, rope), qkv_bias=bias, output_bias=bias, head_norm=self.norm())
