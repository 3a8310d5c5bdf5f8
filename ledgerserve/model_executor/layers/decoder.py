"""The skeleton of every family that we run natively: layers of a mixer and an MLP, each behind an RMS norm.

A model may add r times each part's result to the hidden state. We carry the hidden state divided by r instead, which
only changes the embedding's scale and the norms' epsilon, and rounds no weight.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic

from torch import Tensor

from ledgerserve.architectures.layers import (
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    LatentSpec,
    Mamba2Spec,
    NormSpec,
)
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.model_executor.backends.ops import A, M, Ops
from ledgerserve.model_executor.layers.attention import AttentionMixer
from ledgerserve.model_executor.layers.collectives import Collectives
from ledgerserve.model_executor.layers.context import LayerContext
from ledgerserve.model_executor.layers.delta_net import DeltaNetMixer
from ledgerserve.model_executor.layers.experts import ExpertMlp
from ledgerserve.model_executor.layers.experts_beside import ExpertsBeside
from ledgerserve.model_executor.layers.latent import LatentMixer
from ledgerserve.model_executor.layers.mamba2 import Mamba2Mixer
from ledgerserve.model_executor.layers.mlp import DenseMlp
from ledgerserve.model_executor.layers.per_layer_embedding import PerLayerEmbedding, PerLayerTables
from ledgerserve.model_executor.weights.checkpoint import EMBEDDING, HEAD
from ledgerserve.model_executor.weights.loader import Loader, TensorSlice

# By layer: gets what goes into it, for every token, and must copy what it wants. It is a function for `Ops.exchange`.
# The number after the last layer's stands for the model's head.
HiddenStateHooks = Mapping[int, Callable[[Tensor], None]]

_KINDS: dict[type, Callable[..., Any]] = {
    AttentionSpec: AttentionMixer,
    LatentSpec: LatentMixer,
    DeltaNetSpec: DeltaNetMixer,
    Mamba2Spec: Mamba2Mixer,
}


class Decoder(Generic[M]):
    """One shard. Without the first layer it starts from `Batch.fed`; without the last, it gives every token's row."""

    def __init__(self, spec: ModelSpec, load: Loader[M]) -> None:
        self._spec, context = spec, LayerContext(load, spec.hidden_size, spec.shard, axes=spec.rotary_axes)
        own, table = spec.own_layers, (spec.vocab_size, spec.hidden_size)
        # The largest tensors go first: while one is being packed it is in memory twice.
        self.embedding = load.matrix(TensorSlice(EMBEDDING, table)) if own.start == 0 else None
        per_layer = spec.layers[0].embedding
        self._per_layer = PerLayerTables(per_layer, context) if per_layer else None
        self.head: M | None = None
        self._norm: tuple[Tensor, float] | None = None
        if own.stop == len(spec.layers):
            shared, head = spec.tied_head and own.start == 0, TensorSlice(EMBEDDING if spec.tied_head else HEAD, table)
            if spec.pooling is None:
                self.head = self.embedding if shared else load.matrix(head)
            self._norm = _norm(spec, context, spec.final_norm, "model.norm", spec.logits_scale)
        in_pool = {i: at for at, i in enumerate(spec.recurrent_layers)}
        in_pool |= {shape.layer: row for row, shape in reversed(list(enumerate(spec.kv)))}
        in_pool |= {i: in_pool[one.kv_source] for i, one in spec.attention_layers.items() if one.kv_source is not None}
        self._layers = {i: DecoderLayer(spec, context, i, f"model.layers.{i}", in_pool.get(i, 0)) for i in own}

    def forward(self, ops: Ops[A, M], collectives: Collectives | None, hooks: HiddenStateHooks) -> A:
        x = ops.fed(self._spec.hidden_size) if self.embedding is None else self.embed(ops)
        return self._run_layers(ops, x, [], collectives, hooks)

    def embed(self, ops: Ops[A, M]) -> A:
        assert self.embedding is not None
        return ops.embed(self.embedding, self._spec.embedding_scale / self._spec.residual_scale)

    def from_embeddings(self, ops: Ops[A, M], collectives: Collectives | None, hooks: HiddenStateHooks) -> A:
        """For images. Each row of `Batch.fed` is an embedding, and then what each early layer's result gains."""
        assert self._spec.vision is not None
        width, parts = self._spec.hidden_size, 1 + len(self._spec.vision.early_mergers)
        fed = ops.fed(parts * width)
        x, *gains = [ops.columns(fed, at * width, (at + 1) * width) for at in range(parts)] if parts > 1 else [fed]
        return self._run_layers(ops, x, gains, collectives, hooks)

    def _run_layers(
        self, ops: Ops[A, M], x: A, gains: list[A], collectives: Collectives | None, hooks: HiddenStateHooks
    ) -> A:
        spec = self._spec
        assert (collectives is not None) == (spec.shard.mlp.size > 1)
        looked_up = self._per_layer.look_up(ops, x) if self._per_layer else None
        # The last layer stores KV for every token, but goes on only with the rows that somebody will read.
        of_head = hooks.get(len(spec.layers))
        narrowing = len(spec.layers) - 1 if collectives is None and of_head is None and not ops.expert_choices else None
        for index, layer in self._layers.items():
            if index in hooks:
                x = ops.exchange(x, partial(_hook, hooks[index], spec.residual_scale))
            x = layer.forward(ops, x, collectives, looked_up, outputs_only=index == narrowing)
            if index < len(gains):
                x = ops.add(x, ops.outputs(gains[index]) if index == narrowing else gains[index])
        if self._norm is None:
            return x
        if of_head is not None:
            return ops.outputs(ops.exchange(ops.rms_norm(x, *self._norm), partial(_hook, of_head, 1)))
        return ops.rms_norm(ops.outputs(x) if narrowing is None else x, *self._norm)


