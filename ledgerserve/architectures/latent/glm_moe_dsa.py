"""GLM-5: DeepSeek V3.2, in which a layer may use the choice of an earlier layer's indexer."""

from typing import Annotated, ClassVar, Literal

import msgspec

from ledgerserve.architectures.files import Count, Positive, Size
from ledgerserve.architectures.latent.deepseek_v32 import DeepseekV32
from ledgerserve.protocol.errors import ConfigError

IndexerTypes = list[Literal["full", "shared"]]


class GlmMoeDsa(DeepseekV32):
    model_types: ClassVar = {"GlmMoeDsaForCausalLM": "glm_moe_dsa"}

    max_position_embeddings: Size = 202752
    rms_norm_eps: Positive = 1e-5
    q_lora_rank: Size = 2048
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    n_group: Size | None = 1
    topk_group: Size | None = 1
    index_n_heads: Size = 32
    indexer_rope_interleave: bool = True
    # The first of these that is given says which layers have an indexer.
    indexer_types: IndexerTypes | None = None
    index_topk_pattern: Annotated[str, msgspec.Meta(pattern=r"^[FS]*\Z")] | IndexerTypes | None = None
    index_topk_freq: Count = 1
    index_skip_topk_offset: Count = 2

    def check(self) -> None:
        super().check()
        self.check_listed("indexer_types" if self.indexer_types is not None else "index_topk_pattern")
        if not self.has_indexer(0):
            raise ConfigError("The first layer has no indexer, and no earlier choice to share. Mend config.json.")

    def has_indexer(self, index: int) -> bool:
        if index == self.num_hidden_layers:  # The draft head's.
            return True
        if types := self.indexer_types or self.index_topk_pattern:
            return types[index] in ("full", "F")
        return max(index - self.index_skip_topk_offset + 1, 0) % max(self.index_topk_freq, 1) == 0
