"""The scheduler: arrivals and the results of steps and copies go in, plans and reports come out."""

import itertools
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable

from ledgerserve.config.settings import Config
from ledgerserve.mem_cache.adapter_slots import AdapterSlots
from ledgerserve.mem_cache.events import EventLog
from ledgerserve.mem_cache.kinds import make_groups
from ledgerserve.mem_cache.ledger import Ledger
from ledgerserve.protocol.copies import CopyDone
from ledgerserve.protocol.groups import PoolSizes, Window
from ledgerserve.protocol.kv_events import AllBlocksCleared, KvEvent, Medium
from ledgerserve.protocol.messages import (
    Acceptance,
    Answer,
    BlockReason,
    Chunked,
    Event,
    Finished,
    FinishReason,
    Floor,
    LedgerStats,
    Pooled,
    PromptScores,
    Report,
    Routed,
    Started,
    Submit,
    Token,
    Unblock,
    Wait,
)
from ledgerserve.protocol.phase import PhaseStats
from ledgerserve.protocol.sampling import Logprobs
from ledgerserve.protocol.step import Encode, StepPlan, StepResult, TowerShape, advances
from ledgerserve.scheduler.adder import PROMISES, PrefillAdder, share_budget
from ledgerserve.scheduler.batch import Rows, Step, make_step
from ledgerserve.scheduler.blocked import BlockedRequests
from ledgerserve.scheduler.images import UNPACED_S, Images, whole_images
from ledgerserve.scheduler.pacing import Pacer, StepCost
from ledgerserve.scheduler.request import Request, Run, by_age
from ledgerserve.scheduler.speculation import Speculation
from ledgerserve.scheduler.transfers import Transfers
from ledgerserve.scheduler.waiting import WaitingQueue

COPY_PATIENCE_S = 5.0  # How long a job waits for copies before it cancels them. A peer or a disk may take minutes.
SEND_CANCELLED = "The KV transfer was still under way when the server's weights or memory had to change. Try again."
_NO_PRICE = PoolSizes(0)


