"""A node of the prefix tree, and the walks that need nothing else."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

Tokens: TypeAlias = "array[int]"
Key = tuple[str, bytes, bytes]  # The salt, a node's first page of tokens, and that page's `Inputs.extra_keys`.


@dataclass(slots=True, eq=False, repr=False)
class Node:
    parent: Node | None
    key: Key
    tokens: Tokens
    pages: list[int]
    depth: int  # Pages from the root to this node's end.
    locks: int = 0  # A lock covers the whole path, so a parent has at least as many as its children together.
    children: dict[Key, Node] = field(default_factory=dict)
    digests: list[bytes] = field(default_factory=list)  # Of its pages, where events are published.

    def path(self, above: Node | None = None) -> Iterator[Node]:
        """From here up to, but without, the ancestor `above` or the root."""
        node = self
        while node is not above and node.parent is not None:
            yield node
            node = node.parent

    def at(self, depth: int) -> Node:
        """The node on its path that holds the page which ends at `depth`. At 0 that is the root."""
        node = self
        while node.parent is not None and node.parent.depth >= depth:
            node = node.parent
        return node

    def descendants(self) -> list[Node]:
        """Parents first."""
        nodes = list(self.children.values())
        for node in nodes:
            nodes += node.children.values()
        return nodes


class Match(NamedTuple):
    """A cached prefix, which may end inside `node`. Valid until the tree changes."""

    node: Node
    depth: int
    unlocked: int  # How many of its pages locking it would take out of the evictable ones.


def shared_pages(ours: Sequence[int], theirs: Sequence[int], offset: int, most: int, page_size: int) -> int:
    """How many pages, up to `most`, `ours` has in common with `theirs` from token `offset` on."""

    def differs(pages: int) -> bool:
        return ours[: pages * page_size] != theirs[offset : offset + pages * page_size]

    return bisect_left(range(most), True, key=differs) - 1 if differs(most) else most
