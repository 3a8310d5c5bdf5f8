"""Stored rows of several shapes, in two cache groups, on every back end."""

import pytest
import torch
from msgspec.structs import replace
from support.cuda import CUDA
from support.groups import PAGES, attend_in_both, two_groups
from support.operations import assert_near, assert_same_bits

from ledgerserve.architectures.layers import AttentionSpec
from ledgerserve.architectures.parts import KvShape
from ledgerserve.model_executor.backends.choice import choose_backend
from ledgerserve.model_executor.doctor.context import DENSE
from ledgerserve.protocol.groups import FULL, WINDOW, Window

SETUPS = {"reference": CUDA.reference, "cpu": CUDA.reference.but(kernel_backend="cpu"), "cuda": CUDA}
every_back_end = pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)


class TwoKeys(AttentionSpec, frozen=True):
    def stored(self, split):
        return KvShape(1, 512, values=False), KvShape(1, 128, values=False)


@every_back_end
def test_each_layer_reads_its_own_group_and_never_a_stale_page(doctor, setup):
    spec = two_groups(doctor.spec(setup, DENSE))
    assert [(shape.kv_heads, shape.head_dim, shape.group) for shape in spec.kv] == [(2, 64, WINDOW), (1, 128, FULL)]
    expected = attend_in_both(choose_backend(setup.reference.config, spec)[0], spec)
    assert_near(attend_in_both(choose_backend(setup.config, spec)[0], spec, stale=PAGES), expected, 1e-4)


def test_a_stale_page_may_lie_beyond_the_pool(doctor):
    for setup in (SETUPS["reference"], SETUPS["cpu"]):
        spec = two_groups(doctor.spec(setup, DENSE))
        ops, _ = choose_backend(setup.config, spec)
        assert_same_bits(attend_in_both(ops, spec, stale=10 * PAGES), attend_in_both(ops, spec))


@every_back_end
def test_rows_without_values_are_sized_and_moved_by_group(doctor, setup):
    spec = two_groups(doctor.spec(setup, DENSE))
    windowed, full = spec.layers
    spec = replace(spec, layers=(windowed, replace(full, mixer=TwoKeys(4, 1, 64, full.mixer.rope))))
    ops, _ = choose_backend(setup.config, spec)
    scales = 4 * (ops.name == "cpu")
    assert ops.kv_row_bytes == [4 * (4 * 64 + scales), 4 * 512 + scales, 4 * 128 + scales]
    ops.allocate_kv(3)
    ops.allocate_kv(5, WINDOW)
    assert sum(pool.numel() for pool in ops.kv_pools()) == 3 * 16 * sum(ops.kv_row_bytes[1:])
    assert sum(pool.numel() for pool in ops.kv_pools(WINDOW)) == 5 * 16 * ops.kv_row_bytes[0]
    before = [[pool.random_().clone() for pool in ops.kv_pools(group)] for group in spec.groups]
    ops.move_pages({2: 0})
    ops.move_pages({4: 1}, WINDOW)
    for group, rows in (FULL, [2, 1, 2]), (WINDOW, [0, 4, 2, 3, 4]):
        assert all(map(torch.equal, ops.kv_pools(group), (pool[rows] for pool in before[group])))


@pytest.mark.parametrize(
    ("window", "oldest"),
    [(Window(4), [0, 0, 4, 5, 10]), (Window(0, (8,)), [0, 0, 0, 8, 8]), (Window(4, (8,)), [0, 0, 0, 5, 8])],
)
def test_what_a_position_still_sees(window, oldest):
    assert [window.oldest(position) for position in (0, 3, 7, 8, 13)] == oldest
