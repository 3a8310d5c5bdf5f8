"""What excuses a lack of steps. The lifecycle tests have the watchdog end real servers."""

import itertools

import pytest

from ledgerserve.config.settings import Config
from ledgerserve.controller.watchdog import Watchdog
from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.protocol.messages import Floor, LedgerStats, Report

CONFIG = Config(watchdog_timeout=10, pause_timeout=30)
EXCUSES = {
    "a peer": {"excused": [1], "blocked": {"peer": 1}},
    "a grammar": {"excused": [1], "blocked": {"grammar": 1}},
    "a copy": {"excused": [1], "copying": {"receive": 1}},
    "a pause": {"paused": True},
}


def report(*, steps=0, paused=False, **fields):
    return Report([], [], LedgerStats(0, 0, 0, 0, {}, None), Floor(PoolSizes(1), 0, 1), steps, 0, 0, paused, **fields)


def live(**fields):
    return (report(**fields) for _ in itertools.count())


def silent(**fields):
    return itertools.repeat(report(**fields))


def watch(reports, sequences=(1,), *, seconds=25, watchdog=None, **state):
    """The whole seconds until it is fatal, or None."""
    watchdog = watchdog or Watchdog(CONFIG)
    ticks = enumerate(itertools.islice(reports, round(seconds / watchdog.tick_s)), 1)
    return next((round(n * watchdog.tick_s) for n, one in ticks if watchdog.tick(one, set(sequences), **state)), None)


@pytest.mark.parametrize("excuse", EXCUSES.values(), ids=EXCUSES)
def test_an_excuse_holds_only_while_the_scheduler_renews_it_and_every_process_answers(excuse):
    assert watch(live(**excuse)) is None
    assert watch(silent(**excuse)) == watch(live(**excuse), unanswered="Rank 3") == 10


def test_a_job_and_idleness_excuse_silence_but_no_frozen_process():
    assert watch(silent(), in_job=True) is watch(silent(), ()) is None
    assert watch(silent(), in_job=True, unanswered="Rank 0") == watch(silent(), (), unanswered="Rank 0") == 10


def test_a_sequence_excuses_no_other_and_a_copy_none_that_is_not_named():
    assert watch(live(**EXCUSES["a peer"]), (1, 2)) == watch(live(copying={"store": 1})) == 10
    assert watch(silent(**EXCUSES["a copy"]), ()) == 10


def test_a_pause_has_a_deadline():
    assert watch(live(paused=True), seconds=60) == 40


def test_requests_that_wait_behind_a_copy_are_unhealthy_but_end_no_server():
    watchdog = Watchdog(CONFIG)
    for seconds, unhealthy in (9, False), (20, True):
        assert watch(live(**EXCUSES["a copy"]), (1, 2), seconds=seconds, watchdog=watchdog) is None
        assert bool(watchdog.held_up) == unhealthy
    assert watch(live(steps=1), (2,), seconds=1, watchdog=watchdog) is watchdog.held_up is None


def test_a_long_step_is_not_frozen_and_is_slow_only_if_the_last_was_short():
    watchdog = Watchdog(CONFIG)
    for steps, slow in (0, True), (1, False):
        assert watch(silent(steps=steps), seconds=8, watchdog=watchdog) is None
        assert (watchdog.slow, watchdog.frozen) == (slow, False)
    watch(live(steps=2), seconds=1, watchdog=watchdog, unanswered="Rank 1")
    assert watchdog.slow and watchdog.frozen
