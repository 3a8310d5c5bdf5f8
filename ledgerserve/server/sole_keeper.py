"""Keeps the memory of a server's only model: operators have the dial, and --sleep-after-idle the rest."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any

from ledgerserve.controller.budget import PoolSizes
from ledgerserve.controller.model_memory import MemoryStatus
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.protocol.errors import RequestError, UnavailableError
from ledgerserve.protocol.maintenance import PARTS, Part
from ledgerserve.server.admin.memory import TenantState, tenant_row

logger = logging.getLogger(__name__)


class SoleKeeper:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend, self._memory = frontend, frontend.memory

    async def measure(self) -> MemoryStatus:
        return await self._memory.measure()

    async def set_budget(self, budget_bytes: int) -> MemoryStatus:
        return await self._memory.set_budget(budget_bytes)

    async def release(self, parts: frozenset[Part], model: str | None) -> None:
        if parts:
            await self._memory.release(parts, lend=True)

    async def restore(self, parts: frozenset[Part], model: str | None) -> None:
        await self._memory.restore(parts, lent_too=True)

    def describe(self) -> dict[str, Any]:
        memory = self._memory
        asleep: TenantState = "released" if memory.lent else "waking" if memory.pending.waiters else "asleep"
        awake: TenantState = "warm" if memory.warm else "unconfirmed"
        held_bytes = memory.cost.of(PoolSizes(0, 0) if "kv_cache" in memory.released else memory.shape)
        held_bytes -= memory.cost.weight_bytes if "weights" in memory.released else 0
        row = tenant_row(self._frontend, asleep if memory.released else awake, held_bytes)
        return {"budget_bytes": memory.budget_bytes, "tenants": [row]}


async def sleep_when_idle(frontend: Frontend, idle_s: float) -> None:
    """Runs until it is cancelled, or the server fails."""
    memory, pending, changed = frontend.memory, frontend.memory.pending, asyncio.Event()
    pending.on_change = changed.set
    with suppress(UnavailableError):
        while True:
            changed.clear()
            idle = not (memory.released or pending.inside or pending.waiters)
            left_s = pending.used_s + idle_s - time.monotonic()
            if memory.released and pending.waiters and not memory.lent:
                await _wake(frontend)
            elif idle and left_s <= 0:
                with suppress(RequestError):  # A request was quicker.
                    await memory.release(PARTS, lend=False)
                    logger.info("Asleep after %g s without a request.", idle_s)
            else:
                with suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), left_s if idle else None)


async def _wake(frontend: Frontend) -> None:
    started_s = time.monotonic()
    try:
        await frontend.memory.restore(PARTS, lent_too=False)
        logger.info("Woke in %.2f s.", time.monotonic() - started_s)
    except RequestError as error:
        logger.error("%s", error)
        frontend.memory.pending.reject_all(str(error))
