"""A fake recurrent state: the KV of the last position that it has seen."""

from ledgerserve.mem_cache.group import Hold
from ledgerserve.mem_cache.state import StateHold
from ledgerserve.protocol.step import StateCopy, StepPlan
from ledgerserve.simulator.groups.base import FakeGroup, Row
from ledgerserve.simulator.violation import require


class FakeStates(FakeGroup):
    name = "state"

    def __init__(self, page_size: int) -> None:
        super().__init__(page_size, cells_each=1)
        self._live: dict[int, int] = {}  # By slot.

    def needs(self, depth: int) -> range:
        return range(depth, depth + 1)

    def move(self, moves: dict[int, int]) -> None:
        super().move(moves)
        self._live = {slot: moves.get(state, state) for slot, state in self._live.items()}

    def begin(self, plan: StepPlan) -> None:
        for new in plan.new_sequences:
            assert new.state is not None
            self._live[new.slot] = new.state
        self._copy(plan.restores)

    def write(self, row: Row) -> None:
        live = self._live[row.slot]
        sound = row.failed or not row.start or self.units[live] == [row.kv[row.start - 1]]
        require(sound, f"slot {row.slot} went on from a stale or foreign state")
        self.units[live] = [None if row.failed else row.kv[row.kept_end - 1]]

    def end(self, plan: StepPlan) -> None:
        self._copy(plan.snapshots)

    def unlisted(self, hold: Hold) -> list[int]:
        return [hold.live] if isinstance(hold, StateHold) else []

    def _copy(self, copies: list[StateCopy]) -> None:
        for copy in copies:
            self.units[copy.target] = self.units[copy.source][:]
