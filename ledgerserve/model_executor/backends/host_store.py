"""Host memory for weights and pools. It can be given back to the system, and keeps its addresses."""

import ctypes
import mmap
import resource
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray

from ledgerserve.model_executor.backends.blocks import Blocks

Bytes = NDArray[np.uint8]

_CHUNK = 128 << 20  # Only what is taken becomes resident.
_CACHE_LINE = 64
_RESERVED_SHARE = 0.95  # Of the machine's memory. Linux refuses any one mapping that is larger than all of it.
_SAMPLE = 1024

_mincore = ctypes.CDLL(None).mincore
_mincore.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p


class _Mapping:
    """Private, because a shared mapping keeps its pages whatever it is advised."""

    def __init__(self, size: int, *, huge: bool) -> None:
        try:
            self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise MemoryError(f"cannot map {size} bytes") from error
        self.bytes: Bytes = np.frombuffer(self._memory, np.uint8)
        if sys.platform == "linux":
            self._memory.madvise(mmap.MADV_DONTFORK)  # A fork would be charged for all that is only reserved.
        self.use_huge_pages(0, huge)

    def use_huge_pages(self, start: int, huge: bool) -> None:
        if sys.platform == "linux" and start < len(self.bytes):
            with suppress(OSError):  # A kernel without huge pages refuses the advice.
                self._memory.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE, start)

    def give_back(self, start: int, end: int) -> None:
        """The system's pages that lie wholly in between."""
        start, end = _page_above(start), end if end == len(self.bytes) else _page_below(end)
        if start < end:
            self._memory.madvise(mmap.MADV_DONTNEED, start, end - start)

    def resident_bytes(self, spans: Iterable[tuple[int, int]]) -> int | None:
        """Asks the system about the pages that these ascending spans touch."""
        pages = counted_to = 0
        for first, last in spans:
            start, counted_to = max(_page_below(first), counted_to), _page_above(last)
            flags = np.zeros((counted_to - start) // mmap.PAGESIZE, np.uint8)
            if len(flags) and _mincore(self.bytes.ctypes.data + start, counted_to - start, flags.ctypes.data):
                return None
            pages += int(np.count_nonzero(flags & 1))
        return pages * mmap.PAGESIZE


class Arena:
    """Every step reads all the weights, so they lie in one stream, on huge pages."""

    def __init__(self) -> None:
        self.blocks = Blocks[Bytes]()
        self._chunks: list[_Mapping] = []
        self._ends: list[int] = []  # Of what is taken from each chunk that is in use.
        self._toucher: threading.Thread | None = None
        self._touched_from = 0

    @property
    def size(self) -> int:
        return sum(map(_page_above, self._ends))

    def expect(self, size: int) -> None:
        """Has a thread touch the second half of what will be taken: new pages can cost more than the rest of loading.

        With more than half, the loader's own buffers would add to the peak.
        """
        if self._chunks or size <= _CHUNK:
            return
        self._chunks.append(_Mapping(size + _CHUNK, huge=True))
        self._touched_from = size // 2
        pages = self._chunks[0].bytes[self._touched_from : size : mmap.PAGESIZE]
        # One call, without the GIL, which other threads hold for long.
        self._toucher = threading.Thread(target=np.copyto, args=(pages, 0), name="toucher", daemon=True)
        self._toucher.start()

    def take(self, size: int) -> Bytes:
        """Zeros. After `release`, the same calls give the same addresses."""
        if (block := self.blocks.given(size)) is not None:
            assert len(block) == size
            block.fill(0)
            return block
        padded = size + -size % _CACHE_LINE
        if not self._ends or self._ends[-1] + padded > len(self._chunks[len(self._ends) - 1].bytes):
            if len(self._ends) == len(self._chunks):
                self._chunks.append(_Mapping(max(padded, _CHUNK), huge=True))
            self._ends.append(0)
        start = self._ends[-1]
        self._ends[-1] += padded
        if self._ends[-1] > self._touched_from:
            self._await_toucher()
        return self.blocks.add(self._chunks[len(self._ends) - 1].bytes[start : start + size])

    def trim(self) -> None:
        """Gives back the unused part of each chunk's last huge page, for good."""
        self._await_toucher()
        for chunk, end in zip(self._chunks, self._ends, strict=False):
            chunk.use_huge_pages(_page_above(end), False)
            chunk.give_back(end, len(chunk.bytes))

    def release(self) -> None:
        self._await_toucher()
        for chunk in self._chunks:
            chunk.give_back(0, len(chunk.bytes))
        self._ends.clear()
        self.blocks.clear()

    def resident_bytes(self) -> int | None:
        return total([chunk.resident_bytes([(0, len(chunk.bytes))]) for chunk in self._chunks])

    def _await_toucher(self) -> None:
        if self._toucher:
            self._toucher.join()


class HostPool:
    """Lines of bytes, such as one for each layer, that grow and shrink together at their ends.

    The first `resize` reserves addresses for as many units as the machine could hold. Only what is written becomes
    resident.
    """

    def __init__(self, lines: int, line_bytes: Callable[[int], int], limit: int = sys.maxsize) -> None:
        """`line_bytes` gives a line's length for a number of units, and `limit` is the most that can be indexed."""
        self._lines, self._line_bytes, self.most = lines, line_bytes, limit
        self._mapping: _Mapping | None = None
        self._size = self._reached = 0
        self.reserved: Bytes = np.empty((lines, 0), np.uint8)
        self.constant_bytes = lines * (line_bytes(0) + 2 * mmap.PAGESIZE)  # A line may begin and end inside a page.

    @property
    def bytes(self) -> Bytes:
        return self.reserved[:, : self._size]

    def resize(self, count: int) -> None:
        """What stays keeps its content."""
        if not self._lines:
            return
        mapping = self._mapping or self._reserve(count)
        if count > self.most:
            raise MemoryError(f"there are addresses for {self.most} units, not {count}")
        size, stride = self._line_bytes(count), self.reserved.shape[1]
        if size == 0:
            mapping.give_back(0, len(mapping.bytes))
        elif size < self._size:
            for start in range(0, len(mapping.bytes), stride):
                mapping.give_back(start + size, start + stride)
        self._size, self._reached = size, max(self._reached, size)

    def resident_bytes(self) -> int | None:
        if self._mapping is None:
            return 0
        starts = range(0, len(self._mapping.bytes), self.reserved.shape[1])
        return self._mapping.resident_bytes((start, start + self._reached) for start in starts)

    def _reserve(self, count: int) -> _Mapping:
        sample_bytes = self._lines * (self._line_bytes(_SAMPLE) - self._line_bytes(0))
        self.most = max(count, min(_reservable_bytes() * _SAMPLE // sample_bytes, self.most))
        self._mapping = _Mapping(self._lines * self._line_bytes(self.most), huge=False)
        self.reserved = self._mapping.bytes.reshape(self._lines, -1)
        return self._mapping


def total(sizes: list[int | None]) -> int | None:
    """None unless all were measured."""
    return None if None in sizes else sum(size or 0 for size in sizes)


def _reservable_bytes() -> int:
    """None to spare where addresses are rationed like memory: under `ulimit -v`, or with overcommit turned off."""
    with suppress(OSError):
        if Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2":
            return 0
    limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    return 0 if limited else int(psutil.virtual_memory().total * _RESERVED_SHARE)


def _page_below(offset: int) -> int:
    return offset - offset % mmap.PAGESIZE


def _page_above(offset: int) -> int:
    return offset + -offset % mmap.PAGESIZE
