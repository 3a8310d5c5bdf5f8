"""The waiting queue, and the order in which it is offered for admission."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from operator import attrgetter

from ledgerserve.config.settings import Config
from ledgerserve.scheduler.request import Request

# Prefix matching looks this far into the queue, so that a step's cost does not grow with its length.
LPM_WINDOW = 32

_age: Callable[[Request], int] = attrgetter("age_rank")


class WaitingQueue:
    """By priority, then bulk last, then by the policy; but those that have waited too long go first, oldest first."""

    def __init__(self, config: Config) -> None:
        self.tokens = 0
        self._aging_s = config.schedule_aging_timeout
        self._by_prefix = config.schedule_policy == "lpm"
        self._sign = 1 if config.schedule_low_priority_values_first else -1
        self._by_age: list[Request] = []
        self._by_priority: list[Request] = []

    def __len__(self) -> int:
        return len(self._by_age)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._by_age)

    def add(self, request: Request) -> None:
        insort(self._by_age, request, key=_age)
        insort(self._by_priority, request, key=self._rank)
        self.tokens += len(request.tokens)

    def remove(self, request: Request) -> None:
        by_age = self._by_age.pop(bisect_left(self._by_age, request.age_rank, key=_age))
        by_priority = self._by_priority.pop(bisect_left(self._by_priority, self._rank(request), key=self._rank))
        assert by_age is by_priority is request, f"sequence {request.id} was not waiting"
        self.tokens -= len(request.tokens)

    def is_overdue(self, request: Request, now_s: float) -> bool:
        return request.moved or now_s - request.arrived_s >= self._aging_s

    def in_order(self, now_s: float, cached_pages: Callable[[Request], int]) -> Iterator[Request]:
        """Lazy, so a pass pays only for what it looks at. The queue must not change meanwhile."""
        for request in self._by_age:
            if not self.is_overdue(request, now_s):
                break
            yield request
        for start in range(0, len(self._by_priority), LPM_WINDOW):
            window = [r for r in self._by_priority[start : start + LPM_WINDOW] if not self.is_overdue(r, now_s)]
            if self._by_prefix:
                window.sort(key=lambda request: (self._rank(request)[:2], -cached_pages(request)))
            yield from window

    def _rank(self, request: Request) -> tuple[int, bool, int]:
        return self._sign * request.priority, request.in_bulk, request.age_rank
