"""The one step loop. The server and the simulator differ only in what they hand it."""

from collections import deque
from collections.abc import Callable
from typing import Protocol

from ledgerserve.protocol.copies import Copier
from ledgerserve.protocol.maintenance import Maintainer
from ledgerserve.protocol.messages import Command, Report
from ledgerserve.protocol.step import Executor, PendingStep, StepPlan
from ledgerserve.scheduler.control import Control, Unblockers
from ledgerserve.scheduler.phase.state import Phase
from ledgerserve.scheduler.scheduler import Scheduler
from ledgerserve.scheduler.split import Split

_BRIEF_STEP_TOKENS = 64


class Mailbox(Protocol):
    def drain(self, timeout_s: float | None) -> list[Command]:
        """The commands that have arrived. It may wait up to `timeout_s`, or with None for ever, for the first."""

    def send(self, report: Report) -> None: ...


class StepLoop:
    """`depth` is the number of steps in flight: 1 is synchronous, 2 overlaps, and more fills a pipeline."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        mailbox: Mailbox,
        clock: Callable[[], float],
        depth: int = 1,
        *,
        copier: Copier | None = None,
        maintainer: Maintainer | None = None,
        unblockers: Unblockers | None = None,
        split: Split | None = None,
        phase: Phase | None = None,
    ) -> None:
        self._scheduler, self._executor, self._mailbox, self._clock = scheduler, executor, mailbox, clock
        self._depth, self._copier, self._unblockers = depth, copier, unblockers or {}
        self._control, self._phase = Control(scheduler, maintainer, self._unblockers, split, phase), phase
        self._in_flight: deque[PendingStep] = deque()
        self.idle, self._has_excused = True, False

    def turn(self) -> None:
        scheduler = self._scheduler
        commands = self._mailbox.drain(self._sleep_s() if self.idle else 0)
        now_s = self._clock()
        for command in commands:
            self._control.apply(command, now_s)
        self._control.run_jobs(now_s)
        plan = scheduler.plan(now_s)
        excused = scheduler.excused(now_s) if plan is None and not self._in_flight else []
        has_news = commands or excused or self._has_excused or scheduler.has_news
        if self._control.has_news or (has_news and not (plan and _is_brief(plan))):
            self._report(excused)  # Admissions and answers need not wait for a long step.
        self._tell_unblockers()
        if slots := scheduler.take_freed_slots():
            self._executor.free_slots(slots)
        if plan is None or not plan.restores:
            self._start_copies()  # Beside the step, unless they may need a state that it puts in place.
        if plan is not None:
            self._in_flight.append(self._executor.launch(plan))
            self._start_copies()
        self.idle = not (self._in_flight or self._control.has_work)
        depth = scheduler.stages if self._phase and scheduler.stages > 1 else self._depth
        if self._in_flight and (plan is None or len(self._in_flight) == depth):
            step, result = scheduler.in_flight[0], self._in_flight.popleft().wait()
            scheduler.commit(result)
            if self._phase:
                self._phase.observe(step, result, self._clock())
            self._report([])

    def _sleep_s(self) -> float | None:
        blocked = self._scheduler.blocked.first_deadline()
        deadlines = [at for at in (blocked[0] if blocked else None, self._control.deadline_s) if at is not None]
        return max(min(deadlines) - self._clock(), 0) if deadlines else None

    def _tell_unblockers(self) -> None:
        while self._scheduler.ended:
            event = self._scheduler.ended.pop()
            for unblocker in self._unblockers.values():
                unblocker.end(event)

    def _report(self, excused: list[int]) -> None:
        self._tell_unblockers()
        self._has_excused = bool(excused)  # Then their lapse is news too.
        self._mailbox.send(self._scheduler.report(self._control.take_answers(), excused))

    def _start_copies(self) -> None:
        transfers = self._scheduler.transfers
        while transfers.unstarted or transfers.cancelled:
            assert self._copier is not None
            if transfers.unstarted:
                self._copier.start(transfers.take_unstarted(self._clock()))
            else:
                self._copier.cancel(transfers.cancelled.pop())


def _is_brief(plan: StepPlan) -> bool:
    """An encoder's step for a query or two. A report before it would take a core from it, and tell nothing sooner."""
    new = plan.new_sequences
    return bool(new and new[0].pool and new[0].pool.whole) and sum(plan.counts) <= _BRIEF_STEP_TOKENS
