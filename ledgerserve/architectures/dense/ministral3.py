"""Ministral 3, Devstral 2: Mistral with YaRN, and queries that grow with their position."""

from typing import Any, ClassVar

from msgspec.structs import replace

from ledgerserve.architectures.family import Transformer
from ledgerserve.architectures.files import Count, Positive, Size
from ledgerserve.architectures.gguf.facts import GgufFacts
from ledgerserve.architectures.gguf.header import Header
from ledgerserve.architectures.layers import AttentionSpec, QueryScaling
from ledgerserve.architectures.rope import Rope, with_default

_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def _rope_of_gguf(header: Header) -> dict[str, Any]:
    return {
        "mscale": 1.0,
        "mscale_all_dim": header.find("{arch}.rope.scaling.yarn_log_multiplier"),
        "llama_4_scaling_beta": header.find("{arch}.attention.temperature_scale"),
    }


class Ministral3(Transformer):
    model_types: ClassVar = {"Ministral3ForCausalLM": "ministral3"}
    # Mistral 3's files are these too, without the scaling.
    gguf: ClassVar = GgufFacts(("mistral3",), paired_rope=True, rope=_rope_of_gguf)

    max_position_embeddings: Size = 262144
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    rms_norm_eps: Positive = 1e-5
    sliding_window: Count | None = None

    def rope(self, sources: list[dict[str, Any]]) -> Rope:
        return super().rope(with_default(sources, _ROPE))

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        strength = rope.llama_4_scaling_beta
        scaling = QueryScaling(strength, rope.original_max_position_embeddings) if strength else None
        return replace(super().attention(index, rope), window=self.sliding_window or 0, query_scaling=scaling)
