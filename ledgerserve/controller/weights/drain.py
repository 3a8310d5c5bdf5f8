"""Brings a model's open requests to their end before its weights change."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from ledgerserve.controller.model_memory import ModelMemory
from ledgerserve.protocol.errors import RequestError

T = TypeVar("T")

_POLL_S, _FIRST_PATIENCE_S = 0.02, 1.0
_OPEN_REQUESTS = "The open requests did not end", "Send `abort_all_requests`, or pause first"


@asynccontextmanager
async def load_deadline(memory: ModelMemory, problem: str, remedy: str, began_s: float) -> AsyncIterator[None]:
    limit_s = memory.config.load_timeout
    try:
        async with asyncio.timeout(began_s + limit_s - time.monotonic()):
            yield
    except TimeoutError:
        raise RequestError(f"{problem} within --load-timeout ({limit_s:g} s). {remedy}.") from None


async def when_drained(memory: ModelMemory, abort: Callable[[], None] | None, job: Callable[[], Awaitable[T]]) -> T:
    """Runs an exclusive job once no request is open, or all are paused. New ones wait meanwhile."""
    patience_s, began_s = _FIRST_PATIENCE_S, time.monotonic()
    while True:
        with memory.pending.closed():
            if abort:
                abort()
            async with load_deadline(memory, *_OPEN_REQUESTS, began_s):
                stragglers = await _drain(memory, patience_s)
            if not stragglers:
                return await memory.jobs.exclusive(job)
        # They may wait for minutes, so others are served meanwhile. Next time it holds out for longer, or transfers
        # that are merely slow would put it off for ever.
        patience_s *= 2
        async with load_deadline(memory, *_OPEN_REQUESTS, began_s):
            while _must_drain(memory) and not all(map(stragglers.isdisjoint, memory.client.open_by_rank.values())):
                await asyncio.sleep(_POLL_S)


async def _drain(memory: ModelMemory, patience_s: float) -> set[int]:
    """Gives up once nothing could step for so long, and then gives the sequences that were waited for."""
    stepped_at = time.monotonic()
    while _must_drain(memory):
        if not (excused := memory.client.excused()):
            stepped_at = time.monotonic()
        elif time.monotonic() > stepped_at + patience_s:
            return excused
        await asyncio.sleep(_POLL_S)
    return set()


def _must_drain(memory: ModelMemory) -> bool:
    return memory.open_requests > 0 and memory.jobs.paused_for <= {"job"}
