"""Keeps those hidden states of the target's last pass that a head reads."""

from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.layers.decoder import HiddenStateHooks
from ledgerserve.model_executor.memory_plan import step_tokens


class Capture:
    """A token's states lie side by side. A stage of a pipeline has those of its own layers."""

    _states: Tensor

    def __init__(self, config: Config, spec: ModelSpec, layers: list[int]) -> None:
        """`layers` are keys of `HiddenStateHooks`, ascending. There may be none."""
        own, self._hidden_size = spec.own_layers, spec.hidden_size
        self._own = [layer for layer in layers if min(layer, len(spec.layers) - 1) in own]
        self.width, self.whole_width = len(self._own) * spec.hidden_size, len(layers) * spec.hidden_size
        self.earlier_width = sum(layer < own.start for layer in layers) * spec.hidden_size
        self._rows = max(step_tokens(config, spec), config.max_running_requests)  # A graph has rows of padding.
        self.bytes = 4 * self._rows * self.width

    def allocate(self, backend: Backend[Any, Any]) -> HiddenStateHooks:
        self._states = backend.upload(np.zeros(1, np.float32)).new_empty(self._rows, self.width)
        return {layer: partial(self._record, place * self._hidden_size) for place, layer in enumerate(self._own)}

    def states(self, tokens: int) -> Tensor:
        """Valid until the next pass."""
        return self._states[:tokens]

    def _record(self, column: int, x: Tensor) -> None:
        self._states[: len(x), column : column + self._hidden_size] = x
