"""The controller's side of the schedulers: it bounds the queue, routes events, and notices when progress stops."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from ledgerserve.config.settings import Config
from ledgerserve.controller.dispatch import Dispatcher
from ledgerserve.controller.ledger_view import ledger_row
from ledgerserve.controller.metrics import Metrics
from ledgerserve.controller.watchdog import Watchdog
from ledgerserve.protocol.errors import UnavailableError
from ledgerserve.protocol.maintenance import Measure
from ledgerserve.protocol.messages import (
    Abort,
    Answer,
    Command,
    Event,
    Finished,
    Flush,
    Maintain,
    Poll,
    Question,
    Ready,
    Report,
    Resize,
    SequenceRequest,
    Started,
    Submit,
    Token,
)

logger = logging.getLogger(__name__)

Sink = Callable[[int, Event], None]
RETRY_AFTER_S = 1
PROBE_TIMEOUT_S, _PROBE_POLL_S = 20, 0.02
STOPPING = "The server is shutting down. Send the request to another one."


class Schedulers(Protocol):
    """One for each DP rank."""

    @property
    def hosts(self) -> list[str]: ...

    def send(self, dp_rank: int, commands: list[Command], /) -> bool:
        """False if it has gone, in which case a loss or failure is about to be reported."""

    def ping(self) -> None:
        """All processes, but for those of a DP rank that still owes an answer."""

    def unanswered(self, dp_rank: int, /) -> str | None:
        """Names a process that it needs, and that has not answered the last ping."""

    def listen(
        self, receive: Callable[[Report], None], on_loss: Callable[[int, str], None], on_failure: Callable[[str], None]
    ) -> None:
        """`on_loss` gets a DP rank that will not be heard again, while others go on."""

    def drop(self, dp_rank: int, reason: str, /) -> None:
        """Ends its replica. That is a loss, or a failure if it is the last."""

    def fail(self, reason: str) -> None: ...


@dataclass(slots=True, eq=False)
class _DpRank:
    """A scheduler, for as long as it lives."""

    number: int
    report: Report
    watchdog: Watchdog
    open: set[int] = field(default_factory=set)
    tickets: dict[int, "asyncio.Future[Answer | None]"] = field(default_factory=dict)
    jobs: set[int] = field(default_factory=set)  # The tickets of `Resize` and `Maintain`,
    readings: set[int] = field(default_factory=set)  # but for those that only measure.
    heard_at: float = 0.0
    polled: bool = False


@dataclass(slots=True)
class _Open:
    """A sequence that the scheduler has not finished. An aborted one stays until the scheduler confirms it."""

    rank: _DpRank
    sink: Sink
    index: int
    streaming: bool
    prompt_tokens: int
    submitted_at: float
    last_token_at: float
    movable: SequenceRequest | None  # Kept while another rank could take it over: once, and before its first event.
    output_tokens: int = 0
    queued: bool = True
    aborted: bool = False
    complete: bool = False


class SchedulerClient:
    """Lives on the event loop. Every submitted sequence gets exactly one `Finished`, even if a scheduler dies."""

    def __init__(self, config: Config, schedulers: Schedulers, ready: list[Ready]) -> None:
        self.workers, self.hosts = [rank.worker for rank in ready], schedulers.hosts  # By DP rank.
        self.worker = self.workers[0]
        self._ranks = {at: _DpRank(at, rank.report, Watchdog(config)) for at, rank in enumerate(ready)}  # The live.
        self.lost: dict[int, str] = {}  # What became of the others.
        self.metrics = Metrics(config, self.worker, lambda: self.reports)
        self.failure: str | None = None
        self.failed = asyncio.Event()
        self._config, self._schedulers = config, schedulers
        self._dispatch = Dispatcher(config, len(ready)) if len(ready) > 1 else None
        self._ids = itertools.count()
        self._open: dict[int, _Open] = {}
        self._queued = self._queued_tokens = 0
        self._stopping = self._health_asked = False
        self.on_closed: Callable[[str], None] = lambda reason: None  # Told when no more is accepted.
        self._watch_task = asyncio.create_task(self._watch(self._ranks[0].watchdog.tick_s))
        schedulers.listen(self._receive, self._lose, self.fail)

    @property
    def reports(self) -> list[Report]:
        """The latest of each live DP rank."""
        return [rank.report for rank in self._ranks.values()]

    @property
    def open_by_rank(self) -> dict[int, set[int]]:
        return {number: rank.open for number, rank in self._ranks.items()}

    @property
    def capacity_tokens(self) -> int:
        """What fits any rank's pool."""
        return min(report.sizes.pages for report in self.reports) * self._config.page_size

    @property
    def open_sequences(self) -> int:
        return len(self._open)

    def unhealthy(self) -> str | None:
        return self.failure or (STOPPING if self._stopping else None)

    def health(self) -> str | None:
        """As `unhealthy`, and also what is no reason to refuse requests. It has even an idle server's ranks pinged."""
        self._health_asked = True
        return self.unhealthy() or next(filter(None, (rank.watchdog.held_up for rank in self._ranks.values())), None)

    def excused(self) -> set[int]:
        """The open sequences that wait for a peer, a copy or a grammar, if no rank can step until they have that."""
        busy = [rank for rank in self._ranks.values() if rank.open]
        if not all(rank.report.excused for rank in busy):
            return set()
        return {id for rank in busy for id in rank.open.intersection(rank.report.excused)}

    def submit(
        self, sequences: Sequence[SequenceRequest], sink: Sink, *, streaming: bool, queued: bool = True
    ) -> list[int]:
        """Takes all or none. `sink` gets each one's index and events. Only `queued` ones count against the bound."""
        if reason := self.unhealthy():
            raise UnavailableError(reason, RETRY_AFTER_S)
        for pinned in map(self._dispatch.pinned_to, sequences) if self._dispatch else ():
            if pinned in self.lost:
                raise UnavailableError(f"This request can run only on DP rank {pinned}. {self.lost[pinned]}")
        if queued:
            self._enter_queue(sequences)
        ids = [next(self._ids) for _ in sequences]
        now, by_rank, dispatch = time.monotonic(), dict[int, list[Command]](), self._dispatch
        cache_tokens = self._cache_tokens() if dispatch else []
        for index, (id, sequence) in enumerate(zip(ids, sequences, strict=True)):
            rank = self._ranks[dispatch.place(id, sequence, cache_tokens) if dispatch else 0]
            movable = sequence if dispatch and dispatch.pinned_to(sequence) is None else None
            by_rank.setdefault(rank.number, []).append(Submit(id, sequence))
            self._open[id] = _Open(rank, sink, index, streaming, len(sequence.tokens), now, now, movable, queued=queued)
            rank.open.add(id)
        for number, commands in by_rank.items():
            self._schedulers.send(number, commands)
        return ids

    @contextmanager
    def queue_place(self, sequences: Sequence[SequenceRequest]) -> Iterator[None]:
        """Counts them against the queue's bound while they wait to be submitted."""
        self._enter_queue(sequences)
        try:
            yield
        finally:
            self._queued -= len(sequences)
            self._queued_tokens -= sum(len(sequence.tokens) for sequence in sequences)

    def rank_of(self, id: int) -> int:
        """Of a sequence that is open."""
        return self._open[id].rank.number

    def abort(self, id: int, *, complete: bool = False) -> None:
        """The sink hears only the `Finished` after this. `complete` says that the answer is whole, as at a stop."""
        sequence = self._open.get(id)
        if sequence is not None and not sequence.aborted:
            sequence.aborted, sequence.complete = True, complete
            self._schedulers.send(sequence.rank.number, [Abort(id)])

    async def ask_all(self, question: Callable[[int], Question]) -> list[Answer]:
        """`question` makes the command from its ticket. The deadline of a `Resize` or `Maintain` is the caller's.

        A DP rank that is lost meanwhile gives no answer.
        """
        answers = await asyncio.gather(*(self._ask(rank, question) for rank in self._ranks.values()))
        return [answer for answer in answers if answer is not None]

    def drop_late(self, reason: str) -> None:
        """The replicas that have not answered a `Resize` or `Maintain`."""
        for rank in [rank for rank in self._ranks.values() if rank.jobs or rank.readings]:
            self._schedulers.drop(rank.number, reason)

    async def flush(self) -> str | None:
        """Why a cache could not be flushed, or None if all were."""
        return next(filter(None, (answer.refusal for answer in await self.ask_all(Flush))), None)

    async def probe(self) -> str | None:
        """Why the model is unhealthy, or None once each rank has finished a step or is paused."""
        before = {rank: rank.report.steps for rank in self._ranks.values()}
        deadline = time.monotonic() + PROBE_TIMEOUT_S
        with ExitStack() as sent:  # Behind a pause, one would wait until the watchdog took it for stuck work.
            while not self.unhealthy():
                ranks = [
                    one for one in self._ranks.values() if one.report.steps == before[one] and not one.report.paused
                ]
                if not ranks:
                    break
                if time.monotonic() > deadline:
                    return f"The model has finished no step for {PROBE_TIMEOUT_S} s."
                # Anyone's step is proof. An earlier probe counts as open work too, so a rank never has more than one.
                idle = [rank.number for rank in ranks if rank.open <= set(rank.report.excused)]
                probes = [
                    SequenceRequest(tokens=[0], max_new_tokens=int(self.worker.generates), dp_rank=at) for at in idle
                ]
                for id in self.submit(probes, lambda index, event: None, streaming=False, queued=False):
                    sent.callback(self.abort, id, complete=True)
                await asyncio.sleep(_PROBE_POLL_S)
        return self.unhealthy()

    def stop_accepting(self) -> None:
        self._stopping = True
        self.on_closed(STOPPING)

    def close(self) -> None:
        """Ends whatever is still open."""
        self._stopping = True
        self._watch_task.cancel()
        self._end_all(STOPPING)

    def fail(self, reason: str) -> None:
        """The model can no longer be served."""
        if self.failure is None:
            self.failure = reason
            self._log_end(reason, self.reports)
            self._schedulers.fail(reason)
            self._end_all(reason)
            self.failed.set()

    def _lose(self, number: int, reason: str) -> None:
        assert self._dispatch is not None
        rank = self._ranks.pop(number)
        self.lost[number] = f"DP rank {number} is out of service until the server is restarted. {reason}"
        self._log_end(self.lost[number], [rank.report])
        self._dispatch.live.remove(number)
        for id in sorted(rank.open):
            if not self._move(id, self._dispatch):
                end = Finished(id, "abort") if self._open[id].aborted else Finished(id, "error", message=reason)
                self._dispatch.hear(number, [end])
                self._finish(end, time.monotonic())
        for asker in rank.tickets.values():
            if not asker.cancelled():
                asker.set_result(None)

    def _log_end(self, reason: str, reports: list[Report]) -> None:
        rows = (msgspec.json.encode(ledger_row(report.stats, self.worker)).decode() for report in reports)
        logger.error("%s Last ledger: %s", reason, " ".join(rows))

    async def _ask(self, rank: _DpRank, question: Callable[[int], Question]) -> Answer | None:
        if self.failure or self._watch_task.done():
            raise UnavailableError(self.failure or STOPPING)
        if rank.number in self.lost:
            return None
        command = question(next(self._ids))
        self._schedulers.send(rank.number, [command])
        if isinstance(command, Resize | Maintain):
            measures = isinstance(command, Maintain) and isinstance(command.job, Measure)
            (rank.readings if measures else rank.jobs).add(command.ticket)
        rank.tickets[command.ticket] = waiting = asyncio.get_running_loop().create_future()
        answer: Answer | None = await waiting
        empties = isinstance(command, Flush) or (isinstance(command, Maintain) and command.discard)
        if self._dispatch and empties and answer and answer.refusal is None:
            self._dispatch.forget(rank.number)
        return answer

    def _enter_queue(self, sequences: Sequence[SequenceRequest]) -> None:
        config, tokens = self._config, sum(len(sequence.tokens) for sequence in sequences)
        full = None
        if self._queued + len(sequences) > config.max_queued_requests:
            full = f"{self._queued} requests are waiting (--max-queued-requests {config.max_queued_requests})"
        elif self._queued_tokens + tokens > config.max_queued_tokens:
            full = f"{self._queued_tokens} tokens are waiting (--max-queued-tokens {config.max_queued_tokens})"
        # An empty queue takes any request: refusing one that is larger than the bound would invite retries for ever.
        if full and self._queued:
            self.metrics.refused.inc()
            raise UnavailableError(f"The request queue is full: {full}. Try again shortly.", RETRY_AFTER_S)
        self._queued += len(sequences)
        self._queued_tokens += tokens

    def _receive(self, report: Report) -> None:
        if self.failure or self._watch_task.cancelling():
            return
        rank, events, now, tokens = self._ranks[report.stats.dp_rank], report.events, time.monotonic(), 0
        rank.report, rank.heard_at, rank.polled = report, now, False
        if self._dispatch:
            events = [event for event in events if event.id in rank.open]  # The others were moved.
            self._dispatch.hear(rank.number, events)
        last_token_times = list[float]()
        for event in events:
            sequence = self._open[event.id]
            sequence.movable = None
            if isinstance(event, Token) and not sequence.aborted:
                if sequence.output_tokens:
                    last_token_times.append(sequence.last_token_at)
                else:
                    self.metrics.count_first_token(now - sequence.last_token_at, streaming=sequence.streaming)
                sequence.last_token_at = now
                sequence.output_tokens += 1
                tokens += 1
            elif isinstance(event, Finished):
                self._finish(event, now)
                continue
            elif isinstance(event, Started):
                self._leave_queue(sequence)
                self.metrics.count_admission(rank.number, now - sequence.submitted_at, sequence.prompt_tokens, event)
            if not sequence.aborted:
                sequence.sink(sequence.index, event)
        if last_token_times:
            self.metrics.count_gaps(now, last_token_times)
        self.metrics.count_step(report, now, tokens)
        for answer in report.answers:
            rank.jobs.discard(answer.ticket)
            rank.readings.discard(answer.ticket)
            if not (asker := rank.tickets.pop(answer.ticket)).cancelled():
                asker.set_result(answer)

    def _leave_queue(self, sequence: _Open) -> None:
        if sequence.queued:
            sequence.queued = False
            self._queued -= 1
            self._queued_tokens -= sequence.prompt_tokens

    def _finish(self, event: Finished, now: float) -> None:
        sequence = self._open.pop(event.id)
        sequence.rank.open.remove(event.id)
        prompt_tokens = 0 if sequence.queued else sequence.prompt_tokens
        if sequence.queued and sequence.aborted and event.reason == "error":
            event = Finished(event.id, "abort")  # Aborted while it waited for a larger pool, which it never got.
        self._leave_queue(sequence)
        took_s = now - sequence.submitted_at
        self.metrics.count_end(took_s, prompt_tokens, sequence.output_tokens, streaming=sequence.streaming)
        if event.reason == "error":
            self.metrics.failed.inc()
        elif event.reason == "abort" and not sequence.complete:
            self.metrics.aborted.inc()
        if sequence.aborted and event.reason in ("stop", "length"):
            # It ended by itself before the abort arrived, but its last tokens were withheld.
            event = Finished(event.id, "abort", event.retractions, acceptance=event.acceptance)
        sequence.sink(sequence.index, event)

    def _end_all(self, reason: str) -> None:
        self.on_closed(reason)
        for id in list(self._open):
            self._finish(Finished(id, "error", message=reason), time.monotonic())
        for rank in self._ranks.values():
            while rank.tickets:
                if not (asker := rank.tickets.popitem()[1]).cancelled():
                    asker.set_exception(UnavailableError(reason))

    async def _watch(self, tick_s: float) -> None:
        while self.failure is None:
            await asyncio.sleep(tick_s)
            for rank in list(self._ranks.values()):
                if wrong := self._tick(rank):
                    reason = f"DP rank {rank.number} is stuck. {wrong}" if self._dispatch else wrong
                    self._schedulers.drop(rank.number, reason)
            if self._dispatch:
                self._avoid_slow_ranks(self._dispatch)
            busy = self._open or any(rank.tickets or rank.report.copying for rank in self._ranks.values())
            if self._health_asked or busy:
                self._health_asked = False
                self._schedulers.ping()

    def _tick(self, rank: _DpRank) -> str | None:
        asked = len(rank.tickets) > len(rank.readings)
        if (rank.open or asked or rank.report.copying) and not rank.polled:
            rank.polled = self._schedulers.send(rank.number, [Poll()])
        unanswered = self._schedulers.unanswered(rank.number)
        return rank.watchdog.tick(rank.report, rank.open, asked=asked, in_job=bool(rank.jobs), unanswered=unanswered)

    def _avoid_slow_ranks(self, dispatch: Dispatcher) -> None:
        dispatch.avoided = {number for number, rank in self._ranks.items() if rank.watchdog.slow}
        for rank in self._ranks.values() if len(dispatch.avoided) < len(self._ranks) else ():
            for id in sorted(rank.open) if rank.watchdog.frozen else ():
                self._move(id, dispatch)

    def _move(self, id: int, dispatch: Dispatcher) -> bool:
        """From a frozen or lost rank to another, if nothing has come of it yet."""
        sequence = self._open[id]
        if (request := sequence.movable) is None or sequence.aborted:
            return False
        if request.kv_transfer and sequence.submitted_at <= sequence.rank.heard_at:
            return False  # The rank may have asked for its prompt, which the prefill server hands over only once.
        self._schedulers.send(sequence.rank.number, [Abort(id)])
        sequence.rank.open.remove(id)
        dispatch.hear(sequence.rank.number, [Finished(id, "abort")])
        sequence.rank, sequence.movable = self._ranks[dispatch.place(id, request, self._cache_tokens())], None
        sequence.rank.open.add(id)
        self._schedulers.send(sequence.rank.number, [Submit(id, request)])
        return True

    def _cache_tokens(self) -> list[int]:
        tokens = [0] * len(self.workers)
        for number, rank in self._ranks.items():
            pools = rank.report.stats.pools
            tokens[number] = max(pools[tier].capacity for tier in ("kv", "host") if tier in pools)
        return tokens
