"""Commands, and the answers to those that must wait for steps and copies in flight: pause, flush and maintenance."""

from collections import deque
from collections.abc import Mapping

from ledgerserve.protocol.copies import CopyDone
from ledgerserve.protocol.maintenance import Maintainer, Measure, Reshape
from ledgerserve.protocol.messages import (
    Abort,
    Answer,
    BlockReason,
    Command,
    Flush,
    Maintain,
    Pause,
    Resize,
    Resume,
    Submit,
    Unblock,
    Unblocker,
)
from ledgerserve.scheduler.scheduler import Scheduler

Unblockers = Mapping[BlockReason, Unblocker]


class Control:
    def __init__(self, scheduler: Scheduler, maintainer: Maintainer | None, unblockers: Unblockers) -> None:
        self._scheduler, self._maintainer, self._unblockers = scheduler, maintainer, unblockers
        self._unanswered: list[Flush | Pause | Resume] = []
        self._jobs: deque[Resize | Maintain] = deque()
        self._readings: deque[Maintain] = deque()  # These wait for steps only: a KV transfer may take minutes.
        self._answers: list[Answer] = []

    @property
    def has_news(self) -> bool:
        return bool(self._answers)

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
            case Pause():
                self._pause(command)
                self._unanswered.append(command)
            case Resume():
                scheduler.paused = False
                self._unanswered.append(command)
            case Flush():
                self._unanswered.append(command)
            case Maintain(job=Measure()):
                self._readings.append(command)
            case Resize() | Maintain():
                scheduler.settling = True
                self._jobs.append(command)

    def run_jobs(self) -> None:
        """Once nothing is in flight. Until then it holds back new copies, and when those have ended, steps too."""
        scheduler = self._scheduler
        while self._jobs and scheduler.is_still:
            job = self._jobs.popleft()
            self._answers.append(self._resize(job) if isinstance(job, Resize) else self._maintain(job))
        while self._readings and not scheduler.in_flight:
            self._answers.append(self._maintain(self._readings.popleft()))
        scheduler.settling = bool(self._jobs)
        scheduler.held_back = bool(self._readings) or (scheduler.settling and not scheduler.transfers.in_flight)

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

    def _maintain(self, command: Maintain) -> Answer:
        assert self._maintainer is not None
        outcome = self._maintainer.maintain(command.job)
        if command.discard and outcome.refusal is None:
            self._scheduler.retract_all()
            self._scheduler.flush()
        return Answer(command.ticket, outcome.refusal, outcome)

    def _resize(self, command: Resize) -> Answer:
        """Shrinks the ledger before the memory, and grows it afterwards, so it never promises what is not there."""
        assert self._maintainer is not None
        ledger, floor, runs = self._scheduler.ledger, self._scheduler.floor, self._scheduler.running
        pages, states = command.kv_pages, command.state_slots if ledger.recurrent else 0
        if pages < max(floor.promised_pages, floor.largest_request_pages) or states < floor.state_slots:
            return Answer(command.ticket, "The pools cannot shrink below what accepted requests need.")
        shrunk = min(pages, ledger.pool.capacity), min(states, ledger.states.capacity)
        page_moves, state_moves = ledger.resize(*shrunk, [run.lease for run in runs])
        outcome = self._maintainer.maintain(Reshape(pages, states, page_moves, state_moves))
        if outcome.refusal is None:
            ledger.resize(pages, states, [])
        for run in runs:
            run.mapped = 0
        return Answer(command.ticket, outcome.refusal, outcome)
