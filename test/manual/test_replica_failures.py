"""A replica dies in mid-stream on each kind of server, and comes back. Every restart imports torch: too slow for CI."""

import base64
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ranks
from support.browser import open_browser
from support.checkpoints import tiny_checkpoint
from support.elastic import post, tenants
from support.images import data_url, picture, seeing_checkpoint
from support.pooling import tiny_encoder
from support.ranks import on_rank
from support.replicas import Faults, content, in_one_batch, kill, metric, states, wait_for_restarts
from support.same_bits import bits, make_load
from support.server import wait_until

PAIR = "--dp", 2, "--cpu-threads", 1, "--chunked-prefill-size", 32
LOAD = [
    ("/generate", {"input_ids": prompt, "sampling_params": {"temperature": 0} | params, "return_logprob": True})
    for prompt, params in make_load()
]
TIERS = "--enable-hierarchical-cache", "--hicache-ratio", 4, "--max-total-tokens", 512
KINDS = {
    "tp and pp": ("llama", {}, ("--tp", 2, "--pp", 2), {}),
    "hybrid with mtp": ("qwen3_5_text", {"mtp": "random"}, ("--speculative-algorithm", "NEXTN"), {}),
    "tiers": ("llama", {}, (*TIERS, "--hicache-storage-backend", "file"), {}),
    "experts": ("qwen3_moe", {}, ("--enable-return-routed-experts",), {"return_routed_experts": True}),
}


@pytest.fixture
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


def assert_undisturbed(server, faults, load, after_steps, fault=signal.SIGKILL):
    """Once while a replica dies, and once on each replica afterwards."""
    faults.strike(fault, after_steps)
    replies = list(map(content, in_one_batch(server, load)))
    assert metric(server, "ledgerserve:moved_requests_total") > 0
    wait_for_restarts(server, 1)
    for rank in (0, 1):
        pinned = [(route, body | {"routed_dp_rank": rank}) for route, body in load]
        assert list(map(content, in_one_batch(server, pinned))) == replies
    server.assert_balanced()
    assert "Traceback" not in server.log


def send_tensors(server, folder):
    tensors = base64.b64encode((folder / "model.safetensors").read_bytes()).decode()
    post(server, "/update_weights_from_tensor", serialized_named_tensors=[tensors], load_format="safetensors")


@pytest.mark.parametrize("kind", KINDS)
def test_text(launch, faults, tmp_path, kind):
    architecture, options, flags, fields = KINDS[kind]
    flags += ("--hicache-storage-dir", tmp_path / "kv") * (kind == "tiers")
    server = launch(*PAIR, *flags, model=tiny_checkpoint(tmp_path / "model", architecture, **options), env=faults.env)
    assert_undisturbed(server, faults, [(route, body | fields) for route, body in LOAD], 30)


def test_a_replica_that_stays_frozen(launch, faults, tiny_model):
    server = launch(*PAIR, "--watchdog-timeout", 8, model=tiny_model, env=faults.env)
    assert_undisturbed(server, faults, LOAD, 30, signal.SIGSTOP)


def test_images(launch, faults, tmp_path):
    def chat(seed):
        parts = [{"type": "image_url", "image_url": {"url": data_url(picture(seed=seed))}}]
        sampling = {"max_tokens": 60, "seed": 1, "logprobs": True, "ignore_eos": True}
        return "/v1/chat/completions", {"messages": [{"role": "user", "content": parts}], **sampling}

    server = launch(*PAIR, model=seeing_checkpoint(tmp_path, "qwen2_5_vl"), env=faults.env)
    assert_undisturbed(server, faults, list(map(chat, range(4))), 30)


def test_embeddings(launch, faults, tmp_path, tiny_model):
    load = [("/v1/embeddings", {"input": [[5 + first + at] * 30 for at in range(20)]}) for first in (0, 50)]
    tiny_encoder(tmp_path)
    assert_undisturbed(launch(*PAIR, "--tokenizer-path", tiny_model, model=tmp_path, env=faults.env), faults, load, 3)


def test_requests_without_a_seed_keep_the_one_that_the_server_drew(launch, faults, tiny_model):
    load = [("/v1/completions", {"prompt": [5], "max_tokens": 80, "n": 2, "logprobs": 1, "ignore_eos": True})] * 3
    calm = launch("--random-seed", 5, model=tiny_model)
    struck = launch(*PAIR, "--random-seed", 5, model=tiny_model, env=faults.env)
    faults.strike(signal.SIGSEGV, 30)
    replies = list(map(content, in_one_batch(struck, load)))
    assert replies == list(map(content, in_one_batch(calm, load))) and replies[0] != replies[1]
    assert metric(struck, "ledgerserve:moved_requests_total") > 0


