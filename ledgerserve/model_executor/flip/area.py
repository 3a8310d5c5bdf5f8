"""Each rank has one stretch of memory for its cells' weights, which both layouts fill. A flip rearranges it in place.

So it needs no memory but a small buffer, and every address that a traced pass or a graph holds stays valid.
"""

import random
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from ledgerserve.architectures.grid import Cell, Grid
from ledgerserve.protocol.phase import Layout

Place = tuple[int, int]  # A rank, and a block of its area.
Round = dict[Place, Place]  # The source of each target. All are read before any is written.

_LEAST_BLOCK, _MOST_BLOCK, _BLOCKS_IN_A_CELL = 2**8, 2**20, 64


class Areas:
    """Those of all ranks, in blocks of one size. The last of each is for parking."""

    def __init__(self, grid: Grid, cell_bytes: dict[Cell, int]) -> None:
        self._grid, self._ranks = grid, range(len(grid.shares))
        mean = sum(cell_bytes.values()) // len(cell_bytes)
        self.block_bytes = min(max(1 << (mean // _BLOCKS_IN_A_CELL).bit_length() >> 1, _LEAST_BLOCK), _MOST_BLOCK)
        self._blocks = {cell: -(-size // self.block_bytes) for cell, size in cell_bytes.items()}

    def extents(self, rank: int, layout: Layout) -> dict[Cell, range]:
        """The cells that it holds in both come first, and so stay where they are."""
        staying = set(self._grid.cells(rank, "tp")) & set(self._grid.cells(rank, "pp"))
        cells = sorted(self._grid.cells(rank, layout), key=lambda cell: cell not in staying)
        ends = accumulate(self._blocks[cell] for cell in cells)
        return {cell: range(end - self._blocks[cell], end) for cell, end in zip(cells, ends, strict=True)}

    def blocks(self, rank: int) -> int:
        return 1 + max(sum(self._blocks[cell] for cell in self._grid.cells(rank, one)) for one in ("tp", "pp"))

    def rounds(self, to: Layout, most_blocks: int) -> Iterator[Round]:
        """In none does a rank send or receive more than so many. Every rank works out the same."""
        current: Round = {}
        sent, received = Counter[int](), Counter[int]()
        for source, target in self._in_order(to):
            if sent[source[0]] == most_blocks or received[target[0]] == most_blocks:
                yield current
                current, sent, received = {}, Counter(), Counter()
            if source in current:  # It was parked in this very round, so it need not be.
                received[source[0]] -= 1
                source = current.pop(source)
            else:
                sent[source[0]] += 1
            current[target] = source
            received[target[0]] += 1
        yield current

    def _in_order(self, to: Layout) -> Iterator[tuple[Place, Place]]:
        """Each move fills a block that is free by then. A cycle has none, so one of its blocks is parked first."""
        before, after = (self._places(layout) for layout in (("tp", "pp") if to == "pp" else ("pp", "tp")))
        targets = {before[block]: place for block, place in after.items() if before[block] != place}
        sources, parking = {target: source for source, target in targets.items()}, list(map(self.blocks, self._ranks))
        # Shuffled, so that a round keeps every pair of ranks busy.
        for hole in sorted(random.Random(0).sample(list(sources), len(sources)), key=targets.__contains__):
            if hole in sources and hole in targets:
                sources[targets[hole]] = parked = hole[0], parking[hole[0]] - 1
                yield hole, parked
            free = hole
            while free in sources:
                source = sources.pop(free)
                yield source, free
                free = source

    def _places(self, layout: Layout) -> dict[tuple[Cell, int], Place]:
        return {
            (cell, number): (rank, block)
            for rank in self._ranks
            for cell, extent in self.extents(rank, layout).items()
            for number, block in enumerate(extent)
        }
