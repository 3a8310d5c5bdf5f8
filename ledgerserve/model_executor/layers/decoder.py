"""The skeleton of every family that we run natively: layers of a mixer and an MLP, each behind an RMS norm.

A model may add r times each part's result to the hidden state. We carry the hidden state divided by r instead, which
only changes the embedding's scale and the norms' epsilon, and rounds no weight.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Generic, Self

import msgspec
from torch import Tensor

from ledgerserve.architectures.grid import Cell
from ledgerserve.architectures.layers import (
    AttentionSpec,
    NormSpec,
)
from ledgerserve.architectures.parts import Shard
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.model_executor.backends.ops import A, M, Ops
from ledgerserve.model_executor.layers.cell import LayerCell, mix_all, summed
from ledgerserve.model_executor.layers.collectives import Collectives
from ledgerserve.model_executor.layers.context import LayerContext
from ledgerserve.model_executor.layers.per_layer_embedding import PerLayerEmbedding, PerLayerTables
from ledgerserve.model_executor.weights.checkpoint import EMBEDDING, HEAD
from ledgerserve.model_executor.weights.loader import Loader, TensorSlice

# By layer: gets what goes into it, for every token, and must copy what it wants. It is a function for `Ops.exchange`.
# The number after the last layer's stands for the model's head.
HiddenStateHooks = Mapping[int, Callable[[Tensor], None]]


class Decoder(Generic[M]):
    """A worker's part. Without the first layer it starts from `Batch.fed`; without the last, it gives all rows."""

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
        places = places_in_pools(spec)
        self._layers = {i: DecoderLayer(spec, context, i, f"model.layers.{i}").holding(spec.shard, places) for i in own}

    def piped(self) -> Self:
        """With the phase flip: as its stage of the pipeline. That loads the stage's cells, and shares all else."""
        other, places = copy(self), places_in_pools(self._spec, piped=True)
        other._spec = spec = msgspec.structs.replace(self._spec, shard=self._spec.shard.piped)
        other._layers = {i: self._layers[i].holding(spec.shard, places) for i in spec.own_layers}
        if spec.own_layers.start:
            other.embedding = None
        if spec.own_layers.stop < len(spec.layers):
            other.head = other._norm = None
        return other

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
        assert (collectives is None) == spec.shard.is_whole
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


def places_in_pools(spec: ModelSpec, *, piped: bool = False) -> dict[Cell, int]:
    """Each cell's first row of the KV pool, or its place among those with a state."""
    slots, places = spec.pool_slots(piped=piped), spec.pool_places

    def place(layer: int, shard: int) -> int:
        mixer = spec.layers[layer].mixer
        source = mixer.kv_source if isinstance(mixer, AttentionSpec) else None
        rows, state = places[slots[layer if source is None else source, shard]]
        return rows.start if state is None else state

    return {cell: place(*cell) for cell in slots}


