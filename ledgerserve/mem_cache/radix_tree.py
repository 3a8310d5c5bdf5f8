"""The prefix cache: a page-aligned radix tree, keyed by `Inputs`, that evicts the least recently used.

A page in which an image begins is the first of its node, so a node's key covers all but its further tokens.

A node may also hold units of the other cache groups, which are evicted separately. Pages that lead to none can never be
a hit, so an unlocked leaf is cut back at once to where it has a unit of every group.
"""

from array import array
from collections import OrderedDict
from collections.abc import Collection

from ledgerserve.mem_cache.events import EventLog
from ledgerserve.mem_cache.group import Group
from ledgerserve.mem_cache.node import Key, Match, Node, shared_pages
from ledgerserve.mem_cache.page_pool import PagePool
from ledgerserve.protocol.inputs import Inputs


class RadixTree:
    def __init__(self, page_size: int, pool: PagePool, groups: Collection[Group], log: EventLog | None) -> None:
        """What it evicts goes back to the pools."""
        self.page_size, self.pool, self.groups, self.log = page_size, pool, list(groups), log
        self.root = Node(None, ("", b"", b""), array("i"), [], depth=0)
        self.evictable = self.locked = 0
        # Unlocked nodes, coldest first. A path is unlocked from its leaf up, so the first is always a leaf.
        self._unlocked: OrderedDict[Node, None] = OrderedDict()
        for group in groups:
            group.reclaim = self.reclaim

    def match(self, below: Node, inputs: Inputs, max_depth: int) -> Match:
        """The longest cached prefix of `inputs`, which are known to lead to `below`. Changes nothing."""
        node, depth, unlocked, size = below, below.depth, 0, self.page_size
        extras = inputs.extra_keys(size)
        while depth == node.depth < max_depth and (child := node.children.get(self._key(inputs, extras, depth))):
            end = _node_end(extras, depth, min(child.depth, max_depth))
            shared = shared_pages(child.tokens, inputs.tokens, depth * size, end - depth, size)
            node, depth = child, depth + shared
            if not child.locks:
                unlocked += shared
        return Match(node, depth, unlocked)

    def resumable(self, match: Match) -> Match:
        """The part of a match from the root that a sequence can go on from: where every group has what it needs."""
        if not self.groups:
            return match
        present = [(group, group.on_path(match.node)) for group in self.groups]
        fewest = min((units for _, units in present), key=len)
        for depth in sorted(fewest, reverse=True):
            if depth <= match.depth and all(at in units for group, units in present for at in group.needs(depth)):
                # The unlocked pages of a path are its last ones.
                return Match(match.node.at(depth), depth, max(match.unlocked - (match.depth - depth), 0))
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
        if self.groups:
            self.reclaim(end)

    def attach(self, parent: Node, inputs: Inputs, pages: list[int]) -> Node:
        """Takes over `pages`, which hold the tokens that follow `parent`, and extends a lock on it to them."""
        extras, first, size = inputs.extra_keys(self.page_size), parent.depth, self.page_size
        while (top := parent.depth) < first + len(pages):
            key, depth = self._key(inputs, extras, top), _node_end(extras, top, first + len(pages))
            assert key not in parent.children, "a prefix was cached twice"
            tokens = array("i", inputs.tokens[top * size : depth * size])
            node = parent.children[key] = Node(parent, key, tokens, pages[top - first : depth - first], depth, locks=1)
            if self.log:
                self.log.stored(node, inputs.adapter)
            parent = node
        self.locked += len(pages)
        return parent

    def evict(self, count: int) -> None:
        """Frees `count` pages from the tails of the coldest leaves, and any that then lead to no hit."""
        assert count <= self.evictable, f"{count} pages were asked of {self.evictable} evictable ones"
        remaining = self.evictable - count
        while self.evictable > remaining:
            leaf = next(iter(self._unlocked))
            self._cut(leaf, max(len(leaf.pages) - (self.evictable - remaining), 0))
            if self.groups:
                self.reclaim(leaf.at(leaf.depth))  # Its parent, if it is gone.

    def reclaim(self, end: Node) -> None:
        for node in end.path():
            if node.locks or node.children:
                return
            depths = [group.units.get(node, {}) for group in self.groups]
            if all(node.depth in units for units in depths):
                return
            top = node.depth - len(node.pages)
            self._cut(node, max(set(depths[0]).intersection(*depths[1:]), default=top) - top)
            if node.pages:
                return

    def _cut(self, leaf: Node, kept: int) -> None:
        """The one place where pages leave the tree."""
        assert leaf.parent is not None and not leaf.children
        if self.log:
            self.log.removed(leaf, kept)
        self.pool.give_back(leaf.pages[kept:])
        self.evictable -= len(leaf.pages) - kept
        leaf.depth -= len(leaf.pages) - kept
        del leaf.pages[kept:], leaf.digests[kept:], leaf.tokens[kept * self.page_size :]
        for group in self.groups:
            for unit in [unit for depth, unit in group.units.get(leaf, {}).items() if depth > leaf.depth]:
                group.drop(unit)
        if not kept:
            del self._unlocked[leaf], leaf.parent.children[leaf.key]

    def _key(self, inputs: Inputs, extras: dict[int, bytes], depth: int) -> Key:
        tokens = array("i", inputs.tokens[depth * self.page_size : (depth + 1) * self.page_size])
        return inputs.salt, tokens.tobytes(), extras.get(depth, b"")

    def _split(self, lower: Node, depth: int) -> Node:
        """Cuts `lower` at `depth`. It stays the lower half, because locks are held by naming a path's last node."""
        assert lower.parent is not None
        pages = depth - lower.parent.depth
        cut = pages * self.page_size
        upper = Node(lower.parent, lower.key, lower.tokens[:cut], lower.pages[:pages], depth, lower.locks)
        upper.digests = lower.digests[:pages]
        lower.parent.children[upper.key] = upper
        del lower.tokens[:cut], lower.pages[:pages], lower.digests[:pages]
        lower.parent, lower.key = upper, self._key(Inputs(lower.tokens, upper.key[0]), {}, 0)
        upper.children[lower.key] = lower
        for group in self.groups:
            group.split(lower, upper)
        if not upper.locks:
            self._unlocked[upper] = None
        return upper


def _node_end(extras: dict[int, bytes], top: int, most: int) -> int:
    """The furthest that a node which begins at depth `top` may reach."""
    return next((page for page in extras if top < page < most), most) if extras else most
