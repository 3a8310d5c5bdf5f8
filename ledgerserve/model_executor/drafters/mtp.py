"""Proposes with the model's own head. Its weights are among the target's, and its back end holds only its KV."""

from functools import partial
from typing import Any

from torch import Tensor

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.distributed.context import ParallelContext
from ledgerserve.model_executor.drafters.head import HeadDrafter
from ledgerserve.model_executor.model import Model
from ledgerserve.model_executor.weights.checkpoint import Progress


class MtpDrafter(HeadDrafter):
    def __init__(self, config: Config, target: ModelSpec, parallel: ParallelContext) -> None:
        super().__init__(config, target, target.mtp_head)
        self._parallel = parallel

    def load(self, target: Model[Any, Any], progress: Progress) -> int:
        assert target.mtp is not None
        self._head = head = target.mtp
        if self._parallel.collectives:
            self.backend.work_with(self._parallel.collectives)
        self._passes = [partial(one, self.backend, self._parallel.collectives) for one in (head.store, head.forward)]
        return self.backend.measure_step(self._passes[1], head.logits, self._slice_rows) or 0

    def _compile(self) -> None:
        self._store, layer = map(self.backend.compile, self._passes)
        self._layer = self._parallel.around_draft(layer)

    def _logits(self, hidden: Tensor) -> Tensor:
        return self.backend.logits(hidden, self._head.logits)
