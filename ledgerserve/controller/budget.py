"""Between a budget in bytes and the pools' sizes. A budget holds for each rank, so the fullest one decides."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ledgerserve.protocol.maintenance import Footprint
from ledgerserve.protocol.messages import Floor


class PoolSizes(NamedTuple):
    pages: int
    states: int

    def at_least(self, other: "PoolSizes") -> "PoolSizes":
        return PoolSizes(max(self.pages, other.pages), max(self.states, other.states))


def joint_floor(floors: Iterable[Floor]) -> Floor:
    """All DP ranks have pools of one size."""
    columns = zip(*((f.promised_pages, f.largest_request_pages, f.state_slots) for f in floors), strict=True)
    return Floor(*map(max, columns))


def least_sizes(floor: Floor) -> PoolSizes:
    return PoolSizes(max(floor.promised_pages, floor.largest_request_pages, 1), floor.state_slots)


@dataclass(frozen=True)
class MemoryCost:
    ranks: frozenset[Footprint]
    first: PoolSizes  # The pools at start, whose proportion is kept.

    @property
    def weight_bytes(self) -> int:
        return max(rank.weight_bytes for rank in self.ranks)

    def of(self, sizes: PoolSizes) -> int:
        return max(_total_bytes(rank, sizes) for rank in self.ranks)

    def fit(self, budget_bytes: int, least: PoolSizes) -> PoolSizes:
        """The largest pools within the budget. `least` must be within it."""
        assert self.of(least) <= budget_bytes
        rooms = [(rank, budget_bytes - _total_bytes(rank, PoolSizes(0, 0))) for rank in self.ranks]
        states = 0
        if self.first.states:
            share = min(room * self.first.states // _pool_bytes(rank, self.first) for rank, room in rooms)
            most = ((room - least.pages * r.page_bytes) // r.state_bytes for r, room in rooms if r.state_bytes)
            states = max(min(share, *most), least.states)
        pages = [(room - states * rank.state_bytes) // rank.page_bytes for rank, room in rooms if rank.page_bytes]
        # Without KV, pages cost nothing, and there are enough for each state to have a whole context.
        return PoolSizes(
            min(pages) if pages else max(states * self.first.pages // self.first.states, least.pages), states
        )

    def explain(self, budget_bytes: int, floor: Floor) -> str:
        """Why this budget is too low."""
        least = least_sizes(floor)
        rank = max(self.ranks, key=lambda rank: _total_bytes(rank, least))
        terms = [f"{rank.weight_bytes} for the weights", f"{rank.fixed_bytes} for fixed buffers"]
        if rank.page_bytes:
            terms.append(
                f"{least.pages} KV pages x {rank.page_bytes} (running requests hold or have committed "
                f"{floor.promised_pages}, and the largest accepted one needs {floor.largest_request_pages})"
            )
        if rank.state_bytes:
            terms.append(f"{least.states} recurrent states x {rank.state_bytes}")
        return (
            f"A budget of {budget_bytes} bytes is below the floor of {self.of(least)} = {' + '.join(terms)}. "
            "Ask for more, or wait until requests have ended."
        )


def _pool_bytes(rank: Footprint, sizes: PoolSizes) -> int:
    return sizes.pages * rank.page_bytes + sizes.states * rank.state_bytes


def _total_bytes(rank: Footprint, sizes: PoolSizes) -> int:
    return rank.weight_bytes + rank.fixed_bytes + _pool_bytes(rank, sizes)
