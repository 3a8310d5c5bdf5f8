"""Cache groups. The layers of one group share a pool of pages and a page table."""

import msgspec

FULL, WINDOW = 0, 1  # The layers that keep every position, and those that give back what has left their window.


class Window(msgspec.Struct, frozen=True):
    """What the layers of the window group see between them."""

    size: int = 0  # Of the longest sliding window, if any.
    chunks: tuple[int, ...] = ()  # The sizes of the chunks to which other layers are confined.

    @property
    def longest(self) -> int:
        return max((self.size, *self.chunks))

    def oldest(self, position: int) -> int:
        """The first position that this one sees, or any later one."""
        return max(position - max((self.size - 1, *(position % chunk for chunk in self.chunks))), 0)
