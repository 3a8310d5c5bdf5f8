"""What the fake worker, the fake copier and the auditor ask of a kind of cache."""

from collections.abc import Sequence
from typing import NamedTuple

from ledgerserve.mem_cache.group import Hold
from ledgerserve.protocol.step import StepPlan
from ledgerserve.scheduler.request import Run

Cell = int | None  # None is garbage.


class Row(NamedTuple):
    slot: int
    start: int
    end: int  # Of its known tokens.
    kept_end: int  # Of those that advance a state.
    cells: Sequence[Cell]  # What it writes from `start` on, proposals included.
    kv: list[int]  # What the sequence ought to have.
    failed: bool


class FakeGroup:
    """One pool's memory, and what a worker knows about it."""

    name: str

    def __init__(self, page_size: int, cells_each: int) -> None:
        self.page_size, self._cells_each = page_size, cells_each
        self.units: list[list[Cell]] = []

    def garbage(self) -> list[Cell]:
        return [None] * self._cells_each

    def right(self, kv: Sequence[Cell], depth: int) -> list[Cell]:
        """What the unit at this depth ought to hold."""
        return list(kv[depth * self.page_size - self._cells_each : depth * self.page_size])

    def resize(self, count: int) -> None:
        self.units = self.units[:count] + [self.garbage() for _ in range(count - len(self.units))]

    def move(self, moves: dict[int, int]) -> None:
        for source, target in moves.items():
            self.units[target] = self.units[source][:]

    def needs(self, depth: int) -> range:
        """The depths of the units that the model reads when it goes on from this one."""
        raise NotImplementedError

    def begin(self, plan: StepPlan) -> None:
        """Before a step's rows."""

    def write(self, row: Row) -> None:
        raise NotImplementedError

    def read(self, row: Row) -> dict[int, int]:
        """After all rows have written. Gives the units that the step uses, by depth."""
        return {}

    def end(self, plan: StepPlan) -> None:
        """After a step's rows."""

    def unlisted(self, hold: Hold) -> list[int]:
        """What a hold has that belongs to no depth."""
        return []

    def check(self, hold: Hold, run: Run) -> None:
        """The kind's own rules for a running sequence."""
