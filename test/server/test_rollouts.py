"""What trainers ask of a reply, from a pipeline that speculates in a small pool."""

import base64
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.accuracy import transformers_logprobs
from support.checkpoints import tiny_checkpoint
from support.experts import assert_routed_as_in_transformers
from support.ranks import on_rank
from support.workers import random_tokens

PROMPT = random_tokens(12) * 5
OPENAI = {"prompt": PROMPT, "max_tokens": 5, "temperature": 0, "return_token_ids": True, "return_routed_experts": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("experts"), "deepseek_v3")


@pytest.fixture(scope="module")
def rollouts(launch_for_module, folder):
    flags = "--pp", 2, "--cpu-threads", 1, "--max-total-tokens", 320, "--chunked-prefill-size", 40
    flags += "--speculative-algorithm", "NGRAM", "--speculative-num-steps", 3
    return launch_for_module(*flags, "--enable-return-routed-experts", "--logprobs-after-temperature", model=folder)


def routed(server, folder, prompt, new_tokens, first=0, **fields):
    reply = on_rank(server, 0, prompt, new_tokens, return_routed_experts=True, routed_experts_start_len=first, **fields)
    assert_routed_as_in_transformers(folder, prompt + reply["output_ids"], reply["meta_info"]["routed_experts"], first)
    return reply["meta_info"]


def test_cached_tokens_have_their_experts_even_if_nobody_asked_then_and_their_pages_have_moved(rollouts, folder):
    on_rank(rollouts, 0, random_tokens(230, seed=1))
    assert "routed_experts" not in on_rank(rollouts, 0, PROMPT, 2)["meta_info"]
    budget = rollouts.http.get("/memory_budget").json()
    halfway = (budget["budget_bytes"] + budget["floor_bytes"]) // 2
    rollouts.http.post("/memory_budget", json={"budget_bytes": halfway}).raise_for_status()
    assert rollouts.stats()["pools"]["kv"]["capacity"] < 230
    assert routed(rollouts, folder, PROMPT, 20)["cached_tokens"] == 48
    rollouts.http.post("/memory_budget", json={"budget_bytes": budget["budget_bytes"]}).raise_for_status()


def test_proposals_and_retractions_leave_no_trace(rollouts, folder):
    prompts = [random_tokens(5, seed) * 4 for seed in range(4)]
    rollouts.http.post("/pause_generation", json={"mode": "in_place"}).raise_for_status()
    with ThreadPoolExecutor() as pool:
        metas = pool.map(lambda prompt: routed(rollouts, folder, prompt, 180, 7), prompts)
        rollouts.wait_for(lambda stats: stats["waiting"] == 4)
        rollouts.http.post("/continue_generation", json={}).raise_for_status()
        metas = list(metas)
    assert any(meta["num_retractions"] for meta in metas) and any(meta["spec_accept_rate"] < 1 for meta in metas)


@pytest.mark.parametrize(("new_tokens", "first"), [(0, 0), (1, 60), (3, 60)])
def test_the_last_token_has_none(rollouts, folder, new_tokens, first):
    routed(rollouts, folder, PROMPT, new_tokens, first)


def test_they_end_where_a_stop_string_ends_the_reply(rollouts, folder):
    params = {"temperature": 0, "max_new_tokens": 50, "regex": "abcdefghijklmnopqrstuvwxyz", "stop": "f"}
    meta = routed(rollouts, folder, PROMPT, 50, sampling_params=params)
    assert meta["finish_reason"] == {"type": "stop", "matched": "f"}


def test_openai_routes_have_them_in_sglext(rollouts, folder):
    reply = rollouts.http.post("/v1/completions", json=OPENAI).json()
    encoded = reply["sglext"]["routed_experts"]
    assert_routed_as_in_transformers(folder, PROMPT + reply["choices"][0]["token_ids"], encoded)
    assert list(rollouts.events("/v1/completions", OPENAI))[-1]["sglext"] == reply["sglext"]
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "return_routed_experts": True}
    reply = rollouts.http.post("/v1/chat/completions", json=chat).json()
    per_token = len(base64.b64decode(encoded)) // (len(PROMPT) + 4)
    assert len(base64.b64decode(reply["sglext"]["routed_experts"])) == per_token * (reply["usage"]["total_tokens"] - 1)


def test_what_cannot_be_given_is_refused(rollouts, tiny_server):
    refusal = tiny_server.http.post("/v1/completions", json=OPENAI)
    assert refusal.status_code == 400 and "--enable-return-routed-experts" in refusal.text
    refusal = rollouts.http.post("/v1/completions", json=OPENAI | {"routed_experts_start_len": 61})
    assert refusal.status_code == 400 and refusal.json()["error"]["param"] == "routed_experts_start_len"


@pytest.mark.parametrize(("temperature", "divisor"), [(0.8, 0.8), (0, 1)])
def test_output_logprobs_come_after_biases_and_temperature_and_before_top_k(rollouts, folder, temperature, divisor):
    params = {"temperature": temperature, "top_k": 3, "logit_bias": {"70": 2.0}, "max_new_tokens": 20}
    reply = on_rank(rollouts, 0, PROMPT, sampling_params=params | {"ignore_eos": True}, logprob_start_len=0)
    tokens, meta = PROMPT + reply["output_ids"], reply["meta_info"]
    expected = transformers_logprobs(folder, tokens).clone()
    expected[len(PROMPT) - 1 :, 70] += 2
    expected[len(PROMPT) - 1 :] = (expected[len(PROMPT) - 1 :] / divisor).log_softmax(-1)
    ours = torch.tensor([entry[0] for entry in meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]])
    torch.testing.assert_close(ours, expected[range(len(ours)), tokens[1:]], atol=1e-3, rtol=0)