def test_both_sides_of_a_pair(launch, faults, tiny_model):
    def ask(room):
        route, body = LOAD[1]
        body = body | {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": room}
        with ThreadPoolExecutor() as pool:
            first, whole = pool.map(lambda side: side.http.post(route, json=body), (prefill, decode))
        assert first.status_code == 200, first.text
        return content(whole)

    side = "--disaggregation-mode", "prefill", "--disaggregation-bootstrap-port", 0
    prefill = launch(*PAIR, *side, model=tiny_model)
    decode = launch(*PAIR, "--disaggregation-mode", "decode", model=tiny_model, env=faults.env)
    port = prefill.http.get("/server_info").json()["disaggregation_bootstrap_port"]
    expected = ask(1)
    faults.strike(signal.SIGKILL, 30)
    assert ask(2) == expected and metric(decode, "ledgerserve:moved_requests_total") == 1
    kill(prefill, 1)
    refused = prefill.http.post("/generate", json=LOAD[1][1] | {"bootstrap_host": "127.0.0.1", "bootstrap_room": 3})
    assert refused.status_code == 503 and "DP rank 1 is restarting" in refused.text
    for server in prefill, decode:
        wait_for_restarts(server, 1)
    assert [ask(room) for room in (5, 6, 7, 9)] == [expected] * 4


def test_one_of_several_models_returns_asleep_and_within_its_share(launch, tmp_path):
    names = [str(tiny_checkpoint(tmp_path / str(seed), seed=seed, intermediate_size=9000)) for seed in (0, 1)]
    command = sys.executable, "-m", "ledgerserve", "serve", *names
    server = launch(*PAIR, "--memory-budget", "24MiB", "--tenant-dwell", 0.2, model=names[0], command=command)
    expected = {name: bits(on_rank(server, 1, [7, 8], 9, model=name)) for name in names}
    assert tenants(server)[names[0]]["state"] == "asleep"
    for process in ranks.processes_of(server):
        if process.cmdline()[-1] == "1" and "ledgerserve.runtime.rank_main" in process.cmdline():
            process.kill()
    wait_until(lambda: server.log.count("serves again") == 2, 240)
    assert metric(server, "ledgerserve:paused") == 2
    assert {name: bits(on_rank(server, 1, [7, 8], 9, model=name)) for name in names} == expected


def test_weights_whose_files_are_gone_or_changed_and_weights_that_die_with_the_last_replica(launch, tmp_path):
    first, second = (tiny_checkpoint(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    server = launch(*PAIR, "--enable-weights-cpu-backup", model=first)
    expected = bits(on_rank(server, 0, [7, 8], 9))
    shutil.copy(tiny_checkpoint(tmp_path / "other", seed=2) / "model.safetensors", tmp_path / "0" / "next")
    (first / "next").replace(first / "model.safetensors")
    kill(server, 1)
    assert bits(on_rank(server, 1, [7, 8], 9)) == expected

    post(server, "/update_weights_from_disk", model_path=str(shutil.copytree(second, tmp_path / "passing")))
    shutil.rmtree(tmp_path / "passing")
    expected = bits(on_rank(server, 0, [7, 8], 9))
    post(server, "/release_memory_occupation")
    kill(server, 0)
    wait_until(lambda: "It gets a copy when the model wakes" in server.http.get("/health").text, 240)
    post(server, "/resume_memory_occupation")
    assert bits(on_rank(server, 0, [7, 8], 9)) == expected

    for process in server.rank(0), server.rank(1):
        process.kill()
    wait_for_restarts(server, 4)
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(on_rank, server, rank, [7, 8], 9) for rank in (0, 1)]
        wait_until(lambda: next(iter(tenants(server).values()))["waiting"] == 2)
        assert server.http.get("/ready").status_code == 503
        send_tensors(server, second)
        assert [bits(reply.result()) for reply in replies] == [expected] * 2


def test_a_replica_that_cannot_start_is_given_up_and_a_wait_for_it_has_a_deadline(launch, tmp_path):
    folder = tiny_checkpoint(tmp_path / "model")
    server = launch(*PAIR, "--replica-wait-timeout", 1, model=folder)
    (folder / "model.safetensors").unlink()
    kill(server, 1)
    late = server.http.post("/generate", json={"input_ids": [5], "routed_dp_rank": 1})
    assert late.status_code == 503 and "--replica-wait-timeout (1 s)" in late.text
    wait_until(lambda: states(server) == ["serving", "failed"], 240)
    assert "failed to start 3 times in a row" in server.http.get("/health").text
    assert on_rank(server, None, [5])["meta_info"]["dp_rank"] == 0


def test_an_endless_pause_is_no_replicas_fault_and_ends_the_server(launch, tiny_model):
    server = launch(*PAIR, "--watchdog-timeout", 4, "--pause-timeout", 1, model=tiny_model)
    post(server, "/pause_generation", mode="in_place")
    reply = server.http.post("/generate", json={"input_ids": [5]})
    assert reply.status_code >= 500 and "--pause-timeout" in reply.text
    assert server.process.wait(60) == 1 and "is lost" not in server.log


def test_the_status_page_says_that_all_are_restarting(launch, tiny_model):
    if (browser := open_browser()) is None:
        pytest.skip("Chromium is not installed")
    server = launch(*PAIR, model=tiny_model)
    with browser:
        browser.get(server.url)
        for process in server.rank(0), server.rank(1):
            process.kill()
        health = browser.find_element("id", "health")
        wait_until(lambda: "DP rank 0 is restarting" in health.text and "DP rank 1 is restarting" in health.text)
        wait_until(lambda: health.text == "healthy", 240)
