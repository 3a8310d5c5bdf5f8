"""Granite 4: Mamba2 and attention, an MLP in every layer with or without experts beside it, and four multipliers."""

from typing import Any, ClassVar, Literal

from msgspec.structs import replace

from ledgerserve.architectures.family import RECURRENT, ConvWidth, TypedTransformer
from ledgerserve.architectures.files import Count, Positive, Size
from ledgerserve.architectures.gguf.facts import GgufFacts, layer_types, recurrent_head_size
from ledgerserve.architectures.gguf.header import Header
from ledgerserve.architectures.hybrid.mamba2 import TimeStepLimit, check_time_step
from ledgerserve.architectures.layers import (
    AttentionSpec,
    ExpertsSpec,
    Mamba2Spec,
    MlpSpec,
)
from ledgerserve.architectures.parts import StateShape
from ledgerserve.architectures.rope import Rope
from ledgerserve.architectures.spec import ModelSpec


def _from_gguf(header: Header) -> dict[str, Any]:
    """Files of a model without Mamba2 layers are called granite or granitemoe."""
    experts, types = header.get("{arch}.expert_count", int, 0), layer_types(header)
    size = None if experts else header.get("{arch}.feed_forward_length", int)
    raw = {
        "layer_types": types,
        "position_embedding_type": "rope" if header.get("{arch}.rope.scaling.finetuned", bool, True) else "nope",
        "num_local_experts": experts,
        "num_experts_per_tok": header.get("{arch}.expert_used_count", int, 0),
        "shared_intermediate_size": header.get("{arch}.expert_shared_feed_forward_length", int, size),
        "attention_multiplier": header.find("{arch}.attention.scale"),
        "embedding_multiplier": header.get("{arch}.embedding_scale", float, 1.0),
        "residual_multiplier": header.get("{arch}.residual_scale", float, 1.0),
        "logits_scaling": header.get("{arch}.logit_scale", float, 1.0),
    }
    if "linear_attention" not in types:
        return raw
    keys = {"n_groups": "group_count", "n_heads": "time_step_rank", "d_state": "state_size", "d_conv": "conv_kernel"}
    mamba = {f"mamba_{ours}": header.get(f"{{arch}}.ssm.{theirs}", int) for ours, theirs in keys.items()}
    return raw | mamba | {"mamba_d_head": recurrent_head_size(header)}


class GraniteMoeHybrid(TypedTransformer):
    model_types: ClassVar = {"GraniteMoeHybridForCausalLM": "granitemoehybrid"}
    tensor_names: ClassVar = TypedTransformer.tensor_names | {
        r"\.block_sparse_moe\.router(\.layer)?\.": ".mlp.gate.",
        r"\.block_sparse_moe\.(input_linear\.weight|experts\.gate_up_proj)": ".mlp.experts.gate_up_proj",
        r"\.block_sparse_moe\.(output_linear\.weight|experts\.down_proj)": ".mlp.experts.down_proj",
        r"\.block_sparse_moe\.experts\.": ".mlp.experts.",  # Quantizers store each expert by itself.
    }
    other_keys: ClassVar = {"layers_block_type": "layer_types"}
    null_is_default = ("mamba_", "intermediate_size", "shared_intermediate_size", "num_local_experts")
    gguf: ClassVar = GgufFacts(("granitehybrid", "granite", "granitemoe"), derived=_from_gguf, paired_rope=True)

    max_position_embeddings: Size = 2048
    intermediate_size: Size = 11008  # Of an expert.
    shared_intermediate_size: Size = 1024
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2
    attention_bias: bool = False
    position_embedding_type: str | None = None
    mamba_n_groups: Size = 1
    mamba_n_heads: Size = 128
    mamba_d_state: Size = 256
    mamba_d_head: Size | Literal["auto"] = "auto"
    mamba_d_conv: ConvWidth = 4
    mamba_expand: Size = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: TimeStepLimit = None
    attention_multiplier: Positive | None = 1.0
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def check(self) -> None:
        super().check()
        check_time_step(self.time_step_limit)

    def turning(self) -> tuple[int, float]:
        return self.head_size, 1 if self.position_embedding_type == "rope" else 0

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        bias = self.attention_bias
        return replace(super().attention(index, rope), qkv_bias=bias, output_bias=bias, scale=self.attention_multiplier)

    def recurrence(self) -> Mamba2Spec:
        heads = self.mamba_n_heads
        head_dim = self.mamba_expand * self.hidden_size // heads if self.mamba_d_head == "auto" else self.mamba_d_head
        shape = StateShape(self.mamba_n_groups, heads, self.mamba_d_state, head_dim, self.mamba_d_conv)
        return Mamba2Spec(shape, self.rms_norm_eps, self.mamba_conv_bias, self.mamba_proj_bias)

    def is_recurrent(self, index: int) -> bool:
        return self.has_type(index, *RECURRENT, untyped=True)

    def dense(self) -> MlpSpec:
        size = self.shared_intermediate_size
        return MlpSpec(size, module="shared_mlp", gate_up=("input_linear",), down="output_linear")

    def experts(self) -> ExpertsSpec | None:
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        return ExpertsSpec(*sizes, shared=self.dense()) if self.num_local_experts else None

    def spec(self, rope: Rope) -> ModelSpec:
        return replace(
            super().spec(rope),
            embedding_scale=self.embedding_multiplier,
            residual_scale=self.residual_multiplier,
            logits_scale=1 / self.logits_scaling,
        )
