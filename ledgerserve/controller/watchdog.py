"""Health means progress: while work is pending, steps must finish."""

from collections.abc import Set

from ledgerserve.config.settings import Config
from ledgerserve.protocol.messages import Report

FROZEN_AFTER_S = 1.0  # A live process answers a ping in the middle of any step.
LONG_FROZEN_AFTER_S = 5.0  # Then computing its sequences again elsewhere is likely to be quicker than waiting.
SLOW_AFTER_S = 3.0  # Or twice the last step, if that is longer.


class Watchdog:
    """Judges one DP rank. It counts ticks, not the clock, so a controller that was itself suspended blames no one.

    Without steps, pending work needs an excuse, and each excuse has a deadline:

    a job         the caller's
    a pause       --pause-timeout, and the scheduler must keep reporting
    a sequence    its own, and the scheduler must keep naming it in its reports

    Nothing excuses a process that does not answer a ping.
    """

    def __init__(self, config: Config) -> None:
        self._timeout_s, self._pause_timeout_s = config.watchdog_timeout, config.pause_timeout
        self._within = f"within --watchdog-timeout ({self._timeout_s:g} s)"
        self.tick_s = min(0.25, config.watchdog_timeout / 10)
        self.held_up: str | None = None  # Why the rank is unhealthy, if that will end with a copy's deadline.
        self._steps = 0
        self._report: Report | None = None
        self._unanswered_s = self._silent_s = self._paused_s = self._last_step_s = 0.0
        # Only a step clears these. Were they cleared whenever nothing is pending, clients that time out and retry
        # would keep a wedged scheduler healthy for ever.
        self._stalled_s = self._held_up_s = 0.0

    @property
    def frozen(self) -> bool:
        return self._unanswered_s >= FROZEN_AFTER_S

    @property
    def long_frozen(self) -> bool:
        return self._unanswered_s >= LONG_FROZEN_AFTER_S

    @property
    def pause_is_overdue(self) -> bool:
        """Work has waited for a pause that excuses it no longer, which is no fault of this rank's."""
        return self._stalled_s >= self._timeout_s and self._paused_s > self._pause_timeout_s

    @property
    def slow(self) -> bool:
        """Frozen, hanging in a step, or in a step that is unusually long: no place for new work."""
        return self.frozen or self._silent_s >= max(SLOW_AFTER_S, 2 * self._last_step_s)

    def tick(
        self,
        report: Report,
        sequences: Set[int],
        *,
        asked: bool = False,
        in_job: bool = False,
        unanswered: str | None = None,
    ) -> str | None:
        """What is fatally wrong, if anything.

        `sequences` are the open ones, `asked` says that the scheduler owes an answer, and `unanswered` names a process
        that has not answered the last ping.
        """
        pending = bool(sequences or asked or report.copying) and not in_job
        if report.steps != self._steps:
            self._steps, self._last_step_s = report.steps, self._silent_s
            self._stalled_s = self._held_up_s = 0.0
            pending = False
        self._unanswered_s = self._unanswered_s + self.tick_s if unanswered else 0.0
        self._silent_s = self._silent_s + self.tick_s if pending and report is self._report else 0.0
        self._paused_s = self._paused_s + self.tick_s if report.paused and not (asked or in_job) else 0.0
        self._report, self.held_up = report, None
        if pending and not self._is_excused(report, sequences):
            self._count_stall(report)
        if self._unanswered_s + self.tick_s >= self._timeout_s:  # It may have frozen a tick before the ping.
            return f"{unanswered} is frozen: it has not answered {self._within}."
        if self.pause_is_overdue:
            return f"Work is pending, and a pause has outlasted --pause-timeout ({self._pause_timeout_s:g} s)."
        if max(self._stalled_s, self._silent_s) >= self._timeout_s:
            return f"Work is pending, and no step has finished {self._within}."
        return None

    def _is_excused(self, report: Report, sequences: Set[int]) -> bool:
        if report.paused:
            return self._paused_s <= self._pause_timeout_s
        return bool(report.excused) and sequences <= set(report.excused)

    def _count_stall(self, report: Report) -> None:
        if report.paused or not (report.excused and report.copying):
            self._stalled_s += self.tick_s
            return
        # Ending the server for this would let one request whose other half never comes end all the others.
        self._held_up_s += self.tick_s
        if self._held_up_s >= self._timeout_s:
            self.held_up = (
                f"No step has finished {self._within}: requests wait for what copies of KV are holding. Check the "
                "other side of the KV transfers, and the disk tier. /ledger shows the wait."
            )
