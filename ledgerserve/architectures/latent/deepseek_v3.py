"""DeepSeek V3 and R1, Kimi K2: latent attention, and DeepSeek's experts."""

import math
from typing import ClassVar, Literal

from msgspec.structs import replace

from ledgerserve.architectures.files import Size
from ledgerserve.architectures.layers import LatentSpec, NormSpec
from ledgerserve.architectures.moe.deepseek_moe import DeepseekMoe
from ledgerserve.architectures.mtp import MtpLayout
from ledgerserve.architectures.rope import Rope
from ledgerserve.protocol.errors import ConfigError

_LATENT_NORM = NormSpec(1e-6)  # Whatever `rms_norm_eps` says, as in the publisher's code and in transformers.


class DeepseekV3(DeepseekMoe):
    model_types: ClassVar = {"DeepseekV3ForCausalLM": "deepseek_v3"}
    # Transformers saves the layers of Kimi K2.5 so.
    tensor_names: ClassVar = DeepseekMoe.tensor_names | {r"^model\.blocks\.": "model.layers."}
    mtp_layout: ClassVar[MtpLayout | None] = "next layer"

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
