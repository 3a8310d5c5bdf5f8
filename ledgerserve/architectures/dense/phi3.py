"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini: fused projections, and often longrope."""

from typing import Any, ClassVar

from msgspec.structs import replace

from ledgerserve.architectures.family import Transformer
from ledgerserve.architectures.files import Count, Positive, Size
from ledgerserve.architectures.layers import AttentionSpec, MlpSpec
from ledgerserve.architectures.rope import Rope, read_rope


class Phi3(Transformer):
    model_types: ClassVar = {"Phi3ForCausalLM": "phi3"}

    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Size = 4096
    rms_norm_eps: Positive = 1e-5
    sliding_window: Count | None = None

    def rope(self, sources: list[dict[str, Any]]) -> Rope:
        sources = [*sources, {"original_max_position_embeddings": self.original_max_position_embeddings}]
        first_names = {"su": "longrope", "yarn": "longrope"}
        sizes = self.max_position_embeddings, self.default_theta, *self.turning()
        return read_rope(sources, *sizes, any_share=True, other_types=first_names)

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        return replace(super().attention(index, rope), fused=True, window=self.sliding_window or 0)

    def dense(self) -> MlpSpec:
        return MlpSpec(self.intermediate_size, gate_up=("gate_up_proj",))
