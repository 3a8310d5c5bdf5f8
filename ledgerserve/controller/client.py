"""The controller's side of the schedulers: it passes on commands and reports, and notices when progress stops."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Sequence, Set
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import reduce
from typing import Protocol

import msgspec

from ledgerserve.config.settings import Config
from ledgerserve.controller.ledger_view import ledger_row
from ledgerserve.controller.metrics import Metrics
from ledgerserve.controller.replicas.failover import Failover
from ledgerserve.controller.sequences import RETRY_AFTER_S, OpenSequences, Sink
from ledgerserve.controller.watchdog import Watchdog
from ledgerserve.protocol.errors import UnavailableError
from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.protocol.maintenance import Measure
from ledgerserve.protocol.messages import (
    Answer,
    Command,
    Flush,
    ForceLayout,
    Maintain,
    Poll,
    Question,
    Ready,
    Report,
    Resize,
    SequenceRequest,
)

logger = logging.getLogger(__name__)

OnLoss = Callable[[int, str, bool], None]  # Takes a DP rank, the reason, and whether it was killed from outside.
PROBE_TIMEOUT_S, _PROBE_POLL_S = 20, 0.02
NO_REPLICA = "No replica is in service now."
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

    def listen(self, receive: Callable[[Report], None], on_loss: OnLoss, on_failure: Callable[[str], None]) -> None:
        """`on_loss` gets a DP rank that will not be heard again unless it is restarted."""

    def drop(self, dp_rank: int, reason: str, /) -> None:
        """Ends its replica. That is a loss, or a failure if it is the only one."""

    async def restart(self, dp_rank: int, /) -> Ready:
        """Starts a lost one as at first. Raises LedgerserveError, and leaves it lost, if that fails."""

    def fail(self, reason: str) -> None: ...


@dataclass(slots=True, eq=False)
class _DpRank:
    """A scheduler, for as long as it lives."""

    number: int
    report: Report
    watchdog: Watchdog
    tickets: dict[int, "asyncio.Future[Answer | None]"] = field(default_factory=dict)
    jobs: set[int] = field(default_factory=set)  # The tickets of `Resize`, `Maintain` and `ForceLayout`,
    readings: set[int] = field(default_factory=set)  # but for those that only measure.
    polled: bool = False
    loss: str | None = None


class SchedulerClient:
    """Lives on the event loop. Every submitted sequence gets exactly one `Finished`, even if a scheduler dies."""

    def __init__(self, config: Config, schedulers: Schedulers, ready: list[Ready]) -> None:
        self.workers, self.hosts = [rank.worker for rank in ready], schedulers.hosts  # By DP rank.
        self.worker = self.workers[0]
        self._ranks = {at: _DpRank(at, rank.report, Watchdog(config)) for at, rank in enumerate(ready)}  # In service.
        self.lost: dict[int, str] = {}  # What has become of the others.
        self._joining: dict[int, _DpRank] = {}  # Those of them that have restarted. They get only what `ask` sends.
        self._changed, self.sizes = asyncio.Event(), PoolSizes(0)
        self._note_sizes()
        self.metrics = Metrics(config, self.worker, lambda: self.reports)
        self.failure: str | None = None
        self.failed = asyncio.Event()
        self._config, self._schedulers = config, schedulers
        self.failover, self._tickets = Failover(config, self.reports, schedulers.send), itertools.count()
        self._sequences = OpenSequences(config, self.metrics)
        self.queue_place = self._sequences.queue_place
        self._stopping = self._health_asked = False
        self.on_closed: Callable[[str], None] = lambda reason: None  # Told when no more is accepted.
        self.on_loss: Callable[[int, str], None] = lambda number, reason: self.fail(reason)  # Until all has started.
        self._watch_task = asyncio.create_task(self._watch(self._ranks[0].watchdog.tick_s))
        schedulers.listen(self._receive, self._lose, self.fail)

    @property
    def reports(self) -> list[Report]:
        """The latest of each DP rank in service. There is none while all are restarting."""
        return [rank.report for rank in self._ranks.values()]

    @property
    def open_by_rank(self) -> dict[int, Set[int]]:
        """By the ids that the schedulers know."""
        return {number: self.failover.open_on(number) for number in self._ranks}

    @property
    def capacity_tokens(self) -> int:
        return self.sizes.pages * self._config.page_size

    @property
    def has_ended(self) -> bool:
        return bool(self.failure or self._watch_task.cancelling())

    @property
    def open_sequences(self) -> int:
        return len(self._sequences)

    def unhealthy(self) -> str | None:
        return self.failure or (STOPPING if self._stopping else None)

    def health(self) -> str | None:
        """As `unhealthy`, and also what is no reason to refuse requests. It has even an idle server's ranks pinged."""
        self._health_asked = True
        return self.unhealthy() or next(filter(None, (rank.watchdog.held_up for rank in self._ranks.values())), None)

    def excused(self) -> set[int]:
        """The open sequences that wait for a peer, a copy or a grammar, if no rank can step until they have that."""
        busy = [(ids, self._ranks[number].report.excused) for number, ids in self.open_by_rank.items() if ids]
        if not all(excused for _, excused in busy):
            return set()
        return {id for ids, excused in busy for id in excused if id in ids}

    def submit(
        self, sequences: Sequence[SequenceRequest], sink: Sink, *, streaming: bool, queued: bool = True
    ) -> list[int]:
        """Takes all or none. Only `queued` ones count against the bound."""
        if reason := self.unhealthy():
            raise UnavailableError(reason, RETRY_AFTER_S)
        self.failover.check(sequences)
        if queued:
            self._sequences.enter_queue(sequences)
        ids = self.failover.submit(sequences)
        self._sequences.add(ids, sequences, sink, streaming=streaming, queued=queued)
        return ids

    def name_weights(self, version: str) -> None:
        """The next token of each sequence bears it."""
        self._sequences.weight_version = version

    def rank_of(self, id: int) -> int:
        """Of a sequence that has just been submitted."""
        return self.failover.rank_of(id)

    def abort(self, id: int, *, complete: bool = False) -> None:
        """The sink hears only the `Finished` after this. `complete` says that the answer is whole, as at a stop."""
        if self._sequences.abort(id, complete=complete):
            self.failover.abort(id)
            asyncio.get_running_loop().call_soon(self._pass_on_ended)  # Not now: the sink may be the caller.

    def expect_aborts(self) -> None:
        """Before a pause that aborts everything."""
        self.failover.expect_aborts()
        self._pass_on_ended()

    def tell_all(self, command: Command) -> None:
        """One that gets no answer, and that a scheduler which starts later can do without."""
        for number in () if self.has_ended else self._ranks:
            self._schedulers.send(number, [command])

    async def ask_all(self, question: Callable[[int], Question]) -> list[Answer]:
        """`question` makes the command from its ticket. The deadline of a job is the caller's.

        A DP rank that is lost meanwhile gives no answer.
        """
        answers = await asyncio.gather(*(self._ask(rank, question) for rank in self._ranks.values()))
        return [answer for answer in answers if answer is not None]

    async def ask(self, number: int, question: Callable[[int], Question]) -> Answer:
        """One DP rank, which need not be in service yet. Raises UnavailableError if it is lost."""
        if (rank := self._running.get(number)) is None:
            raise UnavailableError(f"DP rank {number} has died. The log has the cause.")
        if (answer := await self._ask(rank, question)) is None or rank.loss:
            raise UnavailableError(rank.loss or "")
        return answer

    async def restart(self, number: int) -> None:
        """A lost DP rank. It gets no sequences until `admit`. Raises LedgerserveError."""
        ready = await self._schedulers.restart(number)
        self._joining[number] = _DpRank(number, ready.report, Watchdog(self._config))

    def admit(self, number: int) -> None:
        self._ranks = dict(sorted({**self._ranks, number: self._joining.pop(number)}.items()))
        del self.lost[number]
        self._note_sizes()
        self.failover.join(self._ranks[number].report)
        self._changed.set()

    def give_up(self, number: int, reason: str) -> None:
        """A lost DP rank will not come back."""
        self.lost[number] = reason
        self.failover.give_up(number, reason)
        self._pass_on_ended()

    async def wait_for_replica(self) -> None:
        """Restarts have deadlines, and the server fails when none is left to try."""
        while not self._ranks:
            if self.has_ended:
                raise UnavailableError(self.failure or STOPPING)
            self._changed.clear()
            await self._changed.wait()

    def drop(self, number: int, reason: str) -> None:
        """If it is still running."""
        if number in self._running:
            self._schedulers.drop(number, reason)

    def drop_late(self, reason: str) -> None:
        """The replicas that have not answered a job."""
        for rank in [rank for rank in self._running.values() if rank.jobs or rank.readings]:
            self.drop(rank.number, reason)

    async def flush(self) -> str | None:
        """Why a cache could not be flushed, or None if all were."""
        return next(filter(None, (answer.refusal for answer in await self.ask_all(Flush))), None)

    async def probe(self) -> str | None:
        """Why the model is unhealthy, or None once each rank has finished a step or is paused."""
        before = {rank: rank.report.steps for rank in self._ranks.values()}
        deadline, probed = time.monotonic() + PROBE_TIMEOUT_S, set[int]()
        with ExitStack() as sent:  # Behind a pause, one would wait until the watchdog took it for stuck work.
            while not self.unhealthy():
                ranks = [
                    one for one in self._ranks.values() if one.report.steps == before.get(one) and not one.report.paused
                ]
                if not ranks:
                    return None if self._ranks else NO_REPLICA
                if time.monotonic() > deadline:
                    return f"The model has finished no step for {PROBE_TIMEOUT_S} s."
                # Anyone's step is proof. An earlier probe counts as open work too, so a rank never has more than one.
                idle = {one.number for one in ranks if self.failover.open_on(one.number) <= set(one.report.excused)}
                idle, probed = idle - probed, idle | probed
                probes = [
                    SequenceRequest(tokens=[0], max_new_tokens=int(self.worker.generates), dp_rank=at) for at in idle
                ]
                for id in self.submit(probes, Sink(), streaming=False, queued=False):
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

    @property
    def _running(self) -> dict[int, _DpRank]:
        return self._ranks | self._joining if self._joining else self._ranks

    def _note_sizes(self) -> None:
        """What the pools of every rank have. While all are restarting, what they had."""
        self.sizes = reduce(PoolSizes.at_most, [report.sizes for report in self.reports] or [self.sizes])

    def _lose(self, number: int, reason: str, killed: bool) -> None:
        if self.has_ended:
            return
        if (rank := self._joining.pop(number, None)) is None:
            rank = self._ranks.pop(number)
            self._note_sizes()
            self._log_end(f"DP rank {number} is lost. {reason}", [rank.report])
            self.failover.lose(number, reason, killed=killed)
            self._pass_on_ended()
            self.on_loss(number, reason)
        rank.loss = reason
        for asker in rank.tickets.values():
            if not asker.cancelled():
                asker.set_result(None)

    def _log_end(self, reason: str, reports: list[Report]) -> None:
        rows = (msgspec.json.encode(ledger_row(report, self.worker)).decode() for report in reports)
        logger.error("%s Last ledger: %s", reason, " ".join(rows))

    async def _ask(self, rank: _DpRank, question: Callable[[int], Question]) -> Answer | None:
        if self.failure or self._watch_task.done():
            raise UnavailableError(self.failure or STOPPING)
        if rank.loss:
            return None
        command = question(next(self._tickets))
        self._schedulers.send(rank.number, [command])
        if isinstance(command, Resize | Maintain | ForceLayout):
            measures = isinstance(command, Maintain) and isinstance(command.job, Measure)
            (rank.readings if measures else rank.jobs).add(command.ticket)
        rank.tickets[command.ticket] = waiting = asyncio.get_running_loop().create_future()
        answer: Answer | None = await waiting
        empties = isinstance(command, Flush) or (isinstance(command, Maintain) and command.discard)
        if empties and answer and answer.refusal is None:
            self.failover.forget_cache(rank.number)
        return answer

    def _receive(self, report: Report) -> None:
        if self.has_ended:
            return
        rank = self._running[report.stats.dp_rank]
        before, rank.report, rank.polled = rank.report, report, False
        if report.sizes != before.sizes:
            self._note_sizes()
        if rank.number in self._ranks:
            self._sequences.hear(report, self.failover.hear(report))
        for answer in report.answers:
            rank.jobs.discard(answer.ticket)
            rank.readings.discard(answer.ticket)
            if not (asker := rank.tickets.pop(answer.ticket)).cancelled():
                asker.set_result(answer)

    def _pass_on_ended(self) -> None:
        for event in () if self.has_ended else self.failover.take_ended():
            self._sequences.finish(event, time.monotonic())

    def _end_all(self, reason: str) -> None:
        self.on_closed(reason)
        self._sequences.fail_all(reason)
        self._changed.set()
        for rank in self._running.values():
            while rank.tickets:
                if not (asker := rank.tickets.popitem()[1]).cancelled():
                    asker.set_exception(UnavailableError(reason))

    async def _watch(self, tick_s: float) -> None:
        while self.failure is None:
            await asyncio.sleep(tick_s)
            for rank in list(self._running.values()):
                if (wrong := self._tick(rank)) and rank.watchdog.pause_is_overdue:
                    self.fail(wrong)  # A restarted replica would only be paused again.
                    return
                if wrong:
                    reason = f"DP rank {rank.number} is stuck. {wrong}" if len(self.workers) > 1 else wrong
                    self._schedulers.drop(rank.number, reason)
            self._avoid_slow_ranks()
            self.failover.tick(tick_s)
            self._pass_on_ended()
            busy = self._sequences or any(rank.tickets or rank.report.copying for rank in self._running.values())
            if self._health_asked or busy:
                self._health_asked = False
                self._schedulers.ping()

    def _tick(self, rank: _DpRank) -> str | None:
        asked, ids = len(rank.tickets) > len(rank.readings), self.failover.open_on(rank.number)
        if (ids or asked or rank.report.copying) and not rank.polled:
            rank.polled = self._schedulers.send(rank.number, [Poll()])
        unanswered = self._schedulers.unanswered(rank.number)
        return rank.watchdog.tick(rank.report, ids, asked=asked, in_job=bool(rank.jobs), unanswered=unanswered)

    def _avoid_slow_ranks(self) -> None:
        self.failover.avoid({number for number, rank in self._ranks.items() if rank.watchdog.slow})
        for number, rank in self._ranks.items():
            if rank.watchdog.frozen:
                self.failover.evacuate(number, started=rank.watchdog.long_frozen)
