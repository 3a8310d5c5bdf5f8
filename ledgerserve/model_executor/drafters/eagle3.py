"""An EAGLE3 head as a chain of proposals.

The draft KV at position i is made from the target's fused hidden state at i - 1 and token i, so a page's draft KV
depends only on the tokens that key the page. Position 0 has none. Every pass of the target is followed by one that
writes these entries, which also replaces those that were made from the head's own states while it proposed.
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.ops import Batch, Ints, RunPass
from ledgerserve.model_executor.drafters.base import Proposals, known_tokens
from ledgerserve.model_executor.drafters.chain import ChainDrafter
from ledgerserve.model_executor.drafters.eagle3_head import Eagle3Head, Eagle3Source
from ledgerserve.model_executor.host_memory import lazy_zeros
from ledgerserve.model_executor.memory_plan import Needs, step_bytes, step_tokens
from ledgerserve.model_executor.model import Model
from ledgerserve.model_executor.sampling.sampler import Sampler
from ledgerserve.model_executor.slots import Slots
from ledgerserve.model_executor.weights.checkpoint import Progress
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.groups import FULL
from ledgerserve.protocol.step import StepPlan


class Eagle3Drafter(ChainDrafter):
    _head: Eagle3Head[Any]
    _fuse: RunPass
    _layer: RunPass
    _norm: RunPass
    _target_ids: Tensor  # Of the head's own vocabulary.
    _captured: Tensor  # The three hidden states of each token in the target's last pass, side by side.
    _fused: Tensor  # The fused states that a later step will need: see `load`.
    _own: Tensor  # The head's states in its last pass, before their norm.

    def __init__(self, config: Config, target: ModelSpec, folder: Path) -> None:
        self._open = partial(Eagle3Source, config, target, folder)
        self._source = source = self._open()
        super().__init__(config, target, source.spec)
        self._page_size, self._slot_count = config.page_size, config.max_running_requests
        self._width = source.spec.hidden_size
        # A graph hands the hidden-state hooks its rows of padding too.
        self._captured_shape = max(step_tokens(config, target), self._slot_count), 3 * target.hidden_size
        self.hooks = {layer: partial(self._hook, place) for place, layer in enumerate(source.hooked_layers)}
        self.follows_tokens = True
        buffers = 4 * (self._captured_shape[0] * self._captured_shape[1] + 2 * self._slot_count * self._width)
        self.needs = Needs(
            source.weight_bytes(self.backend) + buffers,
            step_bytes(config, source.spec),
            self.backend.kv_bytes_per_token - (-4 * self._width // self._page_size),
        )

    def load(self, target: Model[Any, Any], progress: Progress) -> int:
        self._target_embedding = target.embedding
        self._head = head = self._source.load(self.backend, target.embedding, progress)
        self._passes = [partial(forward, self.backend) for forward in (head.fuse, head.layer, head.norm)]
        self._target_ids = self.backend.upload(self._source.target_ids)
        self._captured = self._zeros(*self._captured_shape)
        # Row 0 stays zero. Each slot has the state at its last verified position, and then that at the last one which
        # its recurrent state has seen. Each page has the state at its last position, for whoever resumes after it.
        self._verified, self._kept, self._page_ends = 1, 1 + self._slot_count, 1 + 2 * self._slot_count
        self._fused_table = self.backend.add_page_rows(self._width, before=self._page_ends)
        return self.backend.measure_step(self._passes[1], head.logits, self._slice_rows) or 0

    def reload(self) -> None:
        source = self._open()
        if source.spec != self._source.spec or source.weight_bytes(self.backend) != self._source.weight_bytes(
            self.backend
        ):
            raise ConfigError("The files of the EAGLE3 head have changed since it was loaded. Put them back.")
        source.load(self.backend, self._target_embedding, lambda done, total: None)

    def start(self, pages: int, slots: Slots, sampler: Sampler) -> None:
        super().start(pages, slots, sampler)
        self._fuse, self._layer, self._norm = map(self.backend.compile, self._passes)
        self._fused = self._fused_table()

    def draft_kv_pools(self) -> list[Tensor]:
        kv = super().draft_kv_pools()
        return [*kv, self._fused[self._page_ends :, None][: len(kv[0])].view(torch.uint8)]

    def propose(self, plan: StepPlan) -> Proposals:
        rows = [(plan.slots[draft.row], known_tokens(plan, draft.row) - 1, 1) for draft in plan.drafts]
        batch = self._slots.batch_of(*np.array(rows, np.int32).T.copy())
        return self._chain(plan, self._predict(batch, self._fused[self.backend.upload(self._verified + batch.slots)]))

    def follow(self, batch: Batch, ends: Ints) -> None:
        slots, starts, counts, upload = batch.slots, batch.starts, batch.counts, self.backend.upload
        own = Batch(batch.tokens, slots, starts, counts, batch.outputs[:0], batch.page_table)
        fused = self._fuse(own._replace(fed=self._captured[: len(batch.tokens)])).float()
        firsts = counts.cumsum() - counts
        before = fused.roll(1, 0)
        before[upload(firsts)] = self._fused[upload(self._places_before(batch))]
        places, tokens = self._places_after(batch, firsts - starts, ends)
        self._fused[upload(places)] = fused[upload(tokens)]
        self._layer(own._replace(fed=before))

    def _places_before(self, batch: Batch) -> Ints:
        """Where the state before each row is. A new sequence begins at the start of a page."""
        page, entry = np.divmod(batch.starts, self._page_size)
        in_page = self._page_ends + batch.page_table[FULL, batch.slots, page - 1]
        in_slot = (self._verified if batch.kept is None else self._kept) + batch.slots
        return np.where(entry > 0, in_slot, np.where(page > 0, in_page, 0))

    def _places_after(self, batch: Batch, offsets: Ints, ends: Ints) -> tuple[Ints, Ints]:
        """Where states of this batch must be kept, and whose. A row's position p is token p + its offset."""
        rows = np.arange(len(batch.slots)).repeat(batch.counts)
        page, entry = np.divmod(np.arange(len(rows)) - offsets[rows], self._page_size)
        closing = np.flatnonzero(entry == self._page_size - 1)
        pages = batch.page_table[FULL, batch.slots[rows[closing]], page[closing]]
        places, tokens = [self._verified + batch.slots, self._page_ends + pages], [offsets + ends - 1, closing]
        if batch.kept is not None:
            places.append(self._kept + batch.slots)
            tokens.append(offsets + batch.starts + batch.kept - 1)
        return np.concatenate(places), np.concatenate(tokens)

    def _advance(self, batch: Batch, continued: Ints) -> Tensor:
        return self._predict(batch, self._own[self.backend.upload(continued)])

    def _predict(self, batch: Batch, before: Tensor) -> Tensor:
        self._own = self._layer(batch._replace(fed=before)).float()
        return self._norm(batch._replace(fed=self._own))

    def _logits(self, hidden: Tensor) -> Tensor:
        logits = self.backend.logits(hidden, self._head.logits)
        return logits.new_full((len(logits), self._vocab_size), -torch.inf).index_copy_(1, self._target_ids, logits)

    def _hook(self, place: int, x: Tensor) -> None:
        rows, width = x.shape
        self._captured[:rows, place * width : (place + 1) * width] = x

    def _zeros(self, rows: int, width: int) -> Tensor:
        if self.backend.device == "cpu":
            return torch.from_numpy(lazy_zeros((rows, width), np.float32))
        return torch.zeros(rows, width, device=self._target_ids.device)
