"""Recurrent state. A sequence has one live slot, and the tree has snapshots of it.

A state cannot rewind, so rows are cut to end where a snapshot is wanted. Each is optional: with no slot available it is
skipped. Slots are taken at once, so none is ever merely committed.
"""

from ledgerserve.mem_cache.group import NEVER, Group, Hold
from ledgerserve.mem_cache.node import Match, Node
from ledgerserve.protocol.step import NewSequence, StateCopy, StepPlan


class StateGroup(Group):
    name, rewinds = "state", False

    def __init__(self, capacity: int, page_size: int, *, keeps_snapshots: bool) -> None:
        super().__init__(capacity, page_size, unit_size=1)
        self.keeps_snapshots = keeps_snapshots
        self.restores: list[StateCopy] = []  # For the next plan.

    def needs(self, depth: int) -> range:
        return range(max(depth, 1), depth + 1)

    def least(self, pages: int) -> int:
        return 1

    def price(self, prefix: Match, commit: int) -> int:
        return 1

    def start(self, node: Node, commit: int, marks: list[int]) -> Hold:
        hit = self.units[node][node.depth] if node.depth else None
        if hit and not hit.holders:
            self.kept.move_to_end(hit)
        (live,) = self.take(1)
        # The snapshot needs no pin: whoever gets its slot next writes it after this copy. It may be this very run.
        if hit and hit.id != live:
            self.restores.append(StateCopy(hit.id, live))
        return StateHold(self, live, marks)

    @property
    def needs_step(self) -> bool:
        return bool(self.restores)

    def begin_step(self, plan: StepPlan) -> None:
        plan.restores, self.restores = self.restores, []


class StateHold(Hold):
    group: StateGroup

    def __init__(self, group: StateGroup, live: int, marks: list[int]) -> None:
        super().__init__(group)
        self.live = live
        self._stops = [depth * group.page_size for depth in marks]
        self._rolling: list[int] = []  # The depths of the snapshots that decoding moves along.

    def chunk_end(self, scheduled: int) -> int:
        return next((stop for stop in self._stops if stop > scheduled), NEVER)

    def next_hit(self, position: int, computed: int) -> int:
        return self.chunk_end(max(position - 1, computed))

    def introduce(self, new: NewSequence) -> None:
        new.state = self.live

    def add_row(self, plan: StepPlan, row: int, computed: int, *, decoding: bool) -> None:
        if not self.group.keeps_snapshots:
            return
        size, start, end = self.group.page_size, plan.starts[row], plan.starts[row] + plan.counts[row]
        if len(self._rolling) == 2 and computed >= self._rolling[1] * size + size // 2:
            self.let_go(self._rolling.pop(0))
        depth, slot = end // size, None
        if decoding and depth * size > start:
            slot = self._roll(depth)
        elif not decoding and end in self._stops:
            slot = self.reserve(depth)
        if slot is not None:
            plan.snapshots.append(StateCopy(self.live, slot))
            if depth * size < end:
                plan.kept[row] = depth * size - start

    def targets(self, first: int, end: int, *, may_stop_short: bool) -> dict[int, int]:
        return self.current(end)

    def arrive(self, first: int, reached: int, end: int) -> None:
        """Keeps the state for others too."""
        if reached > first and self.group.keeps_snapshots and (slot := self.reserve(reached)) is not None:
            self.group.restores.append(StateCopy(self.live, slot))

    def current(self, depth: int) -> dict[int, int]:
        return {depth: self.live}

    def follow(self, moves: dict[int, int]) -> None:
        super().follow(moves)
        self.live = moves.get(self.live, self.live)

    def release(self) -> None:
        super().release()
        self.group.pool.give_back([self.live])

    def _roll(self, depth: int) -> int | None:
        """No one knows where an answer will end, so a snapshot follows it from boundary to boundary.

        The next turn may lack the answer's last tokens (a stop string, trimmed space, other tokenizing), and with them
        the latest snapshot. So the one before is kept for half a page more, if there is a slot for both.
        """
        if len(self._rolling) == 2 or self.reserve(depth) is None:
            if not self._rolling:
                return None
            self.own[depth] = self.own.pop(self._rolling.pop(0))
        self._rolling.append(depth)
        return self.own[depth]
