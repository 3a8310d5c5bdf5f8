"""An executor without a model, that only takes time."""

from dataclasses import dataclass
from typing import NamedTuple

from ledgerserve.protocol.groups import GROUPS, PoolSizes
from ledgerserve.protocol.maintenance import Flip, Job, Outcome
from ledgerserve.protocol.step import PendingStep, StepPlan, StepResult
from ledgerserve.scheduler.pacing import StepCost
from ledgerserve.scheduler.phase.costs import FlipCost


@dataclass
class Clock:
    now_s: float = 0.0

    def advance_to(self, moment_s: float) -> None:
        self.now_s = max(self.now_s, moment_s)


class Link(NamedTuple):
    """Between two devices."""

    bytes_per_s: float = float("inf")
    latency_s: float = 0.0


class Pipeline(NamedTuple):
    cost: StepCost  # Through all stages.
    parts: tuple[float, ...]  # Each stage's share of that.
    link: Link = Link()
    row_bytes: int = 0  # Of a token's hidden state.


@dataclass
class _Pending:
    executor: "TimedExecutor"
    result: StepResult
    done_s: float

    def wait(self) -> StepResult:
        self.executor.finish(self.done_s)
        return self.result


class TimedExecutor:
    """Devices that run steps in order, at the model's cost, and always sample token 0.

    With a `pipeline`, each stage and each link has a clock of its own. With `flip` too, it is one only after a flip.
    """

    def __init__(
        self, clock: Clock, cost: StepCost, pipeline: Pipeline | None = None, flip: FlipCost | None = None
    ) -> None:
        self._clock, self._whole, self._pipeline, self.flip = clock, Pipeline(cost, (1.0,)), pipeline, flip
        self._take(pipeline if pipeline and not flip else self._whole)

    @property
    def stages(self) -> int:
        return len(self._layout.parts)

    def launch(self, plan: StepPlan) -> PendingStep:
        layout, seconds = self._layout, self._cost.of_step(plan.starts, plan.counts)
        result = StepResult([0] * len(plan.slots), seconds)
        self.compute(plan, result)
        ready_s, more_s = self._clock.now_s, result.seconds - seconds + result.encode_seconds
        for stage, part in enumerate(layout.parts):
            if stage:
                sending_s = sum(plan.counts) * layout.row_bytes / layout.link.bytes_per_s
                self._sent_s[stage] = max(self._sent_s[stage], ready_s) + sending_s
                ready_s = self._sent_s[stage] + layout.link.latency_s
            ready_s = self._busy_s[stage] = max(self._busy_s[stage], ready_s) + part * seconds + more_s * (not stage)
        return _Pending(self, result, ready_s)

    def compute(self, plan: StepPlan, result: StepResult) -> None:
        """Fills in what the step gives."""

    def finish(self, done_s: float) -> None:
        self._clock.advance_to(done_s)

    def free_slots(self, slots: list[int]) -> None:
        """It keeps nothing about a slot."""

    def maintain(self, job: Job) -> Outcome:
        assert isinstance(job, Flip) and self._pipeline and self.flip
        seconds = self.flip.seconds(PoolSizes(*(len(job.in_use.get(group, ())) for group in GROUPS)))
        self._clock.advance_to(self._clock.now_s + seconds)
        self._take(self._pipeline if job.to == "pp" else self._whole)
        return Outcome(seconds=seconds)

    def _take(self, layout: Pipeline) -> None:
        self._layout, self._cost = layout, layout.cost
        self._busy_s, self._sent_s = [0.0] * self.stages, [0.0] * self.stages
