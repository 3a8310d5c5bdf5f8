"""What every kind of cache beside the full pages has in common. A kind is a subclass of `Group` and one of `Hold`.

A kind keeps only some of what a sequence has computed. Its units, such as a window's pages or snapshots of a state,
each have the depth at which they end. Cached ones hang on the tree's nodes, and are evicted in an order of their own.
"""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from ledgerserve.mem_cache.node import Match, Node
from ledgerserve.mem_cache.page_pool import PagePool
from ledgerserve.protocol.messages import PoolName, PoolStats
from ledgerserve.protocol.step import NewSequence, StepPlan

NEVER = sys.maxsize  # As a position.


@dataclass(slots=True, eq=False, repr=False)
class Unit:
    id: int
    depth: int
    node: Node
    kept: bool  # A hit is likely to need it. The others are evicted first.
    holders: set[Hold] = field(default_factory=set)  # Each has a lock on its node.


class Group:
    """One kind's pool, with the same accounts as the ledger's."""

    name: PoolName
    rewinds = True  # Whether it can take proposals in, and forget those that are rejected.

    def __init__(self, capacity: int, page_size: int, unit_size: int) -> None:
        """People see its accounts multiplied by `unit_size`."""
        self.pool, self.page_size, self.unit_size = PagePool(capacity), page_size, unit_size
        self.units: dict[Node, dict[int, Unit]] = {}  # By depth.
        self.committed = 0
        self.reclaim: Callable[[Node], None] = lambda node: None  # The tree's. Hears of each node that lost a unit.
        # The units that no one holds, coldest first.
        self.spare: OrderedDict[Unit, None] = OrderedDict()
        self.kept: OrderedDict[Unit, None] = OrderedDict()

    # What a kind says.

    def needs(self, depth: int) -> range:
        """The depths of the units that it takes to go on from `depth`. Unless that is 0, it is the last of them."""
        raise NotImplementedError

    def least(self, pages: int) -> int:
        """The smallest pool in which a sequence of so many pages can run."""
        raise NotImplementedError

    def price(self, prefix: Match, commit: int) -> int:
        """The most that `start` takes from `available`."""
        raise NotImplementedError

    def start(self, node: Node, commit: int, marks: list[int]) -> Hold:
        """For a sequence that goes on from `node`, with `commit` more pages promised. Hits are likely at `marks`."""
        raise NotImplementedError

    @property
    def needs_step(self) -> bool:
        """Whether it has work for the workers that must not wait for a row."""
        return False

    def begin_step(self, plan: StepPlan) -> None:
        """Adds that work."""

    # The accounts.

    @property
    def cached(self) -> int:
        return len(self.spare) + len(self.kept)

    @property
    def held(self) -> int:
        return self.pool.capacity - self.pool.free - self.cached

    @property
    def available(self) -> int:
        available = self.pool.free + self.cached - self.committed
        assert available >= 0, f"{-available} more of the {self.name} pool are promised than exist"
        return available

    def stats(self) -> PoolStats:
        counts = self.pool.capacity, self.pool.free, self.cached, self.held, self.committed
        return PoolStats(*(count * self.unit_size for count in counts))

    def take(self, count: int) -> list[int]:
        self.make_free(count)
        return self.pool.take(count)

    def make_free(self, count: int) -> None:
        while self.pool.free < count:
            unit = next(iter(self.spare or self.kept))
            self.drop(unit)
            self.reclaim(unit.node)

    def resize(self, capacity: int) -> dict[int, int]:
        """There must be enough free. Gives the moves, which the holds have yet to follow."""
        moves = self.pool.resize(capacity)
        for units in self.units.values() if moves else ():
            for unit in units.values():
                unit.id = moves.get(unit.id, unit.id)
        return moves

    # The units in the tree.

    def on_path(self, end: Node, from_depth: int = 0) -> dict[int, Unit]:
        """By depth. The nodes at both ends may add some beyond those that were asked for."""
        found: dict[int, Unit] = {}
        for node in end.path():
            if node.depth < from_depth:
                break
            found |= self.units.get(node, {})
        return found

    def of_hit(self, node: Node, depth: int) -> list[Unit]:
        needs = self.needs(depth)
        return list(map(self.on_path(node, needs.start).__getitem__, needs))

    def attach(self, end: Node, depth: int, id: int) -> Unit | None:
        """Takes over a unit on a locked path, in the place of any that is there. None if that one is in use."""
        node = end.at(depth)
        if (twin := self.units.get(node, {}).get(depth)) is not None:
            if twin.holders:
                return None
            self.drop(twin)
        unit = self.units.setdefault(node, {})[depth] = Unit(id, depth, node, bool(twin and twin.kept))
        self.order_of(unit)[unit] = None
        return unit

    def drop(self, unit: Unit) -> None:
        del self.order_of(unit)[unit], self.units[unit.node][unit.depth]
        if not self.units[unit.node]:
            del self.units[unit.node]
        self.pool.give_back([unit.id])

    def split(self, lower: Node, upper: Node) -> None:
        units = self.units.pop(lower, {})
        for depth, unit in units.items():
            unit.node = upper if depth <= upper.depth else lower
            self.units.setdefault(unit.node, {})[depth] = unit

    def order_of(self, unit: Unit) -> OrderedDict[Unit, None]:
        return self.kept if unit.kept else self.spare


