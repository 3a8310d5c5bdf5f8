"""Executors without a model: one that only takes time, and one that also knows what every page holds."""

import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from ledgerserve.protocol.sampling import Logprobs, Sampling
from ledgerserve.protocol.step import Join, PendingStep, StepPlan, StepResult
from ledgerserve.scheduler.pacing import StepCost
from ledgerserve.simulator.violation import require

VOCAB_SIZE = 6  # Small, so that sequences often agree by chance.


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
        self._busy_until_s = max(self._busy_until_s, self._clock.now_s) + result.seconds
        return _Pending(self, result, self._busy_until_s)

    def compute(self, plan: StepPlan, result: StepResult) -> None:
        """Fills in what the step gives."""

    def finish(self, done_s: float) -> None:
        self._clock.advance_to(done_s)

    def vacate(self, slots: list[int]) -> None:
        """It keeps nothing about a slot."""

    def pages_in_use(self) -> list[tuple[int, list[int]]]:
        """The slot and the pages of each row in flight, as far as they are known."""
        return []


def extend_kv(kv: list[int], tokens: Sequence[int], sampling: Sampling) -> None:
    """The fake model's KV for each position is a hash of all that leads to it.

    Workers never see a cache salt, so scenarios put its number in `choice`. A hit across salts then reads as foreign.
    """
    for token in tokens[len(kv) :]:
        kv.append(hash((kv[-1] if kv else sampling.choice, token)))


def sample(kv: int, sampling: Sampling) -> int:
    return hash((kv, sampling.seed)) % VOCAB_SIZE


@dataclass
class _Slot:
    join: Join
    tokens: list[int]
    kv: list[int] = field(default_factory=list)  # What its pages ought to hold.
    pages: list[int] = field(default_factory=list)
    failed: bool = False


class CheckingExecutor(TimedExecutor):
    """Runs a fake model through the page tables that it is given, and fails at any stale or foreign read."""

    def __init__(self, clock: Clock, cost: StepCost, *, pages: int, page_size: int, rng: random.Random) -> None:
        super().__init__(clock, cost)
        self.failure_rate = 0.0  # Of steps. Half of the failures take one row, and half take all.
        self.slots: dict[int, _Slot] = {}
        self._memory: list[list[int | None]] = [[None] * page_size for _ in range(pages)]
        self._page_size, self._rng = page_size, rng
        self._in_flight: deque[list[tuple[int, list[int]]]] = deque()

    def compute(self, plan: StepPlan, result: StepResult) -> None:
        for join in plan.joins:
            require(join.slot not in self.slots, f"slot {join.slot} was filled before it was vacated")
            self.slots[join.slot] = _Slot(join, list(join.tokens))
        for run in plan.page_runs:
            pages = self.slots[run.slot].pages
            require(run.index <= len(pages), f"slot {run.slot} has a gap in its page table")
            pages[run.index : run.index + len(run.pages)] = run.pages
        require(len(set(plan.slots)) == len(plan.slots), "a slot has two rows in one step")
        if self._rng.random() < self.failure_rate:
            rows = range(len(plan.slots))
            failing = rows if self._rng.random() < 0.5 else [self._rng.choice(rows)]
            result.failures = dict.fromkeys(failing, "injected")
        # All rows write before any reads, as on a device: a page that two rows share by mistake then shows.
        for row in range(len(plan.slots)):
            self._write(plan, row, result)
        self._in_flight.append([(plan.slots[row], self._read(plan, row)) for row in range(len(plan.slots))])

    def finish(self, done_s: float) -> None:
        super().finish(done_s)
        self._in_flight.popleft()

    def vacate(self, slots: list[int]) -> None:
        require(not set(slots) & {slot for slot, _ in self.pages_in_use()}, "a slot was vacated under a step in flight")
        for slot in slots:
            require(self.slots.pop(slot, None), f"slot {slot} was vacated twice")

    def pages_in_use(self) -> list[tuple[int, list[int]]]:
        return [row for step in self._in_flight for row in step]

    def _write(self, plan: StepPlan, row: int, result: StepResult) -> None:
        require(plan.slots[row] in self.slots, f"empty slot {plan.slots[row]} was given a row")
        slot, start, size = self.slots[plan.slots[row]], plan.starts[row], self._page_size
        end, join = start + plan.counts[row], slot.join
        require(start < end <= min(len(slot.tokens), len(slot.pages) * size), "a row has no tokens or no pages")
        slot.failed |= row in result.failures
        extend_kv(slot.kv, slot.tokens, join.sampling)
        for position in range(start, end):
            self._memory[slot.pages[position // size]][position % size] = None if slot.failed else slot.kv[position]
        scored = range(max(start + 1, join.score_from), min(end + 1, join.prompt_len))
        if scored and not slot.failed:
            result.prompt_logprobs[row] = [Logprobs(-position, [], []) for position in scored]
        if plan.samples[row]:
            require(end == len(slot.tokens), "a row sampled before its sequence's end")
            result.tokens[row] = sample(slot.kv[-1], join.sampling)
            slot.tokens.append(result.tokens[row])

    def _read(self, plan: StepPlan, row: int) -> list[int]:
        slot, end = self.slots[plan.slots[row]], plan.starts[row] + plan.counts[row]
        pages = slot.pages[: -(-end // self._page_size)]
        found = [kv for page in pages for kv in self._memory[page]]
        require(slot.failed or found[:end] == slot.kv[:end], f"slot {plan.slots[row]} read a stale or foreign page")
        return pages
