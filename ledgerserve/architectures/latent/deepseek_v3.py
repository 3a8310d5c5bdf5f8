"""DeepSeek V3 and R1, Kimi K2: latent attention, and DeepSeek's experts."""

import math
from typing import Any, ClassVar, Literal

from msgspec.structs import replace

from ledgerserve.architectures.files import Size
from ledgerserve.architectures.gguf.facts import GgufFacts, layer_count, layers_with
from ledgerserve.architectures.gguf.header import Header
from ledgerserve.architectures.layers import LatentSpec, NormSpec
from ledgerserve.architectures.moe.deepseek_moe import DeepseekMoe, experts_from_gguf
from ledgerserve.architectures.mtp import MtpLayout
from ledgerserve.architectures.rope import Rope
from ledgerserve.protocol.errors import ConfigError

_LATENT_NORM = NormSpec(1e-6)  # Whatever `rms_norm_eps` says, as in the publisher's code and in transformers.
_GGUF_KEYS = {"kv_lora_rank": "attention.kv_lora_rank", "qk_rope_head_dim": "rope.dimension_count"}
_GGUF_SIGMOID = 2


def latent_from_gguf(header: Header) -> dict[str, Any]:
    """Files that have no `_mla` keys give those sizes under the plain ones."""
    key, value = (
        header.get(f"{{arch}}.attention.{part}_length_mla", int, 0)
        or header.get(f"{{arch}}.attention.{part}_length", int)
        for part in ("key", "value")
    )
    return experts_from_gguf(header) | {
        "q_lora_rank": header.find("{arch}.attention.q_lora_rank") or None,
        "qk_nope_head_dim": key - header.get("{arch}.rope.dimension_count", int),
        "v_head_dim": value,
        "mlp_layer_types": ["sparse" if routes else "dense" for routes in layers_with(header, "ffn_gate_inp.weight")],
    }


def _family_of_gguf(header: Header) -> dict[str, Any]:
    """Several families are written as `deepseek2`, and differ in their routers."""
    keys = latent_from_gguf(header)
    biased = f"blk.{layer_count(header) - 1}.exp_probs_b.bias" in header.tensors
    if biased or header.find("{arch}.expert_gating_func") == _GGUF_SIGMOID:
        return keys
    if keys["norm_topk_prob"] or header.find("{arch}.attention.temperature_scale"):
        return keys | {"model_type": "mistral4"}
    return keys | {
        "model_type": "deepseek_v2",
        "topk_method": "greedy" if keys["n_group"] == 1 else "group_limited_greedy",
    }


def rope_of_gguf(header: Header) -> dict[str, Any]:
    """The converter writes a tenth of `mscale_all_dim`, and no `mscale`. Published models have the two alike."""
    mscale = round(10 * header.get("{arch}.rope.scaling.yarn_log_multiplier", float, 0.0), 6)
    scaling = header.find("{arch}.attention.temperature_scale")
    return {"partial_rotary_factor": None, "mscale": mscale, "mscale_all_dim": mscale, "llama_4_scaling_beta": scaling}


class DeepseekV3(DeepseekMoe):
    model_types: ClassVar = {"DeepseekV3ForCausalLM": "deepseek_v3"}
    # Transformers saves the layers of Kimi K2.5 so.
    tensor_names: ClassVar = DeepseekMoe.tensor_names | {r"^model\.blocks\.": "model.layers."}
    mtp_layout: ClassVar[MtpLayout | None] = "next layer"
    gguf: ClassVar = GgufFacts(("deepseek2",), _GGUF_KEYS, _family_of_gguf, rope_of_gguf)

    max_position_embeddings: Size = 4096
    kv_lora_rank: Size = 512
    q_lora_rank: Size | None = 1536
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool | None = True
    attention_bias: bool = False
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None  # In place of `first_k_dense_replace`.

    @property
    def kv_heads(self) -> int:
        return 1

    @property
    def head_size(self) -> int:
        return self.qk_rope_head_dim

    def check(self) -> None:
        super().check()
        self.check_listed("mlp_layer_types")

    def check_listed(self, key: str) -> None:
        if (listed := getattr(self, key)) is not None and len(listed) < self.num_hidden_layers:
            raise ConfigError(f"`{key}` names {len(listed)} of {self.num_hidden_layers} layers. Mend config.json.")

    def is_sparse(self, index: int) -> bool:
        return self.mlp_layer_types[index] == "sparse" if self.mlp_layer_types else super().is_sparse(index)

    def attention(self, index: int, rope: Rope) -> LatentSpec:
        # YaRN's factor for all elements goes on both the query and the key.
        stretch = math.log(max(rope.factor, 1.0)) if rope.rope_type != "default" else 0.0
        return LatentSpec(
            self.num_attention_heads,
            self.kv_heads,
            self.head_size,
            replace(rope, paired=bool(self.rope_interleave)),
            scale=(self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5
            * (1 + 0.1 * rope.mscale_all_dim * stretch) ** 2,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            rank=self.kv_lora_rank,
            query_rank=self.q_lora_rank or 0,
            plain_dim=self.qk_nope_head_dim,
            value_dim=self.v_head_dim,
            norm=_LATENT_NORM,
        )
