"""DeepSeek V2-Lite: latent attention, and experts chosen by a softmax."""

from typing import ClassVar

from ledgerserve.architectures.files import Count, Positive, Size
from ledgerserve.architectures.latent.deepseek_v3 import DeepseekV3
from ledgerserve.architectures.layers import Routing
from ledgerserve.protocol.errors import ConfigError


class DeepseekV2(DeepseekV3):
    model_types: ClassVar = {"DeepseekV2ForCausalLM": "deepseek_v2"}
    other_keys: ClassVar = {"num_experts": "n_routed_experts"}
    null_is_default: ClassVar = ("num_experts_per_tok",)
    router: ClassVar = "softmax", "greedy"  # V2 itself chooses groups by their best expert alone, which we lack.
    mtp_layout: ClassVar = None

    max_position_embeddings: Size = 2048
    n_routed_experts: Size = 64
    n_shared_experts: Count | None = 2
    num_experts_per_tok: Count = 6
    moe_intermediate_size: Size = 1407
    first_k_dense_replace: Count = 0
    norm_topk_prob: bool | None = False
    routed_scaling_factor: Positive = 1.0

    def check(self) -> None:
        super().check()
        if self.norm_topk_prob:
            raise ConfigError(
                "`norm_topk_prob` is not supported for deepseek_v2, since its publisher's code and transformers' "
                "differ on it. Choose another model."
            )

    def routing(self) -> Routing:
        return Routing(normalize=False, scale=self.routed_scaling_factor)
