"""Quantized weights on the cpu back end: they stay packed, keep their values, and give a row the same bits anywhere."""

from dataclasses import replace

import pytest
import torch
from support.encodings import BF16, ENCODINGS, F16, F32, U8, random_quantized
from support.operations import ISAS, assert_near, assert_same_bits, batch_of, cpu, ints, randn, reference

from ledgerserve.architectures.layers import Activation, RecurrentSpec, Routing
from ledgerserve.architectures.parts import StateShape
from ledgerserve.model_executor.backends.ops import Experts
from ledgerserve.model_executor.weights.weight import Encoding, Part, widen
from ledgerserve.protocol.errors import ConfigError

# Groups that a format allows or that TP leaves, and that take other kernels than those above them.
ALL = ENCODINGS | {
    **{f"{name} cut": ENCODINGS[name].for_inputs("", [range(48)], 96) for name in ("q4_k", "q5_0", "q8_0", "iq4_nl")},
    "groups of 48": Encoding(4, (Part("scales", F32, 48), Part("zero_points", U8, 48)), zero=3),
    "groups of 96": Encoding(4, (Part("scales", F16, 96), Part("super_scales", BF16, 0)), "e2m1"),
    "off centre": Encoding(4, (Part("scales", F16, 128),), zero=7),
    "w8 act-order": Encoding(8, (Part("scales", BF16, 16),), zero=128, scattered=True),
}
# Around the edges of a block, a panel, a super group and a chunk.
SHAPES = [(1, 1), (7, 33), (33, 256), (40, 300), (17, 1610)]
ROUNDING = 0.03  # Of activations, as a share of the result's typical size.

each_isa, each_encoding = pytest.mark.parametrize("isa", ISAS), pytest.mark.parametrize("name", ALL)


def backend(isa="auto", threads=1):
    return cpu(isa, threads, dtype="bfloat16")


def weight(name, outputs, inputs, seed=0):
    """Unlike those of `random_quantized`, its scattered groups change with the seed."""
    if name == "floats":
        return randn(outputs, inputs, seed=seed) / inputs**0.5
    made = random_quantized(ALL[name], outputs, inputs, seed)
    return made if made.groups is None else replace(made, groups=made.groups.roll(seed))


def exact_rows(count, width):
    """Rounding leaves these as they are, in any groups."""
    return (randn(count, width) * 2).round().clamp(-1, 1) * (1 + torch.arange(count)[:, None])


def assert_reads_back(ops, quantized):
    matrix, values = ops.matrix(quantized, None), quantized.dequantize()
    ids = range(len(values))
    batch = batch_of(values)._replace(tokens=ints(ids))
    assert_near(ops.compile(lambda: ops.embed(matrix, 2.0))(batch), values * 2, 1e-6)
    for count in (1, 13):
        x = exact_rows(count, values.shape[1])
        assert_near(ops.logits(x, matrix), (x.double() @ values.double().T).float(), 2e-5)


def mlp(ops, name, inner=810, width=70):
    halves = weight(name, inner, width), weight(name, inner, width, 1)
    gated = ops.gated_matrix(*halves, randn(inner), randn(inner, seed=1))
    down, norm = ops.matrix(weight(name, width, inner, 2), randn(width, seed=2)), ops.vector(randn(width, seed=3))

    def forward():
        x = ops.fed(width)
        return ops.linear(ops.activate(ops.rms_norm(x, norm, 1e-5), gated), down, residual=x)

    return ops.compile(forward)


def mixture(ops, name):
    """A row's first inputs are also its scores."""
    gates, ups = ([weight(name, 140, 150, seed) for seed in seeds] for seeds in (range(3), range(3, 6)))
    down = ops.expert_matrix(3, (weight(name, 150, 140, seed) for seed in range(3)), None, randn(3, 150))
    gate_up = ops.expert_matrix(3, gates, ups, randn(3, 280))
    layer = Experts(3, 2, Routing(), gate_up, down, Activation("clamped_silu", 1.5, 1.702))
    return ops.compile(lambda: ops.experts(x := ops.fed(150), x, layer, None, None))


def assert_rows_near(ours, expected):
    assert ((ours - expected).norm(dim=1) < ROUNDING * expected.norm(dim=1)).all()


