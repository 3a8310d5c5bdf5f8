"""The ledger: the only source of "is there room?", and the only way that a page changes hands.

    capacity  = free + cached + held
    available = free + cached - committed      and is never negative

Everything is counted in pages.
"""

from dataclasses import dataclass

from ledgerserve.mem_cache.page_pool import PagePool
from ledgerserve.mem_cache.radix_tree import Match, Node, RadixTree, Tokens
from ledgerserve.protocol.messages import PoolBooks


@dataclass(slots=True, eq=False)
class Lease:
    """What one admitted sequence holds, and what it has been promised."""

    owner: int
    salt: str
    pages: list[int]  # Its page table. The first `node.depth` belong to the tree, and the rest to it alone.
    node: Node  # The end of the path that it has locked.
    committed: int
    released: bool = False


class Ledger:
    def __init__(self, capacity: int, page_size: int) -> None:
        self.page_size = page_size
        self.pool = PagePool(capacity)
        self.tree = RadixTree(page_size)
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

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def books(self) -> PoolBooks:
        """In tokens."""
        pages = self.pool.capacity, self.pool.free, self.cached, self.held, self.committed
        return PoolBooks(*(count * self.page_size for count in pages))

    def match(self, tokens: Tokens, salt: str, max_tokens: int) -> Match:
        return self.tree.match(self.tree.root, tokens, salt, max_tokens // self.page_size)

    def price(self, prefix: Match, commit: int) -> int:
        """What `admit` takes from `available`. Pinning is paid for too: evictable pages may be backing a promise."""
        return prefix.unlocked + commit

    def admit(self, owner: int, salt: str, prefix: Match, commit: int) -> Lease:
        """Pins `prefix`, and promises `commit` more pages."""
        assert self.price(prefix, commit) <= self.available, f"sequence {owner} was admitted without room"
        node, pages = self.tree.lock(self.tree.root, prefix)
        self.committed += commit
        return Lease(owner, salt, pages, node, commit)

    def grow(self, lease: Lease, tokens: int) -> bool:
        """Makes the lease's pages cover `tokens`, from its commitment first. False, and no change, if it can't."""
        count = self.pages_for(tokens) - len(lease.pages)
        if count <= 0:
            return True
        promised = min(count, lease.committed)
        if count - promised > self.available:
            return False
        if count > self.pool.free:
            self.pool.give_back(self.tree.evict(count - self.pool.free))
        lease.pages += self.pool.take(count)
        lease.committed -= promised
        self.committed -= promised
        self._private += count
        return True

    def publish(self, lease: Lease, tokens: Tokens, computed: int, *, in_use: bool) -> bool:
        """Moves the full pages among the first `computed` tokens into the tree. True if the page table changed.

        Where the tree already has the same tokens, the lease trades its own pages for the tree's: with both held, a
        sequence as large as the pool could not finish. It cannot trade pages that a step has `in_use`, so then
        nothing moves, and a later call catches up.
        """
        start, end = lease.node.depth, computed // self.page_size
        twin = self.tree.match(lease.node, tokens, lease.salt, end)
        traded = twin.depth > start
        if traded:
            if in_use:
                return False
            # The pages given back pay for those pinned.
            self._give_back(lease.pages[start : twin.depth])
            lease.node, lease.pages[start : twin.depth] = self.tree.lock(lease.node, twin)
        if twin.depth < end:
            lease.node = self.tree.attach(lease.node, tokens, lease.salt, lease.pages[twin.depth : end])
            self._private -= end - twin.depth
        return traded

    def release(self, lease: Lease) -> None:
        """Returns the pages, the lock and the rest of the commitment. No step may still be using the pages."""
        assert not lease.released, f"sequence {lease.owner} was released twice"
        lease.released = True
        self._give_back(lease.pages[lease.node.depth :])
        self.tree.unlock(lease.node)
        self.committed -= lease.committed

    def flush(self) -> None:
        """Frees every cached page."""
        self.pool.give_back(self.tree.evict(self.cached))

    def _give_back(self, pages: list[int]) -> None:
        self.pool.give_back(pages)
        self._private -= len(pages)
