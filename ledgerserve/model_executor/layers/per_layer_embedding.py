"""Per-layer embeddings: each layer has a small vector for the token, which gates a third part of the layer."""

from typing import Generic

from ledgerserve.architectures.layers import PerLayerEmbeddingSpec
from ledgerserve.model_executor.backends.ops import A, M, Ops
from ledgerserve.model_executor.layers.context import LayerContext
from ledgerserve.model_executor.weights.loader import TensorSlice

_HALF = 0.5**0.5  # On each of the two that a layer's vector is the sum of.


class PerLayerTables(Generic[M]):
    """For all layers side by side. Like the model's embedding, they are whole on every rank."""

    def __init__(self, spec: PerLayerEmbeddingSpec, context: LayerContext[M]) -> None:
        load, width, self._scale = context.load, spec.width, spec.size**0.5 * _HALF
        self._table = load.matrix(TensorSlice("model.embed_tokens_per_layer.weight", (spec.vocab_size, width)))
        projection = TensorSlice("model.per_layer_model_projection.weight", (width, context.hidden_size))
        self._projection = load.matrix(projection)

    def look_up(self, ops: Ops[A, M], embedded: A) -> tuple[A, A]:
        return ops.linear(embedded, self._projection), ops.embed(self._table, self._scale)


class PerLayerEmbedding(Generic[M]):
    def __init__(self, spec: PerLayerEmbeddingSpec, context: LayerContext[M], layer: str, index: int) -> None:
        load, hidden, size = context.load, context.hidden_size, spec.size
        self._columns, self._activation = (index * size, (index + 1) * size), spec.activation
        # The projection is to be divided by sqrt(hidden) before its norm, which only changes the epsilon.
        self._norm = context.norm(spec.norm, "model.per_layer_projection_norm", size, _HALF), spec.norm.eps * hidden
        self._gate = load.matrix(TensorSlice(f"{layer}.per_layer_input_gate.weight", (size, hidden)))
        self._output = load.matrix(TensorSlice(f"{layer}.per_layer_projection.weight", (hidden, size)))
        self._output_norm = context.norm(spec.norm, f"{layer}.post_per_layer_input_norm"), spec.norm.eps

    def forward(self, ops: Ops[A, M], x: A, looked_up: tuple[A, A], *, outputs_only: bool) -> A:
        """What it adds to `x`."""
        projected, stored = (ops.columns(part, *self._columns) for part in looked_up)
        own = ops.add(ops.rms_norm(projected, *self._norm), stored)
        gated = ops.multiply(ops.activate(x, self._gate, self._activation), ops.outputs(own) if outputs_only else own)
        return ops.rms_norm(ops.linear(gated, self._output), *self._output_norm)
