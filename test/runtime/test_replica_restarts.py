"""Two replicas of a tiny model, which die in turn. test/manual/test_replica_failures.py has other kinds of server."""

import base64
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ranks
from support.adapters import random_adapter
from support.checkpoints import tiny_checkpoint
from support.elastic import budget, post, set_budget
from support.ranks import assert_mirrored, mirrors_of, on_rank
from support.replicas import POISON, Faults, content, in_one_batch, kill, metric, replicas, states, wait_for_restarts
from support.same_bits import bits, make_load
from support.server import wait_until

MOST_RESTARTS = 3


def generate(prompt, params, **fields):
    body = {"input_ids": prompt, "sampling_params": {"temperature": 0} | params, "return_logprob": True}
    return "/generate", body | fields


LOAD = [generate(prompt, params, top_logprobs_num=2) for prompt, params in make_load()]
LOAD += [
    generate([7] * 200, {"max_new_tokens": 40, "ignore_eos": True}, logprob_start_len=0),
    generate([7, 8], {"max_new_tokens": 90, "ignore_eos": True}, lora_path="tuned"),
    generate([5], {"max_new_tokens": 90, "temperature": 1.0, "sampling_seed": 1, "regex": "[a-c]{60}z!", "stop": "z"}),
    ("/v1/completions", {"prompt": [5, 6], "max_tokens": 80, "n": 3, "seed": 4, "logprobs": 1, "ignore_eos": True}),
]


def on(rank, load):
    return [(route, body | {"routed_dp_rank": rank}) for route, body in load]


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def pair(launch_for_module, tiny_model, faults, tmp_path_factory):
    flags = "--dp", 2, "--cpu-threads", 1, "--max-total-tokens", 4096, "--chunked-prefill-size", 16
    flags += "--enable-lora", "--max-lora-rank", 16, "--lora-target-modules", "all"
    flags += "--max-replica-restarts", MOST_RESTARTS, *ranks.event_flags(2)
    server = launch_for_module(*flags, model=tiny_model, env=faults.env)
    adapter = random_adapter(tmp_path_factory.mktemp("adapter"), tiny_model)
    post(server, "/load_lora_adapter", lora_name="tuned", lora_path=str(adapter))
    shutil.rmtree(adapter)
    return server


@pytest.fixture(scope="module")
def expected(pair):
    return [content(pair.http.post(route, json=body)) for route, body in LOAD]


def test_requests_leave_a_frozen_replica_in_mid_stream_and_what_it_says_later_is_ignored(pair, faults, expected):
    faults.strike(signal.SIGSTOP, after_steps=25)
    try:
        assert list(map(content, in_one_batch(pair, LOAD))) == expected
    finally:
        pair.rank(0).resume(), pair.rank(1).resume()
    pair.assert_balanced()
    assert metric(pair, "ledgerserve:moved_requests_total") > 0 and states(pair) == ["serving"] * 2


def test_a_killed_replicas_requests_end_as_if_undisturbed_and_subscribers_follow_its_new_cache(pair, faults, expected):
    moved, tokens = (metric(pair, name) for name in ("ledgerserve:moved_requests_total", "sglang:prompt_tokens_total"))
    pair.http.post("/flush_cache").raise_for_status()
    with mirrors_of(pair) as mirrors:
        on_rank(pair, 1, [11] * 40)
        assert_mirrored(pair, mirrors)
        faults.strike(signal.SIGKILL, after_steps=45)
        assert list(map(content, in_one_batch(pair, on(1, LOAD)))) == expected
        assert metric(pair, "ledgerserve:moved_requests_total") == moved + len(LOAD) + 2
        prompts = [body.get("input_ids") or body["prompt"] * 3 for _, body in LOAD]
        assert metric(pair, "sglang:prompt_tokens_total") == tokens + 40 + sum(map(len, prompts))
        assert on_rank(pair, 1, [12] * 40)["meta_info"]["dp_rank"] == 1  # It waits for the restart.
        assert_mirrored(pair, mirrors, with_adapters=[0])
    assert content(pair.http.post("/generate", json=on(1, LOAD)[7][1])) == expected[7]
    assert [(one["state"], one["restarts"]) for one in replicas(pair)] == [("serving", 0), ("serving", 1)]
    assert "Rank 1 was killed" in replicas(pair)[1]["last_failure"] and pair.http.get("/health").text == ""
    assert metric(pair, "ledgerserve:failed_requests_total") == 0


