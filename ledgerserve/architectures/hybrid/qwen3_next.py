"""Qwen3-Next: the layers of Qwen3.5 with experts, stored in another order."""

from typing import ClassVar

from msgspec.structs import replace

from ledgerserve.architectures.files import Count, Size
from ledgerserve.architectures.hybrid.qwen3_5 import Qwen35Moe
from ledgerserve.architectures.layers import DeltaNetSpec, ExpertsSpec, Routing


class Qwen3Next(Qwen35Moe):
    model_types: ClassVar = {"Qwen3NextForCausalLM": "qwen3_next"}
    gguf: ClassVar = Qwen35Moe.gguf._replace(architectures=("qwen3next",), tiled_values=False)

    num_experts: Count = 512
    num_experts_per_tok: Count = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def recurrence(self) -> DeltaNetSpec:
        return replace(super().recurrence(), by_key_head=True)

    def experts(self) -> ExpertsSpec | None:
        experts = super().experts()
        return experts and replace(experts, routing=Routing(normalize=self.norm_topk_prob))

    def is_sparse(self, index: int) -> bool:
        return (index + 1) % self.decoder_sparse_step == 0 and index not in (self.mlp_only_layers or ())
