"""The ledger: the only source of "is there room?", and the only way that a page or a state slot changes hands.

    capacity  = free + cached + held
    available = free + cached - committed      and is never negative

KV is counted in pages. State slots are taken at admission, so none is ever merely committed.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ledgerserve.mem_cache.events import EventLog
from ledgerserve.mem_cache.node import Node, Tokens
from ledgerserve.mem_cache.page_pool import PagePool
from ledgerserve.mem_cache.radix_tree import Match, RadixTree
from ledgerserve.protocol.messages import PoolStats


@dataclass(slots=True, eq=False)
class Lease:
    """What one admitted sequence holds, and what it has been promised."""

    owner: int
    salt: str
    pages: list[int]  # Its page table. The first `node.depth` belong to the tree, and the rest to it alone.
    node: Node  # The end of the path that it has locked.
    committed: int
    state: int | None = None  # The slot of its live recurrent state.
    snapshots: dict[int, int] = field(default_factory=dict)  # Slots by depth, that the tree does not have yet.
    pins: list[Node] = field(default_factory=list)  # Nodes on its path whose snapshots a copy is reading.
    released: bool = False


class Ledger:
    def __init__(self, capacity: int, page_size: int, state_slots: int = 0, log: EventLog | None = None) -> None:
        self.page_size = page_size
        self.pool, self.states = PagePool(capacity), PagePool(state_slots)
        self.tree = RadixTree(page_size, self.pool, self.states, log)
        self.committed = 0
        self._private = self._private_states = 0  # Held outside the tree.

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
    def recurrent(self) -> bool:
        return self.states.capacity > 0

    @property
    def available_states(self) -> int:
        return self.states.free + self.tree.evictable_states

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def stats(self) -> PoolStats:
        """In tokens."""
        pages = self.pool.capacity, self.pool.free, self.cached, self.held, self.committed
        return PoolStats(*(count * self.page_size for count in pages))

    def state_stats(self) -> PoolStats:
        held = self._private_states + self.tree.pinned_states
        return PoolStats(self.states.capacity, self.states.free, self.tree.evictable_states, held, committed=0)

    def match(self, tokens: Tokens, salt: str, max_tokens: int) -> Match:
        return self.tree.match(self.tree.root, tokens, salt, max_tokens // self.page_size)

    def price(self, prefix: Match, commit: int) -> int:
        """What `admit` takes from `available`. Pinning is paid for too: evictable pages may be backing a promise."""
        return prefix.unlocked + commit

    def admit(self, owner: int, salt: str, prefix: Match, commit: int, *, live_state: bool = False) -> Lease:
        """Pins `prefix`, promises `commit` more pages, and takes a state slot if asked."""
        assert self.price(prefix, commit) <= self.available, f"sequence {owner} was admitted without room"
        node, pages = self.tree.lock(self.tree.root, prefix)
        self.tree.touch_state(node)
        self.committed += commit
        return Lease(owner, salt, pages, node, commit, self._take_state() if live_state else None)

    def grow(self, lease: Lease, tokens: int) -> bool:
        """Makes the lease's pages cover `tokens`, from its commitment first. False, and no change, if it can't."""
        count = self.pages_for(tokens) - len(lease.pages)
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

    def reserve_snapshot(self, lease: Lease, depth: int) -> int | None:
        """A slot for the state at `depth`, if one is available."""
        if not self.available_states:
            return None
        lease.snapshots[depth] = self._take_state()
        return lease.snapshots[depth]

    def drop_snapshot(self, lease: Lease, depth: int) -> None:
        self.states.give_back([lease.snapshots.pop(depth)])
        self._private_states -= 1

    def pin_snapshot(self, lease: Lease, node: Node) -> None:
        """Keeps a snapshot on the lease's path until the release. It turns a cached slot into a held one."""
        self.tree.pin_state(node)
        lease.pins.append(node)

    def drafted_pages(self, lease: Lease, start: int = 0) -> int:
        """The depth of the first page from `start` on that lacks the draft's KV."""
        while start < len(lease.pages) and lease.pages[start] in self.pool.drafted:
            start += 1
        return start

    def publish(self, lease: Lease, tokens: Tokens, computed: int, *, in_use: bool) -> bool:
        """Moves the full pages and snapshots among `computed` tokens into the tree. True if the page table changed.

        Where the tree already has the same tokens, the lease trades its own pages for the tree's: with both held, a
        sequence as large as the pool could not finish. It cannot trade pages that a step or a copy has `in_use`, so
        then none moves, and a later call catches up.
        """
        start, end = lease.node.depth, computed // self.page_size
        twin = self.tree.match(lease.node, tokens, lease.salt, end)
        if twin.depth > start and in_use:
            self._publish_snapshots(lease, tokens, twin.depth)
            return False
        if twin.depth > start:
            # The pages given back pay for those pinned.
            self._give_back(lease.pages[start : twin.depth])
            lease.node, lease.pages[start : twin.depth] = self.tree.lock(lease.node, twin)
        if twin.depth < end:
            lease.node = self.tree.attach(lease.node, tokens, lease.salt, lease.pages[twin.depth : end])
            self._private -= end - twin.depth
        self._publish_snapshots(lease, tokens, end)
        return twin.depth > start

    def release(self, lease: Lease) -> None:
        """Returns all that it holds, and the rest of the commitment. No step or copy may still be using any of it."""
        assert not lease.released, f"sequence {lease.owner} was released twice"
        lease.released = True
        self._give_back(lease.pages[lease.node.depth :])
        states = [*lease.snapshots.values(), *([] if lease.state is None else [lease.state])]
        self.states.give_back(states)
        self._private_states -= len(states)
        for node in lease.pins:
            self.tree.unpin_state(node)
        self.tree.unlock(lease.node)
        self.committed -= lease.committed

    def flush(self) -> None:
        """Frees all that is cached."""
        self.tree.evict(self.cached)

    def resize(self, pages: int, state_slots: int, leases: Iterable[Lease]) -> tuple[dict[int, int], dict[int, int]]:
        """Pays for a smaller pool from `available`. Gives the pages and the states that must move out of the tails."""
        assert self.pool.capacity - pages <= self.available, "the pool was shrunk below its promises"
        self.tree.evict(max(self.pool.capacity - pages - self.pool.free, 0))
        self.tree.evict_states(max(self.states.capacity - state_slots - self.states.free, 0))
        page_moves, state_moves = self.pool.resize(pages), self.states.resize(state_slots)
        holders: list[Node | Lease] = [*self.tree.root.descendants(), *leases] if page_moves or state_moves else []
        for holder in holders:
            holder.pages = [page_moves.get(page, page) for page in holder.pages]
            if holder.state is not None:
                holder.state = state_moves.get(holder.state, holder.state)
            if isinstance(holder, Lease):
                holder.snapshots = {depth: state_moves.get(slot, slot) for depth, slot in holder.snapshots.items()}
        return page_moves, state_moves

    def _publish_snapshots(self, lease: Lease, tokens: Tokens, max_depth: int) -> None:
        for depth in sorted(depth for depth in lease.snapshots if depth <= max_depth):
            self.tree.attach_state(self.match(tokens, lease.salt, depth * self.page_size), lease.snapshots.pop(depth))
            self._private_states -= 1

    def _take_state(self) -> int:
        if not self.states.free:
            self.tree.evict_states(1)
        self._private_states += 1
        return self.states.take(1)[0]

    def _give_back(self, pages: list[int]) -> None:
        self.pool.give_back(pages)
        self._private -= len(pages)
