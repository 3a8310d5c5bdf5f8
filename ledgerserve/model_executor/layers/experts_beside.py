"""Experts beside a dense MLP. The router and the experts each have their own norm, and so does each result."""

from typing import Generic

from ledgerserve.architectures.layers import ExpertsSpec, NormSpec
from ledgerserve.model_executor.backends.ops import A, M, Ops
from ledgerserve.model_executor.layers.context import LayerContext
from ledgerserve.model_executor.layers.experts import ExpertMlp
from ledgerserve.model_executor.weights.loader import TensorSlice


class ExpertsBeside(Generic[M]):
    def __init__(self, spec: ExpertsSpec, norm: NormSpec, context: LayerContext[M], layer: str, index: int) -> None:
        hidden = self._hidden = context.hidden_size
        self._experts, self._eps = ExpertMlp(spec, context, layer, index), norm.eps
        stored_scale = TensorSlice(f"{layer}.mlp.gate.scale", (hidden,))
        self._router_norm = context.load.vector(stored_scale, lambda scale: scale * hidden**-0.5)
        self._norm = context.norm(norm, f"{layer}.pre_feedforward_layernorm_2")
        self._output_norms = [context.norm(norm, f"{layer}.post_feedforward_layernorm_{part}") for part in (1, 2)]

    def join(self, ops: Ops[A, M], x: A, dense: A) -> A:
        """This rank's parts of the two results side by side, so that one collective sums both."""
        routed_by = ops.rms_norm(x, self._router_norm, self._eps)
        return ops.join(dense, self._experts.forward(ops, ops.rms_norm(x, self._norm, self._eps), None, routed_by))

    def total(self, ops: Ops[A, M], both: A) -> A:
        dense, sparse = (
            ops.rms_norm(ops.columns(both, start, start + self._hidden), weight, self._eps)
            for start, weight in zip((0, self._hidden), self._output_norms, strict=True)
        )
        return ops.add(dense, sparse)
