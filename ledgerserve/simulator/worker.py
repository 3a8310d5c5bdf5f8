"""An executor that runs the fake model through the page tables that it is given, and fails at any wrong read."""

import random
from array import array
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from ledgerserve.protocol.copies import Units
from ledgerserve.protocol.errors import Failure
from ledgerserve.protocol.groups import FULL
from ledgerserve.protocol.maintenance import CheckWeights, Flip, Job, Measure, Outcome, Reshape
from ledgerserve.protocol.sampling import ExpertChoices, Logprobs
from ledgerserve.protocol.step import Draft, NewSequence, StepPlan, StepResult, Verdict
from ledgerserve.scheduler.pacing import StepCost
from ledgerserve.scheduler.phase.costs import FlipCost
from ledgerserve.simulator.executor import Clock, Pipeline, TimedExecutor
from ledgerserve.simulator.groups.base import Row
from ledgerserve.simulator.model import VOCAB_SIZE, Memory, extend_kv, pooled, sample
from ledgerserve.simulator.tower import FakeTower
from ledgerserve.simulator.violation import require


class Use(NamedTuple):
    """What a row in flight touches."""

    slot: int
    pages: list[int]
    units: Units


@dataclass
class _Slot:
    new: NewSequence
    tokens: list[int]
    kv: list[int] = field(default_factory=list)  # What its pages ought to hold.
    pages: list[int] = field(default_factory=list)
    states: list[int] = field(default_factory=list)  # Those that have been pooled.
    failed: bool = False
    told_experts: bool = False


