"""The dial, sleep and wake, and new weights, over HTTP."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import tiny_checkpoint
from support.elastic import GREEDY, MIB, budget, cached, post, ranks_rss, set_budget, tenants, under_a_moving_budget
from support.same_bits import alone, assert_same, bits, make_load
from support.server import wait_until
from support.workers import random_tokens

LOAD = make_load()
PROMPT = random_tokens(100, seed=1)
RELEASE, RESUME, UPDATE = "/release_memory_occupation", "/resume_memory_occupation", "/update_weights_from_disk"
# A token's KV takes 8 KiB, so that the system's figure is well above its noise.
WIDE = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 128, "num_hidden_layers": 2}
SETUPS = {
    "dense": ("llama", WIDE, ()),
    "hybrid": ("qwen3_5", {}, ("--max-mamba-cache-size", 32, "--page-size", 8, "--speculative-algorithm", "NGRAM")),
    "stages": ("granitemoehybrid", {}, ("--max-mamba-cache-size", 32, "--pp", 2)),
    "attention groups": ("llama", {}, ("--tp", 2, "--attn-dp-size", 2)),
}


@pytest.fixture(scope="module")
def started(launch_for_module, tmp_path_factory):
    servers = {}

    def start(name):
        if name not in servers:
            family, sizes, flags = SETUPS[name]
            first, other = (
                tiny_checkpoint(tmp_path_factory.mktemp("m"), family, seed=seed, **sizes) for seed in (0, 1)
            )
            servers[name] = launch_for_module("--max-total-tokens", 8192, "--cpu-threads", 1, *flags, model=first)
            servers[name].other = str(other)
        return servers[name]

    return start


def left_as_found(server):
    whole = budget(server)["budget_bytes"]
    yield server
    post(server, RESUME)
    post(server, "/continue_generation")
    post(server, UPDATE, model_path=server.model, weight_version="default")
    set_budget(server, whole)
    server.assert_balanced()
    assert "Traceback" not in server.log


@pytest.fixture
def dense(started):
    yield from left_as_found(started("dense"))


@pytest.fixture(params=SETUPS)
def each(started, request):
    yield from left_as_found(started(request.param))


def fill(server, tokens):
    for seed in range(tokens // 400):
        server.generate(random_tokens(400, seed=100 + seed), max_new_tokens=1)


def test_shrinking_and_growing_during_generation_changes_no_bit(each):
    expected = alone(each, LOAD)
    fill(each, 1200)  # So that the load's pages lie in the tail.
    replies, turns = under_a_moving_budget(each, LOAD)
    assert turns > 0
    assert_same(replies, expected)


def test_discarded_memory_and_old_weights_are_never_a_hit(each):
    def ask():
        body = {"input_ids": PROMPT, "sampling_params": GREEDY | {"temperature": 0}, "return_logprob": True}
        return [post(each, "/generate", **body, routed_dp_rank=rank) for rank in range(len(each.ledger()))]

    old, awake = ask(), budget(each)
    assert all(map(cached, ask()))
    assert post(each, RELEASE) is None
    assert budget(each)["resident_bytes"] == 0
    assert "/resume_memory_occupation" in post(each, "/generate", 503, input_ids=PROMPT)["error"]["message"]
    assert each.http.get("/health_generate").status_code == 200
    assert post(each, RESUME) is None
    assert budget(each)["budget_bytes"] == awake["budget_bytes"]
    woken = ask()
    assert not any(map(cached, woken))
    assert_same(woken, old)

    assert post(each, UPDATE, model_path=each.other, weight_version="2")["success"]
    new = ask()
    assert not any(map(cached, new)) and bits(new[0]) != bits(old[0]) and bits(new[0]) == bits(new[-1])
    assert new[0]["meta_info"]["weight_version"] == "2"
    assert {"model_path": each.other, "weight_version": "2"}.items() <= each.http.get("/model_info").json().items()
    post(each, RELEASE)
    post(each, RESUME)
    assert_same(ask(), new)
    post(each, UPDATE, model_path=each.model)
    assert_same(ask(), old)


def test_the_system_gets_back_what_the_reply_says_and_the_warmest_cache_stays(dense):
    fill(dense, 6000)
    warm, full, rss = dense.generate(PROMPT, **GREEDY), budget(dense), ranks_rss(dense)
    asked = full["floor_bytes"] + 4 * MIB + 1
    small = set_budget(dense, asked)
    assert small["released_bytes"] == full["resident_bytes"] - small["resident_bytes"] > 40 * MIB
    assert rss - ranks_rss(dense) == pytest.approx(small["released_bytes"], rel=0.1)
    assert small["resident_bytes"] <= small["budget_bytes"] < asked
    again = dense.generate(PROMPT, **GREEDY)
    assert cached(again) == 96 and bits(again) == bits(warm)
    tokens = dense.stats()["pools"]["kv"]["capacity"]
    assert dense.http.get("/v1/models").json()["data"][0]["max_model_len"] == tokens < 600
    post(dense, "/generate", 400, input_ids=random_tokens(600))

    grown = set_budget(dense, 2 * full["budget_bytes"])
    assert grown["released_bytes"] == 0 and grown["resident_bytes"] <= small["budget_bytes"]
    fill(dense, 10_000)
    assert dense.stats()["pools"]["kv"]["cached"] > 8192 and budget(dense)["resident_bytes"] > full["budget_bytes"]


def test_a_budget_below_the_floor_or_beyond_the_machine_changes_nothing(dense):
    dense.generate(PROMPT, **GREEDY)
    post(dense, "/pause_generation", mode="in_place")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(dense.generate, PROMPT, max_new_tokens=60, ignore_eos=True)
        stats, before = dense.wait_for(lambda stats: stats["waiting"]), budget(dense)
        message = set_budget(dense, before["floor_bytes"] - 1, 400)["error"]["message"]
        floor, weights, fixed, pages, page = map(
            int,
            re.search(r"floor of (\d+) = (\d+) for the w.* \+ (\d+) for.* \+ (\d+) KV pages x (\d+)", message).groups(),
        )
        assert (floor, pages) == (before["floor_bytes"], 10) and floor == weights + fixed + pages * page
        for too_much in (2**50, 2**62):
            assert "cannot be had" in set_budget(dense, too_much, 400)["error"]["message"]
        for wrong in (-1, "4GiB", 1.5, None):
            assert set_budget(dense, wrong, 400)["error"]["param"] == "budget_bytes"
        assert (dense.stats(), budget(dense)) == (stats, before)
        set_budget(dense, floor)
        post(dense, "/continue_generation")
        assert len(reply.result()["output_ids"]) == 60


def test_parts_are_released_apart_and_no_step_runs_until_all_are_back(dense):
    expected = dense.generate(PROMPT, **GREEDY)
    whole, weights = budget(dense)["resident_bytes"], tenants(dense)[dense.model]["weight_bytes"]
    post(dense, RELEASE, tags=["weights", "cuda_graph"])
    assert whole - budget(dense)["resident_bytes"] >= weights
    assert [dense.http.get(route).status_code for route in ("/health", "/ready")] == [200, 503]
    post(dense, RESUME, tags=["weights"])
    assert dense.http.get("/ready").status_code == 200
    kept = dense.generate(PROMPT, **GREEDY)
    assert cached(kept) == 96 and bits(kept) == bits(expected)
    post(dense, RELEASE, 400, tags=["weight"])

    post(dense, "/pause_generation", mode="retract")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(dense.generate, PROMPT, **GREEDY)
        dense.wait_for(lambda stats: stats["waiting"])
        post(dense, RELEASE)
        set_budget(dense, budget(dense)["floor_bytes"])
        post(dense, "/continue_generation")
        post(dense, RESUME, tags=["kv_cache"])
        assert dense.stats()["waiting"] == 1 and tenants(dense)[dense.model]["state"] == "released"
        post(dense, RESUME, tags=["weights"])
        assert bits(reply.result()) == bits(expected)


def test_open_requests_hold_off_a_release_and_end_before_an_update(dense):
    body = {"input_ids": [5], "sampling_params": {"max_new_tokens": 900, "ignore_eos": True, "n": 64}}
    events = dense.events("/generate", body)
    next(events)
    assert "1 requests are open" in post(dense, RELEASE, 400)["error"]["message"]
    assert not post(dense, UPDATE, 400, model_path="/nowhere", abort_all_requests=True)["success"]
    assert dense.stats()["running"]
    assert post(dense, UPDATE, model_path=dense.other, abort_all_requests=True)["num_paused_requests"] == 0
    assert list(events)[-1]["meta_info"]["finish_reason"]["type"] == "abort"


def test_an_operator_may_keep_the_cache_and_the_pause(dense):
    dense.generate(PROMPT, **GREEDY)
    post(dense, UPDATE, model_path=dense.other, flush_cache=False, keep_pause=True)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(dense.generate, PROMPT, **GREEDY)
        dense.wait_for(lambda stats: (stats["waiting_for"] or "").startswith("pause"))
        assert post(dense, UPDATE, model_path=dense.other, flush_cache=False)["num_paused_requests"] == 1
        post(dense, "/continue_generation")
        assert cached(reply.result()) == 96


def test_a_failed_update_keeps_the_old_weights_and_their_cache(dense, tmp_path):
    def spoilt(name, change):
        path = shutil.copytree(dense.other, tmp_path / name) / "model.safetensors"
        tensors = load_file(path)
        change(tensors)
        save_file(tensors, path)
        return path.parent

    cut = shutil.copytree(dense.other, tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:-100])
    last = "model.layers.1.mlp.down_proj.weight"
    failures = {
        tmp_path / "missing": "no folder",
        "/" + "x" * 3000: "no folder",
        cut: "cut short",
        spoilt("lacking", lambda tensors: tensors.pop(last)): "lacks 1",
        spoilt("nan", lambda tensors: tensors[last][-1].fill_(torch.nan)): "not finite",
        tiny_checkpoint(tmp_path / "deeper", **WIDE | {"num_hidden_layers": 3}): "its layers is 3, not 2",
    }
    expected = dense.generate(PROMPT, **GREEDY)
    for folder, cause in failures.items():
        reply = post(dense, UPDATE, 400, model_path=str(folder), weight_version="bad")
        assert not reply["success"] and cause in reply["message"], reply
    again = dense.generate(PROMPT, **GREEDY)
    assert (cached(again), again["meta_info"]["weight_version"]) == (96, "default") and bits(again) == bits(expected)


def test_an_idle_model_sleeps_and_a_request_wakes_it_unless_its_files_have_changed(launch, tmp_path):
    model = tiny_checkpoint(tmp_path / "model")
    tiers = "--hicache-storage-backend", "file", "--hicache-storage-dir", tmp_path / "kv", "--enable-hicache"
    flags = "--sleep-after-idle", 0.2, "--admin-api-key", "k", "--memory-budget", "8MiB", "--cpu-threads", 1
    server, admin = launch(*flags, *tiers, model=model), {"Authorization": "Bearer k"}

    def sleeps():
        return server.http.get("/health_generate").is_success and budget(server)["resident_bytes"] == 0

    expected = server.generate(PROMPT, **GREEDY)
    wait_until(sleeps)
    assert tenants(server)[server.model]["state"] == "asleep" and budget(server)["budget_bytes"] <= 8 * MIB
    with ThreadPoolExecutor() as pool:
        assert_same(list(pool.map(lambda _: server.generate(PROMPT, **GREEDY), range(4))), [expected] * 4)
    for route in ("/memory_budget", RELEASE, RESUME, UPDATE):
        post(server, route, 401)

    wait_until(sleeps)
    assert server.generate(PROMPT, **GREEDY)["meta_info"]["cached_tokens_details"]["storage"] == 96
    wait_until(sleeps)
    tiny_checkpoint(model, seed=1)
    assert "have changed" in post(server, "/generate", 503, input_ids=PROMPT)["error"]["message"]
    server.http.post(UPDATE, json={"model_path": str(model)}, headers=admin).raise_for_status()
    assert sleeps()
    new = server.generate(PROMPT, **GREEDY)
    assert cached(new) == 0 and bits(new) != bits(expected)
    assert "Traceback" not in server.log


def test_a_monitor_that_reads_the_budget_does_not_hide_a_frozen_scheduler(launch, tiny_model):
    server = launch("--watchdog-timeout", 2, "--cpu-threads", 1, model=tiny_model)
    server.scheduler().suspend()
    reply = server.http.get("/memory_budget")
    assert reply.status_code == 503 and "--watchdog-timeout" in reply.text
    assert server.process.wait(60) == 1