class Hold:
    """What one lease has of one group. This class serves the far end of a copy; a kind's adds what a sequence needs."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.own: dict[int, int] = {}  # By depth: the units that the tree does not have.
        self.pinned: dict[int, Unit] = {}  # And those that it has.
        self.unshared = 0  # How many of both would come back if it let go.
        self.committed = 0
        self._spare: set[int] = set()

    # What a kind says about a running sequence. Positions are in tokens, and depths in pages.

    def shortfall(self, depth: int) -> int:
        """What `grow` would take from `available`."""
        return 0

    def grow(self, depth: int) -> None:
        """Gets what it needs to compute up to `depth`."""

    def advance(self, computed: int) -> None:
        """Lets go of what no step from this position on will need."""

    def chunk_end(self, scheduled: int) -> int:
        """The furthest that the next chunk of its prompt may go."""
        return NEVER

    def next_hit(self, position: int, computed: int) -> int:
        """The first position from this one on for which it is yet to give the tree what a hit needs."""
        return NEVER

    def introduce(self, new: NewSequence) -> None:
        """Adds what a worker must know of a sequence from the start."""

    def add_row(self, plan: StepPlan, row: int, computed: int, *, decoding: bool) -> None:
        """Adds what the workers must do for its row."""

    def targets(self, first: int, end: int, *, may_stop_short: bool) -> dict[int, int] | None:
        """Its `Copy.units` for a copy that brings it from one depth to another. None if they cannot be paid for."""
        raise NotImplementedError

    def arrive(self, first: int, reached: int, end: int) -> None:
        """After that copy."""

    def current(self, depth: int) -> dict[int, int]:
        """What a peer needs to go on from the depth where it stands."""
        raise NotImplementedError

    def wants(self, depth: int) -> bool:
        """Whether a hit is likely to need this unit, as far as this sequence can tell."""
        return depth not in self._spare

    def promise(self) -> int:
        """What it should have committed. Letting go of a unit may raise that by one."""
        return 0

    @property
    def recycles(self) -> bool:
        """Whether its promise counts on getting its unshared units back."""
        return False

    # What all kinds do alike.

    def ids(self) -> dict[int, int]:
        return {depth: unit.id for depth, unit in self.pinned.items()} | self.own

    def keeps(self, depth: int) -> bool:
        return self.wants(depth) or (depth in self.pinned and self.pinned[depth].kept)

    def reserve(self, depth: int, *, kept: bool = True) -> int | None:
        """A unit of its own, if one is available. One that is not `kept` evicts none that is."""
        group = self.group
        if not group.available or not (kept or group.pool.free or group.spare):
            return None
        if not kept:
            self._spare.add(depth)
        self.take(range(depth, depth + 1))
        return self.own[depth]

    def take(self, depths: range) -> None:
        self.own.update(zip(depths, self.group.take(len(depths)), strict=True))
        self.settle(len(depths))

    def pin(self, unit: Unit) -> None:
        """It costs `pin_price`."""
        if not unit.holders:
            del self.group.order_of(unit)[unit]
            self.settle(1)
        elif len(unit.holders) == 1:
            next(iter(unit.holders)).settle(-1)
        unit.holders.add(self)
        self.pinned[unit.depth] = unit

    def let_go(self, depth: int) -> None:
        if depth in self.own:
            self.group.pool.give_back([self.own.pop(depth)])
            self.settle(-1)
            return
        unit = self.pinned[depth]
        unit.kept = self.keeps(depth)
        del self.pinned[depth]
        unit.holders.remove(self)
        if not unit.holders:
            self.group.order_of(unit)[unit] = None
            self.settle(-1)
        elif len(unit.holders) == 1:
            next(iter(unit.holders)).settle(1)

    def settle(self, more_unshared: int) -> None:
        self.unshared += more_unshared
        before, self.committed = self.committed, self.promise()
        self.group.committed += self.committed - before

    def publish(self, end: Node, computed: int, *, stays_locked: bool) -> None:
        """Gives the tree its units on the path to `end`."""
        for depth in sorted(depth for depth in self.own if depth <= end.depth):
            self.hand_over(end, depth)
            self.let_go(depth)

    def hand_over(self, end: Node, depth: int) -> None:
        """Turns a unit of its own into a pinned one, unless the tree has another there that is in use."""
        if unit := self.group.attach(end, depth, self.own[depth]):
            del self.own[depth]
            self.settle(-1)
            self.pin(unit)

    def offer(self, end: Node, first: int, last: int) -> dict[int, int]:
        """What a tier may save between two depths. It pins those on its path that can be paid for, deepest first.

        Spare ones leave half of the pool to the running sequences, however slow the copy.
        """
        group = self.group
        for depth, unit in sorted(group.on_path(end, first).items(), reverse=True):
            lacking = depth not in self.own and depth not in self.pinned
            left = 0 if unit.kept else group.pool.capacity // 2
            if lacking and first <= depth <= last and pin_price(unit) <= group.available - left:
                self.pin(unit)
        return {depth: id for depth, id in self.ids().items() if first <= depth <= last}

    def pin_hit(self, end: Node, first: int = 0) -> None:
        """Pins what it takes to go on from `end`, for one who has all up to depth `first`."""
        for unit in self.group.of_hit(end, end.depth):
            if unit.depth > first:
                self.pin(unit)

    def follow(self, moves: dict[int, int]) -> None:
        """After a resize."""
        self.own = {depth: moves.get(id, id) for depth, id in self.own.items()}

    def release(self) -> None:
        for depth in sorted(self.ids(), reverse=True):  # So that a sequence's last units are evicted first.
            self.let_go(depth)
        self.group.committed -= self.committed


def pin_price(unit: Unit) -> int:
    """A unit that is in use costs nothing more, unless its one holder was counting on getting it back."""
    return not unit.holders or (len(unit.holders) == 1 and next(iter(unit.holders)).recycles)
