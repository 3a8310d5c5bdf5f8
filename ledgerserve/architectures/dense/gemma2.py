"""Gemma 2: a norm before and after each part, a window in every other layer, and caps on scores and logits."""

from typing import Any, ClassVar, Self

from msgspec.structs import replace

from ledgerserve.architectures.family import SLIDING, TypedTransformer
from ledgerserve.architectures.files import Count, Positive, Size
from ledgerserve.architectures.gguf.facts import GgufFacts, layer_count
from ledgerserve.architectures.gguf.header import Header
from ledgerserve.architectures.layers import Activation, AttentionSpec, Layer, MlpSpec, NormSpec
from ledgerserve.architectures.rope import Rope
from ledgerserve.architectures.spec import ModelSpec

GELU = Activation("gelu_tanh")


def gemma_keys(header: Header, largest: int = 0) -> dict[str, Any]:
    """No key holds the scale on scores. It is unusual only in the model with the `largest` number of layers."""
    width, heads = header.get("{arch}.embedding_length", int), header.get("{arch}.attention.head_count", int)
    is_largest = layer_count(header) == largest
    return {
        "query_pre_attn_scalar": width // max(heads, 1) if is_largest else header.find("{arch}.attention.key_length"),
        "sliding_window": header.find("{arch}.attention.sliding_window"),
        "attn_logit_softcapping": header.find("{arch}.attn_logit_softcapping") or None,
        "final_logit_softcapping": header.find("{arch}.final_logit_softcapping") or None,
    }


class Gemma2(TypedTransformer):
    model_types: ClassVar = {"Gemma2ForCausalLM": "gemma2"}
    tensor_names: ClassVar = TypedTransformer.tensor_names | {
        r"\.post_attention_layernorm\.": ".mixer_output_norm.",
        r"\.pre_feedforward_layernorm\.": ".post_attention_layernorm.",  # Llama's name for the MLP's norm.
        r"\.post_feedforward_layernorm\.": ".mlp_output_norm.",
    }
    hidden_acts: ClassVar = ("gelu_pytorch_tanh", "gelu_new")
    fits_float16: ClassVar = False
    gguf: ClassVar = GgufFacts(("gemma2",), derived=lambda header: gemma_keys(header, largest=46))

    vocab_size: Size = 256000
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    max_position_embeddings: Size = 8192
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    query_pre_attn_scalar: Positive = 256
    sliding_window: Count | None = 4096
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0

    @classmethod
    def read(cls, architecture: str, raw: dict[str, Any]) -> Self:
        """Its `hidden_act` is left over from Gemma 1, where it was wrong."""
        return super().read(architecture, raw | {"hidden_act": raw.get("hidden_activation") or cls.hidden_acts[0]})

    def norm(self) -> NormSpec:
        return NormSpec(self.rms_norm_eps, offset=1.0)

    def slides(self, index: int) -> bool:
        return self.has_type(index, SLIDING, untyped=index % 2 == 0)

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        return replace(
            super().attention(index, rope),
            window=(self.sliding_window or 0) * self.slides(index),
            scale=self.query_pre_attn_scalar**-0.5,
            cap=self.attn_logit_softcapping or 0.0,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
        )

    def dense(self) -> MlpSpec:
        return MlpSpec(self.intermediate_size, activation=GELU)

    def layer(self, index: int, rope: Rope) -> Layer:
        return replace(super().layer(index, rope), output_norm=self.norm())

    def spec(self, rope: Rope) -> ModelSpec:
        cap = self.final_logit_softcapping or 0.0
        return replace(super().spec(rope), embedding_scale=self.hidden_size**0.5, logits_cap=cap)
