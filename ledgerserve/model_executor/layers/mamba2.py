"""Mamba2."""

from typing import Generic, NamedTuple

import torch
from torch import Tensor

from ledgerserve.architectures.layers import (
    Mamba2Spec,
)
from ledgerserve.architectures.parts import StateShape
from ledgerserve.model_executor.backends.ops import A, M, Mamba2, Ops
from ledgerserve.model_executor.layers.context import LayerContext
from ledgerserve.model_executor.layers.recurrent import RecurrentHeads
from ledgerserve.model_executor.weights.loader import TensorSlice, span


class Mamba2Mixer(Generic[M]):
    def __init__(self, spec: Mamba2Spec, context: LayerContext[M], layer: str, in_pool: int) -> None:
        load, hidden, split = context.load, context.hidden_size, context.shard.mixer
        whole, heads, prefix = spec.shape, RecurrentHeads(spec, split), f"{layer}.mamba"

        def channels(offset: int) -> list[range]:
            """They are stored as v, k, q."""
            return [
                heads.keys(offset + whole.values + whole.keys),
                heads.keys(offset + whole.values),
                heads.values(offset),
            ]

        # The projection is stored as z, the channels, a.
        a = whole.values + whole.channels
        ranges = [*channels(whole.values), heads.values(), span(heads.of_values, 1, a)]
        projection = TensorSlice(f"{prefix}.in_proj.weight", (a + whole.value_heads, hidden), ranges)
        self._input = load.matrix(projection, bias=spec.projection_bias)
        output = TensorSlice(f"{prefix}.out_proj.weight", (hidden, whole.values), [heads.values()], axis=1)
        self.output = load.matrix(output, bias=spec.projection_bias and split.rank == 0)
        norm = load.vector(TensorSlice(f"{prefix}.norm.weight", (whole.values,), [heads.values()]))
        self.across = None
        if split.size > whole.key_heads:
            self.across = _GroupNorm(whole, heads.of_keys.start, norm, spec.norm_eps, len(heads.values()))
        skip, shared = load.vector(heads.scalars(f"{prefix}.D")), heads.shared(load, prefix, channels(0))
        self._layer = Mamba2(in_pool, *shared, spec.norm_eps, skip, None if self.across else norm)

    def mix(self, ops: Ops[A, M], x: A, *, outputs_only: bool) -> A:
        return self.finish(ops, self.begin(ops, x), outputs_only=outputs_only)

    def begin(self, ops: Ops[A, M], x: A) -> A:
        return ops.recurrent(ops.linear(x, self._input), self._layer)

    def finish(self, ops: Ops[A, M], mixed: A, *, outputs_only: bool) -> A:
        return ops.outputs(mixed) if outputs_only else mixed


class _GroupNorm(NamedTuple):
    """A `NormAcross`: with fewer groups than shards, each shard has only a part of what one mean is taken over."""

    whole: StateShape
    group: int
    weight: Tensor
    eps: float
    width: int

    def sums(self, y: Tensor) -> Tensor:
        squares = y.new_zeros(len(y), self.whole.key_heads)
        squares[:, self.group] = y.square().sum(1)
        return squares

    def apply(self, y: Tensor, totals: Tensor) -> None:
        mean = totals[:, self.group, None] / (self.whole.values // self.whole.key_heads)
        y.mul_(torch.rsqrt(mean + self.eps)).mul_(self.weight)
