"""Mamba2."""

from functools import partial
from typing import Generic

import torch
from torch import Tensor

from ledgerserve.architectures.layers import (
    Mamba2Spec,
)
from ledgerserve.model_executor.backends.ops import A, M, Mamba2, Ops
from ledgerserve.model_executor.layers.collectives import Collectives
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
        self._norm = load.vector(TensorSlice(f"{prefix}.norm.weight", (whole.values,), [heads.values()]))
        self._whole, self._group = whole, heads.of_keys.start
        skip, norm = load.vector(heads.scalars(f"{prefix}.D")), self._norm if split.size <= whole.key_heads else None
        self._layer = Mamba2(in_pool, *heads.shared(load, prefix, channels(0)), spec.norm_eps, skip, norm)

    def mix(self, ops: Ops[A, M], x: A, collectives: Collectives | None, *, outputs_only: bool) -> A:
        mixed = ops.recurrent(ops.linear(x, self._input), self._layer)
        if self._layer.norm is None:
            assert collectives is not None
            mixed = ops.exchange(mixed, partial(self._norm_across_ranks, collectives))
        return ops.outputs(mixed) if outputs_only else mixed

    def _norm_across_ranks(self, collectives: Collectives, y: Tensor) -> Tensor:
        """With fewer groups than ranks, each rank has only a part of what one mean is taken over."""
        squares = y.new_zeros(len(y), self._whole.key_heads)
        squares[:, self._group] = y.square().sum(1)
        mean = collectives.all_reduce(squares)[:, self._group, None] / (self._whole.values // self._whole.key_heads)
        return y * torch.rsqrt(mean + self._layer.norm_eps) * self._norm
