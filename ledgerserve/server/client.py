"""The front end's side of a scheduler: it bounds the queue, routes events, and notices when progress stops."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from ledgerserve.protocol.config import Config
from ledgerserve.protocol.errors import UnavailableError
from ledgerserve.protocol.messages import (
    Abort,
    Command,
    Event,
    Finished,
    Flush,
    Notice,
    Pause,
    PauseMode,
    Ready,
    Report,
    Resume,
    Started,
    Submit,
    Token,
    Work,
)
from ledgerserve.server.health import Watchdog
from ledgerserve.server.metrics import Metrics
from ledgerserve.transport.channel import FrontEnd

logger = logging.getLogger(__name__)

Sink = Callable[[int, Event], None]
RETRY_AFTER_S = 1
STOPPING = "The server is shutting down. Send the request to another one."


@dataclass(slots=True)
class _Open:
    """A sequence that the scheduler has not finished. An aborted one stays until the scheduler confirms it."""

    sink: Sink
    index: int
    streaming: bool
    prompt_tokens: int
    submitted_at: float
    last_token_at: float
    output_tokens: int = 0
    queued: bool = True
    aborted: bool = False
    complete: bool = False


class SchedulerClient:
    """Lives on the event loop. Every submitted sequence gets exactly one `Finished`, even if the scheduler dies."""

    def __init__(self, config: Config, channel: FrontEnd, ready: Ready) -> None:
        self.worker = ready.worker
        self.capacity_tokens = ready.books.pools["kv"].capacity
        self.report = Report([], [], ready.books, steps=0, computed_tokens=0, waiting_tokens=0, paused=False)
        self.metrics = Metrics(config, lambda: self.report)
        self.failure: str | None = None
        self.failed = asyncio.Event()
        self._config, self._channel = config, channel
        self._ids = itertools.count()
        self._open: dict[int, _Open] = {}
        self._tickets: dict[int, asyncio.Future[str | None]] = {}
        self._queued = self._queued_tokens = 0
        self._stopping = False
        self._watch_task = asyncio.create_task(self._watch())
        channel.listen(self._receive)

    @property
    def throughput(self) -> float:
        return self.metrics.throughput

    @property
    def hit_rate(self) -> float:
        return self.metrics.hit_rate

    @property
    def open_sequences(self) -> int:
        return len(self._open)

    def unhealthy(self) -> str | None:
        return self.failure or (STOPPING if self._stopping else None)

    def submit(self, works: Sequence[Work], sink: Sink, *, streaming: bool) -> list[int]:
        """Takes all of `works` or none. `sink` is called with a work's index and each of its events."""
        if reason := self.unhealthy():
            raise UnavailableError(reason, RETRY_AFTER_S)
        tokens = sum(len(work.tokens) for work in works)
        self._check_room(len(works), tokens)
        ids = [next(self._ids) for _ in works]
        self._send([Submit(id, work) for id, work in zip(ids, works, strict=True)])
        now = time.monotonic()
        for index, (id, work) in enumerate(zip(ids, works, strict=True)):
            self._open[id] = _Open(sink, index, streaming, len(work.tokens), now, now)
        self._queued += len(works)
        self._queued_tokens += tokens
        return ids

    def abort(self, id: int, *, complete: bool = False) -> None:
        """The sink hears only the `Finished` after this. `complete` says that the answer is whole, as at a stop."""
        sequence = self._open.get(id)
        if sequence is not None and not sequence.aborted:
            sequence.aborted, sequence.complete = True, complete
            # If the scheduler has gone, `fail` is about to end the sequence.
            self._channel.send([Abort(id)])

    async def flush(self) -> str | None:
        """Why the cache could not be flushed, or None if it was."""
        return await self._ask(Flush(next(self._ids)))

    async def pause(self, mode: PauseMode) -> None:
        await self._ask(Pause(next(self._ids), mode))

    async def resume(self) -> None:
        await self._ask(Resume(next(self._ids)))

    def stop_accepting(self) -> None:
        self._stopping = True

    def close(self) -> None:
        """Ends whatever is still open."""
        self._stopping = True
        self._watch_task.cancel()
        self._end_all(STOPPING)

    def fail(self, reason: str) -> None:
        """The scheduler is dead or stuck."""
        if self.failure is None:
            self.failure = reason
            logger.error("%s Last ledger: %s", reason, msgspec.json.encode(self.report.books).decode())
            self._end_all(reason)
            self.failed.set()

    def _check_room(self, sequences: int, tokens: int) -> None:
        # An empty queue takes any request: refusing one that is larger than the bound would invite retries for ever.
        if not self._queued:
            return
        if self._queued + sequences > self._config.max_queued_requests:
            full = f"{self._queued} requests are waiting (--max-queued-requests {self._config.max_queued_requests})"
        elif self._queued_tokens + tokens > self._config.max_queued_tokens:
            full = f"{self._queued_tokens} tokens are waiting (--max-queued-tokens {self._config.max_queued_tokens})"
        else:
            return
        self.metrics.refused.inc()
        raise UnavailableError(f"The request queue is full: {full}. Try again shortly.", RETRY_AFTER_S)

    def _send(self, commands: list[Command]) -> None:
        if not self._channel.send(commands):
            raise UnavailableError("The scheduler process has gone. Send the request to another server.", RETRY_AFTER_S)

    async def _ask(self, command: Flush | Pause | Resume) -> str | None:
        if self.failure or self._watch_task.done():
            raise UnavailableError(self.failure or STOPPING)
        self._send([command])
        self._tickets[command.ticket] = answer = asyncio.get_running_loop().create_future()
        return await answer

    def _receive(self, report: Notice) -> None:
        assert isinstance(report, Report), f"{report} arrived after start-up"
        if self.failure or self._watch_task.cancelling():
            return
        self.report = report
        now, tokens = time.monotonic(), 0
        for event in report.events:
            sequence = self._open[event.id]
            if isinstance(event, Finished):
                self._finish(event, now)
                continue
            if isinstance(event, Started):
                self._leave_queue(sequence)
                self.metrics.count_admission(now - sequence.submitted_at, sequence.prompt_tokens, event.cached_tokens)
            if sequence.aborted:
                continue
            if isinstance(event, Token):
                first = sequence.output_tokens == 0
                self.metrics.count_token(now - sequence.last_token_at, first=first, streaming=sequence.streaming)
                sequence.last_token_at = now
                sequence.output_tokens += 1
                tokens += 1
            sequence.sink(sequence.index, event)
        self.metrics.count_step(now, tokens)
        for answer in report.answers:
            if not (asker := self._tickets.pop(answer.ticket)).cancelled():
                asker.set_result(answer.refusal)

    def _leave_queue(self, sequence: _Open) -> None:
        sequence.queued = False
        self._queued -= 1
        self._queued_tokens -= sequence.prompt_tokens

    def _finish(self, event: Finished, now: float) -> None:
        sequence = self._open.pop(event.id)
        prompt_tokens = 0 if sequence.queued else sequence.prompt_tokens
        if sequence.queued:
            self._leave_queue(sequence)
        took_s = now - sequence.submitted_at
        self.metrics.count_end(took_s, prompt_tokens, sequence.output_tokens, streaming=sequence.streaming)
        if event.reason == "error":
            self.metrics.failed.inc()
        elif event.reason == "abort" and not sequence.complete:
            self.metrics.aborted.inc()
        if sequence.aborted and event.reason in ("stop", "length"):
            # It ended by itself before the abort arrived, but its last tokens were withheld.
            event = Finished(event.id, "abort", event.retractions)
        sequence.sink(sequence.index, event)

    def _end_all(self, reason: str) -> None:
        for id in list(self._open):
            self._finish(Finished(id, "error", message=reason), time.monotonic())
        for asker in self._tickets.values():
            if not asker.cancelled():
                asker.set_exception(UnavailableError(reason))
        self._tickets.clear()

    async def _watch(self) -> None:
        watchdog = Watchdog(self._config)
        while self.failure is None:
            await asyncio.sleep(watchdog.tick_s)
            # A paused scheduler still owes answers to commands, so those are never exempt.
            paused = self.report.paused and not self._tickets
            if wrong := watchdog.tick(
                steps=self.report.steps, pending=bool(self._open or self._tickets), paused=paused
            ):
                self.fail(wrong)
