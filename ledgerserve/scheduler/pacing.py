"""`--target-itl-ms`: a model of what a step costs, and the prefill budget that follows from it."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from ledgerserve.protocol.sampling import Sampling
from ledgerserve.protocol.step import Executor, NewSequence, PageRun, StepPlan

# Prompts advance by this much even when decoding alone misses the target.
MIN_CHUNK_TOKENS = 16
PROBE_CHUNK_TOKENS = 96
PROBE_CONTEXT_TOKENS = 4096
LEARNING_RATE = 0.3
TOWER_SHARE = 0.85  # Of the spare time, since the estimate of its stages is rough.


@dataclass(frozen=True)
class StepCost:
    """In seconds."""

    per_step: float  # Mostly reading the weights.
    per_token: float  # The linear layers' arithmetic.
    per_context_token: float  # Reading a row's KV, once whatever its length.
    per_pair: float  # Attention's arithmetic, for one query and one key.

    def of_row(self, start: int, count: int) -> float:
        pairs = count * (start + count / 2)
        return self.per_token * count + self.per_context_token * (start + count) + self.per_pair * pairs

    def of_step(self, starts: Sequence[int], counts: Sequence[int]) -> float:
        return self.per_step + sum(map(self.of_row, starts, counts))


def probe_plan(context: int, tokens: int, page_size: int) -> StepPlan:
    """The first step of a sequence on slot 0, state 0 and the first pages."""
    new = NewSequence(0, [0] * context, context, Sampling(), score_from=context, state=0)
    return StepPlan([new], [PageRun(0, 0, list(range(-(-context // page_size))))], [0], [0], [tokens], [False])


def measure_step_cost(
    executor: Executor, *, max_tokens: int, chunk_tokens: int, page_size: int, probe_tokens: int = PROBE_CHUNK_TOKENS
) -> StepCost:
    """Times five steps, before any request has a slot or a page."""
    context = min(max_tokens, PROBE_CONTEXT_TOKENS)
    large = max(min(probe_tokens, chunk_tokens, context // 2), 1)
    small = max(large // 4, 1)
    executor.launch(probe_plan(context, large, page_size)).wait()

    def seconds(start: int, count: int) -> float:
        plan = StepPlan([], [], [0], [start], [count], [False])
        return min(executor.launch(plan).wait().seconds for _ in range(2))

    def slope(extra_s: float, extra_units: int) -> float:
        return max(extra_s, 0.0) / max(extra_units, 1)

    one_s, small_s, large_s = seconds(0, 1), seconds(0, small), seconds(0, large)
    late_one_s, late_large_s = seconds(context - 1, 1) - one_s, seconds(context - large, large) - large_s
    executor.free_slots([0])
    per_token = slope(large_s - small_s, large - small)
    per_pair = slope(late_large_s - late_one_s, (large - 1) * (context - large))
    per_context_token = slope(late_one_s - per_pair * context, context)
    # A first token is not free even where reading the weights hides the arithmetic of a few.
    return StepCost(max(small_s - small * per_token, one_s / 10), per_token, per_context_token, per_pair)


class Pacer:
    """Keeps steps near a target time. The model gives their shape; recent steps correct its scale."""

    def __init__(self, cost: StepCost, target_s: float) -> None:
        self._cost, self._target_s = cost, target_s
        self._scale = 1.0

    def spare_s(self, decode_starts: list[int]) -> float:
        """The time that a step has left beside these decodes."""
        return self._target_s - self._scale * self._cost.of_step(decode_starts, [1] * len(decode_starts))

    def tower_s(self, decode_starts: list[int]) -> float:
        """The vision tower's part of such a step. It advances even when decoding alone misses the target."""
        spare_s = self.spare_s(decode_starts)
        return max(TOWER_SHARE * spare_s, (self._target_s - spare_s) / 4)

    def budget(self, decode_starts: list[int], prefill_start: int, most: int) -> int:
        """The prompt tokens, from `prefill_start` on, that fit in a step beside these decodes."""
        spare_s = self.spare_s(decode_starts) / self._scale
        fitting = bisect_right(range(1, most + 1), spare_s, key=lambda count: self._cost.of_row(prefill_start, count))
        return min(max(fitting, MIN_CHUNK_TOKENS), most)

    def observe(self, plan: StepPlan, seconds: float) -> None:
        error = seconds / (self._scale * self._cost.of_step(plan.starts, plan.counts))
        # Bounded, so that one step which lost its processor does not shrink the next many.
        self._scale *= min(max(error, 0.5), 2.0) ** LEARNING_RATE
