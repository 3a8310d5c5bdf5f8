"""The load generator against a real server, whose own counts are the check on the generator's."""

import json
import re
from math import inf
from xml.etree import ElementTree

import pytest

EXACT = "--num-prompts 4 --random-input-len 24 --random-output-len 9 --random-range-ratio 1 --output-details"
SGLANG_KEYS = {
    *("tag", "backend", "dataset_name", "request_rate", "max_concurrency", "sharegpt_output_len", "server_info"),
    *("random_input_len", "random_output_len", "random_range_ratio", "duration", "completed", "concurrency"),
    *("total_input_tokens", "total_input_text_tokens", "total_input_vision_tokens", "total_output_tokens"),
    *("total_output_tokens_retokenized", "accept_length", "max_output_tokens_per_s", "max_concurrent_requests"),
    *(f"{kind}_throughput" for kind in ("request", "input", "output", "total")),
    *(
        f"{statistic}_{metric}_ms"
        for statistic in ("mean", "median", "std", "p90", "p95", "p99")
        for metric in ("e2e_latency", "ttft", "tpot", "itl")
    ),
}


def test_a_result_has_sglangs_keys_and_the_table_shows_them(bench, tiny_server):
    run = bench(tiny_server.url, "--num-prompts 4 --random-input-len 24 --random-output-len 9 --tag first")
    result = run.result
    assert run.status == 0 and set(result) == SGLANG_KEYS | {"failed", "skipped"}
    assert (result["tag"], result["backend"], result["request_rate"]) == ("first", "sglang", inf)
    assert result["server_info"]["model_path"] == tiny_server.model
    assert re.search(rf"Output token throughput \(tok/s\) +{result['output_throughput']:.2f}", run.out)


@pytest.mark.parametrize("backend", ["sglang", "sglang-oai", "vllm"])
@pytest.mark.parametrize("flags", ["", "--disable-stream", "--tokenize-prompt --return-logprob"])
def test_lengths_are_exact_on_every_route(bench, tiny_server, backend, flags):
    result = bench(tiny_server.url, f"{EXACT} --backend {backend} {flags}").result
    assert (result["input_lens"], result["output_lens"], result["errors"]) == ([24] * 4, [9] * 4, [""] * 4)
    assert result["output_throughput"] == pytest.approx(36 / result["duration"])


def test_every_route_gives_the_same_chat_the_same_text(bench, tiny_server):
    ways = ["sglang-oai-chat", "vllm-chat --disable-stream", "sglang --apply-chat-template"]
    ways += ["openai --apply-chat-template --tokenize-prompt"]
    chat, *others = (bench(tiny_server.url, f"{EXACT} --backend {way}").result for way in ways)
    assert chat["completed"] == 4 and min(chat["input_lens"]) > 24 and any(chat["generated_texts"])
    for other in others:
        assert (other["input_lens"], other["generated_texts"]) == (chat["input_lens"], chat["generated_texts"])


def test_shared_prefixes_are_found_in_the_cache_and_a_flush_empties_it(bench, tiny_server):
    flags = "--dataset-name generated-shared-prefix --gsp-num-groups 2 --gsp-prompts-per-group 3 --gsp-output-len 2"
    flags += " --gsp-system-prompt-len 64 --gsp-question-len 8 --max-concurrency 1 --cache-report --flush-cache"
    for _ in range(2):
        assert bench(tiny_server.url, flags).result["cache_report"]["total_cached_tokens"] == 4 * 64


def test_a_mooncake_trace_shares_what_its_hashes_share_and_skips_what_cannot_fit(bench, tiny_server, tmp_path):
    shapes = [(1024, [0, 1]), (1000, [0, 2]), (512 * 99, []), (1025, [0, 1, 3])]
    records = [{"timestamp": 0, "input_length": n, "output_length": 32, "hash_ids": ids} for n, ids in shapes]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = "--dataset-name mooncake --trace-length-scale 0.125 --max-concurrency 1 --flush-cache --cache-report"
    run = bench(tiny_server.url, f"{flags} --output-details --dataset-path", trace)
    assert (run.result["input_lens"], run.result["output_lens"]) == ([128, 125, 129], [4] * 3)
    assert run.result["cache_report"]["total_cached_tokens"] == 64 + 128
    assert run.result["skipped"] == 1 and "Skipping 1 request" in run.err


def test_a_refused_request_shows_the_servers_reason(bench, tiny_server):
    run = bench(tiny_server.url, f"{EXACT} --random-input-len 5000")
    assert (run.status, run.result["failed"]) == (1, 4) and re.search("4 failed: HTTP 400: .*context", run.out)


def test_a_sweep_runs_each_rate_on_a_cold_cache_and_plots_it(bench, tiny_server, tmp_path):
    run = bench(tiny_server.url, f"{EXACT} --seed 7 --sweep 50,200 inf --cache-report --goodput ttft:60000")
    assert [result["request_rate"] for result in run.results] == [50, 200, inf]
    assert [(r["cache_report"]["hit_rate"], r["slo_attainment"]) for r in run.results] == [(0, 1)] * 3
    assert "Good req/s" in run.out
    assert len(ElementTree.parse(tmp_path / "results.svg").find("{*}g").findall("{*}circle")) == 2 * 3
