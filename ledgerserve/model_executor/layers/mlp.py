"""A dense MLP. A shard holds a part of the intermediate size."""

from typing import Generic

from ledgerserve.architectures.layers import MlpSpec
from ledgerserve.model_executor.backends.ops import A, M, Ops
from ledgerserve.model_executor.layers.context import LayerContext
from ledgerserve.model_executor.weights.loader import TensorSlice, span


class DenseMlp(Generic[M]):
    def __init__(self, spec: MlpSpec, context: LayerContext[M], layer: str) -> None:
        hidden, split, size = context.hidden_size, context.shard.mlp, spec.size
        part = split.part(size, "intermediate size")
        *names, down_name = (f"{layer}.{spec.module}.{name}.weight" for name in (*spec.gate_up, spec.down))
        if spec.gated and len(names) == 1:
            halves = [TensorSlice(names[0], (2 * size, hidden), [span(part, 1, offset)]) for offset in (0, size)]
        else:
            halves = [TensorSlice(name, (size, hidden), [part]) for name in names]
        down = TensorSlice(down_name, (hidden, size), [part], axis=1)
        self._activation = spec.activation
        self._up = (context.load.gated_matrix if spec.gated else context.load.matrix)(*halves, bias=spec.bias)
        self.down = context.load.matrix(down, bias=spec.bias and split.rank == 0)

    def forward(self, ops: Ops[A, M], x: A, residual: A | None) -> A:
        return ops.linear(self.inner(ops, x), self.down, residual)

    def inner(self, ops: Ops[A, M], x: A) -> A:
        return ops.activate(x, self._up, self._activation)
