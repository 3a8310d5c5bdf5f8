"""Several models under one budget, over HTTP."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.browser import open_browser
from support.checkpoints import tiny_checkpoint
from support.elastic import GREEDY, MIB, budget, cached, post, ranks_rss, set_budget, tenants
from support.same_bits import bits
from support.server import MODEL, wait_until
from support.workers import random_tokens

PROMPT = random_tokens(100, seed=1)
BUDGET = 24 * MIB


def serve(launch, models, *flags):
    command = sys.executable, "-m", "ledgerserve", "serve", *map(str, models)
    return launch(*flags, "--cpu-threads", 1, model=models[0], command=command)


def ask(server, model, prompt=PROMPT, **params):
    sampling = GREEDY | {"temperature": 0} | params
    return post(server, "/generate", model=model, input_ids=prompt, sampling_params=sampling, return_logprob=True)


def states(server):
    return [row["state"] for row in tenants(server).values()]


@pytest.fixture(scope="module")
def started(launch_for_module, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenants")
    wide = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 128, "intermediate_size": 4500}
    dense = tiny_checkpoint(folder / "dense", **wide)
    hybrid = tiny_checkpoint(folder / "<b>hybrid", "qwen3_5", intermediate_size=2600)
    flags = "--memory-budget", BUDGET, "--tenant-dwell", 0.2, "--max-queued-requests", 8
    server = serve(launch_for_module, [dense, hybrid], *flags)
    server.names, server.first_states = [str(dense), str(hybrid)], states(server)
    server.expected = {name: bits(ask(server, name)) for name in server.names}
    weights = [row["weight_bytes"] for row in tenants(server).values()]
    server.too_small = max(weights) + 2 * MIB
    assert server.too_small < sum(weights)
    return server


@pytest.fixture
def pair(started):
    yield started
    post(started, "/resume_memory_occupation")
    post(started, "/continue_generation")
    started.assert_balanced()
    set_budget(started, BUDGET)
    assert "Traceback" not in started.log


def test_a_request_names_its_model(pair):
    assert pair.first_states == ["warm", "warm"] and len(set(map(str, pair.expected.values()))) == 2
    assert [card["id"] for card in pair.http.get("/v1/models").json()["data"]] == pair.names
    assert pair.http.get(f"/v1/models/{pair.names[1]}").json()["id"] == pair.names[1]
    assert pair.http.get("/model_info", params={"model": pair.names[1]}).json()["model_type"].startswith("qwen3_5")
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    assert post(pair, "/v1/chat/completions", model=pair.names[1], **chat)["model"] == pair.names[1]
    command = [sys.executable, "-m", "ledgerserve", "chat", "--url", pair.url, "--served-model-name", pair.names[0]]
    talk = subprocess.run([*command, "--max-tokens", "2"], input="Hi\n", capture_output=True, text=True)
    assert talk.returncode == 0, talk.stderr
    assert post(pair, "/v1/chat/completions", 404, model="other", **chat)["error"]["code"] == "model_not_found"
    assert post(pair, "/v1/messages", 404, model="other", **chat)["error"]["type"] == "not_found_error"
    assert pair.names[1] in post(pair, "/v1/chat/completions", 400, **chat)["error"]["message"]
    assert post(pair, "/v1/chat/completions", 400, model=7, **chat)["error"]["param"] == "model"

    families = list(text_string_to_metric_families(pair.http.get("/metrics").text))
    (output,) = (family for family in families if family.name == "sglang:generation_tokens")
    assert {sample.labels["model_name"] for sample in output.samples if sample.value} == set(pair.names)
    assert all(stats["pools"]["kv"]["cached"] for stats in pair.ledger())
    pair.http.post("/flush_cache").raise_for_status()
    assert [stats["pools"]["kv"]["cached"] for stats in pair.ledger()] == [0, 0]


def test_a_hot_model_takes_a_cold_ones_cache_and_leaves_its_weights(pair):
    dense, hybrid = pair.names
    ask(pair, hybrid, max_new_tokens=2000)
    before, seeds = tenants(pair), iter(range(10_000))

    def has_most():
        ask(pair, dense, random_tokens(200, seed=next(seeds)), max_new_tokens=1)
        return tenants(pair)[hybrid]["budget_bytes"] < before[hybrid]["weight_bytes"] + MIB

    assert before[hybrid]["budget_bytes"] > before[hybrid]["weight_bytes"] + MIB
    wait_until(has_most)
    assert states(pair) == ["warm", "warm"] and budget(pair)["resident_bytes"] <= BUDGET
    assert bits(ask(pair, hybrid)) == pair.expected[hybrid]


def test_one_that_has_given_its_cache_serves_while_the_other_wakes(pair):
    dense, hybrid = pair.names
    post(pair, "/release_memory_occupation", model=hybrid)
    post(pair, "/resume_memory_occupation")
    seeds, spare = iter(range(10_000)), BUDGET - tenants(pair)[hybrid]["weight_bytes"]

    def leaves_no_room():
        ask(pair, dense, random_tokens(400, seed=next(seeds)), max_new_tokens=1)
        return tenants(pair)[dense]["budget_bytes"] > spare

    wait_until(leaves_no_room)
    slow = max(pair.scheduler().parent().children(), key=lambda child: child.create_time())
    slow.suspend()
    with ThreadPoolExecutor() as pool:
        try:
            reply = pool.submit(ask, pair, hybrid)
            wait_until(lambda: states(pair) == ["warm", "waking"])
            assert bits(pool.submit(ask, pair, dense).result(60)) == pair.expected[dense]
        finally:
            slow.resume()
        assert bits(reply.result()) == pair.expected[hybrid]


def test_neither_starves_under_a_budget_too_small_for_both(pair):
    assert "floor" in set_budget(pair, 4 * MIB, 400)["error"]["message"]
    assert "--memory-budget" in set_budget(pair, BUDGET + 1, 400)["error"]["message"]
    lowered = set_budget(pair, pair.too_small)
    assert lowered["resident_bytes"] <= lowered["budget_bytes"] == pair.too_small
    served, enough = dict.fromkeys(pair.names, 0), threading.Event()

    def client(name):
        while not enough.is_set():
            reply = ask(pair, name)
            assert bits(reply) == pair.expected[name]
            served[name] += not cached(reply)  # It was woken for this one.

    def took_turns():
        rows = tenants(pair).values()
        assert (
            sum(row["budget_bytes"] for row in rows) <= pair.too_small
            and [row["state"] for row in rows] != ["warm"] * 2
        )
        assert (budget(pair)["resident_bytes"] or 0) <= pair.too_small
        return min(served.values()) >= 4 or any(one.done() for one in clients)

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(client, name) for name in pair.names * 2]
        try:
            wait_until(took_turns, timeout_s=120)
        finally:
            enough.set()
        for one in clients:
            one.result()


def test_requests_that_wait_for_memory_are_bounded_and_can_be_aborted(pair):
    dense, hybrid = pair.names
    set_budget(pair, pair.too_small)
    ask(pair, dense)
    post(pair, "/pause_generation", mode="in_place", model=dense)
    with ThreadPoolExecutor() as pool:
        holder = pool.submit(ask, pair, dense)
        pair.wait_for(lambda stats: stats["waiting"])
        waiter = pool.submit(post, pair, "/generate", model=hybrid, input_ids=[5], rid="waiter")
        wait_until(lambda: states(pair) == ["draining", "asleep"])
        post(pair, "/generate", 503, model=hybrid, input_ids=[5], sampling_params={"n": 8})
        pair.http.post("/abort_request", json={"rid": "waiter"}).raise_for_status()
        assert waiter.result()["meta_info"]["finish_reason"]["type"] == "abort"
        wait_until(lambda: states(pair) == ["warm", "asleep"])
        post(pair, "/continue_generation")
        assert bits(holder.result()) == pair.expected[dense]


def test_a_tenant_that_does_not_report_is_stranded_and_its_memory_goes_to_no_one(pair):
    dense, hybrid = pair.names
    set_budget(pair, pair.too_small)
    ask(pair, dense)
    frozen = min((child for child in pair.scheduler().parent().children()), key=lambda child: child.create_time())
    frozen.suspend()
    with ThreadPoolExecutor() as pool:
        try:
            reply = pool.submit(ask, pair, hybrid)
            wait_until(lambda: states(pair) == ["stranded", "asleep"])
            assert budget(pair)["resident_bytes"] is None and not reply.done()
            assert tenants(pair)[dense]["budget_bytes"] > tenants(pair)[dense]["weight_bytes"]
        finally:
            frozen.resume()
        assert bits(reply.result()) == pair.expected[hybrid]
    assert states(pair) == ["asleep", "warm"]


def test_an_operator_releases_one_and_the_page_shows_it(pair):
    dense, hybrid = pair.names
    ask(pair, dense)
    post(pair, "/release_memory_occupation", 400, tags=["weights"])
    post(pair, "/release_memory_occupation", 404, model="other")
    post(pair, "/release_memory_occupation", model=hybrid)
    post(pair, "/generate", 503, model=hybrid, input_ids=PROMPT)
    if (browser := open_browser()) is None:
        pytest.skip("needs chromium and chromedriver on PATH")

    def rows():
        return browser.execute_script("return [...rows.rows].map((row) => [...row.cells].map((c) => c.textContent))")

    with browser:
        browser.get(pair.url)
        assert [row[:2] for row in wait_until(rows)] == [[dense, "warm"], [hybrid, "released"]]
        post(pair, "/resume_memory_occupation", model=hybrid)
        wait_until(lambda: rows()[1][1] == "warm")
        browser.find_elements("tag name", "option")[1].click()
        browser.find_element("id", "prompt").send_keys("Hello, which model are you?\n")
        wait_until(lambda: "tokens in" in browser.find_element("id", "outcome").text)
    assert pair.ledger()[1]["pools"]["kv"]["cached"] > 0


def test_two_real_models_serve_alternating_bursts_within_a_budget_too_small_for_both(launch):
    larger, limit = "HuggingFaceTB/SmolLM2-360M-Instruct", 800 * MIB
    server = serve(launch, [MODEL, larger], "--memory-budget", limit, "--tenant-dwell", 0.1)
    assert sum(row["weight_bytes"] for row in tenants(server).values()) > limit
    assert states(server) == ["warm", "asleep"]
    base, peak, texts = ranks_rss(server) - budget(server)["resident_bytes"], 0, {MODEL: set(), larger: set()}

    def complete(model):
        body = {"model": model, "prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}
        texts[model].add(post(server, "/v1/completions", **body)["choices"][0]["text"])

    def has_ended():
        nonlocal peak
        peak = max(peak, min(ranks_rss(server), ranks_rss(server)) - base)  # One reading could straddle a swap.
        return all(reply.done() for reply in burst)

    with ThreadPoolExecutor() as pool:
        for model in (MODEL, larger, MODEL, larger):
            burst = [pool.submit(complete, model) for _ in range(3)]
            wait_until(has_ended, timeout_s=240)
            assert [reply.result() for reply in burst] and budget(server)["resident_bytes"] <= limit
    assert all(len(said) == 1 and "Paris" in min(said) for said in texts.values()), texts
    assert 600 * MIB < peak <= limit
