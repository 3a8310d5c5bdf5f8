"""CUDA graphs of a pass: which sizes there are, and their capture.

A batch of short rows replays one whole graph. Any other replays pieces, between which the kernels that depend on its
rows are launched as usual.
"""

from bisect import bisect_left
from collections.abc import Callable, Container
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.fast_paths import FastPath
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.cuda.device import Captured
from ledgerserve.model_executor.backends.ops import Extent
from ledgerserve.model_executor.memory_plan import step_tokens

MOST_WHOLE_TOKENS = 512  # Beyond this, launches are a small part of a step.
_LEAST_SHORT_ROW = 16
# A layer's work goes with tokens * hidden_size ** 2. From this much on each rank, it takes longer than its launches.
_BUSY_LAYER, _MOST_PIECE_TOKENS = 2**33, 4096


class Shape(NamedTuple):
    tokens: int
    outputs: int
    whole: bool


class Shapes(NamedTuple):
    """Of a model's graphs, the smallest first."""

    decode: list[Shape]
    prefill: list[Shape]
    short_row: int

    def holding(self, extent: Extent, paths: Container[FastPath]) -> Shape | None:
        families = (
            self.decode if "decode_graphs" in paths and extent.longest_row <= self.short_row else [],
            self.prefill if "prefill_graphs" in paths else [],
        )
        for shapes in () if extent.unusual else families:
            at = bisect_left(shapes, extent.tokens, key=lambda shape: shape.tokens)
            if at < len(shapes) and extent.outputs <= shapes[at].outputs:
                return shapes[at]
        return None


def graph_shapes(config: Config, spec: ModelSpec) -> Shapes:
    most = max(step_tokens(config, spec), config.max_running_requests)
    verified = config.most_proposals * (2 if spec.is_recurrent else 1)  # A state is fed what was accepted once more.
    outputs = min(config.max_running_requests + verified, most)
    whole = [1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, *range(128, MOST_WHOLE_TOKENS, 32)]
    pieces = [32, *(2**power * quarters // 4 for power in range(6, 12) for quarters in range(4, 8))]
    busy = _BUSY_LAYER * config.topology.tp_size // spec.hidden_size**2  # Ranks with unlike shares need like graphs.
    return Shapes(
        [Shape(size, size, True) for size in _up_to(whole, min(outputs, MOST_WHOLE_TOKENS))],
        [Shape(size, min(size, outputs), False) for size in _up_to(pieces, min(most, busy, _MOST_PIECE_TOKENS))],
        max(config.decode_lead, _LEAST_SHORT_ROW),
    )


def _up_to(sizes: list[int], most: int) -> list[int]:
    return [*(size for size in sizes if size < most), most]


class Graph:
    _result: Tensor
    _piece: Captured

    def __init__(self, begin: Callable[[], Captured]) -> None:
        self._begin = begin
        self._parts: list[Callable[[], None]] = []

    def capture(self, run: Callable[[], Tensor]) -> None:
        self._piece = self._begin()
        try:
            self._result = run()
        finally:
            self._end_piece()

    def leave_out(self, launch: Callable[..., None], *tensors: Tensor) -> None:
        """During the capture: each replay makes this call here."""
        self._end_piece()
        self._parts.append(partial(launch, *map(_borrowed, tensors)))
        self._piece = self._begin()

    def replay(self) -> Tensor:
        for part in self._parts:
            part()
        return self._result

    def _end_piece(self) -> None:
        self._piece.capture_end()
        self._parts.append(self._piece.replay)


def _borrowed(tensor: Tensor) -> Tensor:
    """The same memory, which the graphs' pool keeps. Were it owned, no later layer could use it again."""
    own = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), tensor.device, own.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
