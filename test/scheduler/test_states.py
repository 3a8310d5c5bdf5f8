"""Where a model with recurrent layers hits the cache. The testbed checks every state that a row starts from."""

import pytest
from support.rig import Rig, prompt

from ledgerserve.controller.ledger_view import describe_wait
from ledgerserve.protocol.groups import STATE
from ledgerserve.protocol.messages import Abort, PoolStats

PAGE = 16
MODES = [{}, {"depth": 2}, {"speculative_algorithm": "NGRAM", "speculative_num_steps": 4}]


@pytest.fixture(params=MODES, ids=["plain", "overlapped", "speculating"])
def rig(request):
    return Rig(4096, states=16, **request.param)


@pytest.mark.parametrize(("length", "hit"), [(100, 96), (97, 96), (96, 80), (16, 0)])
def test_a_repeated_prompt_hits_the_last_boundary_before_its_last_token(rig, length, hit):
    assert [rig.cached[rig.run(prompt(1, length), 40)] for _ in range(2)] == [0, hit]


@pytest.mark.parametrize("answer", [1, 11, 12, 13, 70])
def test_a_follow_up_reuses_all_but_two_pages_of_the_turn_before(rig, answer):
    turn = prompt(1, 100) + rig.tokens[rig.run(prompt(1, 100), answer)]
    assert len(turn) - rig.cached[rig.run(turn + prompt(2, 30), 1)] <= 2 * PAGE


@pytest.mark.parametrize("answer", [61, 64, 67, 75])
def test_a_follow_up_reuses_an_answer_whose_last_tokens_were_cut_off(rig, answer):
    """By a stop string, a template that trims, or tokenizing the text again."""
    turn = prompt(1, 100) + rig.tokens[rig.run(prompt(1, 100), answer)][:-8]
    assert len(turn) - rig.cached[rig.run(turn + prompt(2, 30), 1)] <= 2 * PAGE


def test_an_answer_that_ends_well_past_a_boundary_leaves_one_snapshot():
    rig = Rig(4096, states=16)
    rig.run(prompt(1, 100), 75)
    assert rig.scheduler.stats().pools["state"].cached == 2  # With the prompt's.


@pytest.mark.parametrize("states", [0, 16])
@pytest.mark.parametrize("answer", [59, 60, 70])
def test_a_follow_up_reuses_an_aborted_answer_whose_last_step_is_in_flight(states, answer):
    """A stop string ends the client's request at once, so the next one may arrive with the abort."""
    rig = Rig(4096, states=states, depth=2)
    first = rig.submit(prompt(1, 100), 200)
    rig.until(lambda: len(rig.tokens[first]) == answer)
    rig.send(Abort(first))
    turn = prompt(1, 100) + rig.tokens[first]
    assert len(turn) - rig.cached[rig.run(turn + prompt(2, 30), 1)] <= 2 * PAGE


def test_without_a_cache_no_chunk_is_cut_for_a_snapshot():
    rig = Rig(4096, states=4, disable_radix_cache=True)
    rig.run(prompt(1, 100), 1)
    assert rig.scheduler.report().steps == 1


def test_a_follow_up_that_drops_the_reasoning_still_reuses_the_prompt(rig):
    answer = rig.tokens[rig.run(prompt(1, 100), 90)]
    assert rig.cached[rig.run(prompt(1, 100) + prompt(3, 1) + answer[60:] + prompt(2, 30), 1)] == 96


@pytest.mark.parametrize("system", [20, 200])
def test_the_third_request_with_a_shared_system_prompt_hits_it(rig, system):
    hits = [rig.cached[rig.run(prompt(1, system) + prompt(user, 50), 5)] for user in (2, 3, 4)]
    assert hits == [0, 0, system // PAGE * PAGE]


def test_in_a_burst_the_third_and_later_wait_for_the_branch(rig):
    ids = [rig.submit(prompt(1, 200) + prompt(user, 50), 5) for user in range(2, 8)]
    rig.finish()
    assert [rig.cached[id] for id in ids] == [0, 0, 192, 192, 192, 192]


def test_pages_and_a_slot_are_taken_together_or_not_at_all():
    rig = Rig(4096, states=1)
    rig.submit(prompt(1, 10), 50)
    rig.turn(3)
    before = rig.scheduler.stats().pools
    rig.submit(prompt(2, 500), 5)
    rig.turn()
    assert rig.scheduler.stats().pools == before
    assert describe_wait(rig.scheduler.stats()) == "state: the next request needs a slot, and all 1 are held"
    rig.finish()


def test_four_slots_serve_forty_clients():
    rig = Rig(4096, states=4, depth=2)
    ids = [rig.submit(prompt(1, 64) + prompt(2 + client, 20), 30) for client in range(40)]
    rig.finish()
    assert {rig.ended[id].reason for id in ids} == {"length"}
    assert rig.scheduler.stats().pools["state"].held == 0


def test_a_tombstone_serves_its_descendants_and_goes_with_the_last_of_them():
    rig = Rig(4096, states=3)
    turn = prompt(1, 40) + rig.tokens[rig.run(prompt(1, 40), 30)]  # Snapshots at 32 and 64.
    states = rig.scheduler.ledger.groups[STATE]
    states.make_free(states.pool.free + 1)
    assert rig.scheduler.stats().pools["kv"].cached == 64
    assert rig.cached[rig.run(turn, 1)] == 64
    states.make_free(states.pool.free + 1)
    assert rig.scheduler.stats().pools == {"kv": PoolStats(4096, 4096, 0, 0, 0), "state": PoolStats(3, 3, 0, 0, 0)}
