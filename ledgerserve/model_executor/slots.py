"""Each admitted sequence's tokens and page table, and the batches that are made of them."""

from typing import Any

import numpy as np

from ledgerserve.model_executor.backends.ops import Batch, Ints
from ledgerserve.model_executor.host_memory import lazy_zeros
from ledgerserve.model_executor.lora.slots import WorkerAdapters
from ledgerserve.model_executor.vision.placement import Placement
from ledgerserve.protocol.step import NewSequence, PageRun, StepPlan


class Slots:
    def __init__(
        self,
        slots: int,
        longest: int,
        page_size: int,
        groups: int,
        *,
        states: bool,
        images: Placement | None = None,
        adapters: WorkerAdapters[Any, Any] | None = None,
    ) -> None:
        # One more, for the token that the last position samples.
        self.tokens = lazy_zeros((slots, longest + 1), np.int32)
        self._page_table = lazy_zeros((groups, slots, longest // page_size + 1), np.int32)
        self._states = np.zeros(slots, np.int32) if states else None
        self.images, self.adapters = images, adapters

    def fill(self, new: NewSequence) -> None:
        self.tokens[new.slot, : len(new.tokens)] = new.tokens
        if self.images:
            self.images.fill(new)
        if self.adapters:
            self.adapters.fill(new)
        if self._states is not None:
            assert new.state is not None, f"slot {new.slot} was added without a state"
            self._states[new.slot] = new.state

    def move_states(self, moves: dict[int, int]) -> None:
        assert self._states is not None
        self._states[:] = [moves.get(state, state) for state in self._states.tolist()]

    def map_pages(self, run: PageRun) -> None:
        self._page_table[run.group, run.slot, run.index : run.index + len(run.pages)] = run.pages

    def batch(self, plan: StepPlan, proposals: dict[int, list[int]]) -> Batch:
        """Proposals, by row, extend their rows. They are outputs, as are the last known tokens of rows that sample."""
        slots, starts, known = np.array((plan.slots, plan.starts, plan.counts), np.int32)
        counts = known.copy() if proposals else known
        for row, tokens in proposals.items():
            end = plan.starts[row] + plan.counts[row]
            self.tokens[plan.slots[row], end : end + len(tokens)] = tokens
            counts[row] += len(tokens)
        batch = self.batch_of(slots, starts, counts)
        if proposals:
            wanted = counts - known + plan.samples
            outputs = np.arange(wanted.sum()) + (batch.outputs + 1 - wanted.cumsum()).repeat(wanted)
            batch = batch._replace(outputs=outputs.astype(np.int32))
        elif not all(plan.samples):
            batch = batch._replace(outputs=batch.outputs[plan.samples])
        if self.images:
            batch = self.images.with_last_seen(batch)
        if self._states is None:
            return batch
        kept = known
        if plan.kept:
            kept = known.copy()
            kept[list(plan.kept)] = list(plan.kept.values())
        return batch._replace(states=self._states[slots], kept=kept)

    def adapters_of(self, slots: Ints) -> Ints | None:
        return self.adapters.of(slots) if self.adapters else None

    def batch_of(self, slots: Ints, starts: Ints, counts: Ints) -> Batch:
        """Its outputs are the last tokens of all rows."""
        ends = counts.cumsum(dtype=np.int32)
        if ends[-1] == len(slots):
            tokens = self.tokens[slots, starts]
        elif len(slots) == 1:
            tokens = self.tokens[slots[0], starts[0] : starts[0] + counts[0]].copy()
        else:
            positions = np.arange(ends[-1]) + (starts + counts - ends).repeat(counts)
            tokens = self.tokens[slots.repeat(counts), positions]
        batch = Batch(tokens, slots, starts, counts, ends - 1, self._page_table, adapters=self.adapters_of(slots))
        return self.images.with_places(batch) if self.images else batch
