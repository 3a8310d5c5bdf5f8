"""A prefix brings its routed experts along, wherever it comes from."""

from support.local import DECODE, PREFILL, hand_over
from support.workers import random_tokens

MODEL, KEEPING = "qwen3_moe", {"enable_return_routed_experts": True}
PROMPT = random_tokens(100)


def test_from_the_host_and_from_the_disk(local, disk):
    tiers = {"enable_hierarchical_cache": True, "hicache_ratio": 8, "max_total_tokens": 160} | disk
    local(MODEL, **tiers).generate(PROMPT)  # Its entries have no experts, so they must miss.
    server = local(MODEL, **KEEPING, **tiers)
    computed = server.generate(PROMPT, experts_from=0)
    server.generate(random_tokens(140, seed=1))
    loaded = server.generate(PROMPT, experts_from=0)
    fetched = local(MODEL, **KEEPING, **disk).generate(PROMPT, experts_from=0)
    assert computed.started.cached_tokens == 0 and loaded.started.from_host and fetched.started.from_storage
    assert len(computed.experts) == 111 and computed.experts == loaded.experts == fetched.experts


def test_from_a_prefill_server_which_must_keep_them_too(local):
    expected = local(MODEL, **KEEPING).generate(PROMPT, experts_from=0)
    decode = local(MODEL, **KEEPING, **DECODE)
    _, reply = hand_over(local(MODEL, **KEEPING, **PREFILL), decode, PROMPT, experts_from=0)
    assert reply.bits == expected.bits and reply.experts == expected.experts and decode.pages_moved("receive") == 6
    _, reply = hand_over(local(MODEL, **PREFILL), decode, PROMPT)
    assert "--enable-return-routed-experts is" in reply.error
