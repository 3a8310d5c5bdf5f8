"""What the attention kernels share: each program's tile, and the merge of the splits of a tile's keys."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from ledgerserve.model_executor.backends.cuda.tables import MOST_SPLITS, DeviceBatch

# Takes where the results go, where their weights go if they are partial, and the programs' numbers.
Launch = Callable[[Tensor, Tensor | None, range], None]


def launch_over_tiles(out: Tensor, step: DeviceBatch, launch: Launch) -> None:
    """`out` is [tokens, heads, size]."""
    if programs := len(step.tables.splits) // 2:
        (_, heads, size), tokens = out.shape, len(step.tables.token_splits) - 1
        most = tokens + step.paging.splits * step.paging.short_tile_tokens
        parts = out.new_empty(most, heads, size, dtype=torch.float32)
        weights = parts.new_empty(most, heads)
        launch(parts, weights, range(programs))
        _merge[tokens, heads](
            out, parts, weights, step.tables.token_splits, heads, size, triton.next_power_of_2(size), MOST_SPLITS
        )
    if tiles := step.unsplit_tiles:
        launch(out, None, tiles)


@triton.jit
def own_tile(
    tile_firsts: tl.tensor, splits: tl.tensor, first_program: tl.tensor, SPLIT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's first token, how many it has, and which split of their keys."""
    tile = first_program + tl.program_id(0)
    split = 0 * tile
    if SPLIT:
        split = tl.load(splits + 2 * tile + 1)
        tile = tl.load(splits + 2 * tile)
    first_token = tl.load(tile_firsts + tile)
    return first_token, tl.load(tile_firsts + tile + 1) - first_token, split


@triton.jit
def _merge(
    out: tl.tensor, parts: tl.tensor, weights: tl.tensor, token_splits: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """A weight is the log2 of a split's share of the softmax."""
    token, head, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, COLUMNS)
    split = tl.load(token_splits + token).to(tl.int64) + tl.arange(0, SPLITS)
    real, place = split < tl.load(token_splits + token + 1), split * HEADS + head
    weight = tl.load(weights + place, real, float("-inf"))
    weight = tl.exp2(weight - tl.max(weight, 0))
    part = tl.load(parts + place[:, None] * DIM + column[None, :], real[:, None] & (column < DIM)[None, :], 0.0)
    mixed = tl.sum(part * weight[:, None], 0) / tl.sum(weight, 0)
    tl.store(out + (token * HEADS + head) * DIM + column, mixed, column < DIM)
