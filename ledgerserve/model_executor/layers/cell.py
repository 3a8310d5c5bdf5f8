"""A cell is one shard of one layer: its heads and its part of the MLP. Each gives a part of a sum.

Parts are added in the order of the shards, wherever those are. So the bits depend only on their number.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, Protocol

from torch import Tensor

from ledgerserve.architectures.layers import AttentionSpec, DeltaNetSpec, ExpertsSpec, LatentSpec, Layer, Mamba2Spec
from ledgerserve.model_executor.backends.ops import A, M, Ops
from ledgerserve.model_executor.layers.attention import AttentionMixer
from ledgerserve.model_executor.layers.collectives import Collectives, sum_in_order
from ledgerserve.model_executor.layers.context import LayerContext
from ledgerserve.model_executor.layers.delta_net import DeltaNetMixer
from ledgerserve.model_executor.layers.experts import ExpertMlp
from ledgerserve.model_executor.layers.experts_beside import ExpertsBeside
from ledgerserve.model_executor.layers.latent import LatentMixer
from ledgerserve.model_executor.layers.mamba2 import Mamba2Mixer
from ledgerserve.model_executor.layers.mlp import DenseMlp

_KINDS: dict[type, Callable[..., Any]] = {
    AttentionSpec: AttentionMixer,
    LatentSpec: LatentMixer,
    DeltaNetSpec: DeltaNetMixer,
    Mamba2Spec: Mamba2Mixer,
}


class NormAcross(Protocol):
    """A norm within a mixer whose mean runs over other shards too. Such a mixer's `mix` is `begin` and `finish`."""

    width: int  # Of what `begin` gives.

    def sums(self, x: Tensor) -> Tensor: ...

    def apply(self, x: Tensor, totals: Tensor) -> None: ...


class LayerCell(Generic[M]):
    def __init__(self, spec: Layer, context: LayerContext[M], index: int, prefix: str, in_pool: int) -> None:
        """`in_pool` is its first row of the KV pool, or its place among those with a state."""
        self.shard = context.shard
        self.mixer = _KINDS[type(spec.mixer)](spec.mixer, context, prefix, in_pool) if spec.mixer else None
        self._mlp: DenseMlp[M] | ExpertMlp[M] | None = None
        self.beside: ExpertsBeside[M] | None = None
        if isinstance(mlp := spec.beside or spec.mlp, ExpertsSpec):
            self._mlp = ExpertMlp(mlp, context, prefix, index)
        elif mlp is not None:
            self._mlp = DenseMlp(mlp, context, prefix)
        if spec.beside and spec.mlp_norm and isinstance(spec.mlp, ExpertsSpec):
            self.beside = ExpertsBeside(spec.mlp, spec.mlp_norm, context, prefix, index)

    def run_mlp(self, ops: Ops[A, M], x: A, normed: A, *, residual: bool) -> A:
        assert self._mlp is not None
        y = self._mlp.forward(ops, normed, x if residual and self.shard.mlp.rank == 0 else None)
        return self.beside.join(ops, x, y) if self.beside else y


def mix_all(
    ops: Ops[A, M], mixers: Sequence[Any], x: A, collectives: Collectives | None, *, outputs_only: bool
) -> list[A]:
    norms: list[NormAcross] = [mixer.across for mixer in mixers if mixer.across]
    if not norms:
        return [mixer.mix(ops, x, outputs_only=outputs_only) for mixer in mixers]
    begun, width = [mixer.begin(ops, x) for mixer in mixers], norms[0].width
    joined = ops.exchange(ops.join(*begun) if len(begun) > 1 else begun[0], partial(_norm_across, norms, collectives))
    parts = [ops.columns(joined, at * width, (at + 1) * width) for at in range(len(begun))] if begun[1:] else [joined]
    return [mixer.finish(ops, part, outputs_only=outputs_only) for mixer, part in zip(mixers, parts, strict=True)]


def _norm_across(norms: list[NormAcross], collectives: Collectives | None, joined: Tensor) -> Tensor:
    parts = list(zip(norms, joined.tensor_split(len(norms), dim=1), strict=True))
    sums = [norm.sums(part) for norm, part in parts]
    totals = collectives.all_reduce(*sums) if collectives else sum_in_order(sums)
    for norm, part in parts:
        norm.apply(part, totals)
    return joined


def summed(ops: Ops[A, M], parts: list[A], width: int, collectives: Collectives | None) -> A:
    """Over all shards. Without `collectives`, these are all."""
    if collectives is None:
        return ops.total(parts) if len(parts) > 1 else parts[0]
    if len(parts) == 1:
        return ops.collective(parts[0], collectives.all_reduce)
    return ops.columns(ops.collective(ops.join(*parts), partial(_sum_into_first, len(parts), collectives)), 0, width)


def _sum_into_first(count: int, collectives: Collectives, joined: Tensor) -> Tensor:
    parts = joined.tensor_split(count, dim=1)
    parts[0].copy_(collectives.all_reduce(*parts))
    return joined
