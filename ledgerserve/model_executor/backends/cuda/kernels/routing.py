"""Chooses each token's experts, and weighs them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ledgerserve.model_executor.backends.cuda.kernels.rows import own_rows, sigmoid, tile
from ledgerserve.model_executor.backends.cuda.packing import Matrix
from ledgerserve.model_executor.backends.ops import Experts


def route(scores: Tensor, layer: Experts[Matrix]) -> tuple[Tensor, Tensor]:
    """Ascending ids and their weights, [tokens, chosen]."""
    tokens, routing, (rows, columns) = len(scores), layer.routing, tile(layer.count)
    ids, weights = (scores.new_empty(tokens, layer.chosen, dtype=dtype) for dtype in (torch.int32, torch.float32))
    _route[(triton.cdiv(tokens, rows),)](
        ids, weights, scores, layer.choice_bias, layer.scales, tokens, float(routing.scale), scores.shape[1],
        layer.count, layer.chosen, routing.sigmoid, routing.normalize, routing.groups, routing.chosen_groups, rows,
        columns,
    )  # fmt: skip
    return ids, weights


@triton.jit(do_not_specialize=["tokens"])
def _route(
    ids: tl.tensor, weights: tl.tensor, scores: tl.tensor, choice_bias: tl.tensor, scales: tl.tensor, tokens: tl.tensor,
    scale: tl.tensor, WIDTH: tl.constexpr, COUNT: tl.constexpr, CHOSEN: tl.constexpr, SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr, GROUPS: tl.constexpr, CHOSEN_GROUPS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token, real = own_rows(tokens, ROWS)
    expert = tl.arange(0, COLUMNS)[None, :]
    exists = expert < COUNT
    score = tl.load(scores + token * WIDTH + expert, real & exists, 0.0).to(tl.float32)
    weight = sigmoid(score) if SIGMOID else _softmax(score, exists)
    # The scores have the weights' order, without the ties that rounding adds.
    rank = weight if GROUPS > 1 else score
    if choice_bias is not None:
        rank = weight + tl.load(choice_bias + expert, exists, 0.0)
    if GROUPS > 1:
        group = expert // (COUNT // GROUPS)
        allowed = _largest(_sums_of_two(rank, expert, group, GROUPS), group, exists, CHOSEN_GROUPS)
        rank = tl.where(allowed, rank, float("-inf"))
    taken = _largest(rank, expert, exists, CHOSEN)
    if NORMALIZE:
        if SIGMOID:
            weight /= tl.sum(tl.where(taken, weight, 0.0), 1)[:, None] + 1e-20
        else:
            weight = _softmax(score, taken)
    weight *= scale
    if scales is not None:
        weight *= tl.load(scales + expert, exists, 0.0)
    pair = token * CHOSEN + tl.cumsum(taken.to(tl.int32), 1) - 1
    tl.store(ids + pair, tl.broadcast_to(expert, (ROWS, COLUMNS)), real & taken)
    tl.store(weights + pair, weight, real & taken)


@triton.jit
def _softmax(x: tl.tensor, among: tl.tensor) -> tl.tensor:
    x = tl.where(among, x, float("-inf"))
    odds = tl.exp(x - tl.max(x, 1)[:, None])
    return odds / tl.sum(odds, 1)[:, None]


@triton.jit
def _largest(rank: tl.tensor, ids: tl.tensor, among: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The columns of the COUNT ids that rank highest. The lower id wins a tie."""
    rank = tl.where(rank == rank, rank, float("-inf"))  # With NaN, too, the chosen must be distinct and exist.
    left = tl.broadcast_to(among, rank.shape)
    for _ in range(COUNT):
        best = tl.max(tl.where(left, rank, float("-inf")), 1)[:, None]
        left &= ids != tl.min(tl.where(left & (rank == best), ids, rank.shape[1]), 1)[:, None]
    return among & ~left


@triton.jit
def _sums_of_two(rank: tl.tensor, expert: tl.tensor, group: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    """For each expert, the sum of the two largest ranks in its group."""
    sums = tl.zeros_like(rank)
    for i in range(GROUPS):
        best = _largest(rank, expert, group == i, 2)
        sums = tl.where(group == i, tl.sum(tl.where(best, rank, 0.0), 1)[:, None], sums)
    return sums