class DecoderLayer(Generic[M]):
    """What all shards of a layer share, and the cells that this rank holds of it."""

    _cells: list[LayerCell[M]]

    def __init__(self, model: ModelSpec, context: LayerContext[M], index: int, prefix: str) -> None:
        spec = self._spec = model.layers[index]
        self._context, self._index, self._prefix = context, index, prefix
        if spec.mixer is not None:
            assert spec.mixer_norm is not None
            self._mixer_norm = _norm(model, context, spec.mixer_norm, f"{prefix}.input_layernorm")
        if isinstance(spec.mixer, AttentionSpec) and not spec.mixer.bidirectional:
            context.rotary(spec.mixer)  # Now, or its frequencies would lie in a cell, and leave with it.
        self._output_norms = [
            _norm(model, context, spec.output_norm, f"{prefix}.{part}_output_norm") if spec.output_norm else None
            for part in ("mixer", "mlp")
        ]
        if spec.mlp is not None:
            assert spec.mlp_norm is not None
            name = "post_attention_layernorm" if spec.mixer else "input_layernorm"
            self._mlp_norm = _norm(model, context, spec.mlp_norm, f"{prefix}.{name}")
        self._embedding = PerLayerEmbedding(spec.embedding, context, prefix, index) if spec.embedding else None
        self._scale = context.load.vector(TensorSlice(f"{prefix}.layer_scalar", (1,))) if spec.scaled else None

    def holding(self, shard: Shard, places: dict[Cell, int], *, flips: bool = True) -> Self:
        """Loads these shards' cells."""
        other, index = copy(self), self._index
        other._cells = []
        for number in shard.numbers:
            context = replace(self._context, shard=shard.only(number))
            with context.load.cell((index, number)) if flips else nullcontext():
                other._cells.append(LayerCell(self._spec, context, index, self._prefix, places[index, number]))
        return other

    def mix(self, ops: Ops[A, M], x: A, collectives: Collectives | None, *, outputs_only: bool) -> list[A]:
        """As much of `forward` as stores KV, for each cell."""
        mixers, normed = [cell.mixer for cell in self._cells], ops.rms_norm(x, *self._mixer_norm)
        return mix_all(ops, mixers, normed, collectives, outputs_only=outputs_only)

    def forward(
        self,
        ops: Ops[A, M],
        x: A,
        collectives: Collectives | None,
        looked_up: tuple[A, A] | None = None,
        *,
        outputs_only: bool,
    ) -> A:
        """Each cell makes a part of a sum. Unless the sum is normed, the first shard's part holds the residual."""
        first, (_, mlp_output_norm) = self._cells[0], self._output_norms
        x = self._run_mixer(ops, x, collectives, outputs_only=outputs_only)
        if self._spec.mlp is None:
            return x
        if mlp_output_norm is None:
            return self._run_mlp(ops, x, collectives, residual=True)
        own = x if first.shard.mixer.size == first.shard.mlp.size else ops.columns(x, 0, len(mlp_output_norm[0]))
        y = self._run_mlp(ops, own, collectives, residual=False)
        y = ops.rms_norm(first.beside.total(ops, y) if first.beside else y, *mlp_output_norm)
        if self._embedding is not None:
            assert looked_up is not None
            x = ops.add(x, y)
            y = self._embedding.forward(ops, x, looked_up, outputs_only=outputs_only)
        return ops.add(x, y, self._scale)

    def _run_mixer(self, ops: Ops[A, M], x: A, collectives: Collectives | None, *, outputs_only: bool) -> A:
        if self._spec.mixer is None:
            return ops.outputs(x) if outputs_only else x
        output_norm, _ = self._output_norms
        mixed, parts = self.mix(ops, x, collectives, outputs_only=outputs_only), []
        x = ops.outputs(x) if outputs_only else x
        for cell, own in zip(self._cells, mixed, strict=True):
            assert cell.mixer is not None
            parts.append(ops.linear(own, cell.mixer.output, None if cell.shard.mixer.rank or output_norm else x))
        y = summed(ops, parts, self._context.hidden_size, collectives if self._cells[0].shard.mixer.size > 1 else None)
        return ops.add(x, ops.rms_norm(y, *output_norm)) if output_norm else y

    def _run_mlp(self, ops: Ops[A, M], x: A, collectives: Collectives | None, *, residual: bool) -> A:
        first = self._cells[0]
        if collectives is not None and first.shard.mixer.size < first.shard.mlp.size:
            x = ops.collective(x, collectives.gather, same_rows=False)
            y = first.run_mlp(ops, x, ops.rms_norm(x, *self._mlp_norm), residual=residual)
            return ops.collective(y, collectives.reduce_scatter, same_rows=False)
        normed = ops.rms_norm(x, *self._mlp_norm)
        # The first shard's goes last, since it uses up `x`.
        parts = [cell.run_mlp(ops, x, normed, residual=residual) for cell in reversed(self._cells)]
        return summed(ops, parts[::-1], self._context.hidden_size * (2 if first.beside else 1), collectives)


def _norm(
    model: ModelSpec, context: LayerContext[M], spec: NormSpec, module: str, scale: float = 1.0
) -> tuple[Tensor, float]:
    return context.norm(spec, module, scale=scale), spec.eps / model.residual_scale**2
