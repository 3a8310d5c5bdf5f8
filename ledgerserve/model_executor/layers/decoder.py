"""The skeleton of every family that we run natively: layers of a mixer and an MLP, each behind an RMS norm.

Granite adds r times each part's result to the hidden state. We carry the hidden state divided by r instead, which only
changes the embedding's scale and the norms' epsilon, and rounds no weight.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Generic

from torch import Tensor

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.model_executor.backends.ops import A, M, Ops, Rotary
from ledgerserve.model_executor.layers.collectives import Collectives
from ledgerserve.model_executor.layers.mixers import AttentionMixer, DeltaNetMixer, Mamba2Mixer, norm_weight
from ledgerserve.model_executor.layers.mlps import DenseMlp, ExpertMlp
from ledgerserve.model_executor.layers.rope import rotary_frequencies
from ledgerserve.model_executor.weights.checkpoint import EMBEDDING, HEAD
from ledgerserve.model_executor.weights.loader import Loader, TensorSlice

# By layer: gets what goes into it, for every token, and must copy what it wants. It is a function for `Ops.exchange`.
HiddenStateHooks = Mapping[int, Callable[[Tensor], None]]


class Decoder(Generic[M]):
    """One shard. Without the first layer it starts from `Batch.fed`; without the last, it gives every token's row."""

    def __init__(self, spec: ModelSpec, load: Loader[M]) -> None:
        self._spec, self._eps = spec, spec.norm_eps / spec.residual_scale**2
        own, table = spec.own_layers, (spec.vocab_size, spec.hidden_size)
        # The largest tensors go first: while one is being packed it is in memory twice.
        self.embedding = load.matrix(TensorSlice(EMBEDDING, table)) if own.start == 0 else None
        self.head: M | None = None
        self._norm: Tensor | None = None
        if own.stop == spec.layers:
            shared = spec.tied_head and own.start == 0
            self.head = (
                self.embedding if shared else load.matrix(TensorSlice(EMBEDDING if spec.tied_head else HEAD, table))
            )
            self._norm = norm_weight(spec, load, "model.norm", spec.hidden_size, spec.logits_scale)
        frequencies, scale = rotary_frequencies(spec.rope, int(spec.head_dim * spec.rope.partial_rotary_factor))
        rotary = Rotary(load.constant(frequencies), scale)
        self._layers = {index: _Layer(spec, load, index, rotary, self._eps) for index in own}

    def forward(self, ops: Ops[A, M], collectives: Collectives | None, hooks: HiddenStateHooks) -> A:
        spec = self._spec
        assert (collectives is not None) == (spec.shard.mlp.size > 1)
        if self.embedding is None:
            x = ops.fed(spec.hidden_size)
        else:
            x = ops.embed(self.embedding, spec.embedding_scale / spec.residual_scale)
        # The last layer stores KV for every token, but goes on only with the rows that somebody will read.
        narrowing = spec.layers - 1 if collectives is None else None
        for index, layer in self._layers.items():
            if index in hooks:
                x = ops.exchange(x, partial(self._hook, hooks[index]))
            x = layer.forward(ops, x, collectives, outputs_only=index == narrowing)
        if self._norm is None:
            return x
        return ops.rms_norm(ops.outputs(x) if narrowing is None else x, self._norm, self._eps)

    def _hook(self, record: Callable[[Tensor], None], x: Tensor) -> Tensor:
        record(x if self._spec.residual_scale == 1 else x * self._spec.residual_scale)
        return x


class _Layer(Generic[M]):
    def __init__(self, spec: ModelSpec, load: Loader[M], index: int, rotary: Rotary, eps: float) -> None:
        prefix, kind = f"model.layers.{index}", spec.layer_kinds[index]
        self._shard, self._eps = spec.shard, eps
        self._mixer_norm = norm_weight(spec, load, f"{prefix}.input_layernorm", spec.hidden_size)
        self._mixer = _mixer(spec, load, index, rotary)
        self._mlp: DenseMlp[M] | ExpertMlp[M] | None = None
        if kind.mlp == "none":
            return
        self._mlp_norm = norm_weight(spec, load, f"{prefix}.post_attention_layernorm", spec.hidden_size)
        if kind.mlp == "dense":
            self._mlp = DenseMlp(spec, load, prefix, "mlp", spec.intermediate_size)
        else:
            assert spec.mixture is not None
            self._mlp = ExpertMlp(spec, spec.mixture, load, prefix)

    def forward(self, ops: Ops[A, M], x: A, collectives: Collectives | None, *, outputs_only: bool) -> A:
        """Each rank makes a part of a sum, and the first rank's part holds the residual."""
        mixer, mlp = self._shard.mixer, self._shard.mlp
        mixed = self._mixer.mix(
            ops, ops.rms_norm(x, self._mixer_norm, self._eps), collectives, outputs_only=outputs_only
        )
        x = ops.outputs(x) if outputs_only else x
        x = ops.linear(mixed, self._mixer.output, x if mixer.rank == 0 else None)
        if collectives is not None and mixer.size > 1:
            x = ops.exchange(x, collectives.all_reduce)
        if self._mlp is None:
            return x
        if collectives is None:
            return self._mlp.forward(ops, ops.rms_norm(x, self._mlp_norm, self._eps), x)
        one_group = mixer.size == mlp.size
        x = x if one_group else ops.exchange(x, collectives.gather, same_rows=False)
        x = self._mlp.forward(ops, ops.rms_norm(x, self._mlp_norm, self._eps), x if mlp.rank == 0 else None)
        return ops.exchange(x, collectives.all_reduce if one_group else collectives.reduce_scatter, same_rows=one_group)


def _mixer(
    spec: ModelSpec, load: Loader[M], index: int, rotary: Rotary
) -> AttentionMixer[M] | DeltaNetMixer[M] | Mamba2Mixer[M]:
    prefix, kind = f"model.layers.{index}", spec.layer_kinds[index]
    in_pool = sum(other.recurrent == kind.recurrent for other in spec.layer_kinds[spec.own_layers.start : index])
    if not kind.recurrent:
        return AttentionMixer(spec, load, f"{prefix}.self_attn", in_pool, rotary, kind.window)
    assert spec.recurrence is not None
    if spec.recurrence.kind == "delta_net":
        return DeltaNetMixer(spec, spec.recurrence, load, f"{prefix}.linear_attn", in_pool)
    return Mamba2Mixer(spec, spec.recurrence, load, f"{prefix}.mamba", in_pool)