class Scheduler:
    """Owns every page id and state slot of its pools.

    [blocked --unblock-->] waiting --admit--> running --stop--> draining --release--> gone, or waiting if retracted

    A run drains while a step or a copy in flight still uses its pages; with none, `stop` releases it at once.
    """

    def __init__(
        self,
        config: Config,
        pools: PoolSizes,
        context_length: int,
        cost: StepCost | None = None,
        *,
        host: PoolSizes | None = None,
        window: Window | None = None,
        tower: TowerShape | None = None,
        dp_rank: int = 0,
        stages: int = 1,
    ) -> None:
        """`cost` is needed for `--target-itl-ms`. `stages` are those of the executor's pipeline."""
        self.stages, self._is_flipped = stages, False
        self.phase: PhaseStats | None = None
        self._reported_phase: PhaseStats | None = None
        self.gives_way: Callable[[float], bool] | None = None  # Asked after admission: whether a flip comes first.
        self._config, self._context_length, self._dp_rank = config, context_length, dp_rank
        self.chunk_tokens = config.chunk_tokens(context_length)
        self._kv_events: list[KvEvent] = []
        self.sizes = pools  # As they were given. Memory may move between them.
        self.refused_price = _NO_PRICE  # Of the last request that found no room.
        adapters = AdapterSlots(config.adapter_slots, evicts_by_use=config.lora_eviction_policy == "lru")
        self.ledger = self._open_ledger(pools, window, "GPU", adapters)
        self.host = self._open_ledger(host, window, "CPU_PINNED") if host else None
        self.transfers = Transfers(config, self.ledger, self.host)
        self.speculation = Speculation(config, self.ledger, self.chunk_tokens) if config.speculative_algorithm else None
        self.images = Images(tower) if tower else None
        self.promise = PROMISES[config.admission]
        self.requests: dict[int, Request] = {}  # Every unfinished one.
        self.blocked, self.waiting = BlockedRequests(config), WaitingQueue(config)
        self.ended: list[Finished] = []  # For the step loop to take.
        self.running: dict[Run, None] = {}  # These three are ordered sets.
        self.prefilling: dict[Run, None] = {}  # The running ones whose prompt is not all confirmed.
        self.draining: dict[Run, None] = {}
        self.in_flight: deque[Step] = deque()
        self.free_slots = list(reversed(range(config.max_running_requests)))
        self.paused = False
        self.settling = self.held_back = False  # Maintenance is waiting for copies to end; for steps to end.
        self.copy_patience_s = min(COPY_PATIENCE_S, config.watchdog_timeout / 2)
        self._pacer = None
        if config.target_itl_ms is not None:
            assert cost is not None
            self._pacer = Pacer(cost, config.target_itl_ms / 1000)
        self._arrivals = itertools.count()
        self.steps = self._computed_tokens = self._retractions = self._failed_bootstraps = 0
        self._retracted_tokens = 0, 0
        self._limits: list[int] = []  # Of the unfinished requests, ascending.
        self._wait: Wait | None = None
        self._events: list[Event] = []
        self._freed_slots: list[int] = []
        self.flush()

    @property
    def max_tokens(self) -> int:
        return min(self._context_length, self.sizes.pages * self.ledger.page_size)

    @property
    def is_between_steps(self) -> bool:
        return not (self.in_flight or self.ledger.needs_step)

    @property
    def has_news(self) -> bool:
        return bool(self._events or self._kv_events or self.transfers.unstarted) or self.phase != self._reported_phase

    @property
    def waits_for_turn(self) -> bool:
        """Whether only the prompts ahead of it keep the next request out."""
        return self._wait is not None and self._wait.reason == "compute"

    @property
    def floor(self) -> Floor:
        ledger, largest = self.ledger, self.ledger.pages_for(self._limits[-1] if self._limits else 1)
        promised = ledger.held + ledger.committed
        return Floor(ledger.floor(max(promised, largest)), promised, largest)

    def arrive(self, submit: Submit, now_s: float, blocked_on: set[BlockReason]) -> None:
        request = Request(submit, next(self._arrivals), now_s, blocked_on)
        assert request.id not in self.requests, f"sequence {request.id} was submitted twice"
        self.requests[request.id] = request
        insort(self._limits, request.limit)
        (self.blocked if blocked_on else self.waiting).add(request)
        if not request.prompt_len or request.limit > self.max_tokens:
            # The front end refuses these first. Let in, one would block the queue for ever.
            message = f"A sequence needs a prompt, and at most {self.max_tokens} tokens; this one has {request.limit}."
            self.finish(request, "error", message)

    def unblock(self, command: Unblock) -> None:
        if (request := self.requests.get(command.id)) is not None:
            request.kv_transfer = command.kv_transfer or request.kv_transfer
            self.blocked.lift(request, command.reason)
            if not request.blocked_on:
                self.waiting.add(request)

    def plan(self, now_s: float) -> StepPlan | None:
        """The next step: a row for each running decode, then prefill chunks. None if nothing can run."""
        while (deadline := self.blocked.first_deadline()) and deadline[0] <= now_s:
            self.finish(deadline[1], "error", *deadline[2])
        rows = self._choose_rows(now_s) if self._may_step() else Rows([], {}, [])
        if not (rows.decodes or rows.chunks or rows.encodes or self.ledger.needs_step):
            return None
        self.in_flight.append(make_step(self.steps + len(self.in_flight), rows, self.ledger))
        if self.images:
            self.in_flight[-1].plan.dropped_images = self.images.take_dropped()
        return self.in_flight[-1].plan

    def commit(self, result: StepResult) -> None:
        """Takes the result of the oldest step in flight."""
        number, plan, runs, decodes = self.in_flight.popleft()
        assert number == self.steps
        self._computed_tokens += sum(plan.counts)
        for row, failure in result.failures.items():
            self._computed_tokens -= plan.counts[row]
            runs[row].failed = True
            if not runs[row].request.finished:
                self.finish(runs[row].request, "error", *failure)
        for row, scores in result.prompt_logprobs.items():
            if not (request := runs[row].request).finished:
                request.score_from += len(scores)
                self._events.append(PromptScores(request.id, scores))
        for row, values in result.pooled.items():
            if not (request := runs[row].request).finished:
                self._events.append(Pooled(request.id, values))
        for row, choices in result.experts.items():
            if not (request := runs[row].request).finished:
                self._events.append(Routed(request.id, choices))
        if self.images and plan.encodes:
            for run in self.images.commit(result):
                assert result.encode_failure is not None
                if not run.request.finished:
                    self.finish(run.request, "error", *result.encode_failure)
        if self.speculation and not self._is_flipped:
            self.speculation.commit(plan, runs, result)
        self._advance(plan, runs, result)
        self.steps += 1  # Only now, so that no run is released before its cursors are final.
        for run in runs[decodes:]:
            self._end_chunk(run)
        for run in [run for run in self.draining if run.last_step == number]:
            self._release_if_unused(run)
        if decodes < len(runs) and not result.failures:
            self.transfers.observe("prefill", sum(plan.counts), result.seconds)
            if self._pacer and decodes:
                self._pacer.observe(plan, result.seconds)

    def end_copy(self, done: CopyDone) -> None:
        flight = self.transfers.finish(done)
        copy, run, request = flight.copy, flight.run, flight.run.request
        if done.error and copy.kv_transfer and not flight.cancelled and not request.finished:
            self.finish(request, "error", done.error)
        elif copy.last:
            request.kv_transfer = None
        elif run.loading and not run.stopped and done.error:
            request.avoids_tiers = True
            self._stop(run)  # Its state may be half written, so it starts again.
        elif run.loading and not run.stopped:
            self.transfers.take_in(flight, done)
            self._publish(run)
            self._gather_prefix(run)
        if run in self.draining:
            self._release_if_unused(run)

    def finish(self, request: Request, reason: FinishReason, message: str = "", status: int = 500) -> None:
        del self.requests[request.id]
        del self._limits[bisect_left(self._limits, request.limit)]
        request.finished = True
        self.ended.append(Finished(request.id, reason, request.retractions, message, request.acceptance, status))
        self._events.append(self.ended[-1])
        if request.blocked_on:
            self._failed_bootstraps += reason == "error" and "peer" in request.blocked_on
            for block in list(request.blocked_on):
                self.blocked.lift(request, block)
        elif request.run is None:
            self.waiting.remove(request)
        elif request.run.stopped:
            self.transfers.cancel(request.run)
        else:
            self._stop(request.run)

    def take_layout(self, stages: int) -> None:
        """After a phase flip. As a pipeline, those ranks verify no proposals."""
        self.stages, self._is_flipped = stages, stages > 1

    def retract_all(self) -> None:
        for run in list(self.running):
            self._retract(run)

    def cancel_copies(self) -> None:
        """A request that waited for KV computes it instead, and one that was sending it fails."""
        for flight in list(self.transfers.in_flight.values()):
            if flight.copy.kind == "send" and not flight.run.request.finished:
                self.finish(flight.run.request, "error", SEND_CANCELLED, 503)
            elif flight.copy.kind == "receive" and not flight.run.stopped:
                self._retract(flight.run)
            self.transfers.cancel_flight(flight)

    def excused(self, now_s: float) -> list[int]:
        """After a `plan`, which has ended the blocked requests that are overdue."""
        return [*(request.id for request in self.blocked), *self.transfers.excused(now_s)]

    def flush(self) -> None:
        """Empties every tier's tree. No run may be left."""
        reported = len(self._kv_events)
        for ledger in filter(None, (self.ledger, self.host)):
            ledger.flush()
        if self.images:
            self.images.flush()
        if self.ledger.tree.log:
            self._kv_events[reported:] = [AllBlocksCleared()]

    def report(self, answers: list[Answer] | None = None, excused: list[int] | None = None) -> Report:
        """What has happened since the last report."""
        report = Report(
            self._events,
            answers or [],
            self.stats(),
            self.floor,
            self.steps,
            self._computed_tokens,
            self.waiting.tokens + self.blocked.tokens,
            self.paused,
            self.speculation.acceptance if self.speculation else Acceptance(),
            self.transfers.counts(),
            self.transfers.ended,
            self._kv_events[:],
            self.blocked.counts(),
            self._failed_bootstraps,
            excused or [],
            self.sizes,
            retracted_tokens=self._retracted_tokens,
            phase=self.phase,
        )
        self._events, self.transfers.ended, self._kv_events[:], self._failed_bootstraps = [], [], [], 0
        self._reported_phase = self.phase
        return report

    def stats(self) -> LedgerStats:
        running, waiting = len(self.running) + len(self.draining), len(self.waiting) + self.blocked.count
        pools = self.ledger.all_stats("kv", "") | (self.host.all_stats("host", "host_") if self.host else {})
        if self.images:
            pools["image"] = self.images.stats()
        wait = (self._wait if self.waiting else None) or next(map(Wait, self.blocked.counts()), None)
        return LedgerStats(self._dp_rank, running, waiting, self._retractions, pools, wait)

    def take_freed_slots(self) -> list[int]:
        """The slots that the workers must empty before the next plan reaches them."""
        slots, self._freed_slots = self._freed_slots, []
        return slots

    def _open_ledger(
        self, sizes: PoolSizes, window: Window | None, medium: Medium, adapters: AdapterSlots | None = None
    ) -> Ledger:
        config = self._config
        log = EventLog(self._kv_events, medium, config.kv_events.format == "dynamo") if config.kv_events else None
        groups = make_groups(
            config, sizes, window, max(config.topology.pipeline_length, self.stages, 2) * self.chunk_tokens
        )
        return Ledger(sizes.pages, config.page_size, groups, log, adapters)

    def _may_step(self) -> bool:
        if self.paused:
            self._wait = Wait("pause")
            return False
        # In a pipeline no sequence decodes while it has a step in flight, so nothing needs to be foreseen.
        return not self.held_back and (self.stages > 1 or all(step.foreseeable for step in self.in_flight))

    def _choose_rows(self, now_s: float) -> Rows:
        decodes, retractions = self._next_decodes(), self._retractions
        short = {run for run in decodes if run.decode_end > run.mapped and not self._grow(run, run.decode_end)}
        if short or self._retractions > retractions:
            self._wait = Wait("kv_release")
        elif self.settling:
            self._wait = Wait("maintenance")
        elif self.waiting:
            self._admit(now_s)
        if self.gives_way and self.gives_way(now_s):
            return Rows([], {}, [])
        chunks = self._chunks(decodes) if self.prefilling else {}
        short.update(run for run, count in chunks.items() if not self._grow(run, run.scheduled + count))
        if short or self._retractions > retractions:
            decodes = [run for run in decodes if not run.stopped and run not in short]
            chunks = {run: count for run, count in chunks.items() if not run.stopped and run not in short}
        if self._retractions > retractions and not (decodes or chunks):
            return self._choose_rows(now_s)  # A pipeline's whole share was retracted, and no step would wake the loop.
        if not (self.speculation and decodes) or self._is_flipped:
            return Rows(decodes, chunks, [], self._encodes(decodes, chunks))
        depths = self.speculation.policy.choose(decodes, sum(chunks.values()))
        if any(run.last_step >= self.steps for run in depths):
            return Rows([], {}, [])  # Proposals follow a token that is known.
        return Rows(decodes, chunks, self.speculation.drafts(decodes, depths), self._encodes(decodes, chunks))

    def _next_decodes(self) -> list[Run]:
        decodes = [run for run in self.running if run.prefill_end <= run.scheduled < run.request.span]
        if self.stages == 1:
            return decodes
        # The first stage cannot go on until the last has sampled, so each step takes a share, and they take turns.
        ready = sorted((run for run in decodes if run.last_step < self.steps), key=lambda run: run.last_step)
        return ready[: -(-len(decodes) // self.stages)]

    def _admit(self, now_s: float) -> None:
        adder = PrefillAdder(
            self.ledger,
            self.promise,
            self.prefilling,
            self.transfers.awaiting_peer(),
            self.chunk_tokens,
            use_cache=self._config.uses_radix_cache,
            adapter_patience_s=self._config.lora_drain_wait_threshold,
        )
        admitted = []
        for run in adder.admit(self.waiting, self.free_slots, now_s):
            admitted.append(run.request)
            run.request.run, run.sources = run, self.transfers.sources(run)
            self.running[run] = self.prefilling[run] = None
            self._gather_prefix(run)
        for request in admitted:
            self.waiting.remove(request)
        self._wait, self.refused_price = adder.wait, adder.refused_price or _NO_PRICE

    def _gather_prefix(self, run: Run) -> None:
        """Goes on to its next source, or else lets it start."""
        run.loading = self.transfers.load(run)
        if run.loading:
            return
        if not run.request.started:
            run.request.started = True
            self._events.append(Started(run.request.id, run.cached, run.from_host, run.from_storage, self._dp_rank))
        self.transfers.send(run)

    def _chunks(self, decodes: list[Run]) -> dict[Run, int]:
        if self.images:
            self.images.hold(self.prefilling)
            if self._pacer and decodes and self.images.has_turn:
                return {}
        wanted = {run: count for run in self.prefilling if (count := run.longest_chunk(self.ledger.page_size))}
        budget = self.chunk_tokens
        if self._pacer and decodes and wanted:
            furthest = max(run.scheduled for run in wanted)
            budget = self._pacer.budget([run.scheduled for run in decodes], furthest, budget)
        chunks = share_budget(wanted, budget)
        return whole_images(chunks, wanted) if self.images and self.images.tower.whole else chunks

    def _encodes(self, decodes: list[Run], chunks: dict[Run, int]) -> list[Encode]:
        """A paced step has time for prompt tokens or for the tower, so they take turns."""
        if not (self.images and self.prefilling):
            return []
        if self._pacer is None:
            return self.images.plan(UNPACED_S)
        if decodes and chunks:
            self.images.had_turn = False
            return []
        return self.images.plan(self._pacer.tower_s([run.scheduled for run in decodes]))

    def _grow(self, run: Run, tokens: int) -> bool:
        """Gets `run` pages for `tokens`, by retracting the youngest if need be. False if it must sit this step out."""
        while not run.stopped:
            if self.ledger.grow(run.lease, tokens, run.computed):
                return True
            if self.draining or (run.lease.holds and run.computed < run.prefill_end <= run.scheduled):
                return (
                    False  # Pages are on their way back, from others or from its last chunks: retract no one for them.
                )
            may_get_more = self.ledger.sizes != self.sizes
            assert len(self.running) > 1 or may_get_more, f"sequence {run.request.id} does not fit the pool alone"
            # Breaking off a KV transfer would fail the request on the prefill side, and so at the router.
            youngest = max(self.running.keys() - self.transfers.receivers(), key=by_age)
            if youngest is min(self.running, key=by_age):
                return False
            self._retract(youngest)
        return False

    def _advance(self, plan: StepPlan, runs: list[Run], result: StepResult) -> None:
        logprobs, verdicts = result.logprobs, result.verdicts
        rows = zip(itertools.count(), runs, advances(plan), plan.samples, result.tokens, strict=False)
        for row, run, count, sampled, token in rows:
            if run.failed:
                continue
            run.computed += count
            if sampled:
                self._append(run.request, token, logprobs.get(row))
            if verdicts and (verdict := verdicts.get(row)):
                for token, scores in itertools.zip_longest(verdict.tokens, verdict.logprobs):
                    self._append(run.request, token, scores)
                if self.ledger.rewinds:  # Otherwise a state has not seen them, and the next row has them again.
                    run.scheduled = run.computed = run.computed + len(verdict.tokens)

    def _append(self, request: Request, token: int, logprobs: Logprobs | None) -> None:
        if request.finished:
            return
        request.append(token)
        self._events.append(Token(request.id, token, logprobs))
        if token in request.sampling.stop_token_ids:
            self.finish(request, "stop")
        elif len(request.tokens) == request.limit:
            self.finish(request, "length")

    def _end_chunk(self, run: Run) -> None:
        request = run.request
        if not run.stopped:
            self._publish(run)
            self.ledger.advance(run.lease, run.computed)
            self.transfers.send(run)
            if self.images:
                self.images.advance(run)
            if run.computed >= run.prefill_end:
                del self.prefilling[run]
            else:
                self._events.append(Chunked(request.id))
        if run.computed == request.limit and not request.finished:
            self.finish(request, "length")  # It wanted no output.

    def _publish(self, run: Run) -> None:
        in_use = run.last_step >= self.steps or run.copies > 0
        cached = self._config.uses_radix_cache and not run.request.whole
        if cached and self.ledger.publish(run.lease, run.request.inputs, run.confirmed, in_use=in_use):
            run.mapped = 0

    def _retract(self, run: Run) -> None:
        self._retractions += 1
        request, (prompt, output) = run.request, self._retracted_tokens
        request.retractions += 1
        self._retracted_tokens = prompt + request.prompt_len, output + len(request.tokens) - request.prompt_len
        self._stop(run)

    def _stop(self, run: Run) -> None:
        run.stopped = True
        del self.running[run]
        self.prefilling.pop(run, None)
        self.draining[run] = None
        self.transfers.cancel(run)
        self._release_if_unused(run)

    def _release_if_unused(self, run: Run) -> None:
        """The one way out. What was computed goes to the cache, so a retracted request resumes from it."""
        self._publish(run)  # At once: the next turn may arrive while the last step is in flight.
        # Released under a step or a copy, its pages could be given to another request and overwritten.
        if run.last_step >= self.steps or run.copies:
            return
        if not (run.saved or self.settling):
            run.saved = True
            self.transfers.save(run)
            if run.copies:
                return
        del self.draining[run]
        self.ledger.release(run.lease)
        if self.images:
            self.images.release(run)
        self.free_slots.append(run.slot)
        if run.last_step >= 0:
            self._freed_slots.append(run.slot)
        run.request.run = None
        if not run.request.finished:
            self.waiting.add(run.request)
