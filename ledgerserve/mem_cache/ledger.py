"""The ledger: the only source of "is there room?", and the only way that a page or a state slot changes hands.

    capacity  = free + cached + held
    available = free + cached - committed      and is never negative

It keeps these accounts for the full pages, and each other cache group and the adapter slots keep their own.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from ledgerserve.mem_cache.adapter_slots import AdapterSlot, AdapterSlots
from ledgerserve.mem_cache.events import EventLog
from ledgerserve.mem_cache.group import Group, Hold
from ledgerserve.mem_cache.node import Match, Node
from ledgerserve.mem_cache.page_pool import PagePool
from ledgerserve.mem_cache.radix_tree import RadixTree
from ledgerserve.protocol.adapters import AdapterRef
from ledgerserve.protocol.groups import FULL, GROUPS, Moves, PoolSizes
from ledgerserve.protocol.inputs import Inputs
from ledgerserve.protocol.messages import PoolStats, Wait


@dataclass(slots=True, eq=False)
class Lease:
    """What one admitted sequence holds, and what it has been promised."""

    owner: int
    pages: list[int]  # Its page table. The first `node.depth` belong to the tree, and the rest to it alone.
    node: Node  # The end of the path that it has locked.
    committed: int
    holds: dict[int, Hold] = field(default_factory=dict)  # Its part of each other group.
    adapter_slot: AdapterSlot | None = None
    released: bool = False


class Ledger:
    def __init__(
        self,
        capacity: int,
        page_size: int,
        groups: dict[int, Group] | None = None,
        log: EventLog | None = None,
        adapters: AdapterSlots | None = None,
    ) -> None:
        self.page_size, self.pool, self.groups = page_size, PagePool(capacity), groups or {}
        self.adapters = adapters or AdapterSlots(0)
        self.tree = RadixTree(page_size, self.pool, self.groups.values(), log)
        self.rewinds = all(group.rewinds for group in self.groups.values())
        self.committed = 0
        self._private = 0  # Held outside the tree.

    @property
    def cached(self) -> int:
        return self.tree.evictable

    @property
    def held(self) -> int:
        return self.tree.locked + self._private

    @property
    def available(self) -> int:
        available = self.pool.free + self.cached - self.committed
        assert available >= 0, f"{-available} more pages are promised than exist"
        return available

    @property
    def sizes(self) -> PoolSizes:
        return self._by_group(self.pool.capacity, lambda group: group.pool.capacity)

    @property
    def in_use(self) -> PoolSizes:
        """Held or cached."""
        return self._by_group(self.pool.used, lambda group: group.pool.used)

    @property
    def needs_step(self) -> bool:
        return any(group.needs_step for group in self.groups.values()) if self.groups else False

    def ids_in_use(self) -> dict[int, list[int]]:
        return {FULL: self.pool.used_pages()} | {key: group.pool.used_pages() for key, group in self.groups.items()}

    def floor(self, pages: int) -> PoolSizes:
        """The smallest sizes with so many full pages: what the other groups have promised, and room for a sequence."""
        return self._by_group(pages, lambda group: max(group.held + group.committed, group.least(pages)))

    def can_have(self, sizes: PoolSizes) -> bool:
        """Whether pools of these sizes can run every sequence that fits the first of them."""
        return all(sizes[number] >= group.least(sizes.pages) for number, group in self.groups.items())

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def stats(self) -> PoolStats:
        """In tokens."""
        pages = self.pool.capacity, self.pool.free, self.cached, self.held, self.committed
        return PoolStats(*(count * self.page_size for count in pages))

    def all_stats(self, name: str, prefix: str) -> dict[str, PoolStats]:
        pools = {name: self.stats()} | {prefix + group.name: group.stats() for group in self.groups.values()}
        return pools | {"adapter": self.adapters.stats()} if self.adapters.capacity else pools

    def match(self, inputs: Inputs, max_tokens: int) -> Match:
        return self.tree.match(self.tree.root, inputs, max_tokens // self.page_size)

    def price(self, prefix: Match, commit: int) -> int:
        """What `admit` takes from `available`. Pinning is paid for too: evictable pages may be backing a promise."""
        return prefix.unlocked + commit

    def prices(self, prefix: Match, commit: int) -> PoolSizes:
        return self._by_group(self.price(prefix, commit), lambda group: group.price(prefix, commit))

    def shortage(self, prefix: Match, commit: int) -> Wait | None:
        """The first pool that cannot pay for `admit`, if any."""
        if (price := self.price(prefix, commit)) > self.available:
            return Wait("kv", tuple(count * self.page_size for count in (price, self.available, self.pool.capacity)))
        for group in self.groups.values():
            if (price := group.price(prefix, commit)) > group.available:
                counts = price, group.available, group.pool.capacity
                return Wait(group.name, tuple(count * group.unit_size for count in counts))
        return None

    def admit(
        self, owner: int, prefix: Match, commit: int, marks: list[int] | None = None, adapter: AdapterRef | None = None
    ) -> Lease:
        """Pins `prefix`, promises `commit` more pages, and takes a slot for `adapter`.

        With `marks`, the depths where later hits are likely, it is for a sequence, and every group gives what that
        needs. Without them it is for the far end of a copy.
        """
        assert self.price(prefix, commit) <= self.available, f"sequence {owner} was admitted without room"
        node, pages = self.tree.lock(self.tree.root, prefix)
        self.committed += commit
        lease = Lease(owner, pages, node, commit, adapter_slot=self.adapters.take(adapter) if adapter else None)
        for number, group in self.groups.items():
            lease.holds[number] = Hold(group) if marks is None else group.start(node, commit, marks)
        return lease

    def grow(self, lease: Lease, tokens: int, computed: int = 0) -> bool:
        """Lets the lease go from `computed` up to `tokens`, from its commitments first. False if it can't."""
        depth = -(-tokens // self.page_size)
        if not lease.holds:
            return self.grow_pages(lease, depth)
        self.advance(lease, computed)
        holds = lease.holds.values()
        if any(hold.shortfall(depth) > hold.group.available for hold in holds):
            return False
        if not self.grow_pages(lease, depth):
            return False
        for hold in holds:
            hold.grow(depth)
        return True

    def grow_pages(self, lease: Lease, depth: int) -> bool:
        """The same for its full pages alone."""
        count = depth - len(lease.pages)
        if count <= 0:
            return True
        promised = min(count, lease.committed)
        if count - promised > self.available:
            return False
        if count > self.pool.free:
            self.tree.evict(count - self.pool.free)
        lease.pages += self.pool.take(count)
        lease.committed -= promised
        self.committed -= promised
        self._private += count
        return True

    def advance(self, lease: Lease, computed: int) -> None:
        """Takes back what no step from this position on will need. Publish first, or it is lost to the cache."""
        for hold in lease.holds.values():
            hold.advance(computed)

    def drafted_pages(self, lease: Lease, start: int = 0) -> int:
        """The depth of the first page from `start` on that lacks the draft's KV."""
        while start < len(lease.pages) and lease.pages[start] in self.pool.drafted:
            start += 1
        return start

    def publish(self, lease: Lease, inputs: Inputs, computed: int, *, in_use: bool) -> bool:
        """Moves the whole pages among `computed` tokens, and their units, into the tree. True if its pages changed.

        Where the tree already has the same tokens, the lease trades its own pages for the tree's: with both held, a
        sequence as large as the pool could not finish. It cannot trade pages that a step or a copy has `in_use`, so
        then none moves, and a later call catches up.
        """
        start, end = lease.node.depth, computed // self.page_size
        twin = self.tree.match(lease.node, inputs, end)
        if twin.depth > start and in_use:
            if lease.holds:
                self._publish_to_twin(lease, self.match(inputs, computed), computed)
            return False
        if twin.depth > start:
            # The pages given back pay for those pinned.
            self._give_back(lease.pages[start : twin.depth])
            lease.node, lease.pages[start : twin.depth] = self.tree.lock(lease.node, twin)
        if twin.depth < end:
            lease.node = self.tree.attach(lease.node, inputs, lease.pages[twin.depth : end])
            self._private -= end - twin.depth
        for hold in lease.holds.values():
            hold.publish(lease.node, computed, stays_locked=True)
        return twin.depth > start

    def release(self, lease: Lease) -> None:
        """Returns all that it holds, and the rest of the commitment. No step or copy may still be using any of it."""
        assert not lease.released, f"sequence {lease.owner} was released twice"
        lease.released = True
        self._give_back(lease.pages[lease.node.depth :])
        for hold in lease.holds.values():
            hold.release()
        if lease.adapter_slot:
            self.adapters.give_back(lease.adapter_slot)
        self.tree.unlock(lease.node)
        self.committed -= lease.committed

    def flush(self) -> None:
        """Frees all that is cached."""
        self.tree.evict(self.cached)
        self.adapters.flush()

    def resize(self, sizes: PoolSizes, leases: Collection[Lease]) -> Moves:
        """Pays for a smaller pool from `available`. Gives what must move out of the pools' tails."""
        assert self.pool.capacity - sizes.pages <= self.available, "the pool was shrunk below its promises"
        self.tree.evict(max(self.pool.capacity - sizes.pages - self.pool.free, 0))
        for number, group in self.groups.items():
            group.make_free(group.pool.capacity - sizes[number])
        moves = {FULL: (pages := self.pool.resize(sizes.pages))}
        if pages:
            holders: list[Node | Lease] = [*self.tree.root.descendants(), *leases]
            for holder in holders:
                holder.pages = [pages.get(page, page) for page in holder.pages]
        for number, group in self.groups.items():
            moves[number] = group.resize(sizes[number])
            for lease in leases:
                lease.holds[number].follow(moves[number])
        return moves

    def _by_group(self, pages: int, count: Callable[[Group], int]) -> PoolSizes:
        counts = [pages] + [0] * (len(GROUPS) - 1)
        for number, group in self.groups.items():
            counts[number] = count(group)
        return PoolSizes._make(counts)

    def _publish_to_twin(self, lease: Lease, twin: Match, computed: int) -> None:
        node, _ = self.tree.lock(self.tree.root, twin)  # It cuts the node, and keeps the path in the order of eviction.
        for hold in lease.holds.values():
            hold.publish(node, computed, stays_locked=False)
        self.tree.unlock(node)

    def _give_back(self, pages: list[int]) -> None:
        self.pool.give_back(pages)
        self._private -= len(pages)
