"""Gated DeltaNet and Mamba2 on the cpu back end. Every slot begins full of NaN."""

import numpy as np
import pytest
import torch
from support.operations import ISAS, assert_near, assert_same_bits, batch_of, cpu, ints, randn, reference, run_sequences

from ledgerserve.architectures.layers import RecurrentSpec
from ledgerserve.architectures.parts import StateShape
from ledgerserve.model_executor.backends.cpu.replay import SLICE_TOKENS
from ledgerserve.model_executor.backends.ops import DeltaNet, Mamba2

SIZES = {
    "round": {"key_heads": 2, "value_heads": 4, "key_dim": 32, "value_dim": 128, "conv_width": 4},
    "odd": {"key_heads": 3, "value_heads": 3, "key_dim": 5, "value_dim": 83, "conv_width": 2},
}
NO_PAGES = np.zeros((1, 3, 64), np.int32)
every_kind = pytest.mark.parametrize("kind", ["delta_net", "mamba2", "mamba2 without a norm"])


def compiled(make, kind, sizes="odd"):
    """The back end, its pass, and the width of a row."""
    shape = StateShape(**SIZES[sizes])
    ops = make(shape=RecurrentSpec(shape, 1e-5))
    ops.allocate_states(4)
    for pool in ops.state_pools():
        pool.fill_(0xFF)
    heads, width = shape.value_heads, shape.channels + shape.values + shape.value_heads
    dt_bias = torch.tensor([-3.0, 25.0, 0.0, -1.0])[:heads]  # One is past the point where softplus is the identity.
    common = 1, randn(shape.conv_width, shape.channels), randn(shape.channels), dt_bias, -randn(heads).abs() / 8, 1e-5
    if kind == "delta_net":
        layer, width = DeltaNet(*common, randn(shape.value_dim)), width + heads
    else:
        layer = Mamba2(*common, randn(heads, seed=1), randn(shape.values) if kind == "mamba2" else None)
    return ops, ops.compile(lambda: ops.recurrent(ops.fed(width), layer)), width


def one_row(x, start, state, kept):
    return batch_of(x)._replace(starts=ints([start]), page_table=NO_PAGES, states=ints([state]), kept=ints([kept]))


@every_kind
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("isa", ISAS)
def test_matches_reference_with_the_same_bits_however_it_is_cut(isa, sizes, kind):
    _, run, width = compiled(lambda shape: cpu(isa, shape=shape), kind, sizes)
    sequences = [randn(length, width) for length in (40, 9, 1)]
    ours = torch.cat(run_sequences(run, sequences, NO_PAGES, [40]))
    assert_near(ours, torch.cat(run_sequences(compiled(reference, kind, sizes)[1], sequences, NO_PAGES, [40])), 1e-4)
    _, run, _ = compiled(lambda shape: cpu(isa, 3, shape=shape), kind, sizes)
    assert_same_bits(torch.cat(run_sequences(run, sequences, NO_PAGES, [1, 1, 2, 7])), ours)


@every_kind
@pytest.mark.parametrize(
    ("start", "count", "kept"),
    [(0, 5, 0), (0, 5, 2), (6, 5, 0), (6, 5, 4), (6, SLICE_TOKENS + 9, 3), (6, SLICE_TOKENS + 9, SLICE_TOKENS + 9)],
)
def test_a_copied_state_goes_on_from_the_kept_tokens(kind, start, count, kept):
    ops, run, width = compiled(cpu, kind)
    x = randn(start + count + 4, width)
    (expected,) = run_sequences(run, [x], NO_PAGES, [100])
    if start:
        run(one_row(x[:start], 0, 1, start))
    assert_same_bits(run(one_row(x[start:][:count], start, 1, kept)), expected[start:][:count])
    ops.copy_state(1, 3)
    assert_same_bits(run(one_row(x[start + kept :][:4], start + kept, 3, 4)), expected[start + kept :][:4])
