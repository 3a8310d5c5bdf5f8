"""Llama 2 and 3, SmolLM2: and the many other models that are published under its name."""

from typing import ClassVar

from msgspec.structs import replace

from ledgerserve.architectures.family import TypedTransformer
from ledgerserve.architectures.files import Size
from ledgerserve.architectures.gguf.facts import GgufFacts
from ledgerserve.architectures.layers import AttentionSpec, MlpSpec
from ledgerserve.architectures.rope import Rope


class Llama(TypedTransformer):
    model_types: ClassVar = {"LlamaForCausalLM": "llama"}
    gguf: ClassVar = GgufFacts(("llama",), paired_rope=True)  # Mistral's files are these too, without a window.

    max_position_embeddings: Size = 2048
    attention_bias: bool = False
    mlp_bias: bool = False

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        return replace(super().attention(index, rope), qkv_bias=self.attention_bias, output_bias=self.attention_bias)

    def dense(self) -> MlpSpec:
        return MlpSpec(self.intermediate_size, self.mlp_bias)
