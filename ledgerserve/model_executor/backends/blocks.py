"""The allocations that hold a back end's weights. They can be handed out again, for new weights in the same place."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

B = TypeVar("B")


class Blocks(Generic[B]):
    def __init__(self) -> None:
        self.taken: list[B] = []
        self._again: Iterator[B] | None = None

    def select(self, which: range | None) -> list[B]:
        return self.taken if which is None else self.taken[which.start : which.stop]

    def reused(self) -> B | None:
        """The next one that is to be written over, if any are."""
        return None if self._again is None else next(self._again)

    @contextmanager
    def reusing(self, which: range) -> Iterator[None]:
        self._again = iter(self.select(which))
        try:
            yield
        finally:
            self._again = None
