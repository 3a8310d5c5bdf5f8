"""A hybrid model on four ranks, in two attention and two expert groups, with a draft. The last test ends it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ranks
from support.checkpoints import tiny_checkpoint
from support.experts import assert_routed_as_in_transformers
from support.ranks import assert_mirrored, assert_near_transformers, mirrors_of, on_rank
from support.same_bits import assert_same
from support.workers import random_tokens


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("hybrid"), "qwen3_5_moe_text")


@pytest.fixture(scope="module")
def groups(launch_for_module, folder, tiny_model, tmp_path_factory):
    flags = "--tp", 4, "--ep", 2, "--dp", 2, "--enable-dp-attention", "--cpu-threads", 1, "--chunked-prefill-size", 40
    pools = "--max-total-tokens", 256, "--max-mamba-cache-size", 8, "--enable-return-routed-experts"
    draft = (
        "--speculative-algorithm",
        "STANDALONE",
        "--speculative-draft-model",
        tiny_model,
        "--speculative-num-steps",
        2,
    )
    disk = "--hicache-storage-backend", "file", "--hicache-storage-dir", tmp_path_factory.mktemp("kv")
    return launch_for_module(*flags, *pools, *draft, *disk, *ranks.event_flags(2), model=folder)


@pytest.mark.parametrize("rank", [0, 1])
def test_an_idle_group_joins_the_passes_and_keeps_its_books(groups, folder, rank):
    before = groups.ledger()[1 - rank]
    [reply] = assert_near_transformers(groups, folder, [(rank, random_tokens(50, seed=rank))], 8)
    assert reply["meta_info"]["dp_rank"] == rank and reply["meta_info"]["spec_verify_ct"] > 0
    assert groups.ledger()[1 - rank] == before


def test_unequal_groups_match_transformers_and_each_publishes_its_own_events(groups, folder):
    shared = random_tokens(64, seed=5)
    loads = (0, 3), (0, 90), (0, 41), (1, 1), (1, 100)
    with mirrors_of(groups) as mirrors:
        for turn in range(2):
            requests = [(rank, shared + random_tokens(own, seed=own + turn)) for rank, own in loads]
            replies = assert_near_transformers(groups, folder, requests, 10)
            assert_mirrored(groups, mirrors)
        assert any(reply["meta_info"]["cached_tokens"] for reply in replies)
        assert all(mirror.blocks for mirror in mirrors) and mirrors[0].blocks != mirrors[1].blocks


def test_a_reply_has_the_same_bits_on_either_group_and_beside_any_load(groups):
    prompt = random_tokens(60, seed=8)
    alone = on_rank(groups, 0, prompt, 8, cache_salt="alone")
    with ThreadPoolExecutor() as pool:
        requests = (0, random_tokens(90)), (1, prompt), (1, [5]), (0, prompt)
        replies = list(pool.map(lambda asked: on_rank(groups, *asked, 8), requests))
    assert_same(replies[1::2], [alone] * 2)


def test_each_group_reports_the_experts_of_its_own_tokens(groups, folder):
    requests = [(rank, random_tokens(70 + rank, seed=20 + rank)) for rank in (0, 1)]
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda asked: on_rank(groups, *asked, 12, return_routed_experts=True), requests))
    for (_, prompt), reply in zip(requests, replies, strict=True):
        assert_routed_as_in_transformers(folder, prompt + reply["output_ids"], reply["meta_info"]["routed_experts"])


def test_the_server_tells_of_its_expert_groups(groups):
    assert groups.http.get("/server_info").json()["ep_size"] == 2
    assert "Ranks     4: TP 4, EP 2, attention DP 2" in groups.log


def test_the_groups_share_the_disk_and_find_their_entries_again_after_other_weights(groups, folder, tmp_path):
    def cached(rank):
        reply = on_rank(groups, rank, random_tokens(50, seed=77), 2)
        groups.assert_balanced()
        return reply["meta_info"]["cached_tokens"]

    for weights, first in (folder, 0), (tiny_checkpoint(tmp_path, "qwen3_5_moe_text", seed=1), 0), (folder, 48):
        assert groups.http.post("/update_weights_from_disk", json={"model_path": str(weights)}).status_code == 200
        assert (cached(0), cached(1)) == (first, 48)


def test_all_sleep_when_all_are_idle_and_nothing_listens_beyond_loopback(groups):
    ranks.assert_asleep(groups, 1)
    ranks.assert_only_loopback(groups)
    assert len(on_rank(groups, 1, [5], 2)["output_ids"]) == 2


def test_a_killed_rank_of_the_idle_group_ends_the_server(groups):
    ranks.assert_all_fail([groups], groups.rank(3).kill, "Rank 3 was killed", {"routed_dp_rank": 0})
