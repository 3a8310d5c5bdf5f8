"""What a model with windowed layers holds, and where it hits the cache. The testbed checks every page that it reads."""

import pytest
from support.rig import Rig, prompt

from ledgerserve.controller.ledger_view import describe_wait
from ledgerserve.protocol.groups import Exchange, PoolSizes, Window
from ledgerserve.protocol.messages import Flush, Started

PAGE = 16
MODES = {
    "plain": {},
    "overlapped": {"depth": 2},
    "speculating": {"speculative_algorithm": "NGRAM", "speculative_num_steps": 4},
    "chunked": {"window": Window(0, (96,))},
}


def tight(window_tokens=640, **settings):
    """The window pool holds less than one of the long prompts."""
    return Rig(8192, window_tokens=window_tokens, **{"window": Window(64), "chunked_prefill_size": 64} | settings)


@pytest.fixture(params=MODES.values(), ids=MODES)
def rig(request):
    return tight(**request.param)


def test_a_repeat_and_a_next_turn_hit_although_longer_prompts_have_passed_through_the_pool(rig):
    turn = prompt(1, 700) + rig.tokens[rig.run(prompt(1, 700), 150)]
    rig.run(prompt(2, 1000), 1)
    assert rig.cached[rig.run(prompt(1, 700), 1)] == 688
    assert rig.cached[rig.run(turn + prompt(3, 30), 1)] == 848


def test_a_next_turn_hits_without_the_last_tokens_of_the_answer(rig):
    turn = prompt(1, 100) + rig.tokens[rig.run(prompt(1, 100), 209)]
    assert rig.cached[rig.run(turn[:-8] + prompt(2, 30), 1)] == 288


def test_the_second_question_hits_a_long_system_prompt_and_its_window_is_then_kept(rig):
    hits = [rig.cached[rig.run(prompt(1, 800) + prompt(user, 100), 5)] for user in (2, 3)]
    rig.run(prompt(9, 1000), 1)
    assert [*hits, rig.cached[rig.run(prompt(1, 800) + prompt(4, 100), 5)]] == [0, 800, 800]


def test_where_the_first_question_pushed_that_window_out_the_third_hits(rig):
    assert [rig.cached[rig.run(prompt(1, 400) + prompt(user, 800), 1)] for user in (2, 3, 4)] == [0, 0, 400]


def test_a_burst_computes_its_shared_prompt_once(rig):
    ids = [rig.submit(prompt(1, 800) + prompt(user, 20), 5) for user in range(2, 6)]
    rig.finish()
    assert [rig.cached[id] for id in ids] == [0, 800, 800, 800]


def test_long_requests_run_side_by_side_in_a_pool_that_holds_only_their_windows():
    rig = tight()
    for mark in range(4):
        rig.submit(prompt(mark, 700), 100)
    rig.until(lambda: len(rig.tokens) == 4)
    stats = rig.scheduler.stats()
    assert stats.running == 4 and stats.pools["kv"].held > 2800 and stats.pools["window"].held <= 4 * (64 + 3 * PAGE)
    rig.finish()
    assert rig.scheduler.stats().retractions == 0


def test_pages_of_both_pools_are_promised_together_or_not_at_all():
    rig = tight(240)
    rig.submit(prompt(1, 100), 50)
    rig.turn(3)
    before = rig.scheduler.stats().pools["kv"]
    rig.submit(prompt(2, 500), 5)
    rig.turn()
    assert rig.scheduler.stats().pools["kv"] == before
    assert describe_wait(rig.scheduler.stats()) == "window: the next request needs 240 tokens, 96 are available"
    rig.finish()


@pytest.mark.parametrize(("window_tokens", "running"), [(320, 1), (336, 2)])
def test_a_hit_pays_for_the_pages_that_a_prefill_was_going_to_use_again(window_tokens, running):
    """The first has a quota of 15 pages. The second needs 4 of those, and 2 of its own."""
    rig = tight(window_tokens)
    rig.submit(prompt(1, 1000), 1)
    rig.turn(4)
    rig.submit(prompt(1, 256) + prompt(2, 20), 5)
    rig.turn()
    assert rig.scheduler.stats().running == running
    rig.finish()


@pytest.mark.parametrize("admission", ["ledger", "strict"])
def test_a_first_decode_waits_for_the_pages_of_a_last_chunk_that_fills_the_pool(admission):
    rig = tight(128, depth=2, admission=admission, chunked_prefill_size=128)
    assert rig.ended[rig.run(prompt(1, 128), 40)].retractions == 0


@pytest.mark.parametrize(("stages", "admission"), [([(1, 5)], "ledger"), ([(1, 5), (1, 0)], "strict")])
def test_memory_moves_to_the_window_for_short_requests_and_back_for_one_that_fills_the_pool(stages, admission):
    """One full layer to five windowed ones. Without groups, the memory would hold 1,216 tokens."""
    exchange = Exchange(frozenset(PoolSizes(*stage) for stage in stages), most=PoolSizes(9999, 9999))
    rig = Rig(
        4896, window=Window(64), window_tokens=480, exchange=exchange, chunked_prefill_size=64, admission=admission
    )
    for mark in range(16):
        rig.submit(prompt(mark, 8), 40)
    rig.until(lambda: rig.ended)
    assert len(rig.tokens) == 16 and rig.scheduler.stats().pools["kv"].capacity < 3500
    assert rig.ended[rig.run(prompt(99, 4800), 96)].reason == "length"
    assert rig.scheduler.stats().retractions == 0


def test_a_tier_brings_back_the_full_pages_and_one_window():
    rig = Rig(1024, window=Window(64), window_tokens=256, host_tokens=4096, hicache_storage_backend="file")
    for mark in 1, 2:
        rig.run(prompt(mark, 900), 1)
    assert rig.started[id := rig.run(prompt(1, 900), 1)] == Started(id, 896, from_host=896)
    rig.send(Flush(0))
    rig.turn()
    assert rig.started[id := rig.run(prompt(2, 900), 1)] == Started(id, 896, from_storage=896)
