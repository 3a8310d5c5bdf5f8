"""Starts several models under one budget, and carries out the tenancy policy's decisions."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from ledgerserve.config.settings import Config
from ledgerserve.controller.memory_policy import Move, Policy
from ledgerserve.controller.model_memory import MemoryStatus
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.protocol.errors import ConfigError, RequestError, UnavailableError
from ledgerserve.protocol.maintenance import PARTS, Part
from ledgerserve.runtime.launch import describe_model
from ledgerserve.runtime.stack import keep_running, running_stack
from ledgerserve.runtime.tenant import Resident
from ledgerserve.server.admin.memory import tenant_row
from ledgerserve.server.model_router import unknown_model

_BUSY_TICK_S, _IDLE_TICK_S = 0.02, 0.5


class Tenancy:
    """The `Keeper` of several models."""

    def __init__(self, frontends: Sequence[Frontend]) -> None:
        config = frontends[0].config
        assert config.memory_budget is not None
        self.frontends, self._residents = frontends, [Resident(frontend) for frontend in frontends]
        self._most_bytes = config.memory_budget
        self._fixed_bytes = sum(resident.fixed_bytes for resident in self._residents)
        self._policy = Policy(config.memory_budget - self._fixed_bytes, config.tenant_dwell, config.sleep_after_idle)
        self._lock, self._changed = asyncio.Lock(), asyncio.Event()
        if config.memory_budget < (floor := self._floor_bytes()):
            raise ConfigError(
                f"The largest model, with the fixed buffers of all, needs {floor} bytes, and the budget is "
                f"{config.memory_budget}. Raise --memory-budget."
            )
        for resident in self._residents:
            resident.memory.pending.on_change = self._changed.set
            resident.promise(self._policy.budget_bytes)

    async def warm_up(self) -> None:
        """Wakes as many as fit together, in their order. None of them has a dwell to serve."""
        room = self._policy.budget_bytes
        for resident in self._residents:
            if resident.smallest_bytes <= room:
                room -= resident.smallest_bytes
                await resident.grant(resident.smallest_bytes)
                resident.woke_s -= self._policy.dwell_s

    async def run(self) -> None:
        """Until it is cancelled, or the server fails."""
        try:
            with suppress(UnavailableError):
                while True:
                    self._changed.clear()
                    async with self._lock:
                        moved = await self._act()
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._changed.wait(), _BUSY_TICK_S if moved else self._tick_s())
        finally:
            for resident in self._residents:
                resident.close()

    async def measure(self) -> MemoryStatus:
        async with self._lock:  # Or memory that moved meanwhile would be counted twice.
            return await self._measure()

    async def set_budget(self, budget_bytes: int) -> MemoryStatus:
        if budget_bytes > self._most_bytes:
            limit = f"Several models cannot share more than --memory-budget, {self._most_bytes} bytes."
            raise RequestError(f"{limit} Ask for less, or start the server with more.", "budget_bytes")
        return await asyncio.shield(self._set_budget(budget_bytes))

    async def release(self, parts: frozenset[Part], model: str | None) -> None:
        async def lend(resident: Resident) -> None:
            async with self._lock:
                await resident.give(0, lend=True)

        for resident in self._chosen(parts, model):
            await asyncio.shield(lend(resident))

    async def restore(self, parts: frozenset[Part], model: str | None) -> None:
        """Without a name, each model wakes at its next request: they may not all fit."""
        for resident in self._chosen(parts, model):
            resident.memory.lent = False
            if model is not None or resident.memory.pending.inside:
                await resident.memory.pending.wait([])
        self._changed.set()

    def describe(self) -> dict[str, Any]:
        rows = [tenant_row(one.frontend, one.state, one.held_bytes + one.fixed_bytes) for one in self._residents]
        return {"budget_bytes": self._policy.budget_bytes + self._fixed_bytes, "tenants": rows}

    async def _measure(self) -> MemoryStatus:
        sizes = await asyncio.gather(*(resident.resident_bytes() for resident in self._residents))
        resident_bytes = None if None in sizes else sum(filter(None, sizes))
        return MemoryStatus(self._policy.budget_bytes + self._fixed_bytes, self._floor_bytes(), resident_bytes, None)

    async def _act(self) -> bool:
        decision = self._policy.decide([resident.view() for resident in self._residents], time.monotonic())
        for index, resident in enumerate(self._residents):
            resident.drain(index in decision.draining)
        with suppress(RequestError):  # What was given before a failure is free.
            await self._take(decision.gives)
            if decision.grant:
                await self._residents[decision.grant.tenant].grant(decision.grant.to_bytes)
        return bool(decision.gives or decision.grant)

    async def _take(self, gives: list[Move]) -> None:
        with ExitStack() as stack:
            for move in gives:  # A request that came in now would raise a floor that the decision rests on.
                stack.enter_context(self._residents[move.tenant].memory.pending.closed())
            for move in gives:
                await self._residents[move.tenant].give(move.to_bytes)

    def _tick_s(self) -> float | None:
        if any(one.memory.pending.inside or one.memory.pending.waiters for one in self._residents):
            return _BUSY_TICK_S
        return _IDLE_TICK_S if self._policy.idle_s and any(one.held_bytes for one in self._residents) else None

    def _floor_bytes(self) -> int:
        views = [resident.view() for resident in self._residents]
        in_use = sum(view.held_bytes if view.stranded else view.least_bytes * view.busy for view in views)
        alone = [*(view.needed_bytes for view in views), *(resident.smallest_bytes for resident in self._residents)]
        return self._fixed_bytes + max(in_use, *alone)

    async def _set_budget(self, budget_bytes: int) -> MemoryStatus:
        async with self._lock:
            before = await self._measure()
            policy = replace(self._policy, budget_bytes=budget_bytes - self._fixed_bytes)
            gives, floor = policy.reclaim([resident.view() for resident in self._residents]), self._floor_bytes()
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
            for resident in self._residents:
                resident.promise(policy.budget_bytes)
            self._changed.set()
            after = await self._measure()
        if before.resident_bytes is None or after.resident_bytes is None:
            return after
        return after._replace(released_bytes=max(before.resident_bytes - after.resident_bytes, 0))

    def _chosen(self, parts: frozenset[Part], model: str | None) -> list[Resident]:
        if parts != PARTS:
            raise RequestError("One of several models sleeps and wakes whole. Leave `tags` out.", "tags")
        if model is not None and model not in (names := [resident.name for resident in self._residents]):
            raise unknown_model(model, names)
        return [resident for resident in self._residents if model in (None, resident.name)]


@asynccontextmanager
async def running_tenancy(configs: Sequence[Config]) -> AsyncIterator[Tenancy]:
    """Each model loads while the others sleep, so the budget holds from the start."""
    for config in configs:
        await describe_model(config)  # A mistake in the last name should not wait for the others to load.
    async with AsyncExitStack() as stack:
        frontends = []
        for config in configs:
            try:
                frontends.append(await stack.enter_async_context(running_stack(config, tenant=True)))
            except ConfigError as error:
                raise ConfigError(f"{config.model_path} cannot start. {error}") from error
            await frontends[-1].memory.release(PARTS, lend=False)
        tenancy = Tenancy(frontends)
        await tenancy.warm_up()
        keep_running(stack, frontends[0].client, tenancy.run())
        yield tenancy