def _hook(record: Callable[[Tensor], None], scale: float, x: Tensor) -> Tensor:
    record(x if scale == 1 else x * scale)
    return x


class DecoderLayer(Generic[M]):
    def __init__(self, model: ModelSpec, context: LayerContext[M], index: int, prefix: str, in_pool: int) -> None:
        """`in_pool` is its first row of the shard's KV, or its place among the layers with a state."""
        spec, self._shard = model.layers[index], model.shard
        self._mixer: AttentionMixer[M] | LatentMixer[M] | DeltaNetMixer[M] | Mamba2Mixer[M] | None = None
        if spec.mixer is not None:
            assert spec.mixer_norm is not None
            self._mixer_norm = _norm(model, context, spec.mixer_norm, f"{prefix}.input_layernorm")
            self._mixer = _KINDS[type(spec.mixer)](spec.mixer, context, prefix, in_pool)
        self._output_norms = [
            _norm(model, context, spec.output_norm, f"{prefix}.{part}_output_norm") if spec.output_norm else None
            for part in ("mixer", "mlp")
        ]
        self._mlp: DenseMlp[M] | ExpertMlp[M] | None = None
        self._beside: ExpertsBeside[M] | None = None
        if (mlp := spec.beside or spec.mlp) is not None:
            assert spec.mlp_norm is not None
            name = "post_attention_layernorm" if spec.mixer else "input_layernorm"
            self._mlp_norm = _norm(model, context, spec.mlp_norm, f"{prefix}.{name}")
            if isinstance(mlp, ExpertsSpec):
                self._mlp = ExpertMlp(mlp, context, prefix, index)
            else:
                self._mlp = DenseMlp(mlp, context, prefix)
            if spec.beside and isinstance(spec.mlp, ExpertsSpec):
                self._beside = ExpertsBeside(spec.mlp, spec.mlp_norm, context, prefix, index)
        self._embedding = PerLayerEmbedding(spec.embedding, context, prefix, index) if spec.embedding else None
        self._scale = context.load.vector(TensorSlice(f"{prefix}.layer_scalar", (1,))) if spec.scaled else None

    def mix(self, ops: Ops[A, M], x: A, collectives: Collectives | None, *, outputs_only: bool) -> A:
        """As much of `forward` as stores KV."""
        assert self._mixer is not None
        return self._mixer.mix(ops, ops.rms_norm(x, *self._mixer_norm), collectives, outputs_only=outputs_only)

    def forward(
        self,
        ops: Ops[A, M],
        x: A,
        collectives: Collectives | None,
        looked_up: tuple[A, A] | None = None,
        *,
        outputs_only: bool,
    ) -> A:
        """Each rank makes a part of a sum. Unless the sum is normed, the first rank's part holds the residual."""
        mixer, (_, mlp_output_norm) = self._shard.mixer, self._output_norms
        x = self._run_mixer(ops, x, collectives, outputs_only=outputs_only)
        if self._mlp is None:
            return x
        if mlp_output_norm is None:
            return self._run_mlp(ops, x, collectives, residual=True)
        copy = x if mixer.size == self._shard.mlp.size else ops.columns(x, 0, len(mlp_output_norm[0]))
        y = self._run_mlp(ops, copy, collectives, residual=False)
        y = ops.rms_norm(self._beside.total(ops, y) if self._beside else y, *mlp_output_norm)
        if self._embedding is not None:
            assert looked_up is not None
            x = ops.add(x, y)
            y = self._embedding.forward(ops, x, looked_up, outputs_only=outputs_only)
        return ops.add(x, y, self._scale)

    def _run_mixer(self, ops: Ops[A, M], x: A, collectives: Collectives | None, *, outputs_only: bool) -> A:
        if self._mixer is None:
            return ops.outputs(x) if outputs_only else x
        mixer, (output_norm, _) = self._shard.mixer, self._output_norms
        mixed = self.mix(ops, x, collectives, outputs_only=outputs_only)
        x = ops.outputs(x) if outputs_only else x
        y = ops.linear(mixed, self._mixer.output, x if mixer.rank == 0 and not output_norm else None)
        if collectives is not None and mixer.size > 1:
            y = ops.collective(y, collectives.all_reduce)
        return ops.add(x, ops.rms_norm(y, *output_norm)) if output_norm else y

    def _run_mlp(self, ops: Ops[A, M], x: A, collectives: Collectives | None, *, residual: bool) -> A:
        assert self._mlp is not None
        mixer, mlp = self._shard.mixer, self._shard.mlp
        one_group = mixer.size == mlp.size
        if collectives is not None and not one_group:
            x = ops.collective(x, collectives.gather, same_rows=False)
        y = self._mlp.forward(ops, ops.rms_norm(x, *self._mlp_norm), x if residual and mlp.rank == 0 else None)
        y = self._beside.join(ops, x, y) if self._beside else y
        if collectives is None:
            return y
        return ops.collective(
            y, collectives.all_reduce if one_group else collectives.reduce_scatter, same_rows=one_group
        )


def _norm(
    model: ModelSpec, context: LayerContext[M], spec: NormSpec, module: str, scale: float = 1.0
) -> tuple[Tensor, float]:
    return context.norm(spec, module, scale=scale), spec.eps / model.residual_scale**2
