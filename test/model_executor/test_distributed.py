"""The split of a pipeline, and one answer from many ranks. test/runtime runs the ranks themselves."""

import itertools
import random

import pytest

from ledgerserve.model_executor.distributed.merge import (
    DISAGREEMENT,
    Hardware,
    check_alike,
    merge_copies,
    merge_results,
)
from ledgerserve.model_executor.distributed.partition import LayerNeeds, plan_partition
from ledgerserve.protocol.copies import Copy, CopyDone
from ledgerserve.protocol.errors import ConfigError, Failure
from ledgerserve.protocol.groups import STATE
from ledgerserve.protocol.step import StepPlan, StepResult, Verdict

MIB = 2**20
LAYERS = [LayerNeeds(MIB, MIB, 1024)] * 12  # Each takes 2 MiB with 1,024 tokens.


def test_a_small_device_gets_fewer_layers_and_all_keep_room_for_kv():
    assert plan_partition(LAYERS, [99 * MIB] * 3, 1024, 16) == [4, 4, 4]
    assert plan_partition(LAYERS, [99 * MIB, 4 * MIB, 99 * MIB], 1024, 16) == [5, 2, 5]
    assert plan_partition(LAYERS, [12 * MIB, 6 * MIB], 1024, 16) == [8, 4]
    with pytest.raises(ConfigError, match="take 12 MiB, and no split fits stages of 8, 4 MiB"):
        plan_partition(LAYERS, [8 * MIB, 4 * MIB], 1024, 16)


@pytest.mark.parametrize("seed", range(5))
def test_no_split_that_fits_has_a_faster_slowest_stage(seed):
    rng = random.Random(seed)
    layers = [LayerNeeds(rng.randint(1, 30), rng.randint(1, 9), 0) for _ in range(9)]
    rooms = [rng.randint(25, 45) for _ in range(3)]

    def slowest(ends):
        stages = [layers[first:end] for first, end in itertools.pairwise((0, *ends))]
        fits = all(sum(layer.fixed for layer in stage) <= room for stage, room in zip(stages, rooms, strict=True))
        return max(sum(layer.read for layer in stage) for stage in stages) if fits else float("inf")

    best = min(slowest((*cuts, 9)) for cuts in itertools.combinations(range(1, 9), 2))
    assert slowest(tuple(itertools.accumulate(plan_partition(layers, rooms, 1, 1)))) == best


def test_a_row_fails_if_it_failed_on_any_rank_or_the_last_stage_disagrees():
    plan = StepPlan([], [], [0, 1, 2, 3, 4], [0] * 5, [1] * 5, [True, True, True, True, False])
    first = [StepResult([0] * 5, 1.0), StepResult([0] * 5, 2.0, failures={0: Failure("no memory")})]
    last = [
        StepResult([5, 6, 7, 8, 1], 4.0, verdicts={2: Verdict(1, [9], [])}),
        StepResult([5, 0, 7, 8, 2], 3.0, verdicts={2: Verdict(1, [], [])}),
    ]
    merged = merge_results(plan, first + last, 2)
    assert merged.failures == {0: Failure("no memory"), 1: Failure(DISAGREEMENT), 2: Failure(DISAGREEMENT)}
    assert (merged.tokens[3], merged.seconds, merged.verdicts) == (8, 6.0, {})


@pytest.mark.parametrize("sharded", [False, True])
def test_ranks_that_promise_bits_must_compute_alike(sharded):
    cpus = [Hardware("cpu", "cpu", isa, True) for isa in ("avx512", "avx512", "avx2", "portable")]
    with pytest.raises(ConfigError, match=r"Rank 0 .* avx512 and rank 2 with avx2.* --cpu-isa portable"):
        check_alike(cpus, sharded=sharded)
    gpus = [Hardware("cuda", "cuda", name, True) for name in ("H100", "A100")]
    with pytest.raises(ConfigError, match=r"H100 and rank 1 with A100.* drop --enable-deterministic-inference"):
        check_alike(gpus, sharded=sharded)
    with pytest.raises(ConfigError, match="rank 1 has reference on cpu"):
        check_alike([cpus[0], Hardware("cpu", "reference", "", False)], sharded=sharded)
    for unlike in (cpus, gpus):
        check_alike([one._replace(deterministic=False) for one in unlike], sharded=sharded)


def test_only_whole_replicas_may_have_other_back_ends():
    ranks = [Hardware("cuda", "cuda", "H100", False), Hardware("cpu", "reference", "", False)]
    check_alike(ranks, sharded=False)
    with pytest.raises(ConfigError, match="cuda back end on cuda, and rank 1 has reference on cpu"):
        check_alike(ranks, sharded=True)


def test_a_fetch_reaches_as_far_as_on_every_rank_and_a_state_must_be_of_one_depth():
    parts = [CopyDone(id=1, kind="fetch", pages=pages, moved_bytes=10 * pages) for pages in (3, 2)]
    copy = Copy(id=1, kind="fetch", sequence=0, first_page=0, pages=[4, 5, 6])
    assert merge_copies(copy, parts) == CopyDone(id=1, kind="fetch", pages=2, moved_bytes=50)
    copy.units = {STATE: {3: 0}}
    assert "different prefixes" in merge_copies(copy, parts).error
