"""Qwen3-VL with experts: Qwen3-MoE with other defaults, and its experts stacked."""

from typing import ClassVar

from msgspec.structs import replace

from ledgerserve.architectures.files import Count, Size
from ledgerserve.architectures.layers import ExpertsSpec, Routing, Stacking
from ledgerserve.architectures.moe.qwen3_moe import Qwen3Moe


class Qwen3VlMoe(Qwen3Moe):
    model_types: ClassVar = {"Qwen3VLMoeForConditionalGeneration": "qwen3_vl_moe"}
    default_theta: ClassVar = 5e5
    gguf: ClassVar = Qwen3Moe.gguf._replace(architectures=("qwen3vlmoe",))

    max_position_embeddings: Size = 128000
    intermediate_size: Size = 5632
    num_key_value_heads: Size | None = 16
    tie_word_embeddings: bool = True
    num_experts: Count = 60
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Size = 1408

    def experts(self) -> ExpertsSpec | None:
        """Its code has no `norm_topk_prob`."""
        plain = super().experts()
        return plain and replace(plain, routing=Routing(), stacking=Stacking(transposed=True, either_way=True))
