from collections import Counter

from prometheus_client.parser import text_string_to_metric_families


def scrape(server):
    totals = Counter()
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        for sample in family.samples:
            totals[sample.labels.get("account", sample.name)] += sample.value
    return totals


def test_counters_count_what_was_done(tiny_server):
    tiny_server.http.post("/flush_cache").raise_for_status()
    before = scrape(tiny_server)
    for _ in range(2):
        tiny_server.generate([9] * 40, max_new_tokens=5, ignore_eos=True)
    stream = tiny_server.events(
        "/generate", {"input_ids": [8], "sampling_params": {"max_new_tokens": 4000, "ignore_eos": True}}
    )
    done = scrape(tiny_server) - before
    expected = {
        "sglang:num_requests_total": 2,
        "sglang:prompt_tokens_total": 80,
        "sglang:cached_tokens_total": 32,
        "sglang:generation_tokens_total": 10,
        "sglang:time_to_first_token_seconds_count": 2,
        "sglang:inter_token_latency_seconds_count": 8,
        "sglang:e2e_request_latency_seconds_count": 2,
        "ledgerserve:computed_tokens_total": 40 + 8 + 2 * 4,
        "ledgerserve:steps_total": 10,
        "sglang:num_aborted_requests_total": 0,
    }
    assert {name: done[name] for name in expected} == expected
    next(stream), stream.close()
    tiny_server.assert_balanced()
    assert (scrape(tiny_server) - before)["sglang:num_aborted_requests_total"] == 1


def test_gauges_agree_with_the_ledger(tiny_server):
    stream = tiny_server.events(
        "/generate", {"input_ids": [8] * 2000, "sampling_params": {"max_new_tokens": 2000, "ignore_eos": True}}
    )
    next(stream)
    tiny_server.http.post("/pause_generation", json={"mode": "in_place"}).raise_for_status()
    now, kv = scrape(tiny_server), tiny_server.stats()["pools"]["kv"]
    stream.close()
    tiny_server.http.post("/continue_generation", json={}).raise_for_status()
    assert {account: now[account] for account in kv} == kv and kv["held"] >= 2000
    assert (now["sglang:num_running_reqs"], now["ledgerserve:paused"]) == (1, 1)
    assert now["sglang:token_usage"] == round(kv["held"] / kv["capacity"], 2)
    assert now["sglang:num_pages"] * now["sglang:page_size"] == kv["capacity"]


def test_clients_cannot_invent_labels(tiny_server):
    tiny_server.http.get("/made-up-path")
    assert "made-up-path" not in tiny_server.http.get("/metrics").text
