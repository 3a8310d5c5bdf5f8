"""GLM-5: DeepSeek V3.2, in which a layer may use the choice of an earlier layer's indexer."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec

from ledgerserve.architectures.files import Count, Positive, Size
from ledgerserve.architectures.gguf.facts import layers_with
from ledgerserve.architectures.gguf.header import Header
from ledgerserve.architectures.latent.deepseek_v3 import latent_from_gguf
from ledgerserve.architectures.latent.deepseek_v32 import DeepseekV32
from ledgerserve.protocol.errors import ConfigError

IndexerTypes = list[Literal["full", "shared"]]


def _from_gguf(header: Header) -> dict[str, Any]:
    """Early files of GLM-5.2 do not say which layers share a choice. As in llama.cpp, its context gives it away."""
    own = header.get("{arch}.attention.indexer.types", list[bool], [])
    if not own and header.get("{arch}.context_length", int) >= 2**20:
        return latent_from_gguf(header) | {"index_topk_freq": 4, "index_skip_topk_offset": 3}
    own = own or layers_with(header, "indexer.attn_k.weight")
    return latent_from_gguf(header) | {"indexer_types": ["full" if has_one else "shared" for has_one in own]}


class GlmMoeDsa(DeepseekV32):
    model_types: ClassVar = {"GlmMoeDsaForCausalLM": "glm_moe_dsa"}
    gguf: ClassVar = DeepseekV32.gguf._replace(architectures=("glm-dsa",), derived=_from_gguf)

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