@each_isa
@each_encoding
def test_values_are_the_checkpoints(isa, name):
    ops = backend(isa)
    assert ops.keeps(ALL[name])
    for shape in SHAPES:
        assert_reads_back(ops, weight(name, *shape))


@each_isa
@each_encoding
def test_sums_cannot_overflow(isa, name):
    """The extreme codes meet the extreme activations."""
    ops, quantized, x = backend(isa), weight(name, 2, 64), torch.tensor([[1.0], [-1.0]]).repeat(4, 64)
    levels = ALL[name].table().nan_to_num()
    quantized.codes[0], quantized.codes[1] = levels.argmin(), levels.argmax()
    for count in (2, 8):
        assert_near(ops.logits(x[:count], ops.matrix(quantized, None)), x[:count] @ quantized.dequantize().T, 1e-5)


@each_isa
@each_encoding
@pytest.mark.parametrize(("layer", "width"), [(mlp, 70), (mixture, 150)])
def test_layers_match_reference_with_the_same_bits_in_any_batch(isa, name, layer, width):
    x = randn(60, width)  # More rows than ever take codes apart in registers.
    expected = layer(backend(isa, threads=3), name)(batch_of(x))
    assert_rows_near(expected, layer(reference(), name)(batch_of(x)))
    run = layer(backend(isa), name)
    for count in (*range(1, 9), 13):
        assert_same_bits(run(batch_of(x[-count:])), expected[-count:])


@each_isa
@pytest.mark.parametrize("name", ["q4_0", "q5_k", "q6_k", "q8_0", "w4 act-order"])
def test_an_outlier_leaves_its_neighbours_their_precision(isa, name):
    """Beside it, 8 bits would round them to zero. Rows have it in different units, or not at all."""
    ops, quantized, x = backend(isa), weight(name, 40, 1000), randn(13, 1000)
    matrix, values = ops.matrix(quantized, None), quantized.dequantize()
    size = (x @ values.T).norm(dim=1)
    x[range(12), range(5, 1000, 90)] = 500
    result = ops.logits(x, matrix).clone()
    assert ((result - x @ values.T).norm(dim=1) < 0.01 * size).all()
    assert_same_bits(torch.cat([ops.logits(row[None], matrix).clone() for row in x]), result)


@each_isa
@pytest.mark.parametrize("name", ["q4_k", "q6_k", "q8_0"])
def test_float32_and_recurrent_models_keep_16_bits_of_all_activations(isa, name):
    quantized, x, state = weight(name, 40, 1000), randn(13, 1000), RecurrentSpec(StateShape(1, 1, 16, 16, 4), 1e-5)
    for ops in (cpu(isa), cpu(isa, dtype="bfloat16", shape=state)):
        matrix = ops.matrix(quantized, None)
        result = ops.logits(x, matrix).clone()
        assert_near(result, x @ quantized.dequantize().T, 2e-4)
        assert_same_bits(ops.logits(x[:1], matrix), result[:1])


@each_isa
def test_same_bits_in_several_bands_of_rows(isa):
    ops, x = backend(isa, threads=2), randn(130, 8000)
    matrix = ops.matrix(weight("q4_k", 70, 8000), None)
    together = ops.logits(x, matrix).clone()
    assert_same_bits(torch.cat([ops.logits(row[None], matrix).clone() for row in x]), together)


@each_isa
@pytest.mark.parametrize("name", ["q4_0", "q4_k", "q8_0", "w4 act-order", "fp8 blocks"])
@pytest.mark.parametrize("flaw", [torch.nan, torch.inf])
def test_a_flawed_row_shows_it_and_harms_no_other(isa, name, flaw):
    ops, x = backend(isa), randn(5, 70)
    matrix = ops.matrix(weight(name, 40, 70), None)
    expected = ops.logits(x, matrix).clone()
    x[2, 4] = flaw
    result = ops.logits(x, matrix)
    assert not result[2].isfinite().any()
    assert_same_bits(result[[0, 1, 3, 4]], expected[[0, 1, 3, 4]])


