"""Trials of latent attention and its indexer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ledgerserve.architectures.layers import LatentSpec, QueryScaling
from ledgerserve.model_executor.backends.ops import Indexer, Latent, Rotary
from ledgerserve.model_executor.backends.trials.trial import Steps, Trial

_STEPS = (70, 1, 15), (1, 1, 1)


def attention(trial: Trial, *, variant: bool = False, sparse: bool = False, steps: Steps = _STEPS) -> Tensor:
    """The variant has scaled queries, and starts at position 1."""
    ops, spec = trial.ops, trial.spec.layers[0].mixer
    assert isinstance(spec, LatentSpec)
    heads, size = trial.spec.heads(0), spec.plain_dim + spec.head_dim
    layer = Latent(
        layer=0,
        heads=heads,
        rotary=Rotary(ops.vector(0.8 ** torch.arange(spec.head_dim // 2)), 1.1),
        norm=trial.vector(spec.rank),
        norm_eps=1e-3,
        scale=size**-0.5,
        absorb=ops.expert_matrix(heads, trial.randn(heads, spec.rank, spec.plain_dim, scale=spec.rank**-0.5), None),
        expand=ops.expert_matrix(heads, trial.weight(heads, spec.value_dim, spec.rank), None),
        first_position=int(variant),
        query_scaling=QueryScaling(0.3, 9) if variant else None,
    )
    choose, width = _chooser(trial, spec, layer.first_position) if sparse else lambda: None, heads * size

    def forward() -> Any:
        x = ops.fed(width + spec.rank + spec.head_dim)
        keys = ops.columns(x, width, width + spec.rank + spec.head_dim)
        return ops.latent_attention(ops.columns(x, 0, width), keys, layer, choose())

    return trial.run(forward, width + spec.rank + spec.head_dim, steps)


def _chooser(trial: Trial, spec: LatentSpec, first_position: int) -> Callable[[], Any]:
    """There is one query, five keys and no rotation. So scores tie or lie far apart, and rounding changes no choice."""
    assert spec.indexer is not None
    ops, heads, dim, tokens = trial.ops, spec.indexer.heads, spec.indexer.head_dim, 1000
    query, weights, norm, bias = trial.randn(heads, dim), trial.randn(1, heads), trial.randn(dim), trial.randn(dim)
    keys = trial.randn(200, dim)
    normed = functional.layer_norm(keys.float(), [dim], norm.float(), bias.float())
    scores = (weights.float() @ (query.float() @ normed.T).relu())[0]
    keys = keys[(scores - torch.linspace(scores.min(), scores.max(), 5)[[2, 0, 4, 1, 3], None]).abs().argmin(1)]
    queries = ops.matrix(query.flatten().repeat(tokens, 1), None)
    table = ops.matrix(torch.cat([keys.repeat(tokens // 5, 1), weights.repeat(tokens, 1)], dim=1), None)
    layer = Indexer(
        layer=2,
        heads=heads,
        rotary=Rotary(ops.vector(torch.zeros(spec.head_dim // 2)), 1.0),
        norm=ops.vector(norm),
        norm_bias=ops.vector(bias),
        norm_eps=1e-3,
        budget=spec.budget,
        first_position=first_position,
    )
    return lambda: ops.choose_positions(ops.embed(queries), ops.embed(table), layer)


OPERATIONS: dict[str, Callable[[Trial], Tensor]] = {
    "latent attention": attention,
    "latent attention with scaled queries, from position 1": partial(attention, variant=True),
    "latent attention to chosen positions": partial(attention, variant=True, sparse=True),
}
