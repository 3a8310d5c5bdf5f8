"""Traced passes: exchanges, buffers that grow, and several passes on one back end."""

import pytest
import torch
from support.operations import assert_near, assert_same_bits, batch_of, cpu, randn, reference

from ledgerserve.model_executor.backends.cpu.replay import SLICE_TOKENS


def gathering(ops, others, seen):
    """As under DP attention: a linear runs on our rows and on `others`, between two exchanges."""
    matrix, norm = ops.matrix(randn(20, 20), None), ops.vector(randn(20))

    def record(x):
        seen.append(x.clone())
        return x.mul_(2)

    def forward():
        x = ops.exchange(ops.fed(20), record)
        everyone = ops.exchange(ops.rms_norm(x, norm, 1e-5), lambda own: torch.cat([others, own]), same_rows=False)
        own = ops.exchange(ops.linear(everyone, matrix), lambda y: record(y)[len(others) :], same_rows=False)
        return ops.outputs(ops.linear(own, matrix, residual=x))

    return ops.compile(forward)


@pytest.mark.parametrize(("own", "others"), [(5, 0), (5, 2), (0, 3), (0, 0), (3, 900), (SLICE_TOKENS + 1, 1000)])
def test_each_exchange_sees_all_rows_once(own, others):
    batch, ours, expected = batch_of(randn(own, 20), range(0, own, 2)), [], []
    for ops, seen in ((cpu(), ours), (reference(), expected)):
        seen.append(gathering(ops, randn(others, 20, seed=1), seen)(batch))
    assert [len(x) for x in ours] == [own, own + others, (own + 1) // 2]
    for x, y in zip(ours, expected, strict=True):
        if len(y):
            assert_near(x, y, 1e-5)
    assert_same_bits(batch.fed, randn(own, 20))


def test_passes_take_turns_and_keep_their_results():
    ops, x = cpu(), randn(4, 20)
    matrix = ops.matrix(randn(20, 20, seed=1), None)
    plain, growing = ops.compile(lambda: ops.linear(ops.fed(20), matrix)), gathering(ops, randn(2000, 20), [])
    before = plain(batch_of(x))
    expected = before.clone()
    growing(batch_of(-x, [0]))
    assert_same_bits(before, expected)
    assert_same_bits(plain(batch_of(x.flip(0))), expected.flip(0))


def test_a_pass_outlives_an_exchange_that_raises():
    ops, errors = cpu(), [ConnectionError("a rank is gone")]

    def exchange(x):
        if errors:
            raise errors.pop()
        return x + 1

    run = ops.compile(lambda: ops.exchange(ops.fed(3), exchange))
    with pytest.raises(ConnectionError):
        run(batch_of(torch.ones(4, 3)))
    assert run(batch_of(torch.zeros(1, 3))).tolist() == [[1, 1, 1]]
