"""Where a valid request waits while its model is asleep, is being changed, or has too small a pool for it."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ledgerserve.protocol.errors import UnavailableError


@dataclass(eq=False)
class Waiter:
    longest: int  # Its longest sequence, with the output limit.
    since_s: float
    error: UnavailableError | None = None
    notified: asyncio.Event = field(default_factory=asyncio.Event)


class PendingQueue:
    """Whoever changes what `lets_in` or a waiter's `aborted` says must call `notify`."""

    def __init__(self, timeout_s: float, lets_in: Callable[[int], bool], on_change: Callable[[], None]) -> None:
        """`lets_in` says whether a sequence of so many tokens need not wait."""
        self._timeout_s, self._lets_in, self._on_change = timeout_s, lets_in, on_change
        self.waiters: dict[Waiter, None] = {}  # The oldest first.
        self._closures = 0

    def is_open(self, longest: int) -> bool:
        return not self._closures and self._lets_in(longest)

    async def wait(self, longest: int, aborted: Callable[[], bool] = lambda: False) -> None:
        """When it returns, the request must be submitted at once."""
        waiter = Waiter(longest, time.monotonic())
        self.waiters[waiter] = None
        self._on_change()
        try:
            async with asyncio.timeout(self._timeout_s):
                while not (self.is_open(longest) or aborted()):
                    await waiter.notified.wait()
                    waiter.notified.clear()
                    if waiter.error:
                        raise waiter.error
        except TimeoutError:
            waited = f"--pause-timeout ({self._timeout_s:g} s)"
            raise UnavailableError(f"The model got no memory or weights for this request within {waited}.") from None
        finally:
            self.waiters.pop(waiter, None)
            self._on_change()

    @contextmanager
    def closed(self) -> Iterator[None]:
        self._closures += 1
        try:
            yield
        finally:
            self._closures -= 1
            self.notify()

    def notify(self) -> None:
        for waiter in self.waiters:
            waiter.notified.set()

    def reject_all(self, reason: str) -> None:
        for waiter in self.waiters:
            waiter.error = UnavailableError(reason)
        self.notify()
        self.waiters = {}
