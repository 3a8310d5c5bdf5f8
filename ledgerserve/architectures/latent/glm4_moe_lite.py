"""GLM-4.7-Flash: DeepSeek V3 with other sizes."""

from typing import ClassVar

from ledgerserve.architectures.files import Count, Positive, Size
from ledgerserve.architectures.latent.deepseek_v3 import DeepseekV3


class Glm4MoeLite(DeepseekV3):
    model_types: ClassVar = {"Glm4MoeLiteForCausalLM": "glm4_moe_lite"}

    max_position_embeddings: Size = 202752
    rms_norm_eps: Positive = 1e-5
    q_lora_rank: Size | None = 768
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    n_routed_experts: Size = 64
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Size = 1536
    first_k_dense_replace: Count = 1
    n_group: Size | None = 1
    topk_group: Size | None = 1
    routed_scaling_factor: Positive = 1.8
