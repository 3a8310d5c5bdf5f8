"""Nemotron-H: each layer is only one of Mamba2, attention without positions, an ungated MLP, and experts of it."""

from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
from msgspec.structs import replace

from ledgerserve.architectures.family import ConvWidth
from ledgerserve.architectures.files import Count, Positive, Size, convert
from ledgerserve.architectures.gguf.facts import GgufFacts, layers_with, recurrent_head_size
from ledgerserve.architectures.gguf.header import Header
from ledgerserve.architectures.hybrid.mamba2 import TimeStepLimit, check_time_step
from ledgerserve.architectures.layers import Activation, AttentionSpec, ExpertsSpec, Layer, Mamba2Spec, MlpSpec
from ledgerserve.architectures.moe.deepseek_moe import DeepseekMoe, experts_from_gguf
from ledgerserve.architectures.parts import StateShape
from ledgerserve.architectures.rope import Rope
from ledgerserve.protocol.errors import ConfigError

_Type = Literal["linear_attention", "mamba", "full_attention", "attention", "mlp", "moe"]
_LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E"}


def _from_gguf(header: Header) -> dict[str, Any]:
    signs = "ssm_a", "attn_output.weight", "ffn_gate_inp.weight"  # Of the letters M, * and E.
    marks = zip(*(layers_with(header, name) for name in signs), strict=True)
    # For a dense model, the converter may write a `feed_forward_length` of 0.
    sizes = [tensor.shape[0] for name, tensor in header.tensors.items() if name.endswith(".ffn_up.weight")]
    return experts_from_gguf(header) | {
        "hybrid_override_pattern": "".join("M*E"[has.index(True)] if any(has) else "-" for has in marks),
        "intermediate_size": max(sizes, default=1),
        "mamba_head_dim": recurrent_head_size(header),
        "moe_shared_expert_intermediate_size": header.get("{arch}.expert_shared_feed_forward_length", int, 0),
        "moe_latent_size": header.find("{arch}.moe_latent_size"),
    }


class NemotronH(DeepseekMoe, kw_only=True):
    model_types: ClassVar = {"NemotronHForCausalLM": "nemotron_h"}
    tensor_names: ClassVar = {
        r"^(backbone\.|(?=(embeddings|layers|norm_f)\.))": "model.",
        r"^model\.embeddings?\.": "model.embed_tokens.",
        r"^model\.norm_f\.": "model.norm.",
        r"(?<=\d)\.norm\.": ".input_layernorm.",
        r"\.mixer\.(?=[qkvo]_proj\.)": ".self_attn.",
        r"\.mixer\.(?=(in_proj|out_proj|conv1d|norm|A_log|D|dt_bias)\b)": ".mamba.",
        r"\.mixer\.": ".mlp.",
    }
    other_keys: ClassVar = DeepseekMoe.other_keys | {
        "layer_norm_epsilon": "rms_norm_eps",
        "mamba_hidden_act": "hidden_act",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_dt_limit": "time_step_limit",
        "mamba_conv_bias": "use_conv_bias",
    }
    gguf: ClassVar = GgufFacts(
        ("nemotron_h", "nemotron_h_moe"),
        {
            "rms_norm_eps": "attention.layer_norm_epsilon",
            "n_groups": "ssm.group_count",
            "mamba_num_heads": "ssm.time_step_rank",
            "ssm_state_size": "ssm.state_size",
            "conv_kernel": "ssm.conv_kernel",
        },
        _from_gguf,
    )

    hybrid_override_pattern: Annotated[str, msgspec.Meta(pattern=r"^[M*E-]+\Z")]  # A letter for each layer.
    max_position_embeddings: Size = 4096
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = False
    sliding_window: None = None
    mlp_hidden_act: Literal["relu2", "silu"] = "relu2"
    mlp_bias: bool = False
    n_groups: Size = 8
    mamba_num_heads: Size = 128
    mamba_head_dim: Size = 64
    ssm_state_size: Size = 128
    conv_kernel: ConvWidth = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    time_step_limit: TimeStepLimit = None
    n_routed_experts: Size = 8
    num_experts_per_tok: Count = 2
    moe_intermediate_size: Size = 7688
    moe_shared_expert_intermediate_size: Count = 7688
    moe_latent_size: Size | None = None
    n_group: Size | None = 1
    topk_group: Size | None = 1
    routed_scaling_factor: Positive = 1.0

    @classmethod
    def read(cls, architecture: str, raw: dict[str, Any]) -> Self:
        """Transformers saves a list in place of the pattern, and no number of layers."""
        listed = raw.get("layer_types") or raw.get("layers_block_type") or []
        types = convert(listed, list[_Type], "`layers_block_type`")
        pattern = "".join(_LETTERS[one] for one in types) or str(raw.get("hybrid_override_pattern") or "ME*-")
        keys = {"num_hidden_layers": len(pattern)} | raw | {"hybrid_override_pattern": pattern}
        return super().read(architecture, keys)

    def check(self) -> None:
        super().check()
        check_time_step(self.time_step_limit)
        pattern, layers = self.hybrid_override_pattern, self.num_hidden_layers
        if len(pattern) < layers:
            raise ConfigError(f"The pattern {pattern} names {len(pattern)} of {layers} layers. Mend config.json.")
        if not {"M", "*"} & set(pattern[:layers]):
            raise ConfigError(f"No layer of {pattern[:layers]} looks at earlier tokens. Mend config.json.")

    def turning(self) -> tuple[int, float]:
        return self.head_size, 0

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        return replace(super().attention(index, rope), qkv_bias=self.attention_bias, output_bias=self.attention_bias)

    def recurrence(self) -> Mamba2Spec:
        sizes = self.n_groups, self.mamba_num_heads, self.ssm_state_size, self.mamba_head_dim, self.conv_kernel
        return Mamba2Spec(StateShape(*sizes), self.rms_norm_eps, self.use_conv_bias, self.use_bias)

    def dense(self) -> MlpSpec:
        activation = Activation(self.mlp_hidden_act)
        return MlpSpec(self.intermediate_size, self.mlp_bias, gate_up=("up_proj",), activation=activation, gated=False)

    def experts(self) -> ExpertsSpec | None:
        if "E" not in self.hybrid_override_pattern or (gated := super().experts()) is None:
            return None
        dense, size = self.dense(), self.moe_shared_expert_intermediate_size
        shared = replace(dense, size=size, module="mlp.shared_experts") if size else None
        ungated = replace(gated, gated=False, activation=dense.activation, shared=shared)
        return replace(ungated, latent_size=self.moe_latent_size or 0, latent_bias=self.mlp_bias)

    def layer(self, index: int, rope: Rope) -> Layer:
        letter = self.hybrid_override_pattern[index]
        if letter in "M*":
            return Layer(self.norm(), self.recurrence() if letter == "M" else self.attention(index, rope))
        return Layer(mlp_norm=self.norm(), mlp=self.experts() if letter == "E" else self.dense())
