"""DeepSeek V3.2: V3, in which an indexer chooses the positions that each token attends to."""

from typing import ClassVar

from msgspec.structs import replace

from ledgerserve.architectures.files import Size
from ledgerserve.architectures.latent.deepseek_v3 import DeepseekV3, latent_from_gguf
from ledgerserve.architectures.layers import IndexerSpec, LatentSpec
from ledgerserve.architectures.rope import Rope
from ledgerserve.protocol.errors import ConfigError

_GGUF_KEYS = {
    **DeepseekV3.gguf.keys,
    "index_topk": "attention.indexer.top_k",
    "index_head_dim": "attention.indexer.key_length",
    "index_n_heads": "attention.indexer.head_count",
}


class DeepseekV32(DeepseekV3):
    model_types: ClassVar = {"DeepseekV32ForCausalLM": "deepseek_v32"}
    other_keys: ClassVar = DeepseekV3.other_keys | {"num_experts": "n_routed_experts"}
    gguf: ClassVar = DeepseekV3.gguf._replace(architectures=("deepseek32",), keys=_GGUF_KEYS, derived=latent_from_gguf)

    max_position_embeddings: Size = 163840
    q_lora_rank: Size = 1536
    index_topk: Size = 2048
    index_head_dim: Size = 128
    index_n_heads: Size = 64
    indexer_rope_interleave: bool = False

    def check(self) -> None:
        super().check()
        if self.index_head_dim < self.qk_rope_head_dim:
            raise ConfigError("`index_head_dim` is less than `qk_rope_head_dim`, which it must hold. Mend config.json.")

    def has_indexer(self, index: int) -> bool:
        return True

    def attention(self, index: int, rope: Rope) -> LatentSpec:
        indexer = IndexerSpec(self.index_n_heads, self.index_head_dim, self.indexer_rope_interleave)
        return replace(
            super().attention(index, rope), budget=self.index_topk, indexer=indexer if self.has_indexer(index) else None
        )
