"""A format that a kernel lacks is an error, and is never read as another one."""

import pytest
import torch
from support.operations import ISAS, assert_same_bits, batch_of, cpu, randn

from ledgerserve.architectures.layers import Routing
from ledgerserve.model_executor.backends.cpu import native
from ledgerserve.model_executor.backends.cpu.native import Format
from ledgerserve.model_executor.backends.ops import Attention, Experts, Rotary

pytestmark = pytest.mark.parametrize("isa", ISAS)
NEW = max(Format) + 1


def refused():
    return pytest.raises(ValueError, match="a format that it lacks")


@pytest.mark.parametrize("format", [Format.FLOAT16, Format.FLOAT8, NEW])
def test_matrices(isa, format):
    ops, x = cpu(isa, threads=2), randn(40, 64)
    good, bad = (ops.matrix(randn(64, 64), None) for _ in range(2))
    experts = Experts(1, 1, Routing(), ops.expert_matrix(1, randn(1, 64, 64), randn(1, 64, 64)), bad)
    expected, bad.format = ops.logits(x, good).clone(), format
    with refused():
        ops.logits(x, bad)
    for forward in (
        lambda: ops.embed(bad),
        lambda: ops.linear(ops.linear(ops.fed(64), good), bad),  # The first product's threads prefetch the second.
        lambda: ops.experts(fed := ops.fed(64), fed, experts, None, None),
    ):
        with refused():
            ops.compile(forward)(batch_of(x))
    assert_same_bits(ops.logits(x, good), expected)


@pytest.mark.parametrize(("source", "packed"), [(Format.INT8, Format.INT16), (NEW, Format.INT8), (Format.FLOAT32, NEW)])
def test_packing(isa, source, packed):
    engine, weight, memory = native.KernelEngine(isa, 2), randn(64, 64), torch.zeros(2**16)
    matrix = native.Matrix(memory.data_ptr(), None, None, 64, 64, packed)
    with refused():
        native.check(engine.library.ls_pack(engine.handle, native.Source(weight.data_ptr(), None, source), matrix))
    assert not memory.any()


@pytest.mark.parametrize("format", [Format.BFLOAT16, Format.INT8, NEW])
def test_kv(isa, format):
    ops, layer = cpu(isa, threads=2), Attention(0, Rotary(torch.empty(0), 1.0), None, None, 0.0, 1.0, heads=4)
    ops.allocate_kv(1)
    ops._kv.format = format
    with refused():
        ops.compile(lambda: ops.attention(ops.fed(128), layer))(batch_of(randn(3, 128)))
