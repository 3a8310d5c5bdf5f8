"""KV made with other weights is never a hit, in any tier, and never crosses to the other side."""

import pytest
from support.local import DECODE, PREFILL, hand_over, new_kv_transfer
from support.server import wait_until
from support.workers import random_tokens

from ledgerserve.protocol.maintenance import PARTS, CheckWeights, LoadWeights, Release, Restore, RevertWeights
from ledgerserve.protocol.messages import Pause

PROMPT = random_tokens(100)


@pytest.fixture
def newer(checkpoint):
    return checkpoint("llama", 1)


def test_new_weights_get_new_entries_and_old_ones_their_old(local, disk, checkpoint, newer):
    server = local(enable_hierarchical_cache=True, **disk)
    old, new = server.generate(PROMPT).bits, local(newer).generate(PROMPT).bits
    server.maintain(LoadWeights(str(newer)))
    replies = [server.generate(PROMPT), local(newer, **disk).generate(PROMPT)]
    server.maintain(LoadWeights(str(checkpoint())))
    replies.append(server.generate(PROMPT))
    assert [(r.bits, r.started.cached_tokens) for r in replies] == [(new, 0), (new, 96), (old, 96)] and old != new


def test_a_cache_that_is_kept_across_an_update_is_not_shared(local, disk, newer):
    server = local(**disk)
    server.generate(PROMPT)
    server.maintain(LoadWeights(str(newer), cache_kept=True), discard=False)
    assert server.generate(PROMPT).started.cached_tokens == 96
    assert local(newer, **disk).generate(PROMPT).started.cached_tokens == 0


def test_a_return_to_dummy_weights_is_not_taken_for_the_folders_own(local, disk, newer):
    server = local(load_format="dummy", **disk)
    for job in (CheckWeights(str(newer)), LoadWeights(str(newer)), RevertWeights()):
        server.maintain(job)
    server.generate(PROMPT)
    assert local(**disk).generate(PROMPT).started.cached_tokens == 0
    assert local(load_format="dummy", **disk).generate(PROMPT).started.cached_tokens == 96


def test_after_a_sleep_only_the_disk_has_the_prefix(local, disk):
    server = local("qwen3_5_text", enable_hierarchical_cache=True, **disk)
    expected = server.generate(PROMPT).bits
    server.maintain(Release(PARTS))
    server.maintain(Restore(PARTS))
    reply = server.generate(PROMPT)
    assert (reply.bits, reply.started.cached_tokens, reply.started.from_storage) == (expected, 96, 96)


def test_hand_offs_fail_from_the_first_sides_update_to_the_seconds(local, newer):
    prefill, decode = local(**PREFILL), local(**DECODE)
    prefill.pause()
    first, reply = hand_over(prefill, decode, PROMPT)
    wait_until(lambda: prefill.report.stats.waiting == 1 and not prefill.report.blocked.get("peer", 0))
    prefill.maintain(LoadWeights(str(newer)))
    prefill.resume()
    assert "has new weights" in reply.error and "has new weights" in first.error
    assert "the weights' digest is" in decode.submit(PROMPT, kv_transfer=new_kv_transfer(prefill)).error
    decode.maintain(LoadWeights(str(newer)))
    assert hand_over(prefill, decode, PROMPT)[1].bits == local(newer).generate(PROMPT).bits


def test_new_weights_between_two_chunks_end_the_hand_off(local, newer):
    prefill, decode = local(**PREFILL), local(**DECODE)
    start_copy = prefill.tiers.start

    def start_and_pause(copy):
        if copy.first_page == 0:
            prefill.post(Pause(-1, "in_place"))
        start_copy(copy)

    prefill.tiers.start = start_and_pause
    first, reply = hand_over(prefill, decode, random_tokens(400))
    wait_until(lambda: prefill.report.paused and prefill.pages_moved("send"))
    prefill.maintain(LoadWeights(str(newer)))
    prefill.resume()
    assert "has new weights" in reply.error and "has new weights" in first.error


def test_decode_does_not_offload_kv_with_other_bits_than_its_own(local, disk, newer, caplog):
    prefill, settings = local(**PREFILL), {"disaggregation_decode_enable_offload_kvcache": True} | DECODE | disk
    assert hand_over(prefill, local(**DECODE), PROMPT)[1].bits
    prefill.maintain(LoadWeights(str(newer), cache_kept=True), discard=False)
    decode = local(newer, **settings)
    assert hand_over(prefill, decode, PROMPT)[1].bits
    decode.assert_balanced()
    assert local(newer, **disk).generate(PROMPT).bits == local(newer).generate(PROMPT).bits
    assert "Offloading has stopped" in caplog.text
