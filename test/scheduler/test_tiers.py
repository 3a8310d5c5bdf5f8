"""What the scheduler asks of the copier, on the testbed's fake tiers."""

import pytest
from support.rig import Rig, prompt

from ledgerserve.protocol.copies import KvTransfer
from ledgerserve.protocol.messages import Abort, Flush, Started


@pytest.mark.parametrize("states", [0, 4])
def test_a_prefix_that_the_device_lost_comes_back_from_the_host(states):
    rig = Rig(256, host_tokens=2048, states=states)
    for mark in 1, 2, 3:
        rig.run(prompt(mark, 200), 1)
    assert rig.started[id := rig.run(prompt(1, 200), 1)] == Started(id, 192, from_host=192)
    assert rig.started[id := rig.run(prompt(1, 200), 1)] == Started(id, 192)


@pytest.mark.parametrize("states", [0, 4])
def test_a_flush_empties_the_host_tier_and_leaves_the_disk(states):
    rig = Rig(256, host_tokens=2048, states=states, hicache_storage_backend="file")
    rig.run(prompt(1, 200), 1)
    rig.send(Flush(0))
    rig.turn()
    assert rig.started[id := rig.run(prompt(1, 200), 1)] == Started(id, 192, from_storage=192)


def test_a_failed_load_means_computing_again():
    rig = Rig(256, host_tokens=2048, states=4)
    for mark in 1, 2:
        rig.run(prompt(mark, 200), 1)
    rig.copier.failure_rate = 1.0
    id = rig.run(prompt(1, 200), 5)
    assert (rig.cached[id], rig.ended[id].reason, rig.ended[id].retractions) == (0, "length", 0)


def test_a_tier_slower_than_computing_is_passed_over_and_tried_again_later():
    rig = Rig(256, host_tokens=2048)
    for mark in 1, 2:
        rig.run(prompt(mark, 200), 1)
    rig.scheduler.transfers.observe("load", tokens=1, seconds=0.12)
    hits = [rig.started[rig.run(prompt(1 + turn % 2, 200), 1)].from_host for turn in range(8)]
    assert hits[0] == 0 and any(hits)


def test_a_stuck_disk_leaves_state_slots_to_serve_with(monkeypatch):
    rig = Rig(4096, states=8, hicache_storage_backend="file")
    start = rig.copier.start
    monkeypatch.setattr(rig.copier, "start", lambda copy: copy.kind == "store" or start(copy))
    for mark in range(1, 10):
        rig.submit(prompt(mark, 40), 1)
        rig.until(lambda: len(rig.ended) == len(rig.sequences), most_turns=50)


def test_saving_a_turn_holds_no_more_snapshots_as_the_conversation_grows():
    rig, history, held = Rig(4096, states=32, hicache_storage_backend="file"), [], []
    for mark in range(1, 7):
        id = rig.submit(history := history + prompt(mark, 36), 28)
        rig.until(lambda: len(rig.ended) == len(rig.sequences))
        held.append(rig.scheduler.stats().pools["state"].held)
        rig.finish()
        history = history + rig.tokens[id]
    assert len(set(held[1:])) == 1


def test_decode_commits_the_whole_prompt_before_it_asks_and_holds_it_under_an_abort():
    rig = Rig(256, disaggregation_mode="decode")
    first, second = (rig.submit(prompt(mark, 150), 10, kv_transfer=KvTransfer(room=mark)) for mark in (1, 2))
    rig.turn()
    assert [(copy.sequence, len(copy.pages)) for copy in rig.copier.in_flight.values()] == [(first, 9)]
    rig.send(Abort(first))
    rig.turn()
    assert rig.ended[first].reason == "abort" and rig.scheduler.stats().pools["kv"].held == 144
    rig.finish()
    assert rig.ended[second].reason == "length"


@pytest.mark.parametrize("streams", [1, 2])
def test_decode_retracts_no_one_in_the_middle_of_a_hand_off(monkeypatch, streams):
    """The prefill server would fail its half, and the router the request."""
    rig = Rig(384, disaggregation_mode="decode")
    for mark in range(streams):
        rig.submit(prompt(mark, 10), 300)
    late = rig.submit(prompt(9, 150), 10, kv_transfer=KvTransfer(room=1))
    with monkeypatch.context() as slow_prefill:
        slow_prefill.setattr(rig.copier, "take_due", list)
        rig.turn(250)
    assert len(rig.tokens[0]) == 215  # All that the hand-off leaves room for.
    assert not any(flight.cancelled for flight in rig.scheduler.transfers.in_flight.values())
    rig.finish()
    assert rig.ended[late].reason == "length"


def test_a_failed_transfer_is_an_error_to_the_client():
    rig = Rig(256, disaggregation_mode="decode")
    rig.copier.failure_rate = 1.0
    assert rig.ended[rig.run(prompt(1, 150), 10, kv_transfer=KvTransfer(room=1))].reason == "error"


def test_prefill_sends_pages_as_chunks_finish():
    rig = Rig(256, disaggregation_mode="prefill", chunked_prefill_size=32)
    id = rig.submit(prompt(1, 150), 1, kv_transfer=KvTransfer(room=1, asked=True, first_page=1, end_page=9))
    rig.until(lambda: id in rig.copier.sent)
    assert rig.copier.sent[id] == 2
    rig.finish()
    assert rig.copier.sent[id] == 9
