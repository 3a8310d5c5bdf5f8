"""Sampling and logprobs on the cpu back end, against a plain statement of `Draws` and `Scores` in float64."""

import itertools

import numpy as np
import pytest
import torch
from support.operations import ISAS, cpu, ints, randn, reference

from ledgerserve.model_executor.backends.base import FAILED, Draws
from ledgerserve.model_executor.backends.reference import gumbel_noise

pytestmark = pytest.mark.parametrize("isa", ISAS)

SETTINGS = list(itertools.product([0, 1e-5, 0.7, 30], [0, 2, 40], [1, 0.9, 0.013], [0, 0.1]))


def draws(settings):
    temperature, top_k, top_p, min_p = np.array(settings, np.float32).T.copy()
    keys = np.random.default_rng(0).integers(0, 2**32, len(settings), np.uint32)
    return Draws(temperature, top_k.astype(np.int32), top_p, min_p, keys)


def by_the_book(logits, temperature, top_k, top_p, min_p, key):
    if temperature == 0:
        return int(logits.argmax())
    z = (logits.double() - logits.max()) / temperature
    likelier = logits[None] > logits[:, None]
    kept = (z.exp() >= min_p) & (likelier.sum(1) < (top_k or len(z)))
    if top_p < 1:
        kept &= likelier.double() @ z.softmax(0) < top_p
    return int((z + gumbel_noise(key, len(z))).masked_fill(~kept, -torch.inf).argmax())


def logits_with_ties(rows, vocab):
    logits = (randn(rows, vocab) * 8).round() / 4
    logits[:, 1::7] = -torch.inf
    return logits


@pytest.mark.parametrize("vocab", [1, 5, 333])
def test_draws_are_those_of_the_contract(isa, vocab):
    settings, logits = draws(SETTINGS * 3), logits_with_ties(3 * len(SETTINGS), vocab)
    rows = zip(logits, *(column.tolist() for column in settings), strict=True)
    expected, before = [by_the_book(*row) for row in rows], logits.clone()
    assert cpu(isa, threads=2).sample(logits, settings).tolist() == expected
    assert torch.equal(logits, before)


def test_large_vocabulary_matches_reference(isa):
    settings, logits = draws(SETTINGS[-36::3]), randn(12, 50_021) * 3
    assert cpu(isa).sample(logits, settings).tolist() == reference().sample(logits, settings).tolist()


@pytest.mark.parametrize("temperature", [0, 1])
def test_rows_without_a_distribution_fail_alone(isa, temperature):
    ops, logits = cpu(isa), torch.zeros(5, 37)
    logits[0, 3], logits[1, 36], logits[2, 20], logits[3], logits[4, 9] = (
        torch.nan,
        torch.nan,
        torch.inf,
        -torch.inf,
        99,
    )
    assert ops.sample(logits, draws([(temperature, 0, 1, 0)] * 5)).tolist() == [FAILED] * 4 + [9]
    assert np.isnan(ops.logprobs(logits, ints([[0, 9]] * 5), 2).of_ids).tolist() == [[True] * 2] * 4 + [[False] * 2]


@pytest.mark.parametrize("top", [0, 5, 333])
def test_logprobs(isa, top):
    logits, ids = logits_with_ties(4, 333), ints([[0, 1, 332]] * 4)
    scores, expected = cpu(isa, threads=2).logprobs(logits, ids, top), logits.double().log_softmax(1)
    order = logits.argsort(dim=1, descending=True, stable=True)[:, :top]
    assert scores.top_ids.tolist() == order.tolist()
    np.testing.assert_allclose(scores.top, expected.gather(1, order), atol=1e-5)
    np.testing.assert_allclose(scores.of_ids, expected[:, [0, 1, 332]], atol=1e-5)
