"""Qwen3-MoE: Qwen3's attention, with experts."""

from typing import ClassVar

from msgspec.structs import replace

from ledgerserve.architectures.family import Transformer
from ledgerserve.architectures.files import Count, Size
from ledgerserve.architectures.gguf.facts import EXPERT_KEYS, GgufFacts, sparse_layers
from ledgerserve.architectures.layers import AttentionSpec, ExpertsSpec, Routing
from ledgerserve.architectures.rope import Rope


class Qwen3Moe(Transformer):
    model_types: ClassVar = {"Qwen3MoeForCausalLM": "qwen3_moe"}
    other_keys: ClassVar = {"num_local_experts": "num_experts"}
    gguf: ClassVar = GgufFacts(("qwen3moe",), EXPERT_KEYS, sparse_layers)

    max_position_embeddings: Size = 32768
    intermediate_size: Size = 6144
    num_key_value_heads: Size | None = 4
    attention_bias: bool = False
    sliding_window: Count | None = 4096
    use_sliding_window: bool = False
    num_experts: Count = 128
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        bias, window = self.attention_bias, self.sliding_window if self.use_sliding_window else 0
        plain = super().attention(index, rope)
        return replace(plain, qkv_bias=bias, output_bias=bias, head_norm=self.norm(), window=window or 0)

    def experts(self) -> ExpertsSpec | None:
        sizes = self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        return ExpertsSpec(*sizes, Routing(normalize=self.norm_topk_prob)) if self.num_experts else None

    def is_sparse(self, index: int) -> bool:
        return (index + 1) % self.decoder_sparse_step == 0 and index not in (self.mlp_only_layers or ())
