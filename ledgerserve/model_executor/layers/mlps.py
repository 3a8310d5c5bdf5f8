"""The parts of a layer that work on each token alone. A shard holds a part of every intermediate size."""

from typing import Generic

from ledgerserve.architectures.parts import Mixture
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.model_executor.backends.ops import A, Experts, M, Ops
from ledgerserve.model_executor.weights.loader import Loader, TensorSlice, span


class DenseMlp(Generic[M]):
    def __init__(self, spec: ModelSpec, load: Loader[M], layer: str, module: str, size: int) -> None:
        split, hidden = spec.shard.mlp, spec.hidden_size
        part = split.part(size, "intermediate size")
        if spec.model_type == "granitemoehybrid":  # It has one MLP a layer, with or without experts beside it.
            both = f"{layer}.shared_mlp.input_linear.weight"
            gate, up = (TensorSlice(both, (2 * size, hidden), [span(part, 1, offset)]) for offset in (0, size))
            down = f"{layer}.shared_mlp.output_linear.weight"
        else:
            gate, up = (
                TensorSlice(f"{layer}.{module}.{x}_proj.weight", (size, hidden), [part]) for x in ("gate", "up")
            )
            down = f"{layer}.{module}.down_proj.weight"
        self.gate_up = load.gated_matrix(gate, up, bias=spec.mlp_bias)
        self.down = load.matrix(
            TensorSlice(down, (hidden, size), [part], axis=1), bias=spec.mlp_bias and split.rank == 0
        )

    def forward(self, ops: Ops[A, M], x: A, residual: A | None) -> A:
        return ops.linear(ops.swiglu(x, self.gate_up), self.down, residual)


class ExpertMlp(Generic[M]):
    def __init__(self, spec: ModelSpec, mixture: Mixture, load: Loader[M], layer: str) -> None:
        count, size, hidden, prefix = mixture.count, mixture.size, spec.hidden_size, f"{layer}.mlp.experts"
        part = spec.shard.mlp.part(size, "experts' intermediate size")
        if load.has(f"{prefix}.0.down_proj.weight"):
            gates, ups = (
                [TensorSlice(f"{prefix}.{e}.{x}_proj.weight", (size, hidden), [part]) for e in range(count)]
                for x in ("gate", "up")
            )
            downs = [
                TensorSlice(f"{prefix}.{e}.down_proj.weight", (hidden, size), [part], axis=1) for e in range(count)
            ]
        else:
            gates, ups = (
                [TensorSlice(f"{prefix}.gate_up_proj", (count, 2 * size, hidden), [span(part, 1, offset)], axis=1)]
                for offset in (0, size)
            )
            downs = [TensorSlice(f"{prefix}.down_proj", (count, hidden, size), [part], axis=2)]
        gate_up, down = load.expert_matrix(gates, ups), load.expert_matrix(downs)
        self._experts = Experts(count, mixture.chosen, mixture.normalize, gate_up, down)
        self._shared = (
            DenseMlp(spec, load, layer, "mlp.shared_expert", mixture.shared_size) if mixture.shared_size else None
        )
        self._gated = self._shared is not None and mixture.shared_gate
        gate = [TensorSlice(f"{layer}.mlp.shared_expert_gate.weight", (1, hidden))] if self._gated else []
        self._router = load.router_matrix(TensorSlice(f"{layer}.mlp.gate.weight", (count, hidden)), *gate)

    def forward(self, ops: Ops[A, M], x: A, residual: A | None) -> A:
        scores, shared = ops.linear(x, self._router), self._shared
        if shared is None:
            return ops.experts(x, scores, self._experts, residual, None)
        if self._gated:
            return ops.experts(x, scores, self._experts, residual, shared.forward(ops, x, None))
        inner = ops.swiglu(x, shared.gate_up)
        return ops.linear(inner, shared.down, ops.experts(x, scores, self._experts, residual, None))
