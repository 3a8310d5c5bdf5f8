"""On the real model, over HTTP: tokens and logprobs are the same whatever else the server is doing."""

import pytest
from support.same_bits import alone, assert_same, make_load, together

LOAD = make_load(vocab_size=40_000)


@pytest.fixture(scope="module")
def expected(server):
    return alone(server, LOAD)


@pytest.fixture(scope="module")
def tight(launch_for_module):
    return launch_for_module("--max-total-tokens", 1024, "--chunked-prefill-size", 37, "--page-size", 8)


def test_in_a_crowd_and_then_from_the_cache(server, expected):
    assert server.http.get("/server_info").json()["deterministic"] is True
    server.http.post("/flush_cache").raise_for_status()
    assert_same(together(server, LOAD), expected)
    again = together(server, LOAD)
    assert [reply["meta_info"]["cached_tokens"] for reply in again] == [(len(p) - 1) // 16 * 16 for p, _ in LOAD]
    assert_same(again, expected)


def test_with_other_chunks_and_pages_and_after_retraction(tight, expected):
    replies = together(tight, LOAD * 2)
    assert sum(reply["meta_info"]["num_retractions"] for reply in replies) > 0
    assert_same(replies, expected * 2)
    tight.assert_balanced()


def test_an_answer_sent_back_as_a_prompt_continues_as_it_did(server, expected):
    """Prefill and decode compute the same KV."""
    prompt, params = LOAD[1]
    server.http.post("/flush_cache").raise_for_status()
    rest = server.generate(prompt + expected[1]["output_ids"][:100], **params | {"max_new_tokens": 10})
    assert rest["meta_info"]["output_token_logprobs"] == expected[1]["meta_info"]["output_token_logprobs"][100:]


def test_two_long_prompts_that_do_not_fit_together_both_finish(tight):
    replies = together(tight, [([mark] * 600, {"max_new_tokens": 4, "ignore_eos": True}) for mark in (100, 200)])
    assert [len(reply["output_ids"]) for reply in replies] == [4, 4]
    tight.assert_balanced()


def test_a_pool_smaller_than_the_context_refuses_only_what_could_never_fit(tight):
    assert len(tight.generate([300] * 1020, max_new_tokens=4, ignore_eos=True)["output_ids"]) == 4
    refused = tight.http.post("/generate", json={"input_ids": [300] * 1020, "sampling_params": {"max_new_tokens": 5}})
    assert refused.status_code == 400 and "1024" in refused.text and "KV pool" in refused.text
