"""A mixture of experts. A shard holds some of them, or all, and a part of the intermediate size of each."""

from typing import Generic

from ledgerserve.architectures.layers import ExpertsSpec
from ledgerserve.model_executor.backends.ops import A, Experts, M, Ops
from ledgerserve.model_executor.layers.context import LayerContext
from ledgerserve.model_executor.layers.mlp import DenseMlp
from ledgerserve.model_executor.weights.loader import TensorSlice, span


class ExpertMlp(Generic[M]):
    def __init__(self, spec: ExpertsSpec, context: LayerContext[M], layer: str) -> None:
        load, hidden, count, size = context.load, context.hidden_size, spec.count, spec.size
        prefix, part = f"{layer}.mlp.experts", context.shard.expert.part(size, "experts' intermediate size")
        own = context.shard.expert_group.part(count, "experts")
        if load.has(f"{prefix}.0.down_proj.weight"):
            gates, ups = (
                [TensorSlice(f"{prefix}.{e}.{x}_proj.weight", (size, hidden), [part]) for e in own]
                for x in ("gate", "up")
            )
            downs = [TensorSlice(f"{prefix}.{e}.down_proj.weight", (hidden, size), [part], axis=1) for e in own]
        else:
            gates, ups = (
                [TensorSlice(f"{prefix}.gate_up_proj", (count, 2 * size, hidden), [span(part, 1, offset)], 1, own)]
                for offset in (0, size)
            )
            downs = [TensorSlice(f"{prefix}.down_proj", (count, hidden, size), [part], 2, own)]
        gate_up, down = load.expert_matrix(gates, ups), load.expert_matrix(downs)
        stored_bias = TensorSlice(f"{layer}.mlp.gate.e_score_correction_bias", (count,))
        choice_bias = load.vector(stored_bias) if spec.choice_bias else None
        self._experts = Experts(count, spec.chosen, spec.routing, gate_up, down, spec.activation, choice_bias, own=own)
        self._shared = DenseMlp(spec.shared, context, layer) if spec.shared else None
        self._gated = self._shared is not None and spec.shared_gate
        gate = [TensorSlice(f"{layer}.mlp.shared_expert_gate.weight", (1, hidden))] if self._gated else []
        self._router = load.router_matrix(TensorSlice(f"{layer}.mlp.gate.weight", (count, hidden)), *gate)

    def forward(self, ops: Ops[A, M], x: A, residual: A | None) -> A:
        scores, shared = ops.linear(x, self._router), self._shared
        if shared is None:
            return ops.experts(x, scores, self._experts, residual, None)
        if self._gated:
            return ops.experts(x, scores, self._experts, residual, shared.forward(ops, x, None))
        inner = shared.inner(ops, x)
        return ops.linear(inner, shared.down, ops.experts(x, scores, self._experts, residual, None))
