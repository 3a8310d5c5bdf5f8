"""Linears, embeddings and experts on the cpu back end, for each instruction set and format of weights."""

import pytest
import torch
from support.operations import FORMATS, ISAS, assert_near, assert_same_bits, batch_of, cpu, ints, randn, reference

from ledgerserve.architectures.layers import Routing
from ledgerserve.model_executor.backends.cpu.replay import SLICE_TOKENS
from ledgerserve.model_executor.backends.ops import Experts

pytestmark = [pytest.mark.parametrize("isa", ISAS), pytest.mark.parametrize("weights", FORMATS)]

# Around the edges of a vector, a panel, a group of inputs and a slab.
SHAPES = [(1, 1), (7, 3), (33, 65), (32, 256), (101, 257), (17, 4200)]


def backend(isa, weights, threads=1):
    return cpu(isa, threads, **FORMATS[weights][0])


def weight(*shape, seed=0):
    return (randn(*shape, seed=seed) / shape[-1] ** 0.5).bfloat16()


def mlp(ops, inner, width):
    gated = ops.gated_matrix(weight(inner, width), weight(inner, width, seed=1), randn(inner), randn(inner, seed=1))
    down, norm = ops.matrix(weight(width, inner, seed=2), randn(width, seed=2)), ops.vector(randn(width, seed=3))

    def forward():
        x = ops.fed(width)
        return ops.linear(ops.activate(ops.rms_norm(x, norm, 1e-5), gated), down, residual=x)

    return ops.compile(forward)


def mixture(ops, *, normalize=True, shared=True):
    """A row is 70 inputs, of which the first 10 are also its scores."""
    gate_up = ops.expert_matrix(9, weight(9, 37, 70), weight(9, 37, 70, seed=1))
    layer = Experts(9, 3, Routing(normalize=normalize), gate_up, ops.expert_matrix(9, weight(9, 70, 37), None))
    other, norm = ops.matrix(weight(70, 70), None), ops.vector(randn(70))

    def forward():
        x = ops.fed(70)
        added = (x, ops.linear(x, other)) if shared else (None, None)
        return ops.experts(ops.rms_norm(x, norm, 1e-5), x, layer, *added)

    return ops.compile(forward)


def test_mlp_matches_reference(isa, weights):
    for inner, width in [*SHAPES, (4200, 17)]:
        batch = batch_of(randn(14, width))
        ours = mlp(backend(isa, weights), inner, width)(batch)
        assert_near(ours, mlp(reference(), inner, width)(batch), 2 * FORMATS[weights][1])


@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16])
def test_one_matrix_embeds_and_gives_logits(isa, weights, stored):
    ops, share = backend(isa, weights), FORMATS[weights][1]
    for outputs, inputs in SHAPES:
        table, hidden = weight(outputs, inputs).to(stored), randn(3, inputs)
        matrix, ids = ops.matrix(table, None), [outputs - 1, 0, outputs // 2]
        embedded = ops.compile(lambda matrix=matrix: ops.embed(matrix, 2.5))(
            batch_of(hidden)._replace(tokens=ints(ids))
        )
        assert_near(embedded, table[ids].float() * 2.5, share)
        assert_near(ops.logits(hidden, matrix), hidden @ table.float().T, share)


def test_integer_sums_cannot_overflow(isa, weights):
    """A row meets itself and its opposite, which gives the largest sums there are, at very different sizes."""
    ops = backend(isa, weights)
    rows = torch.stack([torch.ones(512), randn(512).sign(), torch.eye(512)[3], torch.zeros(512)])
    for size in (1e-6, 1.0, 3e4):
        table = (torch.cat([rows, -rows]) * size).bfloat16()
        assert_near(ops.logits(rows, ops.matrix(table, None)), rows @ table.float().T, FORMATS[weights][1])


@pytest.mark.parametrize("options", [{}, {"normalize": False, "shared": False}])
def test_experts_match_reference(isa, weights, options):
    x = randn(40, 70)
    x[0, :9] = 1.0  # The lower id wins a tie.
    ours = mixture(backend(isa, weights), **options)(batch_of(x))
    assert_near(ours, mixture(reference(), **options)(batch_of(x)), 3 * FORMATS[weights][1])


@pytest.mark.parametrize("layer", [lambda ops: mlp(ops, 2100, 70), mixture], ids=["mlp", "experts"])
def test_same_bits_in_any_batch_on_any_threads(isa, weights, layer):
    x = randn(SLICE_TOKENS + 5, 70)
    expected = layer(backend(isa, weights, threads=3))(batch_of(x))
    run = layer(backend(isa, weights))
    for count in (*range(1, 15), 25, 97):
        assert_same_bits(run(batch_of(x[-count:])), expected[-count:])


@pytest.mark.parametrize("layer", [lambda ops: mlp(ops, 50, 70), mixture], ids=["mlp", "experts"])
@pytest.mark.parametrize("flaw", [torch.nan, torch.inf])
def test_a_flawed_row_shows_it_and_harms_no_other(isa, weights, layer, flaw):
    run, x = layer(backend(isa, weights)), randn(5, 70)
    expected = run(batch_of(x)).clone()
    x[2, 4] = flaw
    result = run(batch_of(x))
    assert not result[2].isfinite().any()
    assert_same_bits(result[[0, 1, 3, 4]], expected[[0, 1, 3, 4]])


def test_a_router_is_never_quantized(isa, weights):
    settings = FORMATS[weights][0]
    ops, plain = cpu(isa, **settings), cpu(isa, dtype=settings["dtype"])
    weight, x = randn(65, 512).to(getattr(torch, settings["dtype"])), randn(3, 512)
    assert ops.router_bytes(65, 512) == plain.matrix_bytes(65, 512)
    assert_same_bits(ops.logits(x, ops.router_matrix(weight)), plain.logits(x, plain.matrix(weight, None)))
