"""The pages of windowed and chunked layers. A sequence holds those in its window, and lets go of the others.

However long its prompt, it is promised no more than a quota of pages, which it uses again and again: each page that it
lets go of pays for the promise of another. Its chunks are cut to stay within the quota.
"""

from ledgerserve.mem_cache.group import NEVER, Group, Hold, pin_price
from ledgerserve.mem_cache.node import Match, Node
from ledgerserve.protocol.groups import WINDOW, Window
from ledgerserve.protocol.step import PageRun, StepPlan


class WindowGroup(Group):
    name = "window"

    def __init__(self, capacity: int, page_size: int, window: Window, decode_lead: int, prefill_lead: int) -> None:
        """The leads are how many tokens a decode can be ahead of its confirmed position, and a prefill wants to be."""
        super().__init__(capacity, page_size, unit_size=page_size)
        self.window = window
        self._least = window.most_pages(decode_lead, page_size)
        self.full_quota = window.most_pages(max(decode_lead, prefill_lead), page_size)

    @property
    def quota(self) -> int:
        return min(self.full_quota, self.pool.capacity)

    def needs(self, depth: int) -> range:
        return self.window.needs(depth, self.page_size)

    def least(self, pages: int) -> int:
        return min(pages, self._least)

    def price(self, prefix: Match, commit: int) -> int:
        units = self.of_hit(prefix.node, prefix.depth)
        return sum(map(pin_price, units)) + min(commit, self.quota - sum(not unit.holders for unit in units))

    def start(self, node: Node, commit: int, marks: list[int]) -> Hold:
        return WindowHold(self, node, commit, marks)


class WindowHold(Hold):
    """It has the pages after depth `first`, up to depth `end`."""

    group: WindowGroup

    def __init__(self, group: WindowGroup, node: Node, commit: int, marks: list[int]) -> None:
        super().__init__(group)
        self.first, self.end = group.needs(node.depth).start - 1, node.depth
        self.quota, self._promised_depth, self._marks = group.quota, node.depth + commit, marks
        self._wanted = [group.needs(depth) for depth in (node.depth, *marks)]
        self._mapped = 0  # The depth up to which the workers have its page table.
        self.pin_hit(node)
        self.settle(0)

    def promise(self) -> int:
        return max(min(self._promised_depth - self.end, self.quota - self.unshared), 0)

    @property
    def recycles(self) -> bool:
        return self.committed < self._promised_depth - self.end

    def shortfall(self, depth: int) -> int:
        return max(depth - self.end - self.committed, 0)

    def grow(self, depth: int) -> None:
        if depth > self.end:
            first, self.end = self.end, depth
            self.take(range(first + 1, depth + 1))

    def advance(self, computed: int) -> None:
        self._pass(self._passed(computed))

    def chunk_end(self, scheduled: int) -> int:
        return (self.first + self.quota) * self.group.page_size

    def next_hit(self, position: int, computed: int) -> int:
        marks = (depth * self.group.page_size for depth in self._marks)
        return position if computed < position else next((mark for mark in marks if mark > computed), NEVER)

    def add_row(self, plan: StepPlan, row: int, computed: int, *, decoding: bool) -> None:
        if self._mapped < self.end:
            index, self._mapped = max(self._mapped, self.first), self.end
            pages = [self._page(depth) for depth in range(index + 1, self.end + 1)]
            plan.page_runs.append(PageRun(plan.slots[row], index, pages, WINDOW))

    def targets(self, first: int, end: int, *, may_stop_short: bool) -> dict[int, int] | None:
        if may_stop_short:  # It may bring nothing, so the old window stays, and the new one's length is not known.
            count = min(end - first, -(-self.group.window.longest // self.group.page_size))
            if self.shortfall(first + count) > self.group.available:
                return None
            self.end = first + count
            self.take(depths := range(end - count + 1, end + 1))
        else:
            self._pass(self.group.needs(end).start - 1)
            self.end = end
            self.take(depths := range(max(self.first, first) + 1, end + 1))
        return {depth: self.own[depth] for depth in depths}

    def arrive(self, first: int, reached: int, end: int) -> None:
        brought = {depth - (end - reached): self.own.pop(depth) for depth in list(self.own) if depth > first}
        needed = self.group.needs(reached)
        unused = [brought.pop(depth) for depth in list(brought) if depth <= first or depth not in needed]
        self.group.pool.give_back(unused)
        self.own |= brought
        self.end = reached
        self.settle(-len(unused))
        self._pass(needed.start - 1)

    def current(self, depth: int) -> dict[int, int]:
        return {depth: self._page(depth) for depth in self.group.needs(depth)}

    def wants(self, depth: int) -> bool:
        return depth > self.first or any(depth in depths for depths in self._wanted)

    def publish(self, end: Node, computed: int, *, stays_locked: bool) -> None:
        """A page that it still reads can enter the tree only where it has a lock to go with the pin."""
        reach = end.depth if stays_locked else min(end.depth, self._passed(computed))
        for depth in [depth for depth in self.own if depth <= reach]:
            self.hand_over(end, depth)
        if not stays_locked:
            self._pass(reach)

    def follow(self, moves: dict[int, int]) -> None:
        super().follow(moves)
        self._mapped = 0

    def _page(self, depth: int) -> int:
        return self.own[depth] if depth in self.own else self.pinned[depth].id

    def _passed(self, computed: int) -> int:
        """One page more stays than it reads: the next turn may lack its last tokens, and hit a page earlier."""
        return self.group.needs(computed // self.group.page_size - 1).start - 1

    def _pass(self, depth: int) -> None:
        before, self.first = self.first, max(self.first, depth)
        for passed in range(before + 1, min(depth, self.end) + 1):
            if passed in self.own or passed in self.pinned:
                self.let_go(passed)
