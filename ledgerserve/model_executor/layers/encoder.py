"""BERT's skeleton: layers of attention and an MLP, with a layer norm after each sum."""

from typing import Generic

from torch import Tensor

from ledgerserve.architectures.layers import AttentionSpec, Layer, MlpSpec
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.model_executor.backends.ops import A, M, Ops
from ledgerserve.model_executor.layers.attention import AttentionMixer
from ledgerserve.model_executor.layers.context import LayerContext
from ledgerserve.model_executor.layers.mlp import DenseMlp
from ledgerserve.model_executor.weights.checkpoint import EMBEDDING
from ledgerserve.model_executor.weights.loader import Loader, TensorSlice


class Encoder(Generic[M]):
    """`Batch.indices` holds the positions, and then the token types."""

    def __init__(self, spec: ModelSpec, load: Loader[M]) -> None:
        assert spec.encoder is not None
        context, width, eps = LayerContext(load, spec.hidden_size, spec.shard), spec.hidden_size, spec.final_norm.eps
        self.embedding = load.matrix(TensorSlice(EMBEDDING, (spec.vocab_size, width)))
        self._tables = [
            load.router_matrix(TensorSlice(f"embeddings.{name}_embeddings.weight", (rows, width)))
            for name, rows in (("position", spec.encoder.positions), ("token_type", spec.encoder.token_types))
        ]
        self._norm = _norm(context, "embeddings.norm", eps)
        self._layers = [_EncoderLayer(one, context, f"model.layers.{i}", eps) for i, one in enumerate(spec.layers)]

    def forward(self, ops: Ops[A, M]) -> A:
        x = ops.embed(self.embedding)
        for which, table in enumerate(self._tables):
            x = ops.add(x, ops.look_up(table, which))
        x = ops.layer_norm(x, *self._norm)
        for layer in self._layers:
            x = layer.forward(ops, x, outputs_only=layer is self._layers[-1])
        return x


class _EncoderLayer(Generic[M]):
    def __init__(self, spec: Layer, context: LayerContext[M], prefix: str, eps: float) -> None:
        assert isinstance(spec.mixer, AttentionSpec) and isinstance(spec.mlp, MlpSpec)
        self._attention, self._mlp = AttentionMixer(spec.mixer, context, prefix, 0), DenseMlp(spec.mlp, context, prefix)
        self._norms = [_norm(context, f"{prefix}.{part}_output_norm", eps) for part in ("mixer", "mlp")]

    def forward(self, ops: Ops[A, M], x: A, *, outputs_only: bool) -> A:
        mixed = self._attention.mix(ops, x, outputs_only=outputs_only)
        x = ops.outputs(x) if outputs_only else x
        x = ops.layer_norm(ops.linear(mixed, self._attention.output, x), *self._norms[0])
        return ops.layer_norm(self._mlp.forward(ops, x, x), *self._norms[1])


def _norm(context: LayerContext[M], module: str, eps: float) -> tuple[Tensor, Tensor, float]:
    weight = TensorSlice(f"{module}.weight", (context.hidden_size,))
    return context.load.vector(weight), context.load.vector(weight.bias), eps
