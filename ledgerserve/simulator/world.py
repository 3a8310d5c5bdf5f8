"""The real step loop, between a script of commands and a fake executor, on a fake clock."""

import itertools
from collections.abc import Callable, Iterable, Iterator

from ledgerserve.protocol.messages import Command, Report
from ledgerserve.scheduler.loop import StepLoop
from ledgerserve.scheduler.scheduler import Scheduler
from ledgerserve.simulator.copier import CheckingCopier
from ledgerserve.simulator.executor import Clock
from ledgerserve.simulator.violation import require

Script = Iterable[tuple[float, Command]]  # In order of time. It is read as the clock gets there.


class ScriptedMailbox:
    """`injected` commands arrive in the next turn. `delivered` are those of the last."""

    def __init__(
        self, script: Script, clock: Clock, send: Callable[[Report], None], copier: CheckingCopier | None = None
    ) -> None:
        self._script, self._clock, self._send, self._copier = iter(script), clock, send, copier
        self._upcoming = next(self._script, None)
        self.injected: list[Command] = []
        self.delivered: list[Command] = []

    @property
    def next_s(self) -> float | None:
        """When the next command arrives, if any ever will."""
        if self.injected:
            return self._clock.now_s
        moments = self._upcoming[0] if self._upcoming else None, self._copier.next_due_s if self._copier else None
        return min((moment for moment in moments if moment is not None), default=None)

    def drain(self, *, block: bool) -> list[Command]:
        if block:
            self._clock.advance_to(self.next_s or 0.0)
        self.delivered, self.injected = self.injected, []
        if self._copier:
            self.delivered += self._copier.take_ended()
        while self._upcoming and self._upcoming[0] <= self._clock.now_s:
            self.delivered.append(self._upcoming[1])
            self._upcoming = next(self._script, None)
        return self.delivered

    def send(self, report: Report) -> None:
        self._send(report)


def turns(loop: StepLoop, scheduler: Scheduler, mailbox: ScriptedMailbox) -> Iterator[int]:
    """Turns the loop until nothing more will arrive and it would sleep. Yields each turn's number after it."""
    numbers = itertools.count()
    while not loop.idle or mailbox.next_s is not None:
        loop.turn()
        yield next(numbers)
        asleep_on_work = loop.idle and scheduler.requests and not scheduler.paused and not scheduler.transfers.in_flight
        require(not asleep_on_work, "the loop went to sleep with requests open")
