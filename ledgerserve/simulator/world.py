"""The real step loop, between a script of commands and a fake executor, on a fake clock."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from ledgerserve.protocol.messages import Command, Report
from ledgerserve.scheduler.loop import StepLoop
from ledgerserve.scheduler.scheduler import Scheduler
from ledgerserve.simulator.executor import Clock
from ledgerserve.simulator.violation import require

Script = Iterable[tuple[float, Command]]  # In order of time. It is read as the clock gets there.


class Source(Protocol):
    """A fake that posts commands in its own time."""

    @property
    def next_due_s(self) -> float | None: ...

    def take_due(self) -> Sequence[Command]: ...


class ScriptedMailbox:
    """`injected` commands arrive in the next turn. `delivered` are those of the last."""

    def __init__(self, script: Script, clock: Clock, send: Callable[[Report], None], *sources: Source) -> None:
        self._script, self._clock, self._send, self._sources = iter(script), clock, send, sources
        self._upcoming = next(self._script, None)
        self.injected: list[Command] = []
        self.delivered: list[Command] = []

    @property
    def next_s(self) -> float | None:
        """When the next command arrives, if any ever will."""
        if self.injected:
            return self._clock.now_s
        moments = self._upcoming[0] if self._upcoming else None, *(source.next_due_s for source in self._sources)
        return min((moment for moment in moments if moment is not None), default=None)

    def drain(self, timeout_s: float | None) -> list[Command]:
        if timeout_s != 0:
            moments = self.next_s, None if timeout_s is None else self._clock.now_s + timeout_s
            self._clock.advance_to(min((moment for moment in moments if moment is not None), default=0.0))
        self.delivered, self.injected = self.injected, []
        for source in self._sources:
            self.delivered += source.take_due()
        while self._upcoming and self._upcoming[0] <= self._clock.now_s:
            self.delivered.append(self._upcoming[1])
            self._upcoming = next(self._script, None)
        return self.delivered

    def send(self, report: Report) -> None:
        self._send(report)


def turns(loop: StepLoop, scheduler: Scheduler, mailbox: ScriptedMailbox) -> Iterator[int]:
    """Turns the loop until nothing more will arrive and it would sleep. Yields each turn's number after it."""
    numbers = itertools.count()
    while not loop.idle or mailbox.next_s is not None or scheduler.blocked.count:
        loop.turn()
        yield next(numbers)
        runnable = len(scheduler.requests) > scheduler.blocked.count and not scheduler.paused
        asleep = loop.idle and not scheduler.transfers.in_flight
        require(not (runnable and asleep), "the loop went to sleep with requests open")
