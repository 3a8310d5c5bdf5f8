"""The capacity planner: a trace replayed through the real scheduler and cache."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ledgerserve.bench.traces import BLOCK_TOKENS, TraceRequest
from ledgerserve.config.settings import Config
from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.protocol.messages import Command, Finished, Report, SequenceRequest, Started, Submit, Token
from ledgerserve.protocol.sampling import Sampling
from ledgerserve.scheduler.adder import Promise
from ledgerserve.scheduler.loop import StepLoop
from ledgerserve.scheduler.pacing import StepCost
from ledgerserve.scheduler.scheduler import Scheduler
from ledgerserve.simulator.audit import Auditor
from ledgerserve.simulator.cards import Layouts
from ledgerserve.simulator.executor import Clock, TimedExecutor
from ledgerserve.simulator.world import ScriptedMailbox, turns

AUDIT_EVERY_TURNS = 2000
PERCENTILES = 50, 90, 99
_MAY_STOP = Sampling(stop_token_ids=frozenset([1]))  # It never does, but the scheduler must not count on that.

Percentiles = dict[str, float] | None  # None where nothing was measured.


@dataclass(frozen=True)
class Forecast:
    completed: int
    too_large: int  # Refused on arrival.
    duration_s: float
    steps: int
    computed_tokens: int  # With what was computed again after a retraction.
    output_tokens_per_s: float | None
    hit_rate: float | None
    retractions: int
    mean_held: float | None  # Shares of the pool. The mean is over time.
    peak_held: float
    peak_waiting: int
    ttft_s: Percentiles
    tpot_s: Percentiles
    e2e_s: Percentiles
    mean_e2e_s: float | None
    flips: int
    flip_s: float


def replay(
    trace: Sequence[TraceRequest],
    config: Config,
    context_length: int,
    costs: StepCost | Layouts,
    ended: Callable[[], None] = lambda: None,
    promise: Promise | None = None,
) -> Forecast:
    """`ended` is called for each request that ends. With `Layouts`, the config's topology says which are used."""
    assert config.max_total_tokens is not None
    clock, topology, phase = Clock(), config.topology, None
    cost = costs if isinstance(costs, StepCost) else costs.pp.cost if topology.stages > 1 else costs.tp
    pools = PoolSizes(config.max_total_tokens // config.page_size)
    scheduler, executor = (
        Scheduler(config, pools, context_length, cost, stages=topology.stages),
        TimedExecutor(clock, cost),
    )
    if isinstance(costs, Layouts) and topology.pipeline_length > 1:
        executor = TimedExecutor(clock, cost, costs.pp, costs.flip if topology.flips else None)
        phase = costs.phase(config, scheduler, executor) if topology.flips else None
    scheduler.promise = promise or scheduler.promise
    auditor = Auditor(scheduler, config.max_running_requests, whole_prompts=promise is None)
    tally = _Tally(trace, clock, ended)
    mailbox = ScriptedMailbox(trace_script(trace), clock, tally.hear)
    loop = StepLoop(scheduler, executor, mailbox, lambda: clock.now_s, topology.stages, phase=phase)
    for turn in turns(loop, scheduler, mailbox):
        if turn % AUDIT_EVERY_TURNS == 0:
            auditor.check()
    auditor.check()
    return tally.forecast(scheduler.report())


def trace_script(trace: Sequence[TraceRequest]) -> Iterator[tuple[float, Command]]:
    """Each block of a prompt is one token, repeated. Output is token 0, which no block is."""
    tokens_of: dict[object, int] = {}
    for id, request in enumerate(trace):
        blocks: Sequence[object] = request.blocks or [("own", id)] * -(-request.prompt_tokens // BLOCK_TOKENS)
        tokens = array("i")
        for block in blocks:
            tokens += array("i", [tokens_of.setdefault(block, len(tokens_of) + 1)]) * BLOCK_TOKENS
        sequence = SequenceRequest(tokens=tokens[: request.prompt_tokens], max_new_tokens=request.output_tokens)
        sequence.sampling = _MAY_STOP
        yield request.arrival_s, Submit(id, sequence)


class _Tally:
    def __init__(self, trace: Sequence[TraceRequest], clock: Clock, ended: Callable[[], None]) -> None:
        self._trace, self._clock, self._ended = trace, clock, ended
        self._first_s: dict[int, float] = {}
        self._last_s: dict[int, float] = {}
        self._cached_tokens = self._peak_waiting = 0
        self._held = self._peak_held = self._held_seconds = self._heard_s = 0.0

    def hear(self, report: Report) -> None:
        now_s, kv = self._clock.now_s, report.stats.pools["kv"]
        for event in report.events:
            if isinstance(event, Token):
                self._first_s.setdefault(event.id, now_s)
            elif isinstance(event, Started):
                self._cached_tokens += event.cached_tokens
            elif isinstance(event, Finished):
                self._ended()
                if event.reason == "length":
                    self._last_s[event.id] = now_s
        self._held_seconds += self._held * (now_s - self._heard_s)
        self._held, self._heard_s = kv.held / kv.capacity, now_s
        self._peak_held = max(self._peak_held, self._held)
        self._peak_waiting = max(self._peak_waiting, report.stats.waiting)

    def forecast(self, last: Report) -> Forecast:
        done = [(self._trace[id], self._first_s[id], last_s) for id, last_s in self._last_s.items()]
        duration_s = self._clock.now_s
        return Forecast(
            completed=len(done),
            too_large=len(self._trace) - len(done),
            duration_s=duration_s,
            steps=last.steps,
            computed_tokens=last.computed_tokens,
            output_tokens_per_s=_ratio(sum(r.output_tokens for r, _, _ in done), duration_s),
            hit_rate=_ratio(self._cached_tokens, sum(r.prompt_tokens for r, _, _ in done)),
            retractions=last.stats.retractions,
            mean_held=_ratio(self._held_seconds, duration_s),
            peak_held=self._peak_held,
            peak_waiting=self._peak_waiting,
            ttft_s=_percentiles([first - r.arrival_s for r, first, _ in done]),
            tpot_s=_percentiles([(end - at) / (r.output_tokens - 1) for r, at, end in done if r.output_tokens > 1]),
            e2e_s=_percentiles([end - r.arrival_s for r, _, end in done]),
            mean_e2e_s=_ratio(sum(end - r.arrival_s for r, _, end in done), len(done)),
            flips=last.phase.flips if last.phase else 0,
            flip_s=last.phase.seconds if last.phase else 0.0,
        )


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _percentiles(values: list[float]) -> Percentiles:
    return {f"p{rank}": float(np.percentile(values, rank)) for rank in PERCENTILES} if values else None
