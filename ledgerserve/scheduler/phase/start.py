"""Measures both layouts and a flip, before any request."""

from collections import deque
from collections.abc import Callable

from ledgerserve.config.settings import Config
from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.protocol.maintenance import Flip, Maintainer
from ledgerserve.protocol.step import Executor, PendingStep, StepPlan
from ledgerserve.scheduler.pacing import measure_step_cost, probe_plan
from ledgerserve.scheduler.phase.costs import FlipCost, LayoutCost
from ledgerserve.scheduler.phase.policy import FlipPolicy

_PROBE_TOKENS = 256  # Enough for a link's rate to show beside its latency.


def settle_in_tp(
    config: Config,
    executor: Executor,
    maintainer: Maintainer,
    clock: Callable[[], float],
    flip: FlipCost,
    max_tokens: int,
    chunk_tokens: int,
) -> FlipPolicy | None:
    """The ranks must be in PP, as loading leaves them. `flip` learns its rate."""
    stages, size, is_auto = config.topology.pipeline_length, config.page_size, config.phase_flip_policy == "auto"
    probe = max(min(_PROBE_TOKENS, chunk_tokens, max_tokens // 2), 1)
    sizes = {"max_tokens": max_tokens, "chunk_tokens": chunk_tokens, "page_size": size, "probe_tokens": probe}
    pp = LayoutCost(measure_step_cost(executor, **sizes), stages) if is_auto else None
    if pp:
        pp.overlap = _measure_overlap(executor, clock, stages, probe, size)
    outcome = maintainer.maintain(Flip("tp"))
    assert outcome.refusal is None, outcome.refusal
    flip.observe(PoolSizes(0), outcome.seconds)
    return FlipPolicy({"tp": LayoutCost(measure_step_cost(executor, **sizes)), "pp": pp}, chunk_tokens) if pp else None


def _measure_overlap(executor: Executor, clock: Callable[[], float], stages: int, tokens: int, page_size: int) -> float:
    """Keeps the pipeline full, with slot 0 and the first pages."""
    plans = [probe_plan(tokens, tokens, page_size), *[StepPlan([], [], [0], [0], [tokens], [False])] * (2 * stages - 1)]
    pending, busy_s, began_s = deque[PendingStep](), 0.0, clock()
    for plan in plans:
        pending.append(executor.launch(plan))
        busy_s += pending.popleft().wait().seconds if len(pending) == stages else 0
    busy_s += sum(step.wait().seconds for step in pending)
    executor.free_slots([0])
    return min(busy_s / (clock() - began_s) * (len(plans) + stages - 1) / len(plans), stages)
