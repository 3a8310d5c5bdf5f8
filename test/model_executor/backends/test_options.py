"""Activations, caps and every way to route, on each of cpu's instruction sets and on cuda."""

from dataclasses import replace

import msgspec
import pytest
import torch
from support.cuda import CUDA
from support.encodings import ENCODINGS, random_quantized
from support.operations import FORMATS, ISAS, assert_near, assert_same_bits, batch_of, cpu, randn, reference

from ledgerserve.architectures.layers import Activation, Routing
from ledgerserve.model_executor.backends.choice import choose_backend
from ledgerserve.model_executor.backends.ops import Experts
from ledgerserve.model_executor.doctor.context import DENSE
from ledgerserve.model_executor.weights.weight import widen

each_isa = pytest.mark.parametrize("isa", ISAS)
KINDS = "silu", "gelu", "gelu_tanh", "quick_gelu", "relu2", "capped", "clamped_silu"
ACTIVATIONS = [Activation(kind, 1.5, 1.702) for kind in KINDS]
# Each routing, and whether it has a choice bias.
ROUTINGS = {
    "softmax with a bias": (Routing(), True),
    "softmax in groups": (Routing(normalize=False, scale=16, groups=4, chosen_groups=2), False),
    "sigmoid": (Routing(sigmoid=True, normalize=False, weighs_input=True), False),
    "sigmoid in groups": (Routing(sigmoid=True, scale=2.5, groups=3, chosen_groups=1), True),
}


def weight(*shape, seed=0):
    return (randn(*shape, seed=seed) / shape[-1] ** 0.5).bfloat16()


def on(doctor, setup, **fields):
    return choose_backend(setup.config, msgspec.structs.replace(doctor.spec(setup, DENSE), **fields))[0]


def activations(ops, halves):
    biases = randn(2, halves[0].shape[0])
    gated, plain = ops.gated_matrix(*halves, *biases), ops.matrix(halves[0], biases[0])
    cases = [(gated, kind) for kind in ACTIVATIONS] + [(plain, kind) for kind in ACTIVATIONS[:-1]]

    def forward():
        x = ops.fed(halves[0].shape[1])
        return ops.join(*(ops.activate(x, *case) for case in cases))

    return ops.compile(forward)


def mixture(ops, name, *, gated=True, own=range(12)):
    """A row is 70 inputs, of which the first 12 are also its scores."""
    (routing, biased), part = ROUTINGS[name], slice(own.start, own.stop)
    ups = weight(12, 37, 70, seed=1)[part] if gated else None
    gate_up = ops.expert_matrix(len(own), weight(12, 37, 70)[part], ups, randn(12, 37 * (1 + gated))[part])
    down = ops.expert_matrix(len(own), weight(12, 70, 37)[part], None, randn(12, 70)[part])
    layer = Experts(12, 3, routing, gate_up, down, Activation("gelu_tanh"), scales=ops.vector(randn(12)), own=own)
    layer = replace(layer, choice_bias=ops.vector(randn(12, seed=1).round() / 8) if biased else None)
    return ops.compile(lambda: ops.experts(x := ops.fed(70), x, layer, None, None))


def scored_rows(count):
    x = randn(count, 70)
    x[0, :12] = 1.0  # The lower id wins a tie, of experts and of groups.
    return x


@each_isa
@pytest.mark.parametrize("weights", [*FORMATS, "q4_k", "w4 act-order"])
def test_activations(isa, weights):
    """The rows are wider than a slab, whose partial sums must not be activated."""
    settings, share = FORMATS.get(weights, ({}, 1e-3))
    halves = [weight(19, 2304, seed=seed) for seed in range(2)]
    if weights in ENCODINGS:
        halves = [random_quantized(ENCODINGS[weights], 19, 2304, seed) for seed in range(2)]
    run, x = activations(cpu(isa, **settings), halves), randn(14, 2304)
    ours = run(batch_of(x)).clone()
    expected = activations(reference(), [widen(half, torch.float32) for half in halves])(batch_of(x))
    assert_near(ours, expected, 3 * share)  # A square times `up` has three rounded factors.
    x[0, 0] = torch.nan
    result = run(batch_of(x[:2]))
    assert result[0].isnan().all()
    assert_same_bits(result[1], ours[1])


@each_isa
def test_activations_of_extreme_outputs(isa):
    x = torch.tensor([0, 1e-3, 9, 50, 100, 1e4, 1e9])[:, None] * torch.tensor([1, -1])
    ours, expected = (activations(ops, [torch.eye(2), torch.eye(2)])(batch_of(x)) for ops in (cpu(isa), reference()))
    torch.testing.assert_close(ours, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["reference", "cpu", "cuda"])
def test_logits_are_capped(doctor, name):
    ops = on(doctor, CUDA if name == "cuda" else CUDA.reference.but(kernel_backend=name), logits_cap=30.0)
    table, hidden = randn(70, 96) * torch.logspace(-3, 2, 70)[:, None], randn(3, 96)
    logits = ops.logits(ops.upload(hidden.numpy()), ops.matrix(table, None)).cpu()
    torch.testing.assert_close(logits, 30 * torch.tanh(hidden @ table.T / 30), rtol=1e-4, atol=2e-5)


@each_isa
@pytest.mark.parametrize("weights", FORMATS)
@pytest.mark.parametrize("name", ROUTINGS)
def test_routing_on_cpu(isa, weights, name):
    """The large batch has more pairs than a wave."""
    settings, share = FORMATS[weights]
    x, options = scored_rows(700), {"gated": False, "own": range(3, 11)} if "groups" in name else {}
    expected = mixture(cpu(isa, threads=3, **settings), name, **options)(batch_of(x))
    assert_near(expected, mixture(reference(), name, **options)(batch_of(x)), 4 * share)
    run = mixture(cpu(isa, threads=2, **settings), name, **options)
    x[0], x[1, 5] = torch.nan, torch.nan
    for count in (3, 7, 40):
        assert_same_bits(run(batch_of(x[:count]))[2:], expected[2:count])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ROUTINGS)
def test_routing_on_cuda(doctor, name):
    ops, x = on(doctor, CUDA.but(disable_cuda_graph=True)), scored_rows(12)
    expected = mixture(reference(), name)(batch_of(x))
    x[-1], x[-2, 5] = torch.nan, torch.nan
    ops.allocate_kv(1)
    assert_near(mixture(ops, name)(batch_of(ops.upload(x.numpy()))).cpu()[:-2], expected[:-2], 1e-4)


def test_large_products_take_turns_with_the_same_bits():
    ops, x = cpu(threads=2, dtype="bfloat16"), randn(300, 512)
    gate_up, down = (ops.expert_matrix(2, weight(2, 512, 512), ups) for ups in (weight(2, 512, 512, seed=1), None))
    run = ops.compile(lambda: ops.experts(x := ops.fed(512), x, Experts(2, 2, Routing(), gate_up, down), None, None))
    assert_same_bits(run(batch_of(x)).clone(), torch.cat([run(batch_of(part)).clone() for part in x.split(60)]))


def test_a_row_may_have_no_expert_here():
    run, x = mixture(cpu(threads=2), "sigmoid", own=range(11, 12)), torch.ones(1, 70)
    assert not run(batch_of(x)).any()
    assert run(batch_of(x[:0])).shape == (0, 70)
