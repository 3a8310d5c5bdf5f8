"""Qwen3.5, with or without experts: Gated DeltaNet, and gated attention in every few layers."""

from typing import Any, ClassVar, Literal

from msgspec.structs import replace

from ledgerserve.architectures.family import RECURRENT, ConvWidth, TypedTransformer
from ledgerserve.architectures.files import Count, Size
from ledgerserve.architectures.gguf.facts import EXPERT_KEYS, GgufFacts, layer_types, recurrent_head_size, sparse_layers
from ledgerserve.architectures.gguf.header import Header
from ledgerserve.architectures.layers import AttentionSpec, DeltaNetSpec, ExpertsSpec, Layer, MlpSpec, NormSpec
from ledgerserve.architectures.parts import StateShape
from ledgerserve.architectures.rope import Rope
from ledgerserve.protocol.errors import ConfigError

_GGUF_KEYS = {
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_key_head_dim": "ssm.state_size",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
}


def _from_gguf(header: Header) -> dict[str, Any]:
    return {"layer_types": layer_types(header), "linear_value_head_dim": recurrent_head_size(header)}


class Qwen35(TypedTransformer):
    model_types: ClassVar = {"Qwen3_5ForConditionalGeneration": "qwen3_5", "Qwen3_5ForCausalLM": "qwen3_5_text"}
    gguf: ClassVar = GgufFacts(("qwen35",), _GGUF_KEYS, _from_gguf, tiled_values=True)
    other_keys: ClassVar = {"mtp_num_hidden_layers": "num_nextn_predict_layers"}
    mtp_layout: ClassVar = "own prefix"

    max_position_embeddings: Size = 32768
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    attention_bias: bool = False
    full_attention_interval: Count = 4  # 0 is never.
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_conv_kernel_dim: ConvWidth = 4
    mtp_use_dedicated_embeddings: bool | None = False
    output_gate_type: Literal["silu", "swish"] | None = None  # Of Gated DeltaNet. Transformers ignores it.

    def turning(self) -> tuple[int, float]:
        return self.head_size, 0.25

    def norm(self) -> NormSpec:
        return NormSpec(self.rms_norm_eps, offset=1.0)

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        bias, plain = self.attention_bias, super().attention(index, rope)
        return replace(plain, qkv_bias=bias, output_bias=bias, head_norm=self.norm(), gated=True)

    def recurrence(self) -> DeltaNetSpec:
        heads = self.linear_num_key_heads, self.linear_num_value_heads
        shape = StateShape(*heads, self.linear_key_head_dim, self.linear_value_head_dim, self.linear_conv_kernel_dim)
        return DeltaNetSpec(shape, self.rms_norm_eps)

    def is_recurrent(self, index: int) -> bool:
        interval = self.full_attention_interval
        return self.has_type(index, *RECURRENT, untyped=not interval or (index + 1) % interval > 0)

    def mtp_layer(self, rope: Rope) -> Layer:
        if self.mtp_use_dedicated_embeddings:
            raise ConfigError("`mtp_use_dedicated_embeddings` is not supported. Give another --speculative-algorithm.")
        return super().mtp_layer(rope)


class Qwen35Moe(Qwen35):
    model_types: ClassVar = {
        "Qwen3_5MoeForConditionalGeneration": "qwen3_5_moe",
        "Qwen3_5MoeForCausalLM": "qwen3_5_moe_text",
    }
    gguf: ClassVar = GgufFacts(
        ("qwen35moe",),
        _GGUF_KEYS | EXPERT_KEYS | {"shared_expert_intermediate_size": "expert_shared_feed_forward_length"},
        lambda header: _from_gguf(header) | sparse_layers(header),
        tiled_values=True,
    )

    intermediate_size: Size = 5632
    num_key_value_heads: Size | None = 2
    num_experts: Count = 256
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Count = 512

    def experts(self) -> ExpertsSpec | None:
        size = self.shared_expert_intermediate_size
        shared = MlpSpec(size, module="mlp.shared_expert") if size else None
        sizes = self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        return ExpertsSpec(*sizes, shared=shared, shared_gate=True) if self.num_experts else None
