"""The scheduler: commands and step results go in, plans and reports come out."""

import itertools
from collections import deque
from typing import NamedTuple

from ledgerserve.mem_cache.ledger import Ledger
from ledgerserve.protocol.config import Config
from ledgerserve.protocol.messages import (
    Abort,
    Answer,
    Books,
    Command,
    Event,
    Finished,
    FinishReason,
    Flush,
    Pause,
    PromptScores,
    Report,
    Resume,
    Started,
    Submit,
    Token,
)
from ledgerserve.protocol.step import Join, PageRun, StepPlan, StepResult
from ledgerserve.scheduler.adder import PROMISES, PrefillAdder, share_budget
from ledgerserve.scheduler.pacing import Pacer, StepCost
from ledgerserve.scheduler.request import Request, Run
from ledgerserve.scheduler.waiting import WaitingQueue


class Step(NamedTuple):
    number: int
    plan: StepPlan
    runs: list[Run]  # By row.
    decodes: int  # The rows after these are prefill chunks.


class Scheduler:
    """Owns every page id of its KV pool.

    waiting --admit--> running --stop--> draining --release--> gone, or waiting again if it was retracted

    A run drains while a step in flight still uses its pages; with none, `stop` releases it at once.
    """

    def __init__(self, config: Config, kv_pages: int, context_length: int, cost: StepCost | None = None) -> None:
        """`cost` is needed for `--target-itl-ms`."""
        self.ledger = Ledger(kv_pages, config.page_size)
        self.promise = PROMISES[config.admission]
        self.requests: dict[int, Request] = {}  # Every unfinished one.
        self.waiting = WaitingQueue(config)
        self.running: dict[Run, None] = {}  # These three are ordered sets.
        self.prefilling: dict[Run, None] = {}  # The running ones whose prompt is not all confirmed.
        self.draining: dict[Run, None] = {}
        self.in_flight: deque[Step] = deque()
        self.free_slots = list(reversed(range(config.max_running_requests)))
        self.paused = False
        self.max_tokens = min(context_length, kv_pages * config.page_size)
        self._chunk_tokens = config.chunk_tokens(context_length)
        self._use_cache = not config.disable_radix_cache
        self._pacer = None
        if config.target_itl_ms is not None:
            assert cost is not None
            self._pacer = Pacer(cost, config.target_itl_ms / 1000)
        self._arrivals = itertools.count()
        self._steps = self._computed_tokens = self._retractions = 0
        self._waiting_for: str | None = None
        self._events: list[Event] = []
        self._unanswered: list[Flush | Pause | Resume] = []
        self._vacated: list[int] = []

    def apply(self, command: Command, now_s: float) -> None:
        match command:
            case Submit():
                self._arrive(Request.arrive(command, next(self._arrivals), now_s))
            case Abort():
                if request := self.requests.get(command.id):
                    self._finish(request, "error" if command.error else "abort", command.error or "")
            case Pause():
                self._pause(command)
                self._unanswered.append(command)
            case Resume():
                self.paused = False
                self._unanswered.append(command)
            case Flush():
                self._unanswered.append(command)

    def plan(self, now_s: float) -> StepPlan | None:
        """The next step: a token for each running decode, then prefill chunks. None if nothing can run."""
        if self.paused:
            self._waiting_for = "pause: generation is paused"
            return None
        decodes = [run for run in self.running if run.prefill_end <= run.scheduled < run.request.span]
        at_page_end = [run for run in decodes if run.scheduled >= run.mapped]
        retractions = self._retractions
        short = {run for run in at_page_end if not self._grow(run, run.scheduled + 1)}
        if short or self._retractions > retractions:
            self._waiting_for = "kv: running requests need the pages that are coming free"
        elif self.waiting:
            self._admit(now_s)
        chunks = self._chunks(decodes) if self.prefilling else {}
        short.update(run for run, count in chunks.items() if not self._grow(run, run.scheduled + count))
        if short or self._retractions > retractions:
            decodes, at_page_end = (
                [r for r in runs if not r.stopped and r not in short] for runs in (decodes, at_page_end)
            )
            chunks = {run: count for run, count in chunks.items() if not run.stopped and run not in short}
        return self._launch(decodes, at_page_end, chunks) if decodes or chunks else None

    def commit(self, result: StepResult) -> None:
        """Takes the result of the oldest step in flight."""
        number, plan, runs, decodes = self.in_flight.popleft()
        assert number == self._steps
        self._steps += 1
        self._computed_tokens += sum(plan.counts)
        for row, message in result.failures.items():
            self._computed_tokens -= plan.counts[row]
            runs[row].failed = True
            if not runs[row].request.finished:
                self._finish(runs[row].request, "error", message)
        for row, scores in result.prompt_logprobs.items():
            if not (request := runs[row].request).finished:
                request.score_from += len(scores)
                self._events.append(PromptScores(request.id, scores))
        self._advance(plan, runs, result)
        for run in runs[decodes:]:
            self._end_chunk(run)
        for run in [run for run in self.draining if run.last_step == number]:
            self._release(run)
        if self._pacer and 0 < decodes < len(runs) and not result.failures:
            self._pacer.observe(plan, result.seconds)

    @property
    def has_news(self) -> bool:
        return bool(self._events)

    def report(self) -> Report:
        """What has happened since the last report."""
        answers = [answer for command in self._unanswered if (answer := self._answer(command))]
        if answers:
            answered = {answer.ticket for answer in answers}
            self._unanswered = [command for command in self._unanswered if command.ticket not in answered]
        events, self._events = self._events, []
        books, waiting_tokens = self.books(), self.waiting.tokens
        return Report(events, answers, books, self._steps, self._computed_tokens, waiting_tokens, self.paused)

    def books(self) -> Books:
        running, waiting = len(self.running) + len(self.draining), len(self.waiting)
        pools = {"kv": self.ledger.books()}
        return Books(0, running, waiting, self._retractions, pools, self._waiting_for if waiting else None)

    def take_vacated(self) -> list[int]:
        """The slots that the workers must empty before the next plan reaches them."""
        slots, self._vacated = self._vacated, []
        return slots

    def _arrive(self, request: Request) -> None:
        assert request.id not in self.requests, f"sequence {request.id} was submitted twice"
        if request.prompt_len and request.limit <= self.max_tokens:
            self.requests[request.id] = request
            self.waiting.add(request)
        else:
            # The front end refuses these first. Let in, one would block the queue for ever.
            message = f"A sequence needs a prompt, and at most {self.max_tokens} tokens; this one has {request.limit}."
            self._events.append(Finished(request.id, "error", message=message))

    def _pause(self, command: Pause) -> None:
        self.paused = True
        if command.mode == "abort":
            for request in list(self.requests.values()):
                self._finish(request, "abort")
        elif command.mode == "retract":
            for run in list(self.running):
                self._retract(run)

    def _answer(self, command: Flush | Pause | Resume) -> Answer | None:
        """None while the command must wait for steps in flight."""
        if isinstance(command, Pause) and self.paused and self.in_flight:
            return None
        if isinstance(command, Flush):
            if self.running or (self.waiting and not self.paused):
                busy = f"{len(self.running)} requests are running and {len(self.waiting)} are waiting"
                return Answer(command.ticket, f"The cache was not flushed: {busy}. Try again when they have ended.")
            if self.draining:
                return None
            self.ledger.flush()
        return Answer(command.ticket)

    def _admit(self, now_s: float) -> None:
        adder = PrefillAdder(self.ledger, self.promise, self.prefilling, self._chunk_tokens)
        for run in adder.admit(self.waiting, self.free_slots, now_s, use_cache=self._use_cache):
            request = run.request
            self.waiting.remove(request)
            request.run = run
            self.running[run] = self.prefilling[run] = None
            if not request.retractions:
                self._events.append(Started(request.id, run.computed))
        self._waiting_for = adder.waiting_for

    def _chunks(self, decodes: list[Run]) -> dict[Run, int]:
        prefilling = [run for run in self.prefilling if run.unscheduled_prompt]
        budget = self._chunk_tokens
        if self._pacer and decodes and prefilling:
            furthest = max(run.scheduled for run in prefilling)
            budget = self._pacer.budget([run.scheduled for run in decodes], furthest, budget)
        return share_budget(prefilling, budget)

    def _grow(self, run: Run, tokens: int) -> bool:
        """Gets `run` pages for `tokens`, by retracting the youngest if need be. False if it must sit this step out."""
        while not run.stopped:
            if self.ledger.grow(run.lease, tokens):
                return True
            if self.draining:
                return False  # Pages are on their way back; retracting more now would be for nothing.
            assert len(self.running) > 1, f"sequence {run.request.id} does not fit the pool alone"
            self._retract(max(self.running, key=lambda other: other.request.age_rank))
        return False

    def _launch(self, decodes: list[Run], at_page_end: list[Run], chunks: dict[Run, int]) -> StepPlan:
        runs = [*decodes, *chunks]
        plan = StepPlan(
            joins=[_join(run) for run in chunks if run.last_step < 0],
            page_runs=[self._map_pages(run) for run in (*at_page_end, *chunks)],
            slots=[run.slot for run in runs],
            starts=[run.scheduled for run in runs],
            counts=[1] * len(decodes) + list(chunks.values()),
            samples=[True] * len(decodes) + [_samples(run, count) for run, count in chunks.items()],
        )
        number = self._steps + len(self.in_flight)
        for run, count in zip(runs, plan.counts, strict=True):
            run.scheduled += count
            run.last_step = number
        self.in_flight.append(Step(number, plan, runs, len(decodes)))
        return plan

    def _map_pages(self, run: Run) -> PageRun:
        """The part of the page table that the worker has not seen."""
        index = run.mapped // self.ledger.page_size
        run.mapped = len(run.lease.pages) * self.ledger.page_size
        return PageRun(run.slot, index, run.lease.pages[index:])

    def _advance(self, plan: StepPlan, runs: list[Run], result: StepResult) -> None:
        events, logprobs = self._events, result.logprobs
        rows = zip(itertools.count(), runs, plan.counts, plan.samples, result.tokens, strict=False)
        for row, run, count, sampled, token in rows:
            if run.failed:
                continue
            run.computed += count
            request = run.request
            if sampled and not request.finished:
                request.tokens.append(token)
                events.append(Token(request.id, token, logprobs.get(row)))
                if token in request.sampling.stop_token_ids:
                    self._finish(request, "stop")
                elif len(request.tokens) == request.limit:
                    self._finish(request, "length")

    def _end_chunk(self, run: Run) -> None:
        request = run.request
        if not run.stopped:
            self._publish(run)
            if run.computed >= run.prefill_end:
                del self.prefilling[run]
        if run.computed == request.limit and not request.finished:
            self._finish(request, "length")  # It wanted no output.

    def _publish(self, run: Run) -> None:
        if self._use_cache:
            tokens = run.request.tokens
            # After a finish, steps in flight compute tokens that were never confirmed.
            confirmed = min(run.computed, len(tokens))
            if self.ledger.publish(run.lease, tokens, confirmed, in_use=run.last_step >= self._steps):
                run.mapped = 0

    def _finish(self, request: Request, reason: FinishReason, message: str = "") -> None:
        del self.requests[request.id]
        request.finished = True
        self._events.append(Finished(request.id, reason, request.retractions, message))
        if request.run is None:
            self.waiting.remove(request)
        elif not request.run.stopped:
            self._stop(request.run)

    def _retract(self, run: Run) -> None:
        self._retractions += 1
        run.request.retractions += 1
        self._stop(run)

    def _stop(self, run: Run) -> None:
        run.stopped = True
        del self.running[run]
        self.prefilling.pop(run, None)
        self.draining[run] = None
        # A step in flight may still write these pages. Released now, they could be given to another request.
        if run.last_step < self._steps:
            self._release(run)

    def _release(self, run: Run) -> None:
        """The one way out. What was computed goes to the cache, so a retracted request resumes from it."""
        del self.draining[run]
        self._publish(run)
        self.ledger.release(run.lease)
        self.free_slots.append(run.slot)
        if run.last_step >= 0:
            self._vacated.append(run.slot)
        run.request.run = None
        if not run.request.finished:
            self.waiting.add(run.request)


def _join(run: Run) -> Join:
    request = run.request
    return Join(run.slot, request.tokens[:], request.prompt_len, request.sampling, request.score_from)


def _samples(run: Run, count: int) -> bool:
    return run.scheduled + count == run.prefill_end < run.request.limit
