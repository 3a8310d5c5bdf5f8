"""Keeps the experts that each token was routed to. They lie beside its KV, so a cached prefix brings them along."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ledgerserve.architectures.layers import ExpertsSpec
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.backends.ops import Batch
from ledgerserve.model_executor.layers.collectives import Collectives
from ledgerserve.model_executor.memory_plan import Needs, step_tokens
from ledgerserve.protocol.groups import FULL
from ledgerserve.protocol.sampling import ExpertChoices
from ledgerserve.protocol.step import NewSequence


class Reading(NamedTuple):
    """Choices that the device may still be copying."""

    first: int
    ids: Tensor

    def read(self) -> ExpertChoices:
        return ExpertChoices(self.first, len(self.ids), self.ids.numpy().tobytes())


class RoutedExperts:
    """For the shard's layers. One without experts has zeros, as in SGLang."""

    def __init__(
        self, config: Config, spec: ModelSpec, backend: Backend[Any, Any], collectives: Collectives | None
    ) -> None:
        """Before the pool is planned."""
        self._backend, self._collectives, self._page_size = backend, collectives, config.page_size
        self._layers, self._reports = spec.own_layers, spec.shard.mixer.rank == 0
        layers, chosen = len(self._layers), spec.experts_per_token
        # A graph has rows of padding, and the disk tier's probe may be longer than a small pool allows a step to be.
        rows = step_tokens(config, spec) + config.max_running_requests + config.chunk_tokens(spec.context_length)
        shape = layers, rows * config.topology.attention_groups, chosen
        self._of_pass = backend.upload(np.zeros(1, np.int32)).new_zeros(shape)
        backend.expert_choices = {
            index: record
            for index, record in zip(self._layers, self._of_pass, strict=True)
            if isinstance(spec.layers[index].mlp, ExpertsSpec)
        }
        self._table = backend.add_page_rows(layers * config.page_size * chosen, before=0)
        self._wanted_from: dict[int, int] = {}  # By slot.
        self._begun: set[int] = set()

    def beside(self, needs: Needs) -> Needs:
        per_token = needs.kv_bytes_per_token + self._of_pass[:, 0].nbytes
        return replace(needs, weight_bytes=needs.weight_bytes + self._of_pass.nbytes, kv_bytes_per_token=per_token)

    def add(self, new: NewSequence) -> None:
        if self._reports and new.sampling.experts_from is not None:
            self._wanted_from[new.slot] = new.sampling.experts_from

    def free_slot(self, slot: int) -> None:
        self._wanted_from.pop(slot, None)
        self._begun.discard(slot)

    def pools(self) -> dict[str, Tensor]:
        """As `Backend.kv_views`, by layer, so that another pipeline's stages can take theirs."""
        pages = self._pages().flatten(2).view(torch.uint8)
        return {f"experts.{index}": pages[:, at, None] for at, index in enumerate(self._layers)}

    def after_pass(self, batch: Batch) -> dict[int, Reading]:
        """Stores its choices. Gives, by row, those that a sequence wants: with its first row, its cached ones too."""
        ends, pages = batch.counts.cumsum(), self._pages()
        positions = np.arange(ends[-1]) + (batch.starts + batch.counts - ends).repeat(batch.counts)
        page, entry = self._places(batch, batch.slots.repeat(batch.counts), positions)
        first_row = self._collectives.first_row if self._collectives else 0
        pages[page, :, entry] = self._of_pass[:, first_row : first_row + len(positions)].transpose(0, 1)
        readings = {}
        for row, (slot, start, count) in enumerate(np.stack([batch.slots, batch.starts, batch.counts], 1).tolist()):
            if (first := self._wanted_from.get(slot)) is not None and first < start + count:
                first = max(first, start) if slot in self._begun else first
                self._begun.add(slot)
                page, entry = self._places(batch, slot, np.arange(first, start + count))
                readings[row] = Reading(first, pages[page, :, entry].to("cpu", non_blocking=True))
        return readings

    def _pages(self) -> Tensor:
        """[pages, layers, page_size, chosen]"""
        return self._table().view(torch.int32).view(-1, len(self._layers), self._page_size, self._of_pass.shape[2])

    def _places(self, batch: Batch, slots: Any, positions: Any) -> tuple[Tensor, Tensor]:
        page, entry = np.divmod(positions, self._page_size)
        return self._backend.upload(batch.page_table[FULL, slots, page]), self._backend.upload(entry)
