"""A hybrid model on TP 2 (EP 2) x PP 2, where one rank is late or short of memory. The last test ends the server."""

import pytest
from support import ranks
from support.checkpoints import tiny_checkpoint
from support.ranks import assert_mirrored, assert_near_transformers, mirrors_of, on_rank
from support.same_bits import bits
from support.workers import random_tokens


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its first stage has only recurrent states, and its second only KV."""
    return tiny_checkpoint(tmp_path_factory.mktemp("hybrid"), "granitemoehybrid")


@pytest.fixture(scope="module")
def grid(launch_for_module, folder, tmp_path_factory):
    flags = "--tp", 2, "--expert-parallel-size", 2, "--pp", 2, "--pp-layer-partition", "2,1"
    flags += "--cpu-threads", 1, "--chunked-prefill-size", 64
    pools = "--max-total-tokens", 512, "--max-mamba-cache-size", 8, "--enable-hicache", "--hicache-ratio", 16
    faults = ranks.with_faults_on(3, tmp_path_factory.mktemp("faults"))
    return launch_for_module(*flags, *pools, *ranks.event_flags(1, buffer_steps=5), model=folder, env=faults)


@pytest.fixture
def mirrors(grid):
    with mirrors_of(grid) as mirrors:
        yield mirrors


def test_it_matches_transformers(grid, folder):
    assert_near_transformers(grid, folder, [(0, random_tokens(count, seed=count)) for count in (1, 70, 150)], 12)


def test_a_copy_that_is_late_or_fails_on_one_rank_changes_no_bit_and_no_event(grid, mirrors):
    prompt = random_tokens(300, seed=1)
    expected, from_host = on_rank(grid, 0, prompt, 4), []
    for turn in range(2):
        grid.assert_balanced()
        on_rank(grid, 0, random_tokens(500, seed=10 + turn))  # Evicts it.
        grid.assert_balanced()
        again = on_rank(grid, 0, prompt, 4)
        assert bits(again) == bits(expected)
        from_host.append((again["meta_info"]["cached_tokens_details"] or {}).get("host", 0))
    assert from_host[0] == 0 < from_host[1]
    assert_mirrored(grid, mirrors)
    assert {medium for medium, _ in mirrors[0].blocks} == {"GPU", "CPU_PINNED"}


def test_a_rank_that_runs_out_of_memory_after_its_collectives_fails_only_that_step(grid):
    expected = on_rank(grid, 0, [7, 8], 4)
    failed = grid.http.post("/generate", json={"input_ids": ranks.STARVED_AFTER_PASS})
    assert failed.status_code == 500 and "out of memory" in failed.text
    grid.assert_balanced()
    assert bits(on_rank(grid, 0, [7, 8], 4)) == bits(expected)


def test_one_that_leaves_the_others_in_a_collective_ends_the_server(grid):
    def starve():
        assert grid.http.post("/generate", json={"input_ids": ranks.STARVED_BEFORE_PASS}).status_code >= 500

    ranks.assert_all_fail([grid], starve, "Rank 3 cannot go on. It ran out of memory")
