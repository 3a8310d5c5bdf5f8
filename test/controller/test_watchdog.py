"""What excuses a lack of steps. The lifecycle tests have the watchdog end real servers."""

import pytest

from ledgerserve.config.settings import Config
from ledgerserve.controller.watchdog import Watchdog
from ledgerserve.protocol.messages import Floor, LedgerStats, Report

CONFIG = Config(watchdog_timeout=10, disaggregation_mode="prefill", disaggregation_timeout=30)


def report(waiting, **fields):
    return Report([], [], LedgerStats(0, 0, waiting, 0, {}, None), Floor(0, 1, 0), 0, 0, 0, paused=False, **fields)


def seconds_until_stuck(reports):
    watchdog = Watchdog(CONFIG)
    return next((n for n, one in enumerate(reports, 1) if watchdog.tick(one, busy=True, asked=False)), None)


@pytest.mark.parametrize(("waiting", "seconds"), [(3, None), (4, 10)])
def test_sequences_that_await_their_peer_excuse_no_other(waiting, seconds):
    assert seconds_until_stuck(report(waiting, blocked={"peer": 3}) for _ in range(100)) == seconds


def test_a_transfer_excuses_a_silent_scheduler_only_until_its_deadline():
    assert seconds_until_stuck([report(1, copying={"send": 1})] * 100) == 41
