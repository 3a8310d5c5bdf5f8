"""Quantized weights stay packed on the cuda back end, and give what `Quantized.dequantize` gives."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.cuda import CUDA, assert_passed
from support.encodings import ENCODINGS, random_quantized
from support.operations import randn

from ledgerserve.architectures.layers import Routing
from ledgerserve.model_executor.backends.cuda.kernels import rows
from ledgerserve.model_executor.backends.ops import Experts
from ledgerserve.model_executor.doctor.checks import quantized
from ledgerserve.model_executor.doctor.context import DENSE, DoctorContext
from ledgerserve.model_executor.weights.checkpoint import TORCH_DTYPES
from ledgerserve.model_executor.weights.weight import Encoding, Part, widen

EAGER = CUDA.but(disable_cuda_graph=True)
DTYPES = ["float32", "float16", pytest.param("bfloat16", marks=pytest.mark.gpu)]
# What a file spends on a weight.
FILE_BITS = {
    "q4_0": 4.5, "q5_0": 5.5, "q8_0": 8.5, "q4_1": 5, "q5_1": 6, "q2_k": 2.625, "q3_k": 3.4375, "q4_k": 4.5,
    "q5_k": 5.5, "q6_k": 6.5625, "iq4_nl": 4.5, "iq4_xs": 4.25, "mxfp4": 4.25, "nvfp4": 4.5, "w4 symmetric": 4.125,
    "w4 zero points": 4.3125, "w4 by row": 4, "w4 act-order": 4.15625, "w8 zero points": 8.75, "w8 by row": 8,
    "fp8 by row": 8, "fp8 blocks": 8,
}  # fmt: skip


def read_back(ops, matrix, dtype):
    """Every row, through the embedding's kernel."""
    tokens = ops.upload(np.arange(len(matrix.weight.rows), dtype=np.int32))
    return rows.embed(matrix.weight, tokens, tokens, 1.0, dtype).cpu()


def assert_exact(ops, weight, dtype):
    """Also multiplies. No product is rounded in the sum, as a row of the input holds a single 1."""
    matrix, expected = ops.matrix(weight, None), weight.dequantize(dtype)
    assert torch.equal(read_back(ops, matrix, dtype), expected)
    picked = torch.linspace(0, weight.shape[1] - 1, 64).long()
    logits = ops.logits(ops.upload(torch.eye(weight.shape[1])[picked].numpy()), matrix)
    assert torch.equal(logits.cpu(), expected.float().T[picked])


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("name", ENCODINGS)
def test_each_encoding_keeps_its_values(doctor, name, dtype):
    ops = doctor.backend(EAGER.but(dtype=dtype), DENSE)
    assert ops.keeps(ENCODINGS[name])
    # The last group, word and byte of a row are all short.
    weight = random_quantized(ENCODINGS[name], 5, 275)
    assert_exact(ops, weight, TORCH_DTYPES[dtype])
    assert torch.equal(read_back(ops, ops.matrix(weight, None), torch.float32), weight.dequantize())


@pytest.mark.parametrize(
    ("name", "inputs", "share"),
    [("w4 zero points", 192, range(48, 96)), ("w4 act-order", 384, range(96, 192)), ("q5_k", 256, range(16, 32))],
)
def test_a_ranks_share_of_the_inputs(doctor, name, inputs, share):
    weight = random_quantized(ENCODINGS[name], 3, inputs).columns(name, [share])
    assert_exact(doctor.backend(EAGER, DENSE), weight, torch.float32)


def test_groups_that_straddle_tiles_and_tensors_with_any_strides(doctor):
    weight = random_quantized(Encoding(4, (Part("scales", torch.float16, 48),), zero=8), 3, 130)
    scales = weight.parts[0][:1].expand(3, -1)
    weight = replace(weight, codes=weight.codes.T.contiguous().T, parts=(scales,))
    assert_exact(doctor.backend(EAGER, DENSE), weight, torch.float32)


