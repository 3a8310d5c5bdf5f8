"""Mistral 4: latent attention with queries that grow with their position, and experts chosen by a softmax."""

from typing import Any, ClassVar

from msgspec.structs import replace

from ledgerserve.architectures.files import Count, Positive, Size
from ledgerserve.architectures.gguf.header import Header
from ledgerserve.architectures.latent.deepseek_v3 import DeepseekV3, latent_from_gguf, rope_of_gguf
from ledgerserve.architectures.layers import LatentSpec, QueryScaling
from ledgerserve.architectures.rope import Rope, read_rope, with_default
from ledgerserve.protocol.errors import ConfigError

_ROPE = {
    "rope_type": "yarn",
    "factor": 128.0,
    "original_max_position_embeddings": 8192,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def _rope_of_gguf(header: Header) -> dict[str, Any]:
    """The converter leaves out the queries' scaling, which the published models have."""
    rope = rope_of_gguf(header)
    return rope | {"llama_4_scaling_beta": rope["llama_4_scaling_beta"] or _ROPE["llama_4_scaling_beta"]}


class Mistral4(DeepseekV3):
    model_types: ClassVar = {"Mistral4ForCausalLM": "mistral4"}
    router: ClassVar = "softmax", "noaux_tc"
    mtp_layout: ClassVar = None
    gguf: ClassVar = DeepseekV3.gguf._replace(architectures=("mistral4",), derived=latent_from_gguf, rope=_rope_of_gguf)

    max_position_embeddings: Size = 1048576
    kv_lora_rank: Size = 256
    q_lora_rank: Size | None = 1024
    qk_nope_head_dim: Size = 64
    n_routed_experts: Size = 128
    num_experts_per_tok: Count = 4
    first_k_dense_replace: Count = 0
    n_group: Size | None = 1
    topk_group: Size | None = 1
    routed_scaling_factor: Positive = 1.0

    def rope(self, sources: list[dict[str, Any]]) -> Rope:
        """Its `partial_rotary_factor` is a share of the whole key, and only repeats what the sizes say."""
        turning, whole = self.qk_rope_head_dim, self.qk_nope_head_dim + self.qk_rope_head_dim
        sources = with_default(sources, _ROPE)
        rope = read_rope(sources, self.max_position_embeddings, self.default_theta, whole, turning / whole)
        if int(whole * (share := rope.partial_rotary_factor)) != turning:
            raise ConfigError(f"`partial_rotary_factor` {share} does not fit `qk_rope_head_dim`. Mend config.json.")
        return replace(rope, partial_rotary_factor=1.0)

    def attention(self, index: int, rope: Rope) -> LatentSpec:
        strength = rope.llama_4_scaling_beta
        scaling = QueryScaling(strength, rope.original_max_position_embeddings) if strength else None
        return replace(super().attention(index, rope), query_scaling=scaling)
