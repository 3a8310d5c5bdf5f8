"""A model as a grid of cells, each one shard of one layer, and who holds which in the two layouts of the phase flip.

In TP a rank holds some shards of every layer, and in PP every shard of some layers.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable

import msgspec

from ledgerserve.protocol.phase import Layout

Cell = tuple[int, int]  # A layer and a shard.


class Grid(msgspec.Struct, frozen=True):
    shares: tuple[int, ...]  # Each rank's shards in TP,
    stage_layers: tuple[int, ...]  # and its layers in PP.

    def layers(self, rank: int, layout: Layout) -> range:
        return range(sum(self.stage_layers)) if layout == "tp" else _part(self.stage_layers, rank)

    def shards(self, rank: int, layout: Layout) -> range:
        return _part(self.shares, rank) if layout == "tp" else range(sum(self.shares))

    def cells(self, rank: int, layout: Layout) -> list[Cell]:
        return [(layer, shard) for layer in self.layers(rank, layout) for shard in self.shards(rank, layout)]

    def pool_slots(self, rank: int, kind_of: Callable[[int], Hashable]) -> tuple[list[Cell], dict[Cell, int]]:
        """A rank's rows of the pools serve both layouts: a cell takes those of any that leaves and is of its kind.

        Gives a cell that stands for each slot, those of TP first and then the spare ones, and each PP cell's slot.
        """
        slots, piped = self.cells(rank, "tp"), self.cells(rank, "pp")
        places = {cell: slot for slot, cell in enumerate(slots) if cell[0] in self.layers(rank, "pp")}
        free = defaultdict[Hashable, list[int]](list)
        for slot, cell in reversed(list(enumerate(slots))):
            if cell not in places:
                free[kind_of(cell[0])].append(slot)
        for cell in (cell for cell in piped if cell not in places):
            if not free[kind := kind_of(cell[0])]:
                free[kind].append(len(slots))
                slots.append((cell[0], slots[0][1]))
            places[cell] = free[kind].pop()
        return slots, places


def _part(counts: tuple[int, ...], index: int) -> range:
    return range(sum(counts[:index]), sum(counts[: index + 1]))
