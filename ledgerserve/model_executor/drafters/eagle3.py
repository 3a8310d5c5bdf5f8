"""Proposes with an EAGLE3 head, which has files and a vocabulary of its own. Every rank holds all of it."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.ops import Batch, RunPass
from ledgerserve.model_executor.drafters.eagle3_head import Eagle3Source
from ledgerserve.model_executor.drafters.head import HeadDrafter
from ledgerserve.model_executor.model import Model
from ledgerserve.model_executor.weights.checkpoint import Progress
from ledgerserve.protocol.errors import ConfigError


class Eagle3Drafter(HeadDrafter):
    _fuse: RunPass
    _norm: RunPass

    def __init__(self, config: Config, target: ModelSpec, folder: Path) -> None:
        self._open = partial(Eagle3Source, config, target, folder)
        self._source = source = self._open()
        super().__init__(config, target, source.spec)
        self._weight_bytes = source.weight_bytes(self.backend)
        self.needs = replace(self.needs, weight_bytes=self.needs.weight_bytes + self._weight_bytes)

    def load(self, target: Model[Any, Any], progress: Progress) -> int:
        self._target_embedding = target.embedding
        self._head = head = self._source.load(self.backend, target.embedding, progress)
        self._passes = [partial(forward, self.backend) for forward in (head.fuse, head.layer, head.norm)]
        self._target_ids = self.backend.upload(self._source.target_ids)
        return self.backend.measure_step(self._passes[1], head.logits, self._slice_rows) or 0

    def reload(self) -> None:
        source = self._open()
        if source.spec != self._source.spec or source.weight_bytes(self.backend) != self._weight_bytes:
            raise ConfigError("The files of the EAGLE3 head have changed since it was loaded. Put them back.")
        source.load(self.backend, self._target_embedding, lambda done, total: None)

    def _compile(self) -> None:
        self._fuse, self._layer, self._norm = map(self.backend.compile, self._passes)
        self._store = self._layer

    def _fused(self, batch: Batch) -> Tensor:
        return self._fuse(batch).float()

    def _normed(self, batch: Batch) -> Tensor:
        return self._norm(batch)

    def _logits(self, hidden: Tensor) -> Tensor:
        logits = self.backend.logits(hidden, self._head.logits)
        return logits.new_full((len(logits), self._vocab_size), -torch.inf).index_copy_(1, self._target_ids, logits)
