"""Health means progress: while work is pending, steps must finish."""

from ledgerserve.config.settings import Config
from ledgerserve.protocol.messages import Report


class Watchdog:
    """Adds up the time that one DP rank has spent with work pending since the last finished step.

    Only a step clears the sum. Were it cleared whenever nothing is pending, clients that time out and retry would keep
    a wedged scheduler healthy for ever. It counts ticks, not the clock, so that a controller which was itself suspended
    does not blame the scheduler.
    """

    def __init__(self, config: Config) -> None:
        self._timeout_s, self._pause_timeout_s = config.watchdog_timeout, config.pause_timeout
        self._transfer_timeout_s = config.disaggregation_timeout
        self.tick_s = min(1.0, config.watchdog_timeout / 10)
        self._steps = 0
        self._report: Report | None = None
        self._stalled_s = self._paused_s = self._silent_s = 0.0

    def tick(self, report: Report, *, busy: bool, asked: bool) -> str | None:
        """What is wrong, if anything. `busy` says that it has sequences, and `asked` that it owes an answer."""
        paused = report.paused and not asked
        self._paused_s = self._paused_s + self.tick_s if paused else 0.0
        self._silent_s, self._report = self._silent_s + self.tick_s if report is self._report else 0.0, report
        # Sequences that wait for their peer excuse only themselves, or a stream of them would hide a wedge.
        only_peers = 0 < report.blocked.get("peer", 0) == report.stats.running + report.stats.waiting
        transferring = (report.copying or only_peers) and self._silent_s <= self._transfer_timeout_s
        if report.steps != self._steps:
            self._steps, self._stalled_s = report.steps, 0.0
        elif (busy or asked) and not (transferring or (paused and self._paused_s <= self._pause_timeout_s)):
            self._stalled_s += self.tick_s
        if self._stalled_s < self._timeout_s:
            return None
        if paused:
            return f"Work is pending, and a pause has outlasted --pause-timeout ({self._pause_timeout_s:g} s)."
        return f"Work is pending, and no step has finished within --watchdog-timeout ({self._timeout_s:g} s)."
