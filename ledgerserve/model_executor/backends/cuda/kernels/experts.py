"""Experts, with no count read back by the host. Pair `token * chosen + i` is a token and the i-th of its experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ledgerserve.model_executor.backends.cuda.kernels.linear import LARGE_TILE, Tile, product, tile_inputs
from ledgerserve.model_executor.backends.cuda.kernels.routing import route
from ledgerserve.model_executor.backends.cuda.kernels.rows import activate, own_rows, sigmoid, tile
from ledgerserve.model_executor.backends.cuda.packing import Matrix
from ledgerserve.model_executor.backends.ops import Experts

_PLAIN_TILE = Tile(32, 64, 4, 4)
LARGE_TILE_PAIRS = 64  # For each expert, on average.


def experts(
    x: Tensor, scores: Tensor, layer: Experts[Matrix], residual: Tensor | None, shared: Tensor | None,
    record: Tensor | None, *, sized_tiles: bool,
) -> Tensor:  # fmt: skip
    (tokens, width), chosen, own = x.shape, layer.chosen, layer.own or range(layer.count)
    ids, weights = route(scores, layer)
    if record is not None:
        record[:tokens] = ids
    before, after = (weights, None) if layer.routing.weighs_input else (None, weights)
    # Each expert's pairs. No token has an expert twice, so there are at most `tokens` of them.
    members, sizes = ids.new_empty(len(own), tokens), ids.new_empty(len(own))
    _group[(len(own),)](members, sizes, ids, tokens, own.start, chosen, 1024)
    is_large = sized_tiles and x.element_size() == 2 and tokens * chosen >= LARGE_TILE_PAIRS * layer.count
    shape = LARGE_TILE if is_large else _PLAIN_TILE
    inner = _products(x, layer.gate_up, members, sizes, before, layer, shape, pairs_per_row=chosen)
    inner = activate(inner, layer.activation, gated=layer.gate_up.gated)
    results = _products(inner, layer.down, members, sizes, None, layer, shape, pairs_per_row=1)
    out, (rows, columns) = torch.empty_like(x), tile(width, 1024)
    _combine[triton.cdiv(tokens, rows), triton.cdiv(width, columns)](
        out, results, after, scores, shared, residual, tokens, scores.shape[1], layer.count, chosen, width,
        rows, columns,
    )  # fmt: skip
    return out


def _products(
    x: Tensor, matrix: Matrix, members: Tensor, sizes: Tensor, scales: Tensor | None, layer: Experts[Matrix],
    shape: Tile, *, pairs_per_row: int,
) -> Tensor:  # fmt: skip
    """`scales` multiply the pairs' inputs. Pairs whose experts are not here get zeros."""
    (count, tokens), weight = members.shape, matrix.weight
    pairs, outputs = tokens * layer.chosen, len(weight.rows) // count
    out = (x.new_empty if count == layer.count else x.new_zeros)(pairs, outputs)
    most_tiles = min(count, pairs) + pairs // shape.rows  # Each expert in use may have one that is not full.
    _product[(most_tiles * triton.cdiv(outputs, shape.outputs),)](
        out, x, weight.rows, weight.groups, matrix.bias, scales, members, sizes, tokens, pairs_per_row, count,
        triton.next_power_of_2(count), outputs, weight.layout, shape.rows, shape.outputs, tile_inputs(x),
        num_warps=shape.warps, num_stages=shape.stages,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _group(
    members: tl.tensor, sizes: tl.tensor, ids: tl.tensor, tokens: tl.tensor,
    FIRST: tl.constexpr, CHOSEN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    expert = tl.program_id(0)
    first, size = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    while first < tokens * CHOSEN:
        pair = first + tl.arange(0, BLOCK)
        own = (tl.load(ids + pair, pair < tokens * CHOSEN, -1) == FIRST + expert).to(tl.int32)
        tl.store(members + expert.to(tl.int64) * tokens + size + tl.cumsum(own, 0) - 1, pair, own == 1)
        size += tl.sum(own, 0)
        first += BLOCK
    tl.store(sizes + expert, size)


@triton.jit(do_not_specialize=["tokens"])
def _product(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, groups: tl.tensor, bias: tl.tensor, scales: tl.tensor,
    members: tl.tensor, sizes: tl.tensor, tokens: tl.tensor, PAIRS_PER_ROW: tl.constexpr, COUNT: tl.constexpr,
    EXPERTS: tl.constexpr, OUTPUTS: tl.constexpr, LAYOUT: tl.constexpr, PAIRS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Neighbouring programs have the same pairs, whose inputs then stay in the cache."""
    BLOCKS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    own, every = tl.program_id(0) // BLOCKS, tl.arange(0, EXPERTS)
    tiles = (tl.load(sizes + every, every < COUNT, 0) + PAIRS - 1) // PAIRS
    before = tl.cumsum(tiles, 0) <= own
    expert = tl.sum(before.to(tl.int32), 0).to(tl.int64)
    if expert < COUNT:
        place = (own - tl.sum(tl.where(before, tiles, 0), 0)) * PAIRS + tl.arange(0, PAIRS)[:, None]
        real = place < tl.load(sizes + expert)
        pair = tl.load(members + expert * tokens + place, real, 0).to(tl.int64)
        outputs = tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        x_rows, exist = x + pair // PAIRS_PER_ROW * LAYOUT.inputs, outputs < OUTPUTS
        total = product(x_rows, real, weight, groups, expert * OUTPUTS + outputs, exist, LAYOUT, DEPTH)
        if scales is not None:
            total *= tl.load(scales + pair, real, 0.0)
        if bias is not None:
            total += tl.load(bias + expert * OUTPUTS + outputs, exist, 0.0).to(tl.float32)
        tl.store(out + pair * OUTPUTS + outputs, total, real & exist)


@triton.jit(do_not_specialize=["tokens"])
def _combine(
    out: tl.tensor, results: tl.tensor, weights: tl.tensor, scores: tl.tensor, shared: tl.tensor, residual: tl.tensor,
    tokens: tl.tensor, SCORES: tl.constexpr, COUNT: tl.constexpr, CHOSEN: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token, real = own_rows(tokens, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = real & (column < WIDTH)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for i in range(CHOSEN):
        pair = token * CHOSEN + i
        result = tl.load(results + pair * WIDTH + column, inside, 0.0).to(tl.float32)
        if weights is not None:
            result *= tl.load(weights + pair, real, 0.0)
        total += result
    if shared is not None:
        opening = sigmoid(tl.load(scores + token * SCORES + COUNT, real, 0.0).to(tl.float32))
        total += opening * tl.load(shared + token * WIDTH + column, inside, 0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + token * WIDTH + column, inside, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, total, inside)
