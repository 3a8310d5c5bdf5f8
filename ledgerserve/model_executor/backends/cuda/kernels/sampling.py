"""Sampling as `base.Draws` defines it, and logprobs. One program takes one row of logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ledgerserve.model_executor.backends.base import FAILED
from ledgerserve.model_executor.backends.cuda.kernels.rows import log1p

_BLOCK, _WARPS = 4096, 16


def _block(vocab: int) -> int:
    return int(min(triton.next_power_of_2(vocab), _BLOCK))


def sample(logits: Tensor, draws: Tensor, sampled: Tensor, first: int) -> Tensor:
    """A row of `draws` holds the bits of the five fields. Tokens also go to `sampled[first:]`, with 0 for FAILED."""
    rows, vocab = logits.shape
    tokens = draws.new_empty(rows)
    _sample[(rows,)](
        tokens, sampled, logits, draws, first, logits.stride(0), FAILED, vocab, _block(vocab), num_warps=_WARPS
    )
    return tokens


@triton.jit(do_not_specialize=["first"])
def _sample(
    tokens: tl.tensor, sampled: tl.tensor, logits: tl.tensor, draws: tl.tensor, first: tl.tensor, stride: tl.tensor,
    NO_TOKEN: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    draws += row * 5
    temperature, top_k = tl.load(draws).to(tl.float32, bitcast=True), tl.load(draws + 1)
    top_p, min_p = tl.load(draws + 2).to(tl.float32, bitcast=True), tl.load(draws + 3).to(tl.float32, bitcast=True)
    key = tl.load(draws + 4).to(tl.uint32, bitcast=True)
    largest, token = _largest(logits, VOCAB, BLOCK)
    sound = tl.abs(largest) < float("inf")
    # Each pass checks the last candidate against the filters, and finds the best of the tokens that are likelier.
    # The first has no candidate, so it takes in every token and yields the whole mass.
    going = sound & (temperature > 0)
    floor, whole = tl.full((), float("-inf"), tl.float32), tl.full((), 0.0, tl.float32)
    while going:
        count, mass, best = _likelier(logits, floor, largest, temperature, min_p, key, VOCAB, BLOCK)
        passed = (whole > 0) & ((top_k == 0) | (count < top_k)) & ((top_p == 1) | (mass < top_p * whole))
        whole = tl.maximum(whole, mass)
        token = tl.where(passed, token, best)
        floor = tl.load(logits + token)
        going = (passed == 0) & (floor < largest) & ((top_k > 0) | (top_p < 1))
    tl.store(tokens + row, tl.where(sound, token, NO_TOKEN))
    tl.store(sampled + first + row, tl.where(sound, token, 0))


@triton.jit
def _largest(logits: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """And the lowest id that has it. NaN counts as infinity."""
    best, best_ids = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, VOCAB, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        x = tl.load(logits + ids, ids < VOCAB, float("-inf"))
        x = tl.where(x == x, x, float("inf"))
        best_ids = tl.where(x > best, ids, best_ids)
        best = tl.maximum(x, best)
    largest = tl.max(best, 0)
    return largest, tl.min(tl.where(best == largest, best_ids, VOCAB), 0)


@triton.jit
def _likelier(
    logits: tl.tensor, floor: tl.tensor, largest: tl.tensor, temperature: tl.tensor, min_p: tl.tensor, key: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Of the tokens whose logit is above `floor`: their number, their mass, and the one that the noise favours."""
    count, mass = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.float32)
    best, best_ids = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, VOCAB, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        x = tl.load(logits + ids, ids < VOCAB, float("-inf"))
        z = (x - largest) / temperature
        odds, above = tl.exp(z), x > floor
        count += above.to(tl.int32)
        mass += tl.where(above, odds, 0.0)
        score = tl.where(above & ((odds >= min_p) | (z == 0)), z + _gumbel(key, ids), float("-inf"))
        best_ids = tl.where(score > best, ids, best_ids)
        best = tl.maximum(score, best)
    return tl.sum(count, 0), tl.sum(mass, 0), tl.min(tl.where(best == tl.max(best, 0), best_ids, VOCAB), 0)


@triton.jit
def _gumbel(key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    h = key + ids.to(tl.uint32) * 0x9E3779B9
    h = (h ^ (h >> 16)) * 0x7FEB352D
    h = (h ^ (h >> 15)) * 0x846CA68B
    h = h ^ (h >> 16)
    v = tl.minimum(tl.maximum((h >> 1).to(tl.float32) * 2.0**-31, 2.0**-32), 1 - 2.0**-24)
    return -tl.log(-log1p(-v))


def mask(logits: Tensor, rows: Tensor, bits: Tensor) -> None:
    """As `Backend.mask`."""
    vocab = logits.shape[1]
    _mask[len(rows), triton.cdiv(vocab, _block(vocab))](logits, rows, bits, logits.stride(0), vocab, _block(vocab))


@triton.jit
def _mask(
    logits: tl.tensor, rows: tl.tensor, bits: tl.tensor, stride: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    own, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    byte = tl.load(bits + own * ((VOCAB + 7) // 8) + ids // 8, ids < VOCAB, 0xFF).to(tl.int32)
    where, barred = logits + tl.load(rows + own).to(tl.int64) * stride + ids, (byte >> (ids % 8)) & 1 == 0
    tl.store(where, tl.load(where, barred, 0.0) - float("inf"), barred)


def logprobs(logits: Tensor, ids: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    """The fields of `base.Scores`."""
    rows, vocab = logits.shape
    norms = logits.new_empty(rows, 2)
    ranks = logits.new_empty(rows, vocab, dtype=torch.int64) if top else None
    _normalize[(rows,)](norms, ranks, logits, logits.stride(0), vocab, _block(vocab), num_warps=_WARPS)
    top_ids = ids.new_empty(rows, 0, dtype=torch.int64) if ranks is None else ranks.topk(top).indices
    scores = logits.gather(1, torch.cat([ids.long(), top_ids], dim=1)) - norms[:, :1] - norms[:, 1:]
    return scores[:, : ids.shape[1]], top_ids.int(), scores[:, ids.shape[1] :]


@triton.jit
def _normalize(
    norms: tl.tensor, ranks: tl.tensor, logits: tl.tensor, stride: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Gives the largest logit and the log of the mass. `ranks` order tokens by logit and then by id, with no ties."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    largest, _ = _largest(logits, VOCAB, BLOCK)
    mass = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, VOCAB, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        x = tl.load(logits + ids, ids < VOCAB, float("-inf"))
        mass += tl.exp(x - largest)
        if ranks is not None:
            size = (x.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.int64)
            tl.store(ranks + row * VOCAB + ids, tl.where(x < 0, -size, size) * 2**31 - ids, ids < VOCAB)
    tl.store(norms + 2 * row, largest)
    tl.store(norms + 2 * row + 1, tl.where(tl.abs(largest) < float("inf"), tl.log(tl.sum(mass, 0)), float("nan")))
