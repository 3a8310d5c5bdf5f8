"""A mixture of experts. A shard holds some of them, or all, and a part of the intermediate size of each."""

from typing import Generic

from ledgerserve.architectures.layers import ExpertsSpec
from ledgerserve.model_executor.backends.ops import A, Experts, M, Ops
from ledgerserve.model_executor.layers.context import LayerContext
from ledgerserve.model_executor.layers.mlp import DenseMlp
from ledgerserve.model_executor.weights.loader import TensorSlice, span

_Projections = list[list[TensorSlice]]  # The pieces of the gate if there is one, of up, and of down.


class ExpertMlp(Generic[M]):
    def __init__(self, spec: ExpertsSpec, context: LayerContext[M], layer: str, index: int) -> None:
        load, hidden, prefix = context.load, context.hidden_size, f"{layer}.mlp"
        self._experts = _routed(spec, context, prefix, index)
        self._shared = DenseMlp(spec.shared, context, layer) if spec.shared else None
        self._gated = self._shared is not None and spec.shared_gate
        gate = [TensorSlice(f"{prefix}.shared_expert_gate.weight", (1, hidden))] if self._gated else []
        router = TensorSlice(f"{prefix}.gate.weight", (spec.count, hidden))
        self._router = load.router_matrix(router, *gate, bias=spec.bias, float32=spec.float32_router)
        self._latent: tuple[M, M] | None = None
        if width := spec.latent_size:
            assert not self._gated
            narrow = TensorSlice(f"{prefix}.fc1_latent_proj.weight", (width, hidden))
            widen = TensorSlice(f"{prefix}.fc2_latent_proj.weight", (hidden, width))
            # Each rank widens its part of the sum, so only one adds that bias.
            bias, is_first = spec.latent_bias, context.shard.mlp.rank == 0
            self._latent = load.matrix(narrow, bias=bias), load.matrix(widen, bias=bias and is_first)

    def forward(self, ops: Ops[A, M], x: A, residual: A | None, routed_by: A | None = None) -> A:
        """The router reads `x` too, unless it is given an input of its own."""
        scores, shared = ops.linear(x if routed_by is None else routed_by, self._router), self._shared
        if shared is None:
            return self._mix(ops, x, scores, residual)
        if self._gated:
            return ops.experts(x, scores, self._experts, residual, shared.forward(ops, x, None))
        inner = shared.inner(ops, x)
        return ops.linear(inner, shared.down, self._mix(ops, x, scores, residual))

    def _mix(self, ops: Ops[A, M], x: A, scores: A, residual: A | None) -> A:
        if self._latent is None:
            return ops.experts(x, scores, self._experts, residual, None)
        narrow, widen = self._latent
        return ops.linear(ops.experts(ops.linear(x, narrow), scores, self._experts, None, None), widen, residual)


def _routed(spec: ExpertsSpec, context: LayerContext[M], mlp: str, index: int) -> Experts[M]:
    load, shard, prefix, width = context.load, context.shard, f"{mlp}.experts", spec.latent_size or context.hidden_size
    own = shard.expert_group.part(spec.count, "experts")
    part = shard.expert.part(spec.size, "experts' intermediate size")

    def projections(kind: str) -> _Projections:
        """Quantized weights come one by one even where the biases are stacked."""
        layout = _one_by_one if load.has(f"{prefix}.0.down_proj.{kind}") else _stacked
        return layout(spec, prefix, width, own, part)

    first, *ups, downs = projections("weight")
    biases = [[piece.bias for piece in pieces] for pieces in projections("bias")] if spec.bias else []
    gate_up = load.expert_matrix(first, ups[0] if ups else (), biases[:-1])
    down = load.expert_matrix(downs, (), biases[-1:] if shard.expert.rank == 0 else ())
    choice_bias, scales = (
        load.vector(TensorSlice(f"{mlp}.gate.{name}", (spec.count,))) if is_stored else None
        for name, is_stored in (("e_score_correction_bias", spec.choice_bias), ("per_expert_scale", spec.scales))
    )
    return Experts(
        spec.count, spec.chosen, spec.routing, gate_up, down, spec.activation, choice_bias, scales, own, index
    )


def _one_by_one(spec: ExpertsSpec, prefix: str, width: int, own: range, part: range) -> _Projections:
    inputs = [
        [TensorSlice(f"{prefix}.{expert}.{name}_proj.weight", (spec.size, width), [part]) for expert in own]
        for name in (("gate", "up") if spec.gated else ("up",))
    ]
    downs = [TensorSlice(f"{prefix}.{expert}.down_proj.weight", (width, spec.size), [part], axis=1) for expert in own]
    return [*inputs, downs]


def _stacked(spec: ExpertsSpec, prefix: str, width: int, own: range, part: range) -> _Projections:
    def stack(name: str, outputs: int, inputs: int, kept: range, axis: int) -> list[TensorSlice]:
        if spec.stacking.transposed:
            return [TensorSlice(f"{prefix}.{name}", (spec.count, inputs, outputs), [kept], 3 - axis, own, True)]
        return [TensorSlice(f"{prefix}.{name}", (spec.count, outputs, inputs), [kept], axis, own)]

    down = stack("down_proj", width, spec.size, part, 2)
    if not spec.gated:
        return [stack("up_proj", spec.size, width, part, 1), down]
    if spec.stacking.interleaved:
        halves = [range(2 * part.start + half, 2 * part.stop, 2) for half in (0, 1)]
    else:
        halves = [span(part, 1, offset) for offset in (0, spec.size)]
    return [*(stack("gate_up_proj", 2 * spec.size, width, half, 1) for half in halves), down]
