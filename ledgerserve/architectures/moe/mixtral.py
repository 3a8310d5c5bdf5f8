"""Mixtral: Mistral with experts in every layer."""

from typing import ClassVar

from msgspec.structs import replace

from ledgerserve.architectures.family import Transformer
from ledgerserve.architectures.files import Count, Positive, Size
from ledgerserve.architectures.gguf.facts import LOCAL_EXPERT_KEYS, GgufFacts
from ledgerserve.architectures.layers import AttentionSpec, ExpertsSpec
from ledgerserve.architectures.rope import Rope


class Mixtral(Transformer):
    model_types: ClassVar = {"MixtralForCausalLM": "mixtral"}
    tensor_names: ClassVar = Transformer.tensor_names | {
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
    }
    other_keys: ClassVar = {"num_experts": "num_local_experts"}
    default_theta: ClassVar = 1e6
    gguf: ClassVar = GgufFacts(("llama",), LOCAL_EXPERT_KEYS, paired_rope=True, marked_by="expert_count")

    max_position_embeddings: Size = 131072
    num_key_value_heads: Size | None = 8
    rms_norm_eps: Positive = 1e-5
    sliding_window: Count | None = None
    num_local_experts: Size = 8
    num_experts_per_tok: Count = 2

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        return replace(super().attention(index, rope), window=self.sliding_window or 0)

    def experts(self) -> ExpertsSpec:
        return ExpertsSpec(self.num_local_experts, self.num_experts_per_tok, self.intermediate_size)
