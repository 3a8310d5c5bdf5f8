"""The real step loop, between a script of commands and a fake executor, on a fake clock."""

import itertools
from collections.abc import Callable, Iterable, Iterator

from ledgerserve.protocol.messages import Command, Report
from ledgerserve.scheduler.loop import StepLoop
from ledgerserve.scheduler.scheduler import Scheduler
from ledgerserve.simulator.executor import Clock, TimedExecutor
from ledgerserve.simulator.violation import require

Script = Iterable[tuple[float, Command]]  # In order of time. It is read as the clock gets there.


class ScriptedMailbox:
    """`injected` commands arrive in the next turn. `delivered` are those of the last."""

    def __init__(self, script: Script, clock: Clock, send: Callable[[Report], None]) -> None:
        self._script, self._clock, self._send = iter(script), clock, send
        self.upcoming = next(self._script, None)
        self.injected: list[Command] = []
        self.delivered: list[Command] = []

    def drain(self, *, block: bool) -> list[Command]:
        if block and self.upcoming and not self.injected:
            self._clock.advance_to(self.upcoming[0])
        self.delivered, self.injected = self.injected, []
        while self.upcoming and self.upcoming[0] <= self._clock.now_s:
            self.delivered.append(self.upcoming[1])
            self.upcoming = next(self._script, None)
        return self.delivered

    def send(self, report: Report) -> None:
        self._send(report)


def turns(
    scheduler: Scheduler, executor: TimedExecutor, mailbox: ScriptedMailbox, clock: Clock, depth: int = 1
) -> Iterator[int]:
    """Turns the loop until the script is over and the loop would sleep. Yields each turn's number after it."""
    loop = StepLoop(scheduler, executor, mailbox, lambda: clock.now_s, depth)
    numbers = itertools.count()
    while mailbox.upcoming or mailbox.injected or not loop.idle:
        loop.turn()
        yield next(numbers)
        asleep_on_work = loop.idle and scheduler.requests and not scheduler.paused
        require(not asleep_on_work, "the loop went to sleep with requests open")
