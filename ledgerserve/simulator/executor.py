"""An executor without a model, that only takes time."""

from dataclasses import dataclass

from ledgerserve.protocol.step import PendingStep, StepPlan, StepResult
from ledgerserve.scheduler.pacing import StepCost


@dataclass
class Clock:
    now_s: float = 0.0

    def advance_to(self, moment_s: float) -> None:
        self.now_s = max(self.now_s, moment_s)


@dataclass
class _Pending:
    executor: "TimedExecutor"
    result: StepResult
    done_s: float

    def wait(self) -> StepResult:
        self.executor.finish(self.done_s)
        return self.result


class TimedExecutor:
    """A device that runs steps in order, at the model's cost, and always samples token 0."""

    def __init__(self, clock: Clock, cost: StepCost) -> None:
        self._clock, self._cost = clock, cost
        self._busy_until_s = 0.0

    def launch(self, plan: StepPlan) -> PendingStep:
        result = StepResult([0] * len(plan.slots), self._cost.of_step(plan.starts, plan.counts))
        self.compute(plan, result)
        self._busy_until_s = max(self._busy_until_s, self._clock.now_s) + result.seconds + result.encode_seconds
        return _Pending(self, result, self._busy_until_s)

    def compute(self, plan: StepPlan, result: StepResult) -> None:
        """Fills in what the step gives."""

    def finish(self, done_s: float) -> None:
        self._clock.advance_to(done_s)

    def free_slots(self, slots: list[int]) -> None:
        """It keeps nothing about a slot."""
