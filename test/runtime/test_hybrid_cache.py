"""Models with recurrent layers, over HTTP: the cache really hits, and changes no bit."""

import pytest
from support.checkpoints import tiny_checkpoint
from support.same_bits import alone, assert_same, bits, make_load, together
from support.workers import random_tokens

LOAD = make_load()
GREEDY = {"max_new_tokens": 70, "ignore_eos": True}


@pytest.fixture(scope="module", params=["qwen3_5_moe", "granitemoehybrid"])
def model(request, tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("hybrid"), request.param)


@pytest.fixture(scope="module")
def roomy(launch_for_module, model):
    server = launch_for_module(
        "--max-total-tokens", "8k", "--max-mamba-cache-size", 64, "--cpu-threads", 1, model=model
    )
    yield server
    server.assert_balanced()
    server.stop()


@pytest.fixture(scope="module")
def tight(launch_for_module, model):
    flags = "--max-total-tokens", 704, "--max-mamba-cache-size", 4, "--chunked-prefill-size", 37, "--page-size", 8
    server = launch_for_module(*flags, "--cpu-threads", 1, model=model)
    yield server
    server.stop()


@pytest.fixture(scope="module")
def expected(roomy):
    return alone(roomy, LOAD)


def cached(reply):
    return reply["meta_info"]["cached_tokens"]


def test_in_a_crowd_and_then_from_the_cache(roomy, expected):
    assert_same(together(roomy, LOAD), expected)
    again = together(roomy, LOAD)
    assert list(map(cached, again)) == [(len(prompt) - 1) // 16 * 16 for prompt, _ in LOAD]
    assert_same(again, expected)


def test_a_follow_up_reuses_the_answer_and_the_third_request_a_system_prompt(roomy):
    system = random_tokens(100, seed=1)
    prompts = [system + random_tokens(40, seed=user) for user in (2, 3, 4)]
    replies = [roomy.generate(prompt, **GREEDY) for prompt in prompts]
    prompts.append(prompts[0] + replies[0]["output_ids"] + random_tokens(20, seed=5))
    replies.append(roomy.generate(prompts[-1], **GREEDY))
    assert list(map(cached, replies)) == [0, 0, 96, 208]
    assert_same(replies, alone(roomy, [(prompt, GREEDY) for prompt in prompts]))


def test_forty_clients_on_four_slots_with_other_chunks_and_retraction(tight, expected):
    replies = together(tight, (LOAD * 7)[:40])
    assert sum(reply["meta_info"]["num_retractions"] for reply in replies) > 0
    assert_same(replies, (expected * 7)[:40])
    tight.assert_balanced()
    assert tight.stats()["pools"]["state"]["capacity"] == 4


def test_a_one_token_prompt_inherits_nothing_from_its_slot(tight, expected):
    tight.generate(random_tokens(50), **GREEDY)
    prompt, params = LOAD[0]
    assert len(prompt) == 1 and bits(tight.generate(prompt, **params)) == bits(expected[0])


def test_a_model_without_attention_has_only_a_pool_of_states(launch, tmp_path):
    server = launch("--max-mamba-cache-size", 8, "--cpu-threads", 1, model=tiny_checkpoint(tmp_path, "mamba2"))
    cold, warm = (server.generate(random_tokens(100), **GREEDY) for _ in range(2))
    assert (cached(cold), cached(warm)) == (0, 96) and bits(cold) == bits(warm)
    server.assert_balanced()
    assert list(server.stats()["pools"]) == ["state"]
