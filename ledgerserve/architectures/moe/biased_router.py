"""DeepSeek V3's router, which GLM and Nemotron have too: sigmoid weights, and a bias that changes only the choice."""

from typing import Any, ClassVar

from ledgerserve.architectures.family import Transformer
from ledgerserve.architectures.files import Count, Positive, Size
from ledgerserve.architectures.gguf.header import Header
from ledgerserve.architectures.layers import ExpertsSpec, MlpSpec, Routing
from ledgerserve.protocol.errors import ConfigError

_GGUF_KEYS: dict[str, tuple[str, type, object]] = {  # With the values that llama.cpp takes for those that a file lacks.
    "n_routed_experts": ("expert_count", int, 0),
    "num_experts_per_tok": ("expert_used_count", int, 0),
    "moe_intermediate_size": ("expert_feed_forward_length", int, 1),
    "n_shared_experts": ("expert_shared_count", int, 0),
    "n_group": ("expert_group_count", int, 1),
    "topk_group": ("expert_group_used_count", int, 1),
    "norm_topk_prob": ("expert_weights_norm", bool, False),
    "routed_scaling_factor": ("expert_weights_scale", float, 1.0),
    "first_k_dense_replace": ("leading_dense_block_count", int, 0),
}


def router_from_gguf(header: Header) -> dict[str, Any]:
    return {ours: header.get(f"{{arch}}.{key}", kind, usual) for ours, (key, kind, usual) in _GGUF_KEYS.items()}


class BiasedRouter(Transformer, kw_only=True):
    """The defaults are GLM-4.5's."""

    other_keys: ClassVar = {"num_local_experts": "n_routed_experts"}

    n_routed_experts: Count = 128
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Size = 1408
    n_shared_experts: Count = 1
    n_group: Size = 1
    topk_group: Size = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0
    first_k_dense_replace: Count = 1

    def check(self) -> None:
        super().check()
        if (experts := self.experts()) is None or self.n_group == self.topk_group:
            return
        size, rest = divmod(experts.count, self.n_group)
        if rest or size < 2 or self.topk_group > self.n_group or self.topk_group * size < experts.chosen:
            raise ConfigError(
                f"A token cannot go to {experts.chosen} of {experts.count} experts in {self.topk_group} of "
                f"{self.n_group} equal groups of two or more. Mend config.json."
            )

    def shared(self) -> MlpSpec | None:
        size = self.n_shared_experts * self.moe_intermediate_size
        return MlpSpec(size, module="mlp.shared_experts") if size else None

    def experts(self) -> ExpertsSpec | None:
        groups, chosen = (1, 1) if self.n_group == self.topk_group else (self.n_group, self.topk_group)
        normalize, scale = self.norm_topk_prob, self.routed_scaling_factor
        routing = Routing(sigmoid=True, normalize=normalize, scale=scale, groups=groups, chosen_groups=chosen)
        sizes = self.n_routed_experts, self.num_experts_per_tok, self.moe_intermediate_size
        return ExpertsSpec(*sizes, routing, choice_bias=True, shared=self.shared()) if self.n_routed_experts else None

    def is_sparse(self, index: int) -> bool:
        return index >= self.first_k_dense_replace
