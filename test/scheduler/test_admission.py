import pytest
from support.rig import Rig, prompt

from ledgerserve.controller.ledger_view import describe_wait
from ledgerserve.protocol.messages import Abort, Flush, Pause, Resume


def test_two_prompts_that_fit_only_one_at_a_time_both_finish():
    rig = Rig(1024, chunked_prefill_size=64)
    first, second = rig.submit(prompt(1, 700), 8), rig.submit(prompt(2, 700), 8)
    rig.turn()
    assert describe_wait(rig.scheduler.stats()) == "kv: the next request needs 720 tokens, 304 are available"
    rig.finish()
    assert [rig.ended[id].reason for id in (first, second)] == ["length"] * 2
    assert rig.scheduler.stats().retractions == 0


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(("page_size", "chunk"), [(16, 512), (64, 3), (1, 200)])
def test_what_fills_the_pool_exactly_is_served_and_one_more_is_refused(page_size, chunk, depth):
    rig = Rig(256, depth=depth, page_size=page_size, chunked_prefill_size=chunk)
    ids = [rig.submit(prompt(1, 200), 56), rig.submit(prompt(1, 200), 57), rig.submit(prompt(1, 10), 246)]
    rig.finish()
    assert [rig.ended[id].reason for id in ids] == ["length", "error", "length"]


@pytest.mark.parametrize("depth", [1, 2])
def test_many_crossing_a_page_edge_together_retract_the_youngest(depth):
    rig = Rig(1024, depth=depth, page_size=128)
    ids = [rig.submit(prompt(mark, 30), 200) for mark in range(8)]
    rig.finish()
    assert rig.ended[ids[0]].retractions == 0 < rig.ended[ids[-1]].retractions


def test_a_retracted_request_resumes_from_its_cached_pages():
    rig = Rig(512)
    rig.submit(prompt(1, 100), 170), rig.submit(prompt(2, 100), 170)
    rig.finish()
    report = rig.scheduler.report()
    assert report.stats.retractions == 1 and report.computed_tokens <= 2 * 269 + 32


def test_strict_admission_waits_where_the_ledger_would_retract():
    rig = Rig(512, admission="strict")
    rig.submit(prompt(1, 100), 170), rig.submit(prompt(2, 100), 170)
    rig.turn()
    assert len(rig.scheduler.running) == 1
    rig.finish()
    assert rig.scheduler.stats().retractions == 0


def test_a_prefix_that_arrives_many_times_at_once_is_computed_once():
    rig = Rig(4096, chunked_prefill_size=128)
    ids = [rig.submit(prompt(1, 512) + prompt(2 + mark, 10), 2) for mark in range(6)]
    rig.finish()
    assert [rig.cached[id] for id in ids] == [0] + [512] * 5


def test_a_request_goes_on_when_the_one_computing_its_prefix_leaves():
    rig = Rig(4096, chunked_prefill_size=128)
    leader, follower = rig.submit(prompt(1, 512), 2), rig.submit(prompt(1, 512), 2)
    rig.turn(2)
    rig.send(Abort(leader))
    rig.finish()
    assert (rig.cached[follower], rig.ended[follower].reason) == (256, "length")


def test_a_pool_full_of_cache_is_evicted_for_new_work():
    rig = Rig(256)
    for mark in range(4):
        rig.submit(prompt(mark, 250), 6)
    rig.finish()
    assert {end.reason for end in rig.ended.values()} == {"length"}


def test_without_the_cache_nothing_is_kept():
    rig = Rig(256, disable_radix_cache=True)
    rig.submit(prompt(1, 100), 2), rig.submit(prompt(1, 100), 2)
    rig.finish()
    assert (list(rig.cached.values()), rig.scheduler.ledger.cached) == ([0, 0], 0)


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_an_abort_at_any_turn_ends_the_same_way(depth):
    """The younger request is queued, chunked, decoding, retracted and resumed in turn."""
    for turns in (*range(12), *range(12, 110, 7)):
        rig = Rig(208, depth=depth, chunked_prefill_size=8, page_size=4)
        other, victim = rig.submit(prompt(1, 20), 100), rig.submit(prompt(2, 30), 120)
        rig.turn(turns)
        heard = len(rig.tokens[victim])
        rig.send(Abort(victim)), rig.send(Abort(victim))
        rig.finish()
        assert (rig.ended[victim].reason, len(rig.tokens[victim])) == ("abort", heard)
        assert rig.ended[other].reason == "length"
    assert rig.ended[victim].retractions


def test_a_flush_is_refused_under_load_and_allowed_in_a_retracting_pause():
    rig = Rig(512, depth=2)
    id = rig.submit(prompt(1, 100), 50)
    rig.turn(5)
    for command in (Flush(1), Pause(2, "retract"), Flush(3)):
        rig.send(command)
        rig.turn(2)
    assert "1 requests are running" in rig.answers[1] and rig.answers[2] is rig.answers[3] is None
    assert rig.scheduler.ledger.pool.free == 32
    rig.send(Resume(4))
    rig.finish()
    assert rig.ended[id].reason == "length"
