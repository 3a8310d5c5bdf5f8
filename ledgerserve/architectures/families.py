"""The families that we run natively, and how each one's config.json describes its layers."""

from typing import Annotated, Any, Literal

import msgspec

from ledgerserve.architectures.parts import Layer, Mixture, Positive, Recurrence, Size
from ledgerserve.protocol.errors import ConfigError

Count = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
_RECURRENT, _FULL, _SLIDING = ("linear_attention", "mamba"), ("full_attention", "attention"), "sliding_attention"


class Family(msgspec.Struct, frozen=True):
    model_type: str
    keys: tuple[str, ...]  # Those of `Fields` that its code in transformers reads. Others in config.json mean nothing.
    defaults: dict[str, Any]  # Where they are not those of `Fields`.
    spellings: dict[str, str] = {}  # Its own names for more of them.
    recurrence: Literal["delta_net", "mamba2"] | None = None


class Fields(msgspec.Struct, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    num_attention_heads: Size
    max_position_embeddings: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    position_embedding_type: str | None = "rope"
    turning: float | None = None  # The default `partial_rotary_factor`, in a family that has one.
    layer_types: list[str] | None = None
    sliding_window: Count | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28
    full_attention_interval: Count = 1  # 0 is never.

    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size | Literal["auto"] = 128
    linear_conv_kernel_dim: Annotated[int, msgspec.Meta(ge=2, le=64)] = 4
    expand: Size = 2
    use_conv_bias: bool = False
    use_bias: bool = False
    time_step_limit: tuple[float, float | dict[str, str] | None] | None = None

    num_experts: Count = 0
    num_experts_per_tok: Count = 0
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Count = 0
    norm_topk_prob: bool = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    attention_multiplier: Positive | None = None
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def check(self, family: Family) -> None:
        if self.hidden_act not in ("silu", "swish"):
            raise ConfigError(f"The activation {self.hidden_act} is not supported. Try --model-impl transformers.")
        _check_sharing(self.num_attention_heads, "attention heads", self.kv_heads, "KV heads")
        _check_sharing(self.linear_num_value_heads, "recurrent heads", self.linear_num_key_heads, "key heads or groups")
        if self.head_size == 0:
            raise ConfigError("The model has more attention heads than hidden_size. Mend config.json.")
        if other := set(self.layer_types or ()) - {*_FULL, _SLIDING, *(_RECURRENT if family.recurrence else ())}:
            raise ConfigError(f"A {family.model_type} model has no layers of type {min(other)}. Mend config.json.")
        if self.layer_types is not None and len(self.layer_types) < self.num_hidden_layers:
            raise ConfigError(
                f"`layer_types` names {len(self.layer_types)} of {self.num_hidden_layers} layers. Mend config.json."
            )
        if self.num_experts and not 1 <= self.num_experts_per_tok <= self.num_experts:
            raise ConfigError(
                f"A token cannot go to {self.num_experts_per_tok} of {self.num_experts} experts. Mend config.json."
            )
        least, most = self.time_step_limit or (0, None)
        if least > 0 or most not in (None, float("inf"), {"__float__": "Infinity"}):
            # Transformers applies it to prompts and not to answers, so no cached state could be right for both.
            raise ConfigError(f"A `time_step_limit` of {least} to {most} is not supported. Choose a model without one.")

    def layers(self, family: Family) -> tuple[Layer, ...]:
        return tuple(self._layer(family, index) for index in range(self.num_hidden_layers))

    def _layer(self, family: Family, index: int) -> Layer:
        if self.layer_types is not None:
            recurrent, slides = self.layer_types[index] in _RECURRENT, self.layer_types[index] == _SLIDING
        else:
            recurrent = not self.full_attention_interval or (index + 1) % self.full_attention_interval > 0
            slides = index >= self.max_window_layers
        window = (self.sliding_window or 0) if slides and self.use_sliding_window else 0
        if family.model_type == "mamba2":
            return Layer(recurrent, window, "none")
        sparse = (index + 1) % self.decoder_sparse_step == 0 and index not in (self.mlp_only_layers or ())
        return Layer(recurrent, window, "experts" if self.num_experts and sparse else "dense")

    def recurrence(self, family: Family) -> Recurrence | None:
        layers, value_dim = sum(layer.recurrent for layer in self.layers(family)), self.linear_value_head_dim
        if family.recurrence is None or not layers:
            return None
        return Recurrence(
            kind=family.recurrence,
            layers=layers,
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.expand * self.hidden_size // self.linear_num_value_heads
            if value_dim == "auto"
            else value_dim,
            conv_width=self.linear_conv_kernel_dim,
            conv_bias=self.use_conv_bias,
            projection_bias=self.use_bias,
        )

    def mixture(self, family: Family) -> Mixture | None:
        if not self.num_experts:
            return None
        granite = family.model_type == "granitemoehybrid"
        return Mixture(
            count=self.num_experts,
            chosen=self.num_experts_per_tok,
            size=self.moe_intermediate_size,
            normalize=self.norm_topk_prob,
            shared_size=self.intermediate_size if granite else self.shared_expert_intermediate_size,
            shared_gate=not granite,
        )


def _check_sharing(many: int, what: str, few: int, shared: str) -> None:
    if many % few:
        raise ConfigError(f"{many} {what} cannot share {few} {shared} evenly. Mend config.json.")


_BASE = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "max_position_embeddings",
    "hidden_act",
    "tie_word_embeddings",
)
_ATTENTION = (*_BASE, "num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps")
_DENSE = (*_ATTENTION, "intermediate_size", "layer_types")
_WINDOW = ("sliding_window", "use_sliding_window", "max_window_layers")
_EXPERTS = ("num_experts", "num_experts_per_tok", "moe_intermediate_size")
_ROUTING = ("norm_topk_prob", "decoder_sparse_step", "mlp_only_layers")
_DELTA_NET = (
    *_DENSE,
    "attention_bias",
    "full_attention_interval",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "linear_conv_kernel_dim",
)
_DELTA_NET_EXPERTS = (*_DELTA_NET, *_EXPERTS, "shared_expert_intermediate_size")
_QWEN: dict[str, Any] = {"max_position_embeddings": 32768, "num_key_value_heads": 32}
_QWEN3_5 = _QWEN | {"num_key_value_heads": 4, "head_dim": 256, "full_attention_interval": 4, "turning": 0.25}
_QWEN3_5_MOE = _QWEN3_5 | {
    "num_key_value_heads": 2,
    "intermediate_size": 5632,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "shared_expert_intermediate_size": 512,
}
_MAMBA2: dict[str, Any] = {"full_attention_interval": 0, "use_conv_bias": True, "linear_num_value_heads": 128}

