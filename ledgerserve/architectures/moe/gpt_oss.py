"""gpt-oss: a window in every other layer, attention sinks, biases everywhere, and a clamped SwiGLU."""

from typing import Any, ClassVar

from msgspec.structs import replace

from ledgerserve.architectures.family import SLIDING, TypedTransformer
from ledgerserve.architectures.files import Count, Positive, Size
from ledgerserve.architectures.gguf.facts import LOCAL_EXPERT_KEYS, GgufFacts
from ledgerserve.architectures.layers import Activation, AttentionSpec, ExpertsSpec, Stacking
from ledgerserve.architectures.rope import Rope, with_default

_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}


class GptOss(TypedTransformer):
    model_types: ClassVar = {"GptOssForCausalLM": "gpt_oss"}
    tensor_names: ClassVar = TypedTransformer.tensor_names | {
        r"\.mlp\.router\.": ".mlp.gate.",
        r"\.experts\.experts\.": ".experts.",  # As llm-compressor stores each expert by itself.
    }
    other_keys: ClassVar = {"num_experts": "num_local_experts"}
    default_theta: ClassVar = 150000.0
    gguf: ClassVar = GgufFacts(
        ("gpt-oss",),
        LOCAL_EXPERT_KEYS | {"sliding_window": "attention.sliding_window"},
        rope=lambda header: {"truncate": False},
    )

    max_position_embeddings: Size = 131072
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = True
    sliding_window: Count | None = 128
    num_local_experts: Size = 128
    num_experts_per_tok: Count = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    def rope(self, sources: list[dict[str, Any]]) -> Rope:
        return super().rope(with_default(sources, _YARN))

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        bias, slides = self.attention_bias, self.has_type(index, SLIDING, untyped=index % 2 == 0)
        window = self.sliding_window if slides else 0
        return replace(super().attention(index, rope), qkv_bias=bias, output_bias=bias, window=window or 0, sinks=True)

    def experts(self) -> ExpertsSpec:
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        activation = Activation("clamped_silu", self.swiglu_limit, self.swiglu_alpha)
        return ExpertsSpec(
            *sizes, activation=activation, bias=True, stacking=Stacking(transposed=True, interleaved=True)
        )
