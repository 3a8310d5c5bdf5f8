"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini: fused projections, and often longrope."""

from typing import Any, ClassVar

from msgspec.structs import replace

from ledgerserve.architectures.family import Transformer
from ledgerserve.architectures.files import Count, Positive, Size
from ledgerserve.architectures.gguf.facts import GgufFacts
from ledgerserve.architectures.gguf.header import Header
from ledgerserve.architectures.layers import AttentionSpec, MlpSpec
from ledgerserve.architectures.rope import Rope, read_rope


def _from_gguf(header: Header) -> dict[str, Any]:
    return {
        "sliding_window": header.find("{arch}.attention.sliding_window"),
        "original_max_position_embeddings": header.get("{arch}.rope.scaling.original_context_length", int, 4096),
    }


class Phi3(Transformer):
    model_types: ClassVar = {"Phi3ForCausalLM": "phi3"}
    gguf: ClassVar = GgufFacts(("phi3",), derived=_from_gguf)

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
