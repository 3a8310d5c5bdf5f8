"""Spreads the searches for stop regexes over turns of the event loop. One step can bring seconds' worth of them."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Hashable

TURN_S = 0.005


class Backlog:
    """Runs jobs at once while this turn has time left, and else later. Each line keeps its order; lines alternate."""

    def __init__(self) -> None:
        self._lines: dict[Hashable, deque[Callable[[], None]]] = {}
        self._left_s: float | None = None  # None until a job has run in this turn.

    def add(self, line: Hashable, job: Callable[[], None]) -> None:
        self._lines.setdefault(line, deque()).append(job)
        self._work()

    def _work(self) -> None:
        if self._left_s is None:
            self._left_s = TURN_S
            asyncio.get_running_loop().call_soon(self._begin_turn)
        while self._lines and self._left_s > 0:
            jobs = self._lines.pop(line := next(iter(self._lines)))
            job, began_s = jobs.popleft(), time.perf_counter()
            if jobs:
                self._lines[line] = jobs
            job()
            self._left_s -= time.perf_counter() - began_s

    def _begin_turn(self) -> None:
        self._left_s = None
        if self._lines:
            self._work()
