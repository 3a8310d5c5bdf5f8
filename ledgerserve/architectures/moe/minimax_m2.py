"""MiniMax-M2: Mixtral's layout, one norm over all of a token's queries and one over its keys, and a sigmoid router."""

from typing import Any, ClassVar, Literal

from msgspec.structs import replace

from ledgerserve.architectures.family import Transformer
from ledgerserve.architectures.files import Count, Size
from ledgerserve.architectures.gguf.facts import LOCAL_EXPERT_KEYS, GgufFacts
from ledgerserve.architectures.layers import AttentionSpec, ExpertsSpec, Routing
from ledgerserve.architectures.moe.mixtral import Mixtral
from ledgerserve.architectures.rope import Rope, read_rope


class MiniMaxM2(Transformer):
    model_types: ClassVar = {"MiniMaxM2ForCausalLM": "minimax_m2"}
    tensor_names: ClassVar = Mixtral.tensor_names | {r"\.mlp\.(?=e_score_correction_bias)": ".mlp.gate."}
    other_keys: ClassVar = Mixtral.other_keys
    default_theta: ClassVar = 5e6
    gguf: ClassVar = GgufFacts(("minimax-m2",), LOCAL_EXPERT_KEYS | {"rotary_dim": "rope.dimension_count"})

    max_position_embeddings: Size = 196608
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    rotary_dim: Size | None = None
    num_local_experts: Size = 256
    num_experts_per_tok: Count = 8
    # The publisher's code reads these, and transformers knows only their defaults.
    use_qk_norm: bool = True
    use_routing_bias: bool = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    scoring_func: Literal["sigmoid"] = "sigmoid"
    shared_intermediate_size: Literal[0] = 0

    def turning(self) -> tuple[int, float]:
        return self.head_size, (self.rotary_dim or self.head_size) / self.head_size

    def rope(self, sources: list[dict[str, Any]]) -> Rope:
        return read_rope(sources, self.max_position_embeddings, self.default_theta, *self.turning(), any_share=True)

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        return replace(super().attention(index, rope), whole_norm=self.norm() if self.use_qk_norm else None)

    def experts(self) -> ExpertsSpec:
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        return ExpertsSpec(*sizes, Routing(sigmoid=True), choice_bias=self.use_routing_bias, float32_router=True)
