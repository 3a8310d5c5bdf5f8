"""Chooses the positions that sparse attention reads. A program has one token, so a choice is the same in any batch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ledgerserve.model_executor.backends.cuda.kernels.kv import load_kv
from ledgerserve.model_executor.backends.cuda.kernels.latent import columns_of, turn
from ledgerserve.model_executor.backends.cuda.tables import Tables
from ledgerserve.model_executor.backends.ops import Indexer

_SCORES_AT_ONCE = 2**26
_BLOCK, _SCANNED = 64, 2048  # Keys that are scored at once, and scores that are counted at once.


def choose_positions(
    chosen: Tensor, queries: Tensor, keys: Tensor, pool: Tensor, tables: Tables[Tensor], layer: Indexer, longest: int,
    programs: int,
) -> None:  # fmt: skip
    """Fills int32 [tokens, budget], ascending. `longest` is the most tokens in a sequence, which a graph must allow."""
    count, (page_size, _, dim) = len(queries), pool.shape[2:]
    turn(keys[:, None, :dim], tables, layer.rotary, pool, layer.norm, layer.norm_bias, layer.norm_eps)
    turned = turn(torch.unflatten(queries, 1, (layer.heads, dim)), tables, layer.rotary)
    ranks = chosen.new_empty(min(max(_SCORES_AT_ONCE // longest, 1), count), longest)
    for first in range(0, count, max(len(ranks), 1)):
        tokens = min(len(ranks), count - first)
        _rank_keys[tokens, triton.cdiv(programs, tokens)](
            ranks, turned, keys, pool, tables.token_rows, tables.positions, tables.page_origins, tables.pages, first,
            layer.first_position, longest, layer.budget, layer.heads, dim, page_size, columns_of(layer.heads), _BLOCK,
            columns_of(dim),
        )  # fmt: skip
        _choose[(tokens,)](
            chosen, ranks, tables.positions, first, layer.first_position, longest, layer.budget, _SCANNED, num_warps=8
        )


@triton.jit(do_not_specialize=["first_token", "oldest"])
def _rank_keys(
    ranks: tl.tensor, queries: tl.tensor, keys: tl.tensor, pool: tl.tensor, token_rows: tl.tensor, positions: tl.tensor,
    page_origins: tl.tensor, pages: tl.tensor, first_token: tl.tensor, oldest: tl.tensor,
    LONGEST: tl.constexpr, BUDGET: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    LANES: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes integers that are ordered as the scores are, unless the token will get all of its positions."""
    own = tl.program_id(0).to(tl.int64)
    token = first_token + own
    count = tl.load(positions + token) + 1 - oldest
    if count > BUDGET:
        table = pages + tl.load(page_origins + tl.load(token_rows + token))
        head, column = tl.arange(0, LANES)[:, None], tl.arange(0, COLUMNS)[None, :]
        q = tl.load(queries + (token * HEADS + head) * DIM + column, (head < HEADS) & (column < DIM), 0.0)
        weights = tl.load(keys + token * (DIM + HEADS) + DIM + head, head < HEADS, 0.0).to(tl.float32)
        first = tl.program_id(1) * BLOCK
        while first < count:
            index = first + tl.arange(0, BLOCK)
            written, key = index < count, oldest + index
            cell = tl.load(table + key // PAGE, written, 0).to(tl.int64) * PAGE + key % PAGE
            k = load_kv(pool + cell[:, None] * DIM + column, written[:, None] & (column < DIM), q.dtype)
            scores = tl.sum(tl.maximum(tl.dot(q, tl.trans(k), input_precision="ieee"), 0.0) * weights, 0)
            bits = scores.to(tl.int32, bitcast=True)
            tl.store(ranks + own * LONGEST + index, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), written)
            first += tl.num_programs(1) * BLOCK


@triton.jit(do_not_specialize=["first_token", "oldest"])
def _choose(
    chosen: tl.tensor, ranks: tl.tensor, positions: tl.tensor, first_token: tl.tensor, oldest: tl.tensor,
    LONGEST: tl.constexpr, BUDGET: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Finds the least rank that is chosen, a byte at a time, and then takes the positions that reach it."""
    own, place, digit = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, 256)
    count = tl.load(positions + first_token + own) + 1 - oldest
    ranks += own * LONGEST
    chosen += (first_token + own) * BUDGET
    if count <= BUDGET:
        for done in range(0, BUDGET, BLOCK):
            tl.store(chosen + done + place, oldest + done + place, done + place < count)
    else:
        least, wanted = tl.full((), -(2**31), tl.int64), tl.full((), BUDGET, tl.int32)  # Of those that equal it so far.
        for shift in tl.static_range(24, -8, -8):
            counts, first = tl.zeros((256,), tl.int32), 0 * count
            while first < count:
                digits = (tl.load(ranks + first + place, first + place < count, 0) - least) >> shift
                counts += tl.histogram(digits.to(tl.int32), 256, (first + place < count) & (digits >> 8 == 0))
                first += BLOCK
            found = tl.max(tl.where(tl.cumsum(counts, 0, reverse=True) >= wanted, digit, 0), 0)
            wanted -= tl.sum(tl.where(digit > found, counts, 0), 0)
            least += found.to(tl.int64) << shift
        taken, first = 0 * count, 0 * count
        while first < count:
            inside = first + place < count
            rank = tl.load(ranks + first + place, inside, 0)
            ties = (inside & (rank == least)).to(tl.int32)
            takes = (inside & (rank > least)).to(tl.int32) + tl.where(tl.cumsum(ties, 0) <= wanted, ties, 0)
            tl.store(chosen + taken + tl.cumsum(takes, 0) - 1, oldest + first + place, takes > 0)
            taken += tl.sum(takes, 0)
            wanted -= tl.sum(ties, 0)
            first += BLOCK
