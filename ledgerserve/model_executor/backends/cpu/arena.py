"""Memory for packed matrices. Every step reads all of it, so it lies in one stream, on huge pages."""

import mmap
import sys
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

_CHUNK = 128 << 20  # Only what is taken becomes resident.
_CACHE_LINE = 64


class Arena:
    def __init__(self) -> None:
        self._chunks: list[NDArray[np.uint8]] = []
        self._next = self._end = 0

    def take(self, size: int) -> int:
        """The address of `size` zero bytes, which live as long as the arena."""
        size += -size % _CACHE_LINE
        if self._next + size > self._end:
            self._grow(max(size, _CHUNK))
        self._next += size
        return self._next - size

    def _grow(self, size: int) -> None:
        try:
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise MemoryError(f"cannot map {size} bytes") from error
        if sys.platform == "linux":
            with suppress(OSError):  # A kernel without huge pages refuses the advice.
                memory.madvise(mmap.MADV_HUGEPAGE)
        self._chunks.append(np.frombuffer(memory, np.uint8))
        self._next = self._chunks[-1].ctypes.data
        self._end = self._next + size