def test_a_request_that_kills_two_replicas_fails_alone_while_the_others_wait_for_a_restart(pair, expected):
    poison = generate(POISON, {"max_new_tokens": 50, "ignore_eos": True, "n": 2})
    with ThreadPoolExecutor() as pool:
        replies = pool.submit(in_one_batch, pair, on(0, [*LOAD[:3], poison, *LOAD[3:]]))
        wait_until(lambda: metric(pair, "ledgerserve:fatal_requests_total") == 1)
        late = pool.submit(on_rank, pair, None, [5], 3)
        replies = replies.result()
    failed = replies.pop(3)
    assert failed.status_code == 400 and re.search("Two replicas have failed on this request.* status 3", failed.text)
    assert list(map(content, replies)) == expected and len(late.result()["output_ids"]) == 3
    wait_for_restarts(pair, 3)
    pair.assert_balanced()


def test_with_no_replica_it_is_alive_but_not_ready_and_both_return_with_the_weights_budget_and_sleep(pair, tmp_path):
    before = bits(on_rank(pair, 0, [7, 8], 9))
    post(pair, "/update_weights_from_disk", model_path=str(tiny_checkpoint(tmp_path, seed=1)))
    set_budget(pair, budget(pair)["budget_bytes"] - 200_000)
    after, capacity = bits(on_rank(pair, 0, [7, 8], 9)), pair.stats()["pools"]["kv"]["capacity"]
    assert after != before and capacity < 4096
    post(pair, "/release_memory_occupation", tags=["kv_cache"])
    doomed = pair.rank(0), pair.rank(1)
    for process in doomed:
        process.kill()
    wait_until(lambda: states(pair) == ["restarting"] * 2)
    routes = "/health", "/ready", "/health_generate", "/ledger", "/tenants", "/v1/loads", "/metrics"
    replies = list(map(pair.http.get, routes))
    if states(pair) == ["restarting"] * 2:  # On an idle machine, a start takes many times as long as these.
        assert [reply.status_code for reply in replies] == [200, 503, 503, 200, 200, 200, 200]
        assert re.search("DP rank 0 is restarting.*DP rank 1 is restarting", replies[0].text)
        assert replies[3].json()["ranks"] == [] and re.search("live_dp_ranks{.*} 0.0", replies[6].text)
    wait_for_restarts(pair, 5)
    assert metric(pair, "ledgerserve:paused") == 2
    post(pair, "/resume_memory_occupation")
    assert [bits(on_rank(pair, rank, [7, 8], 9)) for rank in (0, 1)] == [after] * 2
    assert [stats["pools"]["kv"]["capacity"] for stats in pair.ledger()] == [capacity] * 2


def test_weights_that_are_in_no_file_are_copied_from_the_other_replica_and_a_pause_holds(pair, tmp_path):
    before = bits(on_rank(pair, 0, [7, 8], 9))
    tensors = base64.b64encode((tiny_checkpoint(tmp_path, seed=2) / "model.safetensors").read_bytes()).decode()
    post(pair, "/update_weights_from_tensor", serialized_named_tensors=[tensors], load_format="safetensors")
    after = bits(on_rank(pair, 0, [7, 8], 9))
    post(pair, "/pause_generation", mode="in_place")
    kill(pair, 0)
    wait_for_restarts(pair, 6)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(on_rank, pair, 0, [7, 8], 9)
        wait_until(lambda: pair.ledger()[0]["waiting"] == 1 and "pause" in pair.ledger()[0]["waiting_for"])
        post(pair, "/continue_generation")
        assert bits(reply.result()) == after != before


def test_past_the_limit_a_replica_stays_out_and_with_the_last_the_server_ends(pair):
    assert [one["restarts"] for one in replicas(pair)] == [MOST_RESTARTS] * 2
    kill(pair, 1)
    for reply in pair.http.post("/generate", json={"input_ids": [5], "routed_dp_rank": 1}), pair.http.get("/health"):
        assert reply.status_code == 503 and re.search("out of service.*--max-replica-restarts", reply.text)
    assert pair.http.get("/ready").status_code == 200 and states(pair) == ["serving", "failed"]
    pair.rank(0).kill()
    assert pair.process.wait(60) == 1 and "No replica is left" in pair.log and "Traceback" not in pair.log
