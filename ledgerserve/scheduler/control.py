"""Commands, and the answers to those that must wait for steps and copies in flight: pause, flush and maintenance."""

from collections import deque
from collections.abc import Mapping

from ledgerserve.protocol.copies import CopyDone
from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.protocol.maintenance import JobBesideCopies, JobInAnyLayout, Maintainer, Outcome, Reshape
from ledgerserve.protocol.messages import (
    Abort,
    Answer,
    BlockReason,
    Command,
    Flush,
    ForceLayout,
    ForgetAdapter,
    Maintain,
    Pause,
    Resize,
    Resume,
    Submit,
    Unblock,
    Unblocker,
)
from ledgerserve.scheduler.phase.state import Phase
from ledgerserve.scheduler.scheduler import Scheduler
from ledgerserve.scheduler.split import Split

Unblockers = Mapping[BlockReason, Unblocker]


class Control:
    def __init__(
        self,
        scheduler: Scheduler,
        maintainer: Maintainer | None,
        unblockers: Unblockers,
        split: Split | None,
        phase: Phase | None,
    ) -> None:
        self._split, self._phase = split, phase
        self._scheduler, self._maintainer, self._unblockers = scheduler, maintainer, unblockers
        self._unanswered: list[Flush | Pause | Resume] = []
        self._after_steps: deque[Resize | Maintain | ForceLayout] = deque()
        self._after_copies: deque[tuple[float, Maintain]] = deque()  # Each with the end of its patience.
        self._answers: list[Answer] = []

    @property
    def has_news(self) -> bool:
        return bool(self._answers)

    @property
    def has_work(self) -> bool:
        """Whether `run_jobs` would do something with no command."""
        return bool(self._split and self._split.wanted()) or self._is_flipping

    @property
    def deadline_s(self) -> float | None:
        """When `run_jobs` will have something to do."""
        deadlines = self._copies_deadline_s, self._phase.deadline_s if self._phase else None
        return min((at for at in deadlines if at is not None), default=None)

    @property
    def _is_flipping(self) -> bool:
        return self._phase is not None and self._phase.is_flipping

    @property
    def _copies_deadline_s(self) -> float | None:
        flights = self._scheduler.transfers.in_flight.values()
        return self._after_copies[0][0] if self._after_copies and not all(one.cancelled for one in flights) else None

    def apply(self, command: Command, now_s: float) -> None:
        scheduler = self._scheduler
        match command:
            case Submit():
                blocked_on = {reason for reason, unblocker in self._unblockers.items() if unblocker.begin(command)}
                scheduler.arrive(command, now_s, blocked_on)
            case Unblock():
                scheduler.unblock(command)
            case Abort():
                if request := scheduler.requests.get(command.id):
                    scheduler.finish(
                        request, "error" if command.error else "abort", command.error or "", command.status
                    )
            case CopyDone():
                scheduler.end_copy(command)
            case ForgetAdapter():
                scheduler.ledger.adapters.forget(command.digest)
            case Pause():
                self._pause(command)
                self._unanswered.append(command)
            case Resume():
                scheduler.paused = False
                self._unanswered.append(command)
            case Flush():
                self._unanswered.append(command)
            case Maintain() if not isinstance(command.job, JobBesideCopies):
                scheduler.settling = True
                self._after_copies.append((now_s + scheduler.copy_patience_s, command))
            case Resize() | Maintain() | ForceLayout():
                self._after_steps.append(command)

    def run_jobs(self, now_s: float) -> None:
        """A job that needs copies to end holds back new ones, and steps only once they have."""
        scheduler, flights = self._scheduler, self._scheduler.transfers.in_flight
        if (deadline_s := self._copies_deadline_s) is not None and deadline_s <= now_s:
            scheduler.cancel_copies()
        if self._phase:
            self._phase.tend(now_s)
        while self._after_steps and scheduler.is_between_steps and self._try(self._after_steps[0], now_s):
            self._after_steps.popleft()
        may_go_on = scheduler.is_between_steps and not (flights or self._after_steps)
        while self._after_copies and may_go_on and self._try(self._after_copies[0][1], now_s):
            self._after_copies.popleft()
        if (sizes := self._split and self._split.wanted()) and scheduler.is_between_steps:
            self._reshape(sizes)
            sizes = None
        scheduler.settling = bool(self._after_copies)
        scheduler.held_back = bool(self._after_steps or sizes or self._is_flipping) or (
            scheduler.settling and not flights
        )

    def take_answers(self) -> list[Answer]:
        answers, self._answers = self._answers, []
        if ready := [answer for command in self._unanswered if (answer := self._answer(command))]:
            answered = {answer.ticket for answer in ready}
            self._unanswered = [command for command in self._unanswered if command.ticket not in answered]
        return answers + ready

    def _pause(self, command: Pause) -> None:
        scheduler = self._scheduler
        scheduler.paused = True
        if command.mode == "abort":
            for request in list(scheduler.requests.values()):
                scheduler.finish(request, "abort")
        elif command.mode == "retract":
            scheduler.retract_all()

    def _answer(self, command: Flush | Pause | Resume) -> Answer | None:
        """None while the command must wait."""
        scheduler = self._scheduler
        if isinstance(command, Pause) and scheduler.paused and scheduler.in_flight:
            return None
        if isinstance(command, Flush):
            if scheduler.running or (scheduler.waiting and not scheduler.paused):
                busy = f"{len(scheduler.running)} requests are running and {len(scheduler.waiting)} are waiting"
                return Answer(command.ticket, f"The cache was not flushed: {busy}. Try again when they have ended.")
            if scheduler.draining:
                return None
            scheduler.flush()
        return Answer(command.ticket)

    def _try(self, command: Resize | Maintain | ForceLayout, now_s: float) -> bool:
        """Does and answers it, unless it must wait for a flip."""
        layout = command.layout if isinstance(command, ForceLayout) else None
        if isinstance(command, Maintain) and not isinstance(command.job, JobInAnyLayout):
            layout = "tp"
        is_over, refusal = self._phase.reach(layout, now_s) if self._phase and layout else (True, None)
        if not is_over:
            return False
        if refusal or isinstance(command, ForceLayout):
            self._answers.append(Answer(command.ticket, refusal, Outcome(refusal)))
        else:
            self._answers.append(self._resize(command) if isinstance(command, Resize) else self._maintain(command))
        return True

    def _maintain(self, command: Maintain) -> Answer:
        assert self._maintainer is not None
        outcome = self._maintainer.maintain(command.job)
        if command.discard and outcome.refusal is None:
            self._scheduler.retract_all()
            self._scheduler.flush()
        return Answer(command.ticket, outcome.refusal, outcome)

    def _resize(self, command: Resize) -> Answer:
        scheduler, sizes = self._scheduler, command.sizes
        if sizes != sizes.at_least(scheduler.floor.sizes) or not scheduler.ledger.can_have(sizes):
            return Answer(command.ticket, "The pools cannot shrink below what accepted requests need.")
        has_moved, outcome = scheduler.ledger.sizes != scheduler.sizes, self._reshape(sizes)
        if outcome.refusal and has_moved:  # Accepted requests may be counting on the memory's moving back.
            scheduler.sizes = scheduler.sizes._replace(states=scheduler.ledger.sizes.states)
        else:
            scheduler.sizes = scheduler.ledger.sizes
        return Answer(command.ticket, outcome.refusal, outcome)

    def _reshape(self, sizes: PoolSizes) -> Outcome:
        """Shrinks the ledger before the memory, and grows it afterwards, so it never promises what is not there."""
        assert self._maintainer is not None
        scheduler = self._scheduler
        ledger, runs = scheduler.ledger, scheduler.running | scheduler.draining
        moves = ledger.resize(sizes.at_most(ledger.sizes), [run.lease for run in runs])
        scheduler.transfers.follow(moves)
        outcome = self._maintainer.maintain(Reshape(sizes, moves))
        if outcome.refusal is None:
            ledger.resize(sizes, [])
        for run in runs:
            run.mapped = 0
        return outcome
