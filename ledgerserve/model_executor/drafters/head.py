"""What the heads share, which propose from the target's hidden states.

A head's KV at position i is made from the target's state at i - 1 and token i, so a page's draft KV depends only on
the tokens that key the page. Position 0 has none. Every pass of the target is followed by one that writes these
entries, which also replaces those that were made from the head's own states while it proposed.
"""

from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.ops import Batch, Ints, RunPass
from ledgerserve.model_executor.drafters.base import Proposals, known_tokens
from ledgerserve.model_executor.drafters.chain import ChainDrafter
from ledgerserve.model_executor.memory_plan import Needs, step_bytes
from ledgerserve.model_executor.sampling.sampler import Sampler
from ledgerserve.model_executor.slots import Slots
from ledgerserve.protocol.groups import FULL
from ledgerserve.protocol.step import StepPlan


class HeadDrafter(ChainDrafter):
    """Its passes are fed the state before each token."""

    _store: RunPass  # Writes their KV. The batch has no outputs.
    _layer: RunPass  # Also gives the head's own states.
    _own: Tensor  # The last result of that.
    _states: Tensor  # The target's, which a later step will need.

    def __init__(self, config: Config, target: ModelSpec, own: ModelSpec) -> None:
        super().__init__(config, target, own)
        self._page_size, slots, row_bytes = config.page_size, config.max_running_requests, 4 * own.hidden_size
        # Row 0 stays zero. Each slot has the state at its last verified position, and then that before its cursor.
        # Each page has the state at its last position, for whoever resumes after it.
        self._verified, self._before_cursor, self._page_ends = 1, 1 + slots, 1 + 2 * slots
        self._table = self.backend.add_page_rows(own.hidden_size, before=self._page_ends)
        kv_bytes = self.backend.kv_bytes_per_token - (-row_bytes // self._page_size)
        self.needs = Needs(2 * slots * row_bytes, step_bytes(config, own), kv_bytes)

    def start(self, pages: int, slots: Slots, sampler: Sampler) -> None:
        super().start(pages, slots, sampler)
        self._states = self._table()
        self._compile()

    def draft_kv_pools(self) -> list[tuple[Tensor, range]]:
        kv = super().draft_kv_pools()
        return [*kv, (self._states[self._page_ends :, None][: len(kv[0][0])].view(torch.uint8), range(1))]

    def propose(self, plan: StepPlan) -> Proposals:
        rows = [(plan.slots[draft.row], known_tokens(plan, draft.row) - 1, 1) for draft in plan.drafts]
        batch = self._slots.batch_of(*np.array(rows, np.int32).T.copy())
        return self._chain(plan, self._predict(batch, self._states[self.backend.upload(self._verified + batch.slots)]))

    def follow(self, batch: Batch, ends: Ints, cursors: Ints) -> None:
        batch, upload = batch._replace(outputs=batch.outputs[:0], states=None, kept=None), self.backend.upload
        states, firsts = self._fused(batch), batch.counts.cumsum() - batch.counts
        before = states.roll(1, 0)
        before[upload(firsts)] = self._states[upload(self._places_before(batch))]
        places, tokens = self._places_after(batch, firsts - batch.starts, ends, cursors)
        self._states[upload(places)] = states[upload(tokens)]
        self._store(batch._replace(fed=before))

    @abstractmethod
    def _compile(self) -> None:
        """Sets the passes."""
        raise NotImplementedError

    def _fused(self, batch: Batch) -> Tensor:
        """The target's state for each token, from what was captured."""
        assert batch.fed is not None
        return batch.fed

    def _normed(self, batch: Batch) -> Tensor:
        """What `_logits` takes, from the head's own states."""
        assert batch.fed is not None
        return batch.fed

    def _places_before(self, batch: Batch) -> Ints:
        """Where the state before each row is. A new sequence begins at the start of a page."""
        page, entry = np.divmod(batch.starts, self._page_size)
        in_page = self._page_ends + batch.page_table[FULL, batch.slots, page - 1]
        return np.where(entry > 0, self._before_cursor + batch.slots, np.where(page > 0, in_page, 0))

    def _places_after(self, batch: Batch, offsets: Ints, ends: Ints, cursors: Ints) -> tuple[Ints, Ints]:
        """Where states of this batch must be kept, and whose. A row's position p is token p + its offset."""
        rows = np.arange(len(batch.slots)).repeat(batch.counts)
        page, entry = np.divmod(np.arange(len(rows)) - offsets[rows], self._page_size)
        closing = np.flatnonzero(entry == self._page_size - 1)
        pages = batch.page_table[FULL, batch.slots[rows[closing]], page[closing]]
        places = self._verified + batch.slots, self._before_cursor + batch.slots, self._page_ends + pages
        return np.concatenate(places), np.concatenate([offsets + ends - 1, offsets + cursors - 1, closing])

    def _advance(self, batch: Batch, continued: Ints) -> Tensor:
        return self._predict(batch, self._own[self.backend.upload(continued)])

    def _predict(self, batch: Batch, before: Tensor) -> Tensor:
        self._own = self._layer(batch._replace(fed=before)).float()
        return self._normed(batch._replace(fed=self._own))
