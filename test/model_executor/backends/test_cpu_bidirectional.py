"""Attention in both directions and layer norm, on each of cpu's instruction sets."""

import numpy as np
import pytest
import torch
from support.operations import FORMATS, ISAS, assert_near, assert_same_bits, cpu, ints, randn, reference

from ledgerserve.model_executor.backends.ops import Bidirectional, whole_rows

each_isa = pytest.mark.parametrize("isa", ISAS)


def attend(ops, layer, rows, **given):
    fed = torch.cat(rows)
    batch = whole_rows(ints([0] * len(fed)), ints([len(row) for row in rows]))._replace(fed=fed, **given)
    return ops.compile(lambda: ops.bidirectional_attention(ops.fed(fed.shape[1]), layer))(batch).clone()


@each_isa
@pytest.mark.parametrize("weights", ["float32", "int16"])
@pytest.mark.parametrize("dim", [10, 32, 72, 80, 128])
def test_a_row_has_the_same_bits_alone_and_in_a_batch_of_several_slices(isa, weights, dim):
    settings, share = FORMATS[weights]
    layer = Bidirectional(heads=2, kv_heads=1, head_dim=dim, scale=dim**-0.5)
    rows = [randn(count, 4 * dim) for count in (1, 10, 33, 145, 801, 2)]
    together = attend(cpu(isa, **settings), layer, rows)
    assert_near(together, attend(reference(), layer, rows), 5 * share)
    threaded = cpu(isa, threads=3, **settings)
    assert_same_bits(torch.cat([attend(threaded, layer, [row]) for row in rows]), together)
    rows[1][3, -1] = torch.nan
    spoiled = attend(threaded, layer, rows[:3])
    assert spoiled[1:11].isnan().any(1).all()
    assert_same_bits(spoiled[11:], together[11:44])


@each_isa
def test_spans_and_angles_follow_their_tokens_through_slices(isa):
    layer = Bidirectional(heads=2, kv_heads=2, head_dim=80, scale=0.1, rotary_pairs=40, in_spans=True)
    rows = [randn(count, 480) for count in (500, 400, 64)]
    given = {"spans": ints([300, 200, 1, 399, 60, 4]), "angles": 50 * randn(964, 40).numpy()}
    assert_near(attend(cpu(isa, threads=2), layer, rows, **given), attend(reference(), layer, rows, **given), 1e-4)


@each_isa
def test_layer_norm_of_rows_that_are_looked_up_in_several_slices(isa):
    indices = np.random.default_rng(0).integers(50, size=(2, 900), dtype=np.int32)

    def normed(ops):
        table, (weight, bias) = ops.matrix(randn(50, 37) + 30, None), map(ops.vector, randn(2, 37))
        run = ops.compile(lambda: ops.layer_norm(ops.look_up(table, 1), weight, bias, 1e-12))
        return run(whole_rows(indices[0], ints([900]))._replace(indices=indices))

    assert_near(normed(cpu(isa)), normed(reference()), 1e-4)