@each_isa
@pytest.mark.parametrize("names", [("q4_k", "floats", "q6_k"), ("floats", "w4 act-order", "w4 act-order")])
@pytest.mark.parametrize("sizes", [(64, 32, 32), (5, 90, 1)])
def test_a_mixed_matrix_gives_its_pieces_side_by_side(isa, names, sizes):
    ops, width = cpu(isa, threads=2), sum(sizes)
    pieces = [weight(name, size, width, seed) for seed, (name, size) in enumerate(zip(names, sizes, strict=True))]
    x, bias = exact_rows(9, width), randn(width)
    matrix = ops.mixed_matrix(pieces, bias)
    run = ops.compile(lambda: ops.linear(ops.exchange(fed := ops.fed(width), torch.neg), matrix, residual=fed))
    product = x @ torch.cat([widen(piece, F32) for piece in pieces]).T
    assert_near(run(batch_of(x)), x + bias - product, 2e-5)
    assert_near(ops.compile(lambda: ops.linear(ops.fed(width), matrix))(batch_of(x)), product + bias, 2e-5)


@each_isa
@pytest.mark.parametrize("name", ["w4 act-order", "w8 act-order"])
def test_a_ranks_share_of_scattered_inputs(isa, name):
    for share in (range(500), range(500, 1000), range(990, 1000)):
        assert_reads_back(backend(isa), weight(name, 20, 1000).columns("", [share]))


def test_groups_that_belie_the_config_are_refused():
    quantized = weight("w4 act-order", 4, 256)
    quantized.groups[0] ^= 1
    with pytest.raises(ConfigError, match="groups of 127 to 129 inputs, but its config says 128"):
        backend().matrix(quantized, None)


@pytest.mark.parametrize("name", ["q2_k", "w4 act-order", "fp8 blocks"])
def test_tensors_may_have_any_strides(name):
    plain = weight(name, 40, 300)
    parts = tuple(part[:1].expand_as(part) for part in plain.parts[:1]) + plain.parts[1:]
    codes, *parts = (tensor.T.contiguous().T if tensor.stride(0) else tensor for tensor in (plain.codes, *parts))
    assert_reads_back(backend(), replace(plain, codes=codes, parts=tuple(parts)))


def test_a_pass_outlasts_new_weights_in_another_order():
    ops, x = backend(), exact_rows(3, 200)
    pieces = [[weight("w4 act-order", 20, 400, seed).columns("", [range(200)]) for seed in (0, new)] for new in (1, 2)]
    matrix = ops.mixed_matrix(pieces[0], None)
    run = ops.compile(lambda: ops.linear(ops.fed(200), matrix))
    ops.release_weights()
    ops.mixed_matrix(pieces[1], None)
    assert_near(run(batch_of(x)), x @ torch.cat([piece.dequantize() for piece in pieces[1]]).T, 2e-5)


@each_isa
def test_memory_is_as_planned_and_near_the_files(isa):
    in_files = {"q2_k": 2.625, "q3_k": 3.4375, "q4_k": 4.5, "q5_k": 5.5, "q6_k": 6.5625, "iq4_xs": 4.25, "mxfp4": 4.25}
    for name, encoding in ENCODINGS.items():
        ops, quantized = backend(isa), weight(name, 256, 512)
        parts = sum(8 * part.nbytes for part in quantized.parts) / quantized.codes.numel()
        planned = ops.matrix_bytes(256, 512, encoding)
        assert 8 * planned / quantized.codes.numel() < 1.07 * in_files.get(name, encoding.bits + parts), name
        assert ops.matrix(quantized, None).data + planned == ops.matrix(quantized, None).data


@pytest.mark.parametrize(
    "encoding",
    [
        Encoding(7, (Part("scales", F16, 32),), zero=64),
        Encoding(4, (Part("scales", F16, 8),), zero=8),
        Encoding(4, (Part("scales", torch.float64, 32),), zero=8),
        Encoding(4, (Part("scales", F16, 32), Part("mins", F16, 32)), "iq4"),
        Encoding(4, (Part("scales", F16, 32), Part("mins", F16, 32), Part("zero_points", U8, 32))),
        Encoding(4, (Part("scales", F16, 32), Part("super_scales", F32, 0)), zero=8, scattered=True),
    ],
)
def test_other_encodings_are_left_to_be_widened(encoding):
    assert not backend().keeps(encoding)
