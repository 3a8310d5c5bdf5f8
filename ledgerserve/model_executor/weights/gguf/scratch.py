"""Memory for weights on their way to a back end."""

import weakref
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_LARGEST_KEPT = 64 << 20  # An embedding's comes only once, and would add to the peak for the rest of the load.


class Scratch:
    """Layers have equal shapes, so each can use the last one's memory. Fresh pages cost more than decoding does."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[Bytes]] = defaultdict(list)

    def take(self, rows: int, columns: int) -> Bytes:
        """It is taken again only after the last view or tensor of it has gone."""
        free = self._free[size := rows * columns]
        memory = free.pop() if free else np.empty(size, np.uint8)
        lent = np.frombuffer(memory.data, np.uint8)  # Views refer to this, and not to `memory`.
        if size <= _LARGEST_KEPT:
            weakref.finalize(lent, free.append, memory)
        return lent.reshape(rows, columns)
