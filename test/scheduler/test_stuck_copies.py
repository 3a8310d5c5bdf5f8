"""A copy whose peer or disk never answers holds up no other request, and no command for long."""

import pytest
from support.rig import Rig, prompt

from ledgerserve.protocol.copies import KvTransfer
from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.protocol.maintenance import CheckWeights, LoadWeights
from ledgerserve.protocol.messages import Maintain, Poll, Resize

DECODE = {"disaggregation_mode": "decode", "disaggregation_decode_enable_radix_cache": True}
SIDES = {
    "receive": (DECODE, {"kv_transfer": KvTransfer(room=0)}),
    "send": ({"disaggregation_mode": "prefill"}, {"kv_transfer": KvTransfer(room=0, asked=True, end_page=2)}),
    "fetch": ({"hicache_storage_backend": "file", "schedule_aging_timeout": 0.001}, {}),
}


def stuck_in(kind, **settings):
    """Sequence 0, of 600 tokens, is under a copy that takes 200 s."""
    rig = Rig(2048, chunked_prefill_size=64, **SIDES[kind][0] | settings)
    rig.copier.hang_rate = 1.0
    rig.submit(prompt(1, 600), 1, **SIDES[kind][1])
    rig.until(lambda: rig.copier.in_flight)
    rig.copier.hang_rate = 0.0
    return rig


def assert_served_meanwhile(rig, tokens):
    id = rig.submit(tokens, 1)
    rig.until(lambda: id in rig.ended)
    assert rig.ended[id].reason == "length" and 0 in rig.copier.in_flight


@pytest.mark.parametrize("kind", SIDES)
@pytest.mark.parametrize(
    "command", [Resize(0, PoolSizes(256)), Resize(0, PoolSizes(100)), Maintain(0, CheckWeights(""))], ids=str
)
def test_a_resize_or_a_check_of_weights_does_not_wait_for_it(kind, command):
    rig = stuck_in(kind)
    rig.send(command)
    rig.until(lambda: 0 in rig.answers)
    assert_served_meanwhile(rig, prompt(2, 40))
    rig.finish()


@pytest.mark.parametrize("kind", SIDES)
@pytest.mark.parametrize("mark", [1, 2], ids=["its prefix", "its turn"])
def test_no_request_waits_for(kind, mark):
    rig = stuck_in(kind)
    rig.submit(prompt(mark, 600), 1)
    rig.turn()
    rig.clock.now_s += 0.01
    rig.send(Poll())
    rig.until(lambda: 1 in rig.ended)
    assert 0 in rig.copier.in_flight


def test_a_small_request_passes_one_that_waits_for_its_memory():
    rig = stuck_in("receive")
    rig.submit(prompt(2, 1500), 1)
    assert_served_meanwhile(rig, prompt(3, 40))
    rig.finish()


@pytest.mark.parametrize(("kind", "ending"), [("receive", "length"), ("fetch", "length"), ("send", "error")])
def test_new_weights_cancel_it_after_a_while(kind, ending, monkeypatch):
    rig = stuck_in(kind)
    monkeypatch.setattr(rig.copier._rng, "random", lambda: 0.5)  # Or the fake may overhear the cancellation.
    began_s = rig.clock.now_s
    rig.send(Maintain(0, LoadWeights(""), discard=True))
    rig.until(lambda: 0 in rig.answers)
    assert 5 <= rig.clock.now_s - began_s < 10
    rig.finish()
    assert rig.ended[0].reason == ending