class CheckingExecutor(TimedExecutor):
    def __init__(
        self,
        clock: Clock,
        cost: StepCost,
        memory: Memory,
        rng: random.Random,
        *,
        pipeline: Pipeline | None = None,
        flip: FlipCost | None = None,
        tower: FakeTower | None = None,
    ) -> None:
        super().__init__(clock, cost, pipeline, flip)
        self.failure_rate = 0.0  # Of steps. Half of the failures take one row, and half take all.
        self.refusal_rate = 0.0  # Of flips.
        self.slots: dict[int, _Slot] = {}
        self._memory, self._rng = memory, rng
        self.tower = tower
        self._adapters: dict[int | None, bytes] = {}  # By adapter slot. None stands for the base model.
        self._in_flight: deque[list[Use]] = deque()

    def compute(self, plan: StepPlan, result: StepResult) -> None:
        self._prepare(plan)
        rows = range(len(plan.slots))
        if rows and self._rng.random() < self.failure_rate:
            failed = rows if self._rng.random() < 0.5 else [self._rng.choice(rows)]
            result.failures = dict.fromkeys(failed, Failure("injected"))
        if self.tower:
            images = [self.slots[slot].new.images for slot in plan.slots]
            self.tower.run(plan, images, result, fails=bool(plan.encodes) and self._rng.random() < self.failure_rate)
        for group in self._memory.groups.values():
            group.begin(plan)
        proposals = {draft.row: self._propose(draft, plan) for draft in plan.drafts}
        # All rows write before any reads, as on a device: a page that two rows share by mistake then shows.
        written = [self._write(plan, row, proposals.get(row, []), result) for row in rows]
        self._in_flight.append(list(map(self._read, written)))
        for group in self._memory.groups.values():
            group.end(plan)
        for draft in plan.drafts:
            if draft.depth and draft.row not in result.failures:
                result.verdicts[draft.row] = self._verify(self.slots[plan.slots[draft.row]], proposals[draft.row])
        result.draft_seconds = self._cost.per_token * max((draft.depth for draft in plan.drafts), default=0)
        result.seconds += result.draft_seconds + self._cost.per_token * sum(map(len, proposals.values()))

    def finish(self, done_s: float) -> None:
        super().finish(done_s)
        for use in self._in_flight.popleft():  # In a pipeline, a draft head writes its KV only now.
            require(self.slots[use.slot].pages[: len(use.pages)] == use.pages, "pages were remapped under a step")

    def free_slots(self, slots: list[int]) -> None:
        require(not set(slots) & {use.slot for use in self.in_use()}, "a slot was freed under a step in flight")
        for slot in slots:
            require(self.slots.pop(slot, None), f"slot {slot} was freed twice")

    def maintain(self, job: Job) -> Outcome:
        require(not self._in_flight, "maintenance began under a step in flight")
        if isinstance(job, Measure | CheckWeights):
            return Outcome()
        if isinstance(job, Flip):
            require((job.to == "pp") == (self.stages == 1), "a flip was to the layout that the ranks have")
            if self._rng.random() < self.refusal_rate:
                return Outcome("injected")
            self._memory.keep_only(job.in_use)
            return super().maintain(job)
        require(isinstance(job, Reshape) or not (self.flip and self.stages > 1), "a job that needs TP ran in PP")
        memory, fails = self._memory, self._rng.random() < 0.2
        if not isinstance(job, Reshape):
            if not fails:
                memory.wipe()  # What the old weights computed is worthless.
                if self.tower:
                    self.tower.wipe()
            return Outcome("injected" if fails else None)
        for source, target in job.moves[FULL].items():
            memory.kv[target], memory.draft_kv[target] = memory.kv[source], memory.draft_kv[source]
        for key, group in memory.groups.items():
            group.move(job.moves[key])
        memory.resize(job.sizes.at_most(memory.sizes))
        if fails and job.sizes != memory.sizes:
            return Outcome("injected")
        memory.resize(job.sizes)
        return Outcome()

    def in_use(self) -> list[Use]:
        return [use for step in self._in_flight for use in step]

    def _prepare(self, plan: StepPlan) -> None:
        for new in plan.new_sequences:
            require(new.slot not in self.slots, f"slot {new.slot} was filled before it was freed")
            self.slots[new.slot] = _Slot(new, list(new.tokens))
            self._adapters[new.adapter_slot] = new.inputs.adapter_digest
        for new in (slot.new for slot in self.slots.values()):
            sound = self._adapters[new.adapter_slot] == new.inputs.adapter_digest
            require(sound, "an adapter was loaded over one that is in use")
        for run in (run for run in plan.page_runs if run.group == FULL):
            pages = self.slots[run.slot].pages
            require(run.index <= len(pages), f"slot {run.slot} has a gap in its page table")
            pages[run.index : run.index + len(run.pages)] = run.pages
        require(len(set(plan.slots)) == len(plan.slots), "a slot has two rows in one step")
        require(set(plan.slots) <= self.slots.keys(), "an empty slot was given a row")
        beyond = (page >= len(self._memory.kv) for slot in plan.slots for page in self.slots[slot].pages)
        require(not any(beyond), "a row has a page beyond the pool")
        require(not (plan.drafts and self.flip and self.stages > 1), "flipped ranks were asked for proposals")
        busy = {use.slot for use in self.in_use()}
        require(not any(plan.slots[draft.row] in busy for draft in plan.drafts), "a draft was planned ahead")
        for slot, start in zip(plan.slots, plan.starts, strict=True):
            fed_back = slot in busy and start >= len(self.slots[slot].new.tokens)
            require(not (fed_back and self.stages > 1), "a pipeline was fed a token that is still in it")

    def _propose(self, draft: Draft, plan: StepPlan) -> list[int]:
        """Mostly right. A draft with a cursor computes its known tokens, and all of its proposals but the last."""
        slot, memory = self.slots[plan.slots[draft.row]], self._memory
        known, tokens, kv = len(slot.tokens), slot.tokens[:], extend_kv(slot.kv, slot.tokens, slot.new.inputs)[:]
        require(known + draft.depth <= len(slot.pages) * memory.page_size, "a draft has no pages to look ahead in")
        for _ in range(draft.depth if draft.count else self._rng.randint(0, draft.depth)):
            tokens.append((sample(kv[-1], slot.new.sampling) + (self._rng.random() < 0.25)) % VOCAB_SIZE)
            extend_kv(kv, tokens, slot.new.inputs)
        if draft.count:
            end = draft.start + draft.count
            require(end == known or (end < known and not draft.depth), "a draft proposed before it had caught up")
            memory.write(memory.draft_kv, slot.pages, draft.start, kv[draft.start : end + max(draft.depth - 1, 0)])
            require(
                memory.read(memory.draft_kv, slot.pages, end) == kv[:end], "a draft read a stale or foreign draft KV"
            )
        return tokens[known:]

    def _write(self, plan: StepPlan, row: int, proposals: list[int], result: StepResult) -> Row:
        slot, start, memory = self.slots[plan.slots[row]], plan.starts[row], self._memory
        end, new = start + plan.counts[row], slot.new
        require(
            start < end <= min(len(slot.tokens), len(slot.pages) * memory.page_size), "a row has no tokens or no pages"
        )
        slot.failed |= row in result.failures
        kv = extend_kv(slot.kv, slot.tokens, new.inputs)
        cells = extend_kv(kv[:], slot.tokens + proposals, new.inputs)[start:] if proposals else kv[start:end]
        kept_end = start + plan.kept.get(row, end - start)
        written = Row(new.slot, start, end, kept_end, [None] * len(cells) if slot.failed else cells, kv, slot.failed)
        memory.write(memory.kv, slot.pages, start, written.cells)
        for group in memory.groups.values():
            group.write(written)
        scored = range(max(start + 1, new.score_from), min(end + 1, new.prompt_len))
        if scored and not slot.failed:
            result.prompt_logprobs[row] = [Logprobs(-position) for position in scored]
        if (first := new.sampling.experts_from) is not None and first < end and not slot.failed:
            first, slot.told_experts = max(first, start) if slot.told_experts else first, True
            stored = memory.read(memory.kv, slot.pages, start + len(cells))[first:]
            result.experts[row] = ExpertChoices(first, len(stored), array("q", [c or 0 for c in stored]).tobytes())
        if new.pool:
            require(not new.pool.whole or (start, end) == (0, new.prompt_len), "an encoder's input was cut")
            slot.states += kv[max(start, new.pool.first) : end]
            if end == new.prompt_len and not slot.failed:
                result.pooled[row] = pooled(slot.states)
        if plan.samples[row]:
            require(end == len(slot.tokens), "a row sampled before its sequence's end")
            result.tokens[row] = sample(kv[-1], new.sampling)
            slot.tokens.append(result.tokens[row])
        return written

    def _read(self, row: Row) -> Use:
        slot, memory = self.slots[row.slot], self._memory
        sound = row.failed or memory.read(memory.kv, slot.pages, row.end) == slot.kv[: row.end]
        require(sound, f"slot {row.slot} read a stale or foreign page")
        units = {key: group.read(row) for key, group in memory.groups.items()}
        return Use(row.slot, slot.pages[: -(-row.end // memory.page_size)], units)

    def _verify(self, slot: _Slot, proposals: list[int]) -> Verdict:
        known = len(slot.tokens)
        for proposal in proposals:
            if proposal != slot.tokens[-1]:
                break
            slot.tokens.append(sample(extend_kv(slot.kv, slot.tokens, slot.new.inputs)[-1], slot.new.sampling))
        return Verdict(len(proposals), slot.tokens[known:], [])
