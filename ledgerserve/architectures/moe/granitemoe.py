"""Granite MoE: Granite with experts, and perhaps a shared one."""

from typing import ClassVar

from ledgerserve.architectures.dense.granite import Granite
from ledgerserve.architectures.files import Count
from ledgerserve.architectures.layers import ExpertsSpec, MlpSpec
from ledgerserve.protocol.errors import ConfigError


class GraniteMoe(Granite):
    model_types: ClassVar = {"GraniteMoeForCausalLM": "granitemoe", "GraniteMoeSharedForCausalLM": "granitemoeshared"}
    tensor_names: ClassVar = Granite.tensor_names | {
        r"\.block_sparse_moe\.router(\.layer)?\.": ".mlp.gate.",
        r"\.block_sparse_moe\.(input_linear\.weight|experts\.gate_up_proj)": ".mlp.experts.gate_up_proj",
        r"\.block_sparse_moe\.(output_linear\.weight|experts\.down_proj)": ".mlp.experts.down_proj",
        r"\.block_sparse_moe\.experts\.": ".mlp.experts.",  # Quantizers store each expert by itself.
    }

    num_local_experts: Count = 8  # Each is `intermediate_size` wide.
    num_experts_per_tok: Count = 2
    shared_intermediate_size: Count = 0

    def check(self) -> None:
        super().check()
        if not (self.num_local_experts or self.shared_intermediate_size):
            raise ConfigError("`num_local_experts` and `shared_intermediate_size` are both 0. Mend config.json.")

    def dense(self) -> MlpSpec:
        size = self.shared_intermediate_size
        return MlpSpec(size, module="shared_mlp", gate_up=("input_linear",), down="output_linear")

    def experts(self) -> ExpertsSpec | None:
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        shared = self.dense() if self.shared_intermediate_size else None
        return ExpertsSpec(*sizes, shared=shared) if self.num_local_experts else None
