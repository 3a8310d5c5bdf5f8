"""Cache groups: the layers that keep the same part of a sequence, and so share a pool."""

from typing import NamedTuple

import msgspec

# The layers that keep every position, those that give back what has left their window, and the recurrent ones.
FULL, WINDOW, STATE = GROUPS = range(3)

Moves = dict[int, dict[int, int]]  # By group: the new id of each page or state that had to move, if any.


class PoolSizes(NamedTuple):
    """A number for each group."""

    pages: int
    window_pages: int = 0
    states: int = 0

    def at_least(self, other: "PoolSizes") -> "PoolSizes":
        return PoolSizes(*map(max, self, other))

    def at_most(self, other: "PoolSizes") -> "PoolSizes":
        return PoolSizes(*map(min, self, other))

    def times(self, unit_bytes: "PoolSizes") -> int:
        return sum(count * size for count, size in zip(self, unit_bytes, strict=True))


class Exchange(msgspec.Struct, frozen=True):
    """The terms on which memory can move between the KV pool and the window pool."""

    unit_bytes: frozenset[PoolSizes]  # Of each rank that has either.
    most: PoolSizes  # What there are addresses for.

    @property
    def is_possible(self) -> bool:
        return all(any(unit[group] for unit in self.unit_bytes) for group in (FULL, WINDOW))


class Window(msgspec.Struct, frozen=True):
    """What the layers of the window group see between them."""

    size: int = 0  # Of the longest sliding window, if any.
    chunks: tuple[int, ...] = ()  # The sizes of the chunks to which other layers are confined.
    longest_row: int = 0  # Of those that cannot be cut, such as an image whose tokens see each other.

    @property
    def longest(self) -> int:
        return max((self.size, *self.chunks))

    def oldest(self, position: int) -> int:
        """The first position that this one sees, or any later one."""
        return max(position - max((self.size - 1, *(position % chunk for chunk in self.chunks))), 0)

    def needs(self, depth: int, page_size: int) -> range:
        """The pages, counted from 1, that it takes to go on after `depth` of them. The last is always among them."""
        return range(max(min(self.oldest(depth * page_size) // page_size + 1, depth), 1), depth + 1)

    def most_pages(self, lead_tokens: int, page_size: int) -> int:
        """What a sequence holds that is so far ahead of its confirmed position.

        Both ends may lie inside a page, and one page is kept for a next turn that lacks the last tokens.
        """
        return -(-(self.longest + max(lead_tokens, self.longest_row)) // page_size) + 3
