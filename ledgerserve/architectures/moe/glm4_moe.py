"""GLM-4.5 to 4.7: rotary embeddings on half of each head, dense first layers, and DeepSeek V3's experts."""

from typing import Any, ClassVar

from msgspec.structs import replace

from ledgerserve.architectures.files import Count, Positive, Size
from ledgerserve.architectures.gguf.facts import GgufFacts
from ledgerserve.architectures.gguf.header import Header
from ledgerserve.architectures.layers import AttentionSpec
from ledgerserve.architectures.moe.deepseek_moe import DeepseekMoe, experts_from_gguf
from ledgerserve.architectures.rope import Rope


def _from_gguf(header: Header) -> dict[str, Any]:
    return experts_from_gguf(header) | {"use_qk_norm": "blk.0.attn_q_norm.weight" in header.tensors}


class Glm4Moe(DeepseekMoe):
    model_types: ClassVar = {"Glm4MoeForCausalLM": "glm4_moe"}
    gguf: ClassVar = GgufFacts(("glm4moe",), derived=_from_gguf)
    mtp_layout: ClassVar = "next layer"

    max_position_embeddings: Size = 131072
    intermediate_size: Size = 10944
    num_key_value_heads: Size | None = 8
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = False
    use_qk_norm: bool = False
    n_routed_experts: Size = 128
    moe_intermediate_size: Size = 1408
    first_k_dense_replace: Count = 1
    n_group: Size | None = 1
    topk_group: Size | None = 1
    routed_scaling_factor: Positive = 1.0

    def turning(self) -> tuple[int, float]:
        return self.head_size, 0.5

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        norm = self.norm() if self.use_qk_norm else None
        return replace(super().attention(index, rope), qkv_bias=self.attention_bias, head_norm=norm)
