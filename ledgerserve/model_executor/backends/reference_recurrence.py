"""The reference back end's recurrent layers, token by token, as `ops.Recurrent` states them."""

import math
from functools import partial
from operator import mul

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu, softplus

from ledgerserve.architectures.parts import StateShape
from ledgerserve.model_executor.backends.host_store import HostPool
from ledgerserve.model_executor.backends.ops import Batch, DeltaNet, Mamba2


class States:
    inputs: Tensor  # [layers, slots, conv_width - 1, channels], the oldest first.
    matrices: Tensor  # [layers, slots, value_heads, key_dim, value_dim]

    def __init__(self, shape: StateShape) -> None:
        self._shape = shape
        self._sizes = (shape.conv_width - 1, shape.channels), (shape.value_heads, shape.key_dim, shape.value_dim)
        self.pools = [HostPool(shape.layers, partial(mul, 4 * math.prod(sizes))) for sizes in self._sizes]

    def resize(self, slots: int) -> None:
        for pool in self.pools:
            pool.resize(slots)
        self.inputs, self.matrices = (
            torch.from_numpy(pool.reserved).view(torch.float32).view(self._shape.layers, -1, *sizes)[:, :slots]
            for pool, sizes in zip(self.pools, self._sizes, strict=True)
        )

    def copy(self, source: int, target: int) -> None:
        for pool in (self.inputs, self.matrices):
            pool[:, target] = pool[:, source]

    def advance(self, x: Tensor, layer: DeltaNet | Mamba2, batch: Batch) -> Tensor:
        if not len(x):
            return x.new_empty(0, self._shape.values)
        assert batch.states is not None and batch.kept is not None
        rows = zip(torch.split(x, batch.counts.tolist()), batch.starts, batch.states, batch.kept, strict=True)
        return torch.cat([self._row(row, layer, start == 0, int(slot), int(kept)) for row, start, slot, kept in rows])

    def _row(self, x: Tensor, layer: DeltaNet | Mamba2, fresh: bool, slot: int, kept: int) -> Tensor:
        shape = self._shape
        inputs, matrices = self.inputs[layer.layer, slot], self.matrices[layer.layer, slot]
        if fresh:
            inputs.zero_()
            matrices.zero_()
        u, z, a, b = x.tensor_split(np.cumsum([shape.channels, shape.values, shape.value_heads]).tolist(), dim=1)
        u = torch.cat([inputs, u])
        inputs.copy_(u[kept : kept + len(inputs)])
        convolved = silu(layer.conv_bias + sum(tap * u[j : j + len(x)] for j, tap in enumerate(layer.conv)))
        q, k, v = torch.split(convolved, [shape.keys, shape.keys, shape.values], dim=1)
        sharing = shape.value_heads // shape.key_heads
        q, k = (torch.unflatten(part, 1, (-1, shape.key_dim)).repeat_interleave(sharing, dim=1) for part in (q, k))
        v, z = (torch.unflatten(part, 1, (-1, shape.value_dim)) for part in (v, z))
        dt = softplus(a + layer.dt_bias)
        decay = torch.exp(layer.rate * dt)
        if isinstance(layer, DeltaNet):
            y = _scan(matrices, kept, _unit(q) / shape.key_dim**0.5, _unit(k), v, decay, b.sigmoid(), correct=True)
            return (rms_norm(y, [shape.value_dim], layer.norm, layer.norm_eps) * silu(z)).flatten(1)
        y = (_scan(matrices, kept, q, k, v, decay, dt, correct=False) + layer.skip[:, None] * v) * silu(z)
        if layer.norm is None:
            return y.flatten(1)
        groups = y.view(len(x), shape.key_heads, -1)
        return rms_norm(groups, [groups.shape[2]], eps=layer.norm_eps).flatten(1) * layer.norm


def _scan(
    stored: Tensor, kept: int, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, strength: Tensor, *, correct: bool
) -> Tensor:
    """With `correct`, the delta rule: a token writes only what the state does not already give for its key."""
    state, y = stored, torch.empty_like(v)
    for t in range(len(v)):
        state = state * decay[t, :, None, None]
        new = v[t] - (k[t, :, None] @ state)[:, 0] if correct else v[t]
        state = state + k[t, :, :, None] * (new * strength[t, :, None])[:, None]
        y[t] = (q[t, :, None] @ state)[:, 0]
        if t + 1 == kept:
            stored.copy_(state)
    return y


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
