"""The prefix cache: a page-aligned radix tree, keyed by tokens and salt, that evicts the least recently used."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

Tokens: TypeAlias = "array[int]"
Key = tuple[str, bytes]  # The salt, and a node's first page of tokens.


@dataclass(slots=True, eq=False, repr=False)
class Node:
    parent: Node | None
    key: Key
    tokens: Tokens
    pages: list[int]
    depth: int  # Pages from the root to this node's end.
    locks: int = 0  # A lock covers the whole path, so a parent has at least as many as its children together.
    children: dict[Key, Node] = field(default_factory=dict)


class Match(NamedTuple):
    """A cached prefix, which may end inside `node`. Valid until the tree changes."""

    node: Node
    depth: int
    unlocked: int  # How many of its pages locking it would take out of the evictable ones.


class RadixTree:
    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self.root = Node(None, ("", b""), array("i"), [], depth=0)
        self.evictable = 0
        self.locked = 0
        # Unlocked nodes, coldest first. A path is unlocked from its leaf up, so the first is always a leaf.
        self._unlocked: OrderedDict[Node, None] = OrderedDict()

    def match(self, below: Node, tokens: Tokens, salt: str, max_depth: int) -> Match:
        """The longest cached prefix of `tokens`, which are known to lead to `below`. Changes nothing."""
        node, depth, unlocked = below, below.depth, 0
        while depth == node.depth < max_depth and (child := node.children.get(self._key(tokens, salt, depth))):
            shared = self._shared_pages(child, tokens, depth, max_depth)
            node, depth = child, depth + shared
            if not child.locks:
                unlocked += shared
        return Match(node, depth, unlocked)

    def lock(self, below: Node, match: Match) -> tuple[Node, list[int]]:
        """Extends a lock on `below` to the end of `match`. Gives the node that ends there, and the pages between."""
        end = match.node if match.depth == match.node.depth else self._split(match.node, match.depth)
        pages: list[int] = []
        for node in reversed(list(_path(end, below))):
            if not node.locks:
                del self._unlocked[node]
                self.evictable -= len(node.pages)
                self.locked += len(node.pages)
            node.locks += 1
            pages += node.pages
        return end, pages

    def attach(self, parent: Node, tokens: Tokens, salt: str, pages: list[int]) -> Node:
        """Takes over `pages`, which hold the tokens that follow `parent`, and extends a lock on it to them."""
        key, depth = self._key(tokens, salt, parent.depth), parent.depth + len(pages)
        assert key not in parent.children, "a prefix was cached twice"
        own_tokens = tokens[parent.depth * self.page_size : depth * self.page_size]
        node = parent.children[key] = Node(parent, key, own_tokens, pages, depth, locks=1)
        self.locked += len(pages)
        return node

    def unlock(self, end: Node) -> None:
        for node in _path(end, self.root):
            assert node.locks > 0, "a node was unlocked more often than locked"
            node.locks -= 1
            if not node.locks:
                self._unlocked[node] = None
                self.evictable += len(node.pages)
                self.locked -= len(node.pages)

    def evict(self, count: int) -> list[int]:
        """Gives up exactly `count` pages, from the tails of the coldest leaves."""
        assert count <= self.evictable, f"{count} pages were asked of {self.evictable} evictable ones"
        pages: list[int] = []
        while len(pages) < count:
            leaf = next(iter(self._unlocked))
            assert leaf.parent is not None and not leaf.children
            kept = max(len(leaf.pages) - (count - len(pages)), 0)
            pages += leaf.pages[kept:]
            leaf.depth -= len(leaf.pages) - kept
            del leaf.pages[kept:], leaf.tokens[kept * self.page_size :]
            if not kept:
                del self._unlocked[leaf], leaf.parent.children[leaf.key]
        self.evictable -= count
        return pages

    def _key(self, tokens: Tokens, salt: str, depth: int) -> Key:
        return salt, tokens[depth * self.page_size : (depth + 1) * self.page_size].tobytes()

    def _shared_pages(self, node: Node, tokens: Tokens, depth: int, max_depth: int) -> int:
        size, most = self.page_size, min(len(node.pages), max_depth - depth)

        def differs(pages: int) -> bool:
            return node.tokens[: pages * size] != tokens[depth * size : (depth + pages) * size]

        return bisect_left(range(most), True, key=differs) - 1 if differs(most) else most

    def _split(self, lower: Node, depth: int) -> Node:
        """Cuts `lower` at `depth`. It stays the lower half, because locks are held by naming a path's last node."""
        assert lower.parent is not None
        pages = depth - lower.parent.depth
        cut = pages * self.page_size
        upper = Node(lower.parent, lower.key, lower.tokens[:cut], lower.pages[:pages], depth, lower.locks)
        lower.parent.children[upper.key] = upper
        del lower.tokens[:cut], lower.pages[:pages]
        lower.parent, lower.key = upper, self._key(lower.tokens, upper.key[0], 0)
        upper.children[lower.key] = lower
        if not upper.locks:
            self._unlocked[upper] = None
        return upper


def _path(node: Node, above: Node) -> Iterator[Node]:
    """From `node` up to, but without, its ancestor `above`."""
    while node is not above:
        yield node
        assert node.parent is not None
        node = node.parent