FAMILIES = {
    "LlamaForCausalLM": Family("llama", (*_DENSE, "attention_bias", "mlp_bias"), {"max_position_embeddings": 2048}),
    "MistralForCausalLM": Family(
        "mistral",
        (*_DENSE, "sliding_window"),
        {
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "use_sliding_window": True,
            "max_window_layers": 0,
        },
    ),
    "Qwen2ForCausalLM": Family("qwen2", (*_DENSE, *_WINDOW), _QWEN),
    "Qwen3ForCausalLM": Family("qwen3", (*_DENSE, *_WINDOW, "attention_bias"), _QWEN | {"head_dim": 128}),
    "Qwen3MoeForCausalLM": Family(
        "qwen3_moe",
        (
            *_ATTENTION,
            *_EXPERTS,
            *_ROUTING,
            "intermediate_size",
            "attention_bias",
            "sliding_window",
            "use_sliding_window",
        ),
        _QWEN
        | {"num_key_value_heads": 4, "max_window_layers": 0, "intermediate_size": 6144, "norm_topk_prob": False}
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        {"num_local_experts": "num_experts"},
    ),
    "Qwen3NextForCausalLM": Family(
        "qwen3_next",
        (*_DELTA_NET_EXPERTS, *_ROUTING),
        _QWEN3_5_MOE | {"num_experts": 512, "num_experts_per_tok": 10},
        recurrence="delta_net",
    ),
    "Qwen3_5ForConditionalGeneration": Family("qwen3_5", _DELTA_NET, _QWEN3_5, recurrence="delta_net"),
    "Qwen3_5ForCausalLM": Family("qwen3_5_text", _DELTA_NET, _QWEN3_5, recurrence="delta_net"),
    "Qwen3_5MoeForConditionalGeneration": Family(
        "qwen3_5_moe", _DELTA_NET_EXPERTS, _QWEN3_5_MOE, recurrence="delta_net"
    ),
    "Qwen3_5MoeForCausalLM": Family("qwen3_5_moe_text", _DELTA_NET_EXPERTS, _QWEN3_5_MOE, recurrence="delta_net"),
    "GraniteMoeHybridForCausalLM": Family(
        "granitemoehybrid",
        (
            *_ATTENTION,
            *("layer_types", "attention_bias", "position_embedding_type", "time_step_limit", "num_experts_per_tok"),
            *("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"),
        ),
        _MAMBA2
        | {"max_position_embeddings": 2048, "position_embedding_type": None, "attention_multiplier": 1.0}
        | {"linear_num_key_heads": 1, "linear_key_head_dim": 256, "linear_value_head_dim": "auto"}
        | {"intermediate_size": 1024, "moe_intermediate_size": 11008, "num_experts": 8, "num_experts_per_tok": 2},
        {
            "layers_block_type": "layer_types",
            "shared_intermediate_size": "intermediate_size",
            "intermediate_size": "moe_intermediate_size",
            "num_local_experts": "num_experts",
            "mamba_n_groups": "linear_num_key_heads",
            "mamba_n_heads": "linear_num_value_heads",
            "mamba_d_state": "linear_key_head_dim",
            "mamba_d_head": "linear_value_head_dim",
            "mamba_d_conv": "linear_conv_kernel_dim",
            "mamba_expand": "expand",
            "mamba_conv_bias": "use_conv_bias",
            "mamba_proj_bias": "use_bias",
        },
        "mamba2",
    ),
    # It has no positions, attention or MLP. Their sizes are nominal.
    "Mamba2ForCausalLM": Family(
        "mamba2",
        (*_BASE, "use_conv_bias", "use_bias", "time_step_limit"),
        _MAMBA2
        | {"max_position_embeddings": 131072, "position_embedding_type": None, "rms_norm_eps": 1e-5}
        | {"num_attention_heads": 1, "head_dim": 64, "intermediate_size": 1}
        | {"linear_num_key_heads": 8, "linear_value_head_dim": 64},
        {
            "layer_norm_epsilon": "rms_norm_eps",
            "n_groups": "linear_num_key_heads",
            "num_heads": "linear_num_value_heads",
            "state_size": "linear_key_head_dim",
            "head_dim": "linear_value_head_dim",
            "conv_kernel": "linear_conv_kernel_dim",
        },
        "mamba2",
    ),
}