@pytest.mark.parametrize("name", ENCODINGS)
def test_a_weight_takes_what_was_planned_and_little_more_than_in_its_file(doctor, name):
    ops, encoding = doctor.backend(EAGER, DENSE), ENCODINGS[name]
    ops.matrix(random_quantized(encoding, 256, 512), None)
    assert ops.weights.size == ops.matrix_bytes(256, 512, encoding)
    for inputs in (512, 768, 4096):
        bits = 8 * ops.matrix_bytes(2048, inputs, encoding) / (2048 * inputs)
        assert 1 <= bits / FILE_BITS[name] <= (1.25 if name == "q2_k" else 1.15)


def test_what_has_no_kernel_is_not_kept(doctor):
    ops = doctor.backend(EAGER, DENSE)
    assert not ops.keeps(Encoding(7, (Part("scales", torch.float16, 32),)))
    assert not ops.keeps(Encoding(4, (Part("scales", torch.float64, 32),)))


def shuffled(name, outputs, inputs, seed):
    """If its groups are scattered, then in an order of its own."""
    weight = random_quantized(ENCODINGS[name], outputs, inputs, seed)
    return weight if weight.groups is None else replace(weight, groups=weight.groups.roll(seed))


@pytest.mark.parametrize("dtype", DTYPES)
def test_mixed_and_gated_matrices(doctor, dtype):
    def operation(trial):
        ops, pieces = trial.ops, [shuffled("q6_k", 70, 48, 0), trial.weight(7, 48), shuffled("nvfp4", 59, 48, 1)]
        bias, down = trial.randn(136), ops.matrix(shuffled("q4_k", 48, 20, 2), None)
        widened = torch.cat([widen(piece, TORCH_DTYPES[dtype]) for piece in pieces])
        mixed = ops.mixed_matrix(pieces, bias) if ops.name == "cuda" else ops.matrix(widened, bias)
        halves = (shuffled("w4 act-order", 20, 136, seed) for seed in (30, 60))
        gated, table = ops.gated_matrix(*halves, *trial.randn(2, 20)), ops.matrix(shuffled("q3_k", 9, 48, 3), None)
        return trial.run(
            lambda: ops.linear(ops.activate(ops.linear(ops.fed(48), mixed), gated), down, ops.embed(table, 0.5)),
            48, ((5, 1, 2),),
        )  # fmt: skip

    assert_passed([doctor.compare(EAGER.but(dtype=dtype), operation, DENSE)])


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_experts(doctor, dtype):
    def operation(trial):
        ops = trial.ops
        gates, ups = ([shuffled("w4 act-order", 20, 136, 20 * i + half) for i in range(3)] for half in (0, 10))
        down = ops.expert_matrix(3, (shuffled("mxfp4", 136, 20, i) for i in range(3)), None)
        layer = Experts(3, 2, Routing(), ops.expert_matrix(3, gates, ups), down)
        router = ops.matrix(torch.eye(3, 136, dtype=TORCH_DTYPES[dtype]), None)
        return trial.run(
            lambda: ops.experts(x := ops.fed(136), ops.linear(x, router), layer, None, None), 136, ((5, 1, 2),)
        )

    assert_passed([doctor.compare(EAGER.but(dtype=dtype), operation, DENSE)])


@pytest.mark.parametrize("dtype", DTYPES[::2])
def test_a_row_gets_the_same_bits_in_any_batch(doctor, even_products, dtype):
    ops = doctor.backend(EAGER.but(dtype=dtype), DENSE)
    head, x = ops.matrix(shuffled("q4_k", 9, 200, 0), None), ops.upload(randn(70, 200).numpy())
    assert torch.equal(ops.logits(x, head)[67:68], ops.logits(x[67:68].clone(), head))


def test_waking_refills_the_same_addresses(doctor):
    ops, (gate, up) = doctor.backend(EAGER, DENSE), (shuffled("w4 act-order", 3, 200, seed) for seed in (1, 50))
    before = ops.gated_matrix(up, gate, None, None)
    ops.release_weights()
    assert ops.weights.resident_bytes == 0
    ops.gated_matrix(gate, up, None, None)
    assert torch.equal(read_back(ops, before, torch.float32), torch.cat([gate.dequantize(), up.dequantize()]))


def test_the_doctors_check(tmp_path):
    assert_passed(quantized.check(DoctorContext(tmp_path, [EAGER]), ((5, 1, 2), (17, 1, 1))))
