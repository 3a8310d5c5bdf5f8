"""The prefix cache: a page-aligned radix tree, keyed by tokens and salt, that evicts the least recently used.

For a model with recurrent layers, a node may also hold a snapshot of the state at its end. Pages and snapshots are
evicted separately. Pages that lead to no snapshot can never be a hit, so an unlocked leaf without one is freed at once.
"""

from array import array
from collections import OrderedDict
from typing import NamedTuple

from ledgerserve.mem_cache.events import EventLog
from ledgerserve.mem_cache.node import Key, Node, Tokens, shared_pages
from ledgerserve.mem_cache.page_pool import PagePool


class Match(NamedTuple):
    """A cached prefix, which may end inside `node`. Valid until the tree changes."""

    node: Node
    depth: int
    unlocked: int  # How many of its pages locking it would take out of the evictable ones.


class RadixTree:
    def __init__(self, page_size: int, pool: PagePool, states: PagePool, log: EventLog | None) -> None:
        """What it evicts goes back to the pools."""
        self.page_size, self.pool, self.states, self.log = page_size, pool, states, log
        self.root = Node(None, ("", b""), array("i"), [], depth=0)
        self.evictable = self.locked = self.pinned_states = 0
        # Unlocked nodes, coldest first. A path is unlocked from its leaf up, so the first is always a leaf.
        self._unlocked: OrderedDict[Node, None] = OrderedDict()
        self._snapshots: OrderedDict[Node, None] = OrderedDict()  # Those that are not pinned, coldest first.

    @property
    def evictable_states(self) -> int:
        return len(self._snapshots)

    def match(self, below: Node, tokens: Tokens, salt: str, max_depth: int) -> Match:
        """The longest cached prefix of `tokens`, which are known to lead to `below`. Changes nothing."""
        node, depth, unlocked, size = below, below.depth, 0, self.page_size
        while depth == node.depth < max_depth and (child := node.children.get(self._key(tokens, salt, depth))):
            shared = shared_pages(child.tokens, tokens, depth * size, min(len(child.pages), max_depth - depth), size)
            node, depth = child, depth + shared
            if not child.locks:
                unlocked += shared
        return Match(node, depth, unlocked)

    def resumable(self, match: Match) -> Match:
        """The part of a match from the root that a sequence can go on from: up to its deepest snapshot, if need be."""
        if not self.states.capacity:
            return match
        for node in match.node.path():
            if node.state is not None and node.depth <= match.depth:
                # The unlocked pages of a path are its last ones.
                return Match(node, node.depth, max(match.unlocked - (match.depth - node.depth), 0))
        return Match(self.root, 0, 0)

    def lock(self, below: Node, match: Match) -> tuple[Node, list[int]]:
        """Extends a lock on `below` to the end of `match`. Gives the node that ends there, and the pages between."""
        end = match.node if match.depth == match.node.depth else self._split(match.node, match.depth)
        pages: list[int] = []
        for node in reversed(list(end.path(below))):
            if not node.locks:
                del self._unlocked[node]
                self.evictable -= len(node.pages)
                self.locked += len(node.pages)
            node.locks += 1
            pages += node.pages
        return end, pages

    def unlock(self, end: Node) -> None:
        for node in end.path():
            assert node.locks > 0, "a node was unlocked more often than locked"
            node.locks -= 1
            if not node.locks:
                self._unlocked[node] = None
                self.evictable += len(node.pages)
                self.locked -= len(node.pages)
        self._reclaim(end)

    def attach(self, parent: Node, tokens: Tokens, salt: str, pages: list[int]) -> Node:
        """Takes over `pages`, which hold the tokens that follow `parent`, and extends a lock on it to them."""
        key, depth = self._key(tokens, salt, parent.depth), parent.depth + len(pages)
        assert key not in parent.children, "a prefix was cached twice"
        own_tokens = tokens[parent.depth * self.page_size : depth * self.page_size]
        node = parent.children[key] = Node(parent, key, own_tokens, pages, depth, locks=1)
        self.locked += len(pages)
        if self.log:
            self.log.stored(node)
        return node

    def attach_state(self, at: Match, slot: int) -> None:
        """Takes over a snapshot of the state at the end of a match from the root."""
        node, _ = self.lock(self.root, at)  # It cuts the node, and keeps the path in the order of eviction.
        if node.state is None:
            node.state, self._snapshots[node] = slot, None
        else:
            self.states.give_back([slot])
            self.touch_state(node)
        self.unlock(node)

    def touch_state(self, node: Node) -> None:
        if node in self._snapshots:
            self._snapshots.move_to_end(node)

    def pin_state(self, node: Node) -> None:
        if not node.state_pins:
            del self._snapshots[node]
            self.pinned_states += 1
        node.state_pins += 1

    def unpin_state(self, node: Node) -> None:
        node.state_pins -= 1
        if not node.state_pins:
            self._snapshots[node] = None
            self.pinned_states -= 1

    def evict(self, count: int) -> None:
        """Frees `count` pages from the tails of the coldest leaves, and any that then lead to no snapshot."""
        assert count <= self.evictable, f"{count} pages were asked of {self.evictable} evictable ones"
        remaining = self.evictable - count
        while self.evictable > remaining:
            leaf = next(iter(self._unlocked))
            if leaf.state is None:
                self._cut(leaf, max(len(leaf.pages) - (self.evictable - remaining), 0))
            else:
                self._drop_state(leaf)

    def evict_states(self, count: int) -> None:
        assert count <= self.evictable_states, f"{count} states were asked of {self.evictable_states} evictable ones"
        for _ in range(count):
            self._drop_state(next(iter(self._snapshots)))

    def _drop_state(self, node: Node) -> None:
        assert node.state is not None
        self.states.give_back([node.state])
        node.state = None
        del self._snapshots[node]
        self._reclaim(node)

    def _reclaim(self, node: Node) -> None:
        for above in node.path() if self.states.capacity else ():
            if above.locks or above.children or above.state is not None:
                return
            self._cut(above, 0)

    def _cut(self, leaf: Node, kept: int) -> None:
        """The one place where pages leave the tree."""
        assert leaf.parent is not None and not leaf.children
        if self.log:
            self.log.removed(leaf, kept)
        self.pool.give_back(leaf.pages[kept:])
        self.evictable -= len(leaf.pages) - kept
        leaf.depth -= len(leaf.pages) - kept
        del leaf.pages[kept:], leaf.digests[kept:], leaf.tokens[kept * self.page_size :]
        if not kept:
            del self._unlocked[leaf], leaf.parent.children[leaf.key]

    def _key(self, tokens: Tokens, salt: str, depth: int) -> Key:
        return salt, tokens[depth * self.page_size : (depth + 1) * self.page_size].tobytes()

    def _split(self, lower: Node, depth: int) -> Node:
        """Cuts `lower` at `depth`. It stays the lower half, because locks are held by naming a path's last node."""
        assert lower.parent is not None
        pages = depth - lower.parent.depth
        cut = pages * self.page_size
        upper = Node(lower.parent, lower.key, lower.tokens[:cut], lower.pages[:pages], depth, lower.locks)
        upper.digests = lower.digests[:pages]
        lower.parent.children[upper.key] = upper
        del lower.tokens[:cut], lower.pages[:pages], lower.digests[:pages]
        lower.parent, lower.key = upper, self._key(lower.tokens, upper.key[0], 0)
        upper.children[lower.key] = lower
        if not upper.locks:
            self._unlocked[upper] = None
        return upper
