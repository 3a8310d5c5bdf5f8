"""The one way to a model, whatever its family."""

import math
from pathlib import Path
from typing import Any

from ledgerserve.model_executor.backends.ops import A, M, Ops
from ledgerserve.model_executor.models import llama
from ledgerserve.model_executor.weights import Checkpoint, Progress, RandomWeights, Weights
from ledgerserve.protocol.config import Config
from ledgerserve.protocol.model_spec import ModelSpec


class ModelSource:
    """Checks the checkpoint when it is made, and reads the weights only in `load`."""

    def __init__(self, config: Config, spec: ModelSpec, folder: Path) -> None:
        self._config, self._spec, self._folder = config, spec, folder
        weights = self._open(lambda done, total: None)
        self._layout, self.warnings = weights.layout, weights.warnings

    def weight_bytes(self, ops: Ops[Any, Any]) -> int:
        shapes = self._layout.values()
        return sum(ops.matrix_bytes(*shape) if len(shape) == 2 else 4 * math.prod(shape) for shape in shapes)

    def load(self, ops: Ops[A, M], progress: Progress) -> llama.Llama[A, M]:
        return llama.Llama(self._spec, ops, self._open(progress))

    def _open(self, progress: Progress) -> Weights:
        spec = self._spec
        if self._config.load_format == "dummy":
            return RandomWeights(llama.layout(spec), spec.dtype, progress, self._config.random_seed or 0)
        return Checkpoint(llama.layout(spec), spec.dtype, progress, self._folder)
