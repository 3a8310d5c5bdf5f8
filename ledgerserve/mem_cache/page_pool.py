"""The free list of a pool of pages, or of state slots."""


class PagePool:
    """Hands out returned pages before new ones, so that memory is touched only when it is needed."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.drafted: set[int] = set()  # The pages that hold a standalone draft model's KV.
        self._returned: list[int] = []
        self._untouched_from = 0

    @property
    def free(self) -> int:
        return len(self._returned) + self.capacity - self._untouched_from

    @property
    def used(self) -> int:
        return self.capacity - self.free

    def take(self, count: int) -> list[int]:
        assert count <= self.free, f"{count} pages were taken from {self.free} free ones"
        kept = max(len(self._returned) - count, 0)
        pages = self._returned[kept:]
        del self._returned[kept:]
        first = self._untouched_from
        self._untouched_from += count - len(pages)
        pages += range(first, self._untouched_from)
        return pages

    def give_back(self, pages: list[int]) -> None:
        self._returned += pages
        if self.drafted:
            self.drafted.difference_update(pages)

    def resize(self, capacity: int) -> dict[int, int]:
        """Gives the new id of each page in use that lay beyond the new end."""
        stranded = sorted(set(range(capacity, self._untouched_from)).difference(self._returned))
        self._returned = [page for page in self._returned if page < capacity]
        self.capacity, self._untouched_from = capacity, min(self._untouched_from, capacity)
        moves = dict(zip(stranded, self.take(len(stranded)), strict=True))
        self.drafted = {moves.get(page, page) for page in self.drafted}
        return moves

    def used_pages(self) -> list[int]:
        return sorted(set(range(self._untouched_from)).difference(self._returned))

    def free_pages(self) -> list[int]:
        """Every free id. For audits."""
        return [*self._returned, *range(self._untouched_from, self.capacity)]
