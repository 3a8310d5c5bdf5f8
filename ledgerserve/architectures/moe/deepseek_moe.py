"""DeepSeek's experts, which other families took over: routed and shared ones, after a few dense layers."""

from typing import Any, ClassVar

from ledgerserve.architectures.family import Transformer
from ledgerserve.architectures.files import Count, Positive, Size
from ledgerserve.architectures.gguf.header import Header
from ledgerserve.architectures.layers import ExpertsSpec, MlpSpec, Routing
from ledgerserve.protocol.errors import ConfigError

_GGUF_KEYS: dict[str, tuple[str, object]] = {  # With what a file means by leaving one out.
    "n_routed_experts": ("expert_count", 1),
    "n_shared_experts": ("expert_shared_count", 0),
    "num_experts_per_tok": ("expert_used_count", 1),
    "moe_intermediate_size": ("expert_feed_forward_length", 1),
    "first_k_dense_replace": ("leading_dense_block_count", 0),
    "n_group": ("expert_group_count", 1),
    "topk_group": ("expert_group_used_count", 1),
    "norm_topk_prob": ("expert_weights_norm", False),
    "routed_scaling_factor": ("expert_weights_scale", 1.0),
}


def experts_from_gguf(header: Header) -> dict[str, Any]:
    return {ours: header.get(f"{{arch}}.{key}", object, usual) for ours, (key, usual) in _GGUF_KEYS.items()}


class DeepseekMoe(Transformer):
    """The defaults are DeepSeek V3's."""

    other_keys: ClassVar = {"num_local_experts": "n_routed_experts"}
    router: ClassVar = "sigmoid", "noaux_tc"  # The `scoring_func` and `topk_method` that the family's code has.

    n_routed_experts: Size = 256
    n_shared_experts: Count | None = 1
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Size = 2048
    first_k_dense_replace: Count = 3
    n_group: Size | None = 8
    topk_group: Size | None = 4
    norm_topk_prob: bool | None = True
    routed_scaling_factor: Positive = 2.5
    # Only the publishers' own code reads these.
    scoring_func: str | None = None
    topk_method: str | None = None
    moe_layer_freq: Size = 1

    def check(self) -> None:
        super().check()
        for key, ours in zip(("scoring_func", "topk_method", "moe_layer_freq"), (*self.router, 1), strict=True):
            if (given := getattr(self, key)) not in (None, ours):
                raise ConfigError(
                    f"`{key}` {given} is not supported for {self.model_type}. Choose a model with {ours}."
                )
        routing, count, chosen = self.routing(), self.n_routed_experts, self.num_experts_per_tok
        size, left = divmod(count, routing.groups)
        if routing.groups > 1 and (left or size < 2 or not chosen <= routing.chosen_groups * size <= count):
            raise ConfigError(
                f"A token cannot go to {chosen} of {count} experts in {routing.chosen_groups} of {routing.groups} "
                "groups. Mend `n_group` and `topk_group` in config.json."
            )

    def routing(self) -> Routing:
        return Routing(
            sigmoid=self.router[0] == "sigmoid",
            normalize=bool(self.norm_topk_prob),
            scale=self.routed_scaling_factor,
            groups=self.n_group or 1,
            chosen_groups=self.topk_group or 1,
        )

    def experts(self) -> ExpertsSpec | None:
        size, routing = self.moe_intermediate_size, self.routing()
        shared = MlpSpec(size * self.n_shared_experts, module="mlp.shared_experts") if self.n_shared_experts else None
        sizes = self.n_routed_experts, self.num_experts_per_tok, size
        return ExpertsSpec(*sizes, routing, choice_bias=routing.sigmoid, float32_router=True, shared=shared)

    def is_sparse(self, index: int) -> bool:
        return index >= self.first_k_dense_replace
