"""The allocations that hold a back end's weights. They can be handed out again, for new weights in the same place."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Generic, TypeVar

from ledgerserve.protocol.errors import ConfigError

B = TypeVar("B", bound=Any)  # An array or a tensor of bytes.

ALIGNMENT = 256


class Blocks(Generic[B]):
    def __init__(self) -> None:
        self._taken: list[B] = []
        self.handed: list[B] = []  # In the first load.
        self._is_first_load = True
        self._source: Callable[[int], B] | None = None

    def select(self, which: range | None) -> list[B]:
        """Without numbers, those that were taken from the system, and not carved from another."""
        return self._taken if which is None else self.handed[which.start : which.stop]

    def given(self, size: int) -> B | None:
        """Memory that is to be written over, if any is. Otherwise the caller takes some, and adds it."""
        return self._source(size) if self._source else None

    def add(self, block: B) -> B:
        self._taken.append(block)
        return self._hand(block)

    def clear(self) -> None:
        self._taken, self._is_first_load = [], False

    def reusing(self, which: range) -> AbstractContextManager[None]:
        again = iter(self.select(which))
        return self._giving(lambda size: next(again))

    def carving(self, memory: B) -> AbstractContextManager[None]:
        end = 0

        def carve(size: int) -> B:
            nonlocal end
            first = end + -end % ALIGNMENT
            if (end := first + size) > len(memory):
                raise ConfigError("A layer of this checkpoint outgrows its plan. Drop --enable-phase-flip.")
            return self._hand(memory[first:end])

        return self._giving(carve)

    def _hand(self, block: B) -> B:
        if self._is_first_load:
            self.handed.append(block)
        return block

    @contextmanager
    def _giving(self, source: Callable[[int], B]) -> Iterator[None]:
        self._source = source
        try:
            yield
        finally:
            self._source = None
