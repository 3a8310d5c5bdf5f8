"""Models whose windowed layers give their pages back: the same bits as without, wherever the prefix came from."""

from pathlib import Path

import pytest
from support.local import DECODE, PREFILL, hand_over
from support.workers import random_tokens

PROMPT = random_tokens(300)
TIGHT = {"max_total_tokens": 512, "swa_full_tokens_ratio": 0.3}  # The window pool holds half of the prompt.
WHOLE = {"max_total_tokens": 512, "disable_hybrid_swa_memory": True}
CASES = {
    "sliding and full": ("gemma3_text", {}, {}),
    "layers that reuse KV": ("gemma4_text", {}, {}),
    "chunked and full": ("llama4_text", {}, {}),
    "a rank with each KV head twice": ("gemma3_text", {}, {"tp_shards": 4}),
    "all sliding, with a draft": ("mistral", {"sliding_window": 40}, {"speculative_algorithm": "STANDALONE"}),
}


@pytest.fixture(params=CASES.values(), ids=CASES)
def start(request, local, checkpoint):
    model, config, settings = request.param
    if "speculative_algorithm" in settings:
        settings = settings | {"speculative_draft_model_path": str(checkpoint("llama")), "speculative_num_steps": 3}
    return lambda **more: local(checkpoint(model, **config), **settings | more)


def test_from_the_device_the_host_and_the_disk(start, disk):
    expected = start(**WHOLE).generate(PROMPT, 60).bits
    server, restarted = (
        start(**TIGHT, enable_hierarchical_cache=True, hicache_ratio=8.0, **disk),
        start(**TIGHT, **disk),
    )
    cold, warm = server.generate(PROMPT, 60), server.generate(PROMPT, 60)
    for seed in 1, 2:
        server.generate(random_tokens(250, seed), 2)
    replies = [cold, warm, server.generate(PROMPT, 60), restarted.generate(PROMPT, 60)]
    assert [reply.bits for reply in replies] == [expected] * 4
    sources = [(r.started.cached_tokens, r.started.from_host, r.started.from_storage) for r in replies]
    assert sources == [(0, 0, 0), (288, 0, 0), (288, 288, 0), (288, 0, 288)]
    assert server.report.stats.pools["window"].capacity == 160
    assert restarted.generate(PROMPT + expected[0] + [5] * 9).started.cached_tokens == 352


def test_through_a_prefill_and_a_decode_server(start):
    alone, prefill = start(**WHOLE), start(**TIGHT, **PREFILL)
    decode = start(**TIGHT, **DECODE, disaggregation_decode_enable_radix_cache=True)
    for prompt in PROMPT[:17], PROMPT[:280], PROMPT:  # Of the last one's window, decode has a part already.
        assert hand_over(prefill, decode, prompt, 40)[1].bits == alone.generate(prompt, 40).bits
        decode.assert_balanced()
    assert decode.pages_moved("receive") == 18


def test_both_sides_of_a_pair_must_free_their_windows_or_neither(local):
    prefill, decode = local("gemma3_text", **WHOLE, **PREFILL), local("gemma3_text", **TIGHT, **DECODE)
    assert "(--disable-hybrid-swa-memory) is kept on prefill" in hand_over(prefill, decode, PROMPT)[1].error


def test_servers_with_and_without_the_window_pool_share_a_folder(local, disk):
    def serve(prompt, settings):
        reply = local("gemma3_text", **settings, **disk).generate(prompt)
        return reply.started.from_storage, reply.bits

    _, bits = serve(PROMPT[:200], WHOLE)
    assert serve(PROMPT[:200], TIGHT) == (192, bits)
    assert serve(PROMPT[:100], TIGHT)[0] == 96  # A fetch may stop anywhere in whole pages.
    other = random_tokens(100, seed=1)
    _, bits = serve(other, {"max_total_tokens": 512})  # With room to spare, it stores every page whole.
    assert serve(other, WHOLE) == (96, bits)


def test_a_damaged_window_page_means_an_earlier_hit(local, disk):
    expected = local("gemma3_text", **disk).generate(PROMPT[:200], 1).bits
    deepest_last = sorted(Path(disk["hicache_storage_dir"]).glob("*/*.kv"), key=lambda path: -path.stat().st_mtime_ns)
    deepest_last[-2].write_bytes(deepest_last[-2].read_bytes()[:-1] + b"\xff")
    reply = local("gemma3_text", **disk).generate(PROMPT[:200], 1)
    assert (reply.started.from_storage, reply.bits) == (160, expected)


def test_stages_that_each_lack_a_group_resize_sleep_and_agree_on_the_disk(launch, local, checkpoint, disk):
    flags = "--pp", 2, "--cpu-threads", 1, "--chunked-prefill-size", 48, "--memory-budget", "1MiB"
    tiers = "--hicache-storage-backend", "file", "--hicache-storage-dir", disk["hicache_storage_dir"]
    server, expected = launch(*flags, *tiers, model=checkpoint("gemma3_text")), local("gemma3_text", **WHOLE)
    expected = expected.generate(PROMPT).bits

    def cached_tokens():
        reply = server.generate(PROMPT, temperature=1.0, sampling_seed=0, max_new_tokens=12, ignore_eos=True)
        assert (reply["output_ids"], [one[0] for one in reply["meta_info"]["output_token_logprobs"]]) == expected
        server.assert_balanced()
        return reply["meta_info"]["cached_tokens"]

    assert list(before := server.stats()["pools"]) == ["kv", "window"] and cached_tokens() == 0
    assert server.http.post("/memory_budget", json={"budget_bytes": 700_000}).status_code == 200
    assert all(pool["capacity"] < before[name]["capacity"] for name, pool in server.stats()["pools"].items())
    assert cached_tokens() == 288
    for route in "/release_memory_occupation", "/resume_memory_occupation":
        assert server.http.post(route, json={}).status_code == 200
    assert server.stats()["pools"]["window"]["cached"] == 0 and cached_tokens() == 288


def test_memory_that_moves_between_the_pools_changes_no_bit(local):
    settings = {"max_total_tokens": None, "memory_budget": 4 << 20}
    server, alone = local("gemma3_text", **settings), local("gemma3_text", max_total_tokens=2048)
    first = server.report.stats.pools["window"].capacity
    prompts = [random_tokens(30, seed) for seed in range(first // 30)]
    replies = [server.submit(prompt, 30) for prompt in prompts]
    assert [reply.bits for reply in replies[::7]] == [alone.generate(prompt, 30).bits for prompt in prompts[::7]]
    server.assert_balanced()
    assert server.report.stats.pools["window"].capacity > first
