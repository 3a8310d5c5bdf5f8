"""Memory for activations."""

import numpy as np
import torch

from ledgerserve.model_executor.backends.cpu import native
from ledgerserve.model_executor.backends.cpu.trace import BufferId
from ledgerserve.model_executor.backends.ops import Floats
from ledgerserve.model_executor.host_memory import lazy_zeros


class Buffers:
    """What operations read and write. A back end's passes run one at a time, so they share these."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self._arrays: dict[BufferId, Floats] = {}

    def get(self, buffer: BufferId) -> Floats:
        if buffer not in self._arrays:
            self._arrays[buffer] = _new_rows(self.rows, buffer.width)
        return self._arrays[buffer]

    def grow(self, rows: int, *, keep: int) -> None:
        """Moves every buffer, with its first `keep` rows."""
        larger = {buffer: _new_rows(rows, buffer.width) for buffer in self._arrays}
        for buffer, array in larger.items():
            array[:keep] = self._arrays[buffer][:keep]
        self._arrays, self.rows = larger, rows


class Results:
    """A buffer that the caller sees. It grows to the most rows that were asked of it."""

    def __init__(self, width: int, *, contiguous: bool = False) -> None:
        self._width, self._contiguous = width, contiguous
        self._buffer = self._allocate(1)
        self._count, self._view = 1, (self._buffer, native.rows_of(self._buffer))

    def first(self, count: int) -> tuple[torch.Tensor, native.Rows]:
        if count != self._count:
            if count > len(self._buffer):
                self._buffer = self._allocate(2 * count)
            self._count, self._view = count, (self._buffer[:count], native.rows_of(self._buffer))
        return self._view

    def _allocate(self, count: int) -> torch.Tensor:
        rows = lazy_zeros((count, self._width), np.float32) if self._contiguous else _new_rows(count, self._width)
        return torch.from_numpy(rows[:, : self._width])


def _new_rows(count: int, width: int) -> Floats:
    # The last piece of a mixed matrix may begin anywhere, and is padded from there. Then one more cache line, or rows
    # of a round width would all compete for the same sets of the cache.
    return lazy_zeros((count, native.padded(width) + native.PADDING + 16), np.float32)
