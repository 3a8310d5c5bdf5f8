"""Decides about the memory of a server's models, be they one or several, and carries out what the policy says."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from ledgerserve.controller.corridor import Corridor
from ledgerserve.controller.memory_policy import Move, Policy
from ledgerserve.controller.model_memory import ModelMemory
from ledgerserve.controller.tenant import Tenant
from ledgerserve.protocol.control import MemoryStatus
from ledgerserve.protocol.errors import ConfigError, RequestError, UnavailableError, unknown_model
from ledgerserve.protocol.maintenance import PARTS, Part

_TICK_S = 0.02
_UNLIMITED = 2**62


class MemoryManager:
    """Several models share --memory-budget, and must be asleep at first. One alone has whatever its pools take."""

    def __init__(self, models: Sequence[ModelMemory]) -> None:
        config, self._only = models[0].config, models[0] if len(models) == 1 else None
        self._tenants = [Tenant(model, shares=not self._only) for model in models]
        self._most_bytes = _UNLIMITED if self._only else config.memory_budget or 0
        self._fixed_bytes = sum(tenant.fixed_bytes for tenant in self._tenants)
        self._policy = Policy(self._most_bytes - self._fixed_bytes, config.tenant_dwell, config.sleep_after_idle)
        self._lock, self._changed = asyncio.Lock(), asyncio.Event()
        if self._most_bytes < (floor := self._floor_bytes()):
            raise ConfigError(
                f"The largest model, with the fixed buffers of all, needs {floor} bytes, and the budget is "
                f"{config.memory_budget}. Raise --memory-budget."
            )
        for model in models if config.sleep_after_idle or not self._only else ():  # Else nothing ever moves unasked.
            model.on_change = self._changed.set
        self.corridor = None
        if config.min_free_memory:
            self.corridor = Corridor(models, self._budget_bytes(), self._floor_bytes, self._set_budget)

    async def start(self) -> None:
        """Wakes as many as fit together, in their order. None of them has a dwell to serve."""
        room = self._policy.budget_bytes
        for tenant in () if self._only else self._tenants:
            tenant.promise(self._policy.budget_bytes)
            if tenant.smallest_bytes <= room:
                room -= tenant.smallest_bytes
                await tenant.grant(tenant.smallest_bytes)
                tenant.memory.woke_s -= self._policy.dwell_s

    async def run(self) -> None:
        """Until it is cancelled, or the server fails."""
        try:
            with suppress(UnavailableError):
                while True:
                    self._changed.clear()
                    async with self._lock:
                        moved = await self._act()
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._changed.wait(), _TICK_S if moved else self._sleep_s())
        finally:
            for recovery in filter(None, (tenant.recovery for tenant in self._tenants)):
                recovery.cancel()

    async def measure(self) -> MemoryStatus:
        async with self._lock:  # Or memory that moved meanwhile would be counted twice.
            return self._with_corridor(await self._measure())

    async def set_budget(self, budget_bytes: int) -> MemoryStatus:
        if (corridor := self.corridor) is None:
            return await self._set_budget(budget_bytes)

        async def both() -> MemoryStatus:
            async with corridor.lock:
                status = await self._set_budget(budget_bytes)
                corridor.want(budget_bytes)
            return self._with_corridor(status)

        return await asyncio.shield(both())

    def _with_corridor(self, status: MemoryStatus) -> MemoryStatus:
        own = self.corridor
        return status._replace(wanted_bytes=own.wanted_bytes, short_bytes=own.short_bytes) if own else status

    async def _set_budget(self, budget_bytes: int) -> MemoryStatus:
        if self._only:
            outcome = await self._only.set_budget(budget_bytes)
            return MemoryStatus(
                self._budget_bytes(), self._floor_bytes(), outcome.resident_bytes, outcome.released_bytes
            )
        if budget_bytes > self._most_bytes:
            limit = f"Several models cannot share more than --memory-budget, {self._most_bytes} bytes."
            raise RequestError(f"{limit} Ask for less, or start the server with more.", "budget_bytes")
        return await asyncio.shield(self._share(budget_bytes))

    async def release(self, parts: frozenset[Part], model: str | None) -> None:
        async def release(tenant: Tenant) -> None:
            async with self._lock:
                await (tenant.give(0, by_admin=True) if parts == PARTS else tenant.memory.release(parts, by_admin=True))

        for tenant in self._chosen(parts, model):
            await asyncio.shield(release(tenant))

    async def restore(self, parts: frozenset[Part], model: str | None) -> None:
        """Without a name, each of several wakes at its next request: they may not all fit."""
        for memory in (tenant.memory for tenant in self._chosen(parts, model)):
            if self._only:
                await memory.restore(parts, by_admin=True)
                continue
            memory.released_by_admin = False
            if model is not None or memory.open_requests:
                await memory.pending.wait(1)
        self._changed.set()

    def describe(self) -> dict[str, Any]:
        """The reply of GET /tenants."""
        return {"budget_bytes": self._budget_bytes(), "tenants": [tenant.row() for tenant in self._tenants]}

    def _budget_bytes(self) -> int:
        return self._only.cost.of(self._only.sizes) if self._only else self._policy.budget_bytes + self._fixed_bytes

    def _floor_bytes(self) -> int:
        views = [tenant.view() for tenant in self._tenants]
        in_use = sum(view.held_bytes if view.stranded else view.least_bytes * view.busy for view in views)
        return self._fixed_bytes + max(in_use, *(max(view.needed_bytes, view.floor_bytes) for view in views))

    async def _measure(self) -> MemoryStatus:
        sizes = await asyncio.gather(*(tenant.resident_bytes() for tenant in self._tenants))
        return MemoryStatus(
            self._budget_bytes(), self._floor_bytes(), None if None in sizes else sum(filter(None, sizes))
        )

    async def _act(self) -> bool:
        decision = self._policy.decide([tenant.view() for tenant in self._tenants], time.monotonic())
        for index, tenant in enumerate(self._tenants):
            tenant.drain(index in decision.draining)
        with suppress(RequestError):  # What was given before a failure is free.
            await self._take(decision.gives)
            if decision.grant:
                await self._tenants[decision.grant.tenant].grant(decision.grant.to_bytes)
        return bool(decision.gives or decision.grant)

    async def _take(self, gives: list[Move]) -> None:
        with ExitStack() as stack:
            for move in gives:  # A request that came in now would raise a floor that the decision rests on.
                stack.enter_context(self._tenants[move.tenant].memory.pending.closed())
            for move in gives:
                await self._tenants[move.tenant].give(move.to_bytes)

    def _sleep_s(self) -> float | None:
        """Until the policy may decide otherwise, even if no request comes or goes."""
        models, idle_s = [tenant.memory for tenant in self._tenants], self._policy.idle_s
        if not self._only and any(model.open_requests or model.pending.waiters for model in models):
            return _TICK_S
        used = [model.used_s for model in models if model.state in ("warm", "unconfirmed") and not model.open_requests]
        return max(min(used) + idle_s - time.monotonic(), _TICK_S) if idle_s and used else None

    async def _share(self, budget_bytes: int) -> MemoryStatus:
        async with self._lock:
            before = await self._measure()
            policy = replace(self._policy, budget_bytes=budget_bytes - self._fixed_bytes)
            gives, floor = policy.reclaim([tenant.view() for tenant in self._tenants]), self._floor_bytes()
            if gives is None or budget_bytes < floor:
                raise RequestError(
                    f"A budget of {budget_bytes} bytes is below the floor of {floor} = {self._fixed_bytes} for fixed "
                    f"buffers + {floor - self._fixed_bytes} for the busy models together, or the largest alone. Ask "
                    "for more, or wait until requests have ended.",
                    "budget_bytes",
                    code="below_floor",
                )
            await self._take(gives)
            self._policy = policy
            for tenant in self._tenants:
                tenant.promise(policy.budget_bytes)
            self._changed.set()
            after = await self._measure()
        if before.resident_bytes is None or after.resident_bytes is None:
            return after
        return after._replace(released_bytes=max(before.resident_bytes - after.resident_bytes, 0))

    def _chosen(self, parts: frozenset[Part], model: str | None) -> list[Tenant]:
        if self._only:
            return self._tenants if parts else []
        if parts != PARTS:
            raise RequestError("One of several models sleeps and wakes whole. Leave `tags` out.", "tags")
        if model is not None and model not in (names := [tenant.name for tenant in self._tenants]):
            raise unknown_model(model, names)
        return [tenant for tenant in self._tenants if model in (None, tenant.name)]
