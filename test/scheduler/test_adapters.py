import pytest
from support.rig import Rig, prompt

from ledgerserve.config.settings import KvEventsConfig
from ledgerserve.protocol.adapters import AdapterRef
from ledgerserve.protocol.kv_events import BlockStored
from ledgerserve.protocol.messages import Abort, ForgetAdapter, Pause, PoolStats, Resume, Wait


def adapter(content, name="any", pinned=False):
    return AdapterRef(name, content.to_bytes(32), "", pinned)


def rig_with(slots, pool_tokens=4096, **settings):
    return Rig(pool_tokens, enable_lora=True, max_loras_per_batch=slots, **settings)


def slots_of(rig):
    return rig.scheduler.stats().pools["adapter"]


def test_as_many_adapters_as_slots_share_a_step_with_the_base_model():
    rig = rig_with(16)
    for content in range(17):
        rig.submit(prompt(0, 8), 9, adapter=adapter(content) if content else None)
    rig.turn()
    assert len(rig.tokens) == 17 and slots_of(rig) == PoolStats(16, 0, 0, 16, 0)
    rig.finish()
    assert rig.scheduler.report().steps == 9 and slots_of(rig) == PoolStats(16, 0, 16, 0, 0)


@pytest.mark.parametrize("threshold_s", [0, 20])
def test_a_busy_adapter_keeps_the_slot_from_another_only_until_the_threshold(threshold_s):
    rig = rig_with(1, lora_drain_wait_threshold=threshold_s, schedule_aging_timeout=1e6)
    rig.submit(prompt(0, 4), 5, adapter=adapter(1))
    other = rig.submit(prompt(0, 4), 1, adapter=adapter(2))
    while other not in rig.started:
        assert rig.clock.now_s < threshold_s + 10
        rig.submit(prompt(0, 4), 5, adapter=adapter(1))
        rig.turn()
    assert rig.clock.now_s > threshold_s


def test_the_base_model_and_pinned_adapters_pass_a_request_that_waits_for_a_slot():
    rig, pinned = rig_with(2), adapter(1, pinned=True)
    rig.run(prompt(0, 4), 1, adapter=pinned)
    rig.submit(prompt(0, 4), 50, adapter=adapter(2))
    waiting = [rig.submit(prompt(0, 4), 1, adapter=adapter(content)) for content in (3, 2)]
    passing = [rig.submit(prompt(0, 4), 1), rig.submit(prompt(0, 4), 1, adapter=pinned)]
    rig.turn(2)
    assert rig.ended.keys() >= set(passing) and rig.started.keys().isdisjoint(waiting)
    assert rig.scheduler.stats().wait == Wait("adapter", (2,))
    rig.finish()
    assert slots_of(rig).held == 1
    rig.send(ForgetAdapter(pinned.digest))
    rig.turn()
    assert slots_of(rig) == PoolStats(2, 1, 1, 0, 0)


@pytest.mark.parametrize(("policy", "kept"), [("lru", {1, 3}), ("fifo", {2, 3})])
def test_the_policy_chooses_which_idle_adapter_goes(policy, kept):
    rig = rig_with(2, lora_eviction_policy=policy)
    for content in 1, 2, 1, 3:
        rig.run(prompt(0, 4), 1, adapter=adapter(content))
    assert set(map(int.from_bytes, rig.scheduler.ledger.adapters.filled)) == kept


def test_an_abort_and_a_retraction_give_the_slot_back():
    rig = rig_with(2)
    aborted, _ = (rig.submit(prompt(0, 4), 50, adapter=adapter(content)) for content in (1, 2))
    rig.turn(2)
    rig.send(Abort(aborted))
    rig.turn()
    assert slots_of(rig).held == 1
    rig.send(Pause(0, "retract"))
    rig.turn()
    assert slots_of(rig).held == 0
    rig.send(Resume(1))
    rig.finish()


def test_the_cache_and_its_events_go_by_content_and_not_by_name():
    rig = rig_with(2, kv_events_config=KvEventsConfig("zmq"))
    for chosen, cached in (adapter(1, "a"), 0), (None, 0), (adapter(2, "a"), 0), (adapter(1, "b"), 32):
        assert rig.cached[rig.run(prompt(0, 40), 1, adapter=chosen)] == cached
    stored = [event for event in rig.kv_events if isinstance(event, BlockStored)]
    assert [event.lora_name for event in stored] == ["a", None, "a"]
    assert len({block for event in stored for block in event.block_hashes}) == 6
