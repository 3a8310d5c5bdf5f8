"""The real model as two replicas of two stages each. The last tests end one, and then the other, with no restart."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ranks
from support.elastic import budget, set_budget
from support.ranks import assert_mirrored, mirrors_of, on_rank, prefixes_in
from support.same_bits import assert_same, bits, make_load, together
from support.server import wait_until

LOAD = [(prompt, params | {"max_new_tokens": 60}) for prompt, params in make_load(vocab_size=40_000)]


@pytest.fixture(scope="module")
def split(launch_for_module, tmp_path_factory):
    flags = "--dp", 2, "--pp", 2, "--max-total-tokens", 320, "--chunked-prefill-size", 48, "--cpu-threads", 1
    flags += "--max-replica-restarts", 0
    faults = ranks.with_faults_on(2, tmp_path_factory.mktemp("faults"))
    return launch_for_module(*flags, *ranks.event_flags(2, buffer_steps=4), env=faults)


def test_the_same_bits_as_one_process_while_subscribers_follow_both_caches(split, server):
    with mirrors_of(split) as mirrors:
        replies = together(split, LOAD)
        assert_same(replies, together(server, LOAD))
        assert {reply["meta_info"]["dp_rank"] for reply in replies} == {0, 1}
        assert_mirrored(split, mirrors)
        twins = on_rank(split, 1, [[7, 8]] * 3, 110)
        assert len({tuple(twin["output_ids"]) for twin in twins}) == 1
        assert sum(twin["meta_info"]["num_retractions"] for twin in twins) > 0
        assert_mirrored(split, mirrors)
        for rank, mirror in enumerate(mirrors):
            prefix = max(prefixes_in(mirror), key=len)
            assert on_rank(split, rank, [*prefix, 5], 0)["meta_info"]["cached_tokens"] == len(prefix)
        split.http.post("/flush_cache").raise_for_status()
        assert_mirrored(split, mirrors)
        assert [mirror.blocks for mirror in mirrors] == [{}, {}]


def test_prompts_are_scored_as_in_one_process(split, server):
    ours, expected = (on_rank(one, 0, LOAD[3][0], 2, logprob_start_len=0) for one in (split, server))
    assert ours["meta_info"]["input_token_logprobs"] == expected["meta_info"]["input_token_logprobs"]


def test_the_stages_are_balanced_with_the_head_counted(split):
    """The head is as large as 8 of the 30 layers."""
    assert "Ranks     4: DP 2, PP 2 (19 + 11 layers)" in split.log


def test_a_request_follows_its_prefix_unless_it_is_pinned(split):
    for rank in (1, 0):
        prompt = [100 + rank] * 70
        assert on_rank(split, rank, prompt)["meta_info"]["dp_rank"] == rank
        for ending in (5, 6):
            meta = split.generate([*prompt, ending], max_new_tokens=1)["meta_info"]
            assert (meta["dp_rank"], meta["cached_tokens"]) == (rank, 64)
    pinned = split.http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1, "data_parallel_rank": 1})
    assert pinned.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    refused = split.http.post("/generate", json={"input_ids": [5], "routed_dp_rank": 2})
    assert refused.status_code == 400 and "`routed_dp_rank` is 2, but this server has ranks 0 to 1" in refused.text


def test_a_request_aborted_or_failed_in_mid_pipeline_leaves_nothing_behind(split):
    expected = on_rank(split, 1, [7, 8], 20)
    body = {"input_ids": [6] * 100, "sampling_params": {"max_new_tokens": 150, "ignore_eos": True}, "routed_dp_rank": 1}
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(on_rank, split, 1, [7, 8], 20)
        stream = split.events("/generate", body)
        next(stream)
        stream.close()
        assert bits(beside.result()) == bits(expected)
    split.assert_balanced()
    failed = split.http.post("/generate", json={"input_ids": ranks.STARVED_BEFORE_PASS, "routed_dp_rank": 1})
    assert failed.status_code == 500 and "out of memory" in failed.text
    split.assert_balanced()
    assert bits(on_rank(split, 1, [7, 8], 20)) == bits(expected)


@pytest.mark.parametrize("process", [2, 3], ids=["scheduler", "worker"])
def test_requests_leave_a_frozen_replica_unless_they_are_pinned_and_return_when_it_thaws(split, process):
    def ask(rank=None):
        reply = on_rank(split, rank, [7, 8], 2)
        assert bits(reply) == expected
        return reply["meta_info"]["dp_rank"]

    expected, whole = bits(on_rank(split, 0, [7, 8], 2)), budget(split)["budget_bytes"]
    with ThreadPoolExecutor(6) as pool:
        split.rank(process).suspend()
        try:
            wait_until(lambda: split.rank(process).status() == "stopped")
            pinned, resize = pool.submit(ask, 1), pool.submit(set_budget, split, whole)
            assert {*pool.map(ask, [None] * 4, timeout=30), *pool.map(ask, [None] * 2, timeout=30)} == {0}
            assert not (pinned.done() or resize.done()) and split.http.get("/health").status_code == 200
        finally:
            split.rank(process).resume()
        assert pinned.result() == 1 and resize.result()
    wait_until(lambda: ask() == 1)
    split.assert_balanced()


def test_nothing_listens_beyond_loopback_and_health_covers_every_rank(split):
    ranks.assert_only_loopback(split)
    assert split.http.get("/health_generate").status_code == 200


def test_a_killed_stage_ends_only_its_replica_and_its_requests_go_on_at_the_other(split):
    expected, other_stage = on_rank(split, 0, [7, 8], 60)["output_ids"], split.rank(2)
    params = {"temperature": 0, "max_new_tokens": 60, "ignore_eos": True}
    kept, moved = (
        split.events("/generate", {"input_ids": [7, 8], "sampling_params": params, "routed_dp_rank": rank})
        for rank in (0, 1)
    )
    next(kept), next(moved)
    with ThreadPoolExecutor() as pool:
        split.http.post("/pause_generation", json={"mode": "in_place"}).raise_for_status()
        unstarted = [pool.submit(on_rank, split, None, [7, 8], 24) for _ in range(2)]
        wait_until(lambda: [stats["waiting"] for stats in split.ledger()] == [1, 1])
        split.rank(3).kill()
        split.http.post("/continue_generation", json={}).raise_for_status()
        assert list(kept)[-1]["output_ids"] == list(moved)[-1]["output_ids"] == expected
        assert [reply.result()["output_ids"] for reply in unstarted] == [expected[:24]] * 2
    wait_until(lambda: ranks.is_gone(other_stage))


def test_the_other_replica_serves_and_the_loss_shows(split):
    assert [on_rank(split, None, [9 + turn], 1)["meta_info"]["dp_rank"] for turn in range(2)] == [0, 0]
    for reply in split.http.post("/generate", json={"input_ids": [5], "routed_dp_rank": 1}), split.http.get("/health"):
        assert reply.status_code == 503 and re.search("DP rank 1 is out of service.* Rank 3 was killed", reply.text)
    assert [split.http.get(route).status_code for route in ("/ready", "/health_generate")] == [200, 200]
    assert [stats["dp_rank"] for stats in split.ledger()] == [0]
    assert split.http.get("/v1/loads", params={"dp_rank": 1}).json()["loads"] == []
    assert split.http.get("/server_info").json()["kv_events"]["dp_size"] == 2
    metrics = split.http.get("/metrics").text
    assert re.search(r"live_dp_ranks{.*} 1.0", metrics) and 'steps_total{dp_rank="0"' in metrics
    split.assert_balanced()
    split.http.post("/flush_cache").raise_for_status()
    assert set_budget(split, budget(split)["budget_bytes"])


def test_the_last_replica_ends_the_server(split):
    ranks.assert_all_fail([split], split.rank(1).kill, "Rank 1 was killed")
