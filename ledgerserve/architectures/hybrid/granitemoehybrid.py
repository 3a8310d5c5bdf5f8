"""Granite 4: Granite MoE with Mamba2 in most layers. It may have only the shared expert, or only attention."""

from typing import Any, ClassVar, Literal

from ledgerserve.architectures.family import RECURRENT, ConvWidth
from ledgerserve.architectures.files import Count, Size
from ledgerserve.architectures.gguf.facts import GgufFacts, layer_types, recurrent_head_size
from ledgerserve.architectures.gguf.header import Header
from ledgerserve.architectures.hybrid.mamba2 import TimeStepLimit, check_time_step
from ledgerserve.architectures.layers import Mamba2Spec
from ledgerserve.architectures.moe.granitemoe import GraniteMoe
from ledgerserve.architectures.parts import StateShape


def _from_gguf(header: Header) -> dict[str, Any]:
    """Files of a model without Mamba2 layers are called granite or granitemoe."""
    experts, types = header.get("{arch}.expert_count", int, 0), layer_types(header)
    size = 0 if experts else header.get("{arch}.feed_forward_length", int)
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


class GraniteMoeHybrid(GraniteMoe):
    model_types: ClassVar = {"GraniteMoeHybridForCausalLM": "granitemoehybrid"}
    other_keys: ClassVar = {"layers_block_type": "layer_types"}
    null_is_default = ("mamba_", "intermediate_size", "shared_intermediate_size", "num_local_experts")
    gguf: ClassVar = GgufFacts(("granitehybrid", "granite", "granitemoe"), derived=_from_gguf, paired_rope=True)

    intermediate_size: Size = 11008  # Of an expert.
    shared_intermediate_size: Count = 1024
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

    def check(self) -> None:
        super().check()
        check_time_step(self.time_step_limit)

    def turning(self) -> tuple[int, float]:
        return self.head_size, 1 if self.position_embedding_type == "rope" else 0

    def recurrence(self) -> Mamba2Spec:
        heads = self.mamba_n_heads
        head_dim = self.mamba_expand * self.hidden_size // heads if self.mamba_d_head == "auto" else self.mamba_d_head
        shape = StateShape(self.mamba_n_groups, heads, self.mamba_d_state, head_dim, self.mamba_d_conv)
        return Mamba2Spec(shape, self.rms_norm_eps, self.mamba_conv_bias, self.mamba_proj_bias)

    def is_recurrent(self, index: int) -> bool:
        return self.has_type(index, *RECURRENT, untyped=True)
