"""Between a budget in bytes and the pools' sizes. A budget holds for each rank, so the fullest one decides."""

from collections.abc import Iterable
from dataclasses import dataclass

from ledgerserve.protocol.groups import FULL, STATE, WINDOW, PoolSizes
from ledgerserve.protocol.maintenance import Footprint
from ledgerserve.protocol.messages import Floor

_NO_LIMIT = 2**62


def joint_floor(floors: Iterable[Floor]) -> Floor:
    """All DP ranks have pools of one size."""
    sizes, promised, largest = zip(*((f.sizes, f.promised_pages, f.largest_request_pages) for f in floors), strict=True)
    return Floor(PoolSizes(*map(max, zip(*sizes, strict=True))), max(promised), max(largest))


@dataclass(frozen=True)
class MemoryCost:
    ranks: frozenset[Footprint]
    first: PoolSizes  # The pools at start, whose proportion is kept.
    window_pages: int = 0  # What a long sequence needs of the window pool.

    @property
    def weight_bytes(self) -> int:
        return max(rank.weight_bytes for rank in self.ranks)

    def of(self, sizes: PoolSizes) -> int:
        """With the window pool that so many pages need."""
        return max(rank.total_bytes(self._with_window(sizes)) for rank in self.ranks)

    def fit(self, budget_bytes: int, least: PoolSizes) -> PoolSizes:
        """The largest pools within the budget. `least` must be within it."""
        assert self.of(least) <= budget_bytes
        rooms = [(rank.unit_bytes, budget_bytes - rank.total_bytes(PoolSizes(0))) for rank in self.ranks]
        sizes = list(self._with_window(least))

        def most(*groups: int) -> int:
            """How many more of each of these fit beside `sizes`."""
            steps = [(room - PoolSizes(*sizes).times(unit), sum(unit[at] for at in groups)) for unit, room in rooms]
            return min((left // step for left, step in steps if step), default=_NO_LIMIT)

        def share(group: int) -> int:
            shares = (room * self.first[group] // self.first.times(unit) for unit, room in rooms if any(unit))
            return min(shares, default=self.first[group])  # An encoder has no pool that costs anything.

        sizes[STATE] += min(max(share(STATE) - sizes[STATE], 0), most(STATE))
        if (short := self.window_pages - sizes[WINDOW]) > 0:  # Until a window fits, more pages alone are of no use.
            sizes[FULL] += (more := min(short, most(FULL, WINDOW)))
            sizes[WINDOW] += more
            if more < short:
                sizes[FULL] += min(sizes[WINDOW] - sizes[FULL], most(FULL))
                return PoolSizes(*sizes)
        sizes[WINDOW] += min(max(share(WINDOW) - sizes[WINDOW], 0), most(WINDOW))
        # Pages that cost nothing keep their proportion.
        sizes[FULL] += most(FULL) if most(FULL) < _NO_LIMIT else max(share(FULL) - sizes[FULL], 0)
        return PoolSizes(*sizes)

    def explain(self, budget_bytes: int, floor: Floor) -> str:
        """Why this budget is too low."""
        least = floor.sizes
        rank = max(self.ranks, key=lambda rank: rank.total_bytes(least))
        terms, unit = [f"{rank.weight_bytes} for the weights", f"{rank.fixed_bytes} for fixed buffers"], rank.unit_bytes
        if unit.pages:
            terms.append(
                f"{least.pages} KV pages x {unit.pages} (running requests hold or have committed "
                f"{floor.promised_pages}, and the largest accepted one needs {floor.largest_request_pages})"
            )
        if unit.window_pages:
            terms.append(f"{least.window_pages} window pages x {unit.window_pages}")
        if unit.states:
            terms.append(f"{least.states} recurrent states x {unit.states}")
        return (
            f"A budget of {budget_bytes} bytes is below the floor of {self.of(least)} = {' + '.join(terms)}. "
            "Ask for more, or wait until requests have ended."
        )

    def _with_window(self, sizes: PoolSizes) -> PoolSizes:
        return sizes.at_least(PoolSizes(0, min(sizes.pages, self.window_pages)))
