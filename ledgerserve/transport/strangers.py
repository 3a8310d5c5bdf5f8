"""Bounds what connections can take before they have said who they are."""

import asyncio
import resource
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

GREETING_TIMEOUT_S = 30.0


def within_file_limit(connections: int, share: float) -> int:
    """Lowered to a share of the files that this process may open."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return connections if files == resource.RLIM_INFINITY else min(connections, int(files * share))


class Strangers:
    """The connections of one port that have yet to greet. Beyond `most`, the oldest gives way to the newest."""

    def __init__(self, most: int) -> None:
        self._most = within_file_limit(most, 1 / 2)
        self._timeouts: dict[asyncio.Timeout, None] = {}

    @asynccontextmanager
    async def greeting(self) -> AsyncIterator[None]:
        """Raises TimeoutError when this one's time is up."""
        async with asyncio.timeout(GREETING_TIMEOUT_S) as timeout:
            self._timeouts[timeout] = None
            self.keep(self._most)
            try:
                yield
            finally:
                self._timeouts.pop(timeout, None)

    def keep(self, count: int) -> None:
        """Ends all but the newest."""
        while len(self._timeouts) > count:
            del self._timeouts[oldest := next(iter(self._timeouts))]
            if not oldest.expired():
                oldest.reschedule(0)
