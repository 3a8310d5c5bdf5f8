"""A model as the memory policy sees it, and the two moves that the policy makes on it."""

import asyncio
import logging
import math
import operator
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

from ledgerserve.controller.memory_policy import TenantView
from ledgerserve.controller.model_memory import ModelMemory
from ledgerserve.protocol.errors import RequestError, UnavailableError
from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.protocol.maintenance import PARTS
from ledgerserve.protocol.messages import PoolName

logger = logging.getLogger(__name__)

REPORT_TIMEOUT_S = 5.0  # A tenant that is merely slow is stranded only until it has answered.
_STEPS = 32  # In which a pool can grow to the whole budget.
_SPARE_CHUNKS, _SPARE_STATES = 2, 2  # A pool with less room than this is about to evict.


class Tenant:
    """Its sizes leave out the fixed buffers, which it may keep in its sleep.

    Unless it `shares` the budget, its pools stay as the operator sized them, and nobody waits for what it gives.
    """

    def __init__(self, memory: ModelMemory, *, shares: bool) -> None:
        self.memory, self.name, self._config, self._shares = memory, memory.config.model_name, memory.config, shares
        self.fixed_bytes = max(rank.fixed_bytes for rank in memory.cost.ranks)
        self._smallest = memory.cost.first.at_most(PoolSizes(1, 1, 1))
        self.smallest_bytes, self._weight_bytes = self._bytes_for(self._smallest), self._bytes_for(PoolSizes(0))
        self._timeout_s = REPORT_TIMEOUT_S if shares else None
        self._step_bytes, self._refused_s = 0, -math.inf
        self._moving_bytes = 0  # What it counts as holding until a move has been seen to end.
        self.recovery: asyncio.Task[None] | None = None

    @property
    def held_bytes(self) -> int:
        return self._moving_bytes or self._own_bytes

    def promise(self, budget_bytes: int) -> None:
        """Requests are accepted that would fit if it had the whole budget."""
        most = self.memory.cost.fit(budget_bytes + self.fixed_bytes, self._smallest)
        self.memory.promised_tokens = most.pages * self._config.page_size
        self._step_bytes = max((budget_bytes - self._weight_bytes) // _STEPS, self.smallest_bytes - self._weight_bytes)
        self.memory.pending.notify()

    def view(self) -> TenantView:
        memory = self.memory
        capacity = 0 if memory.absent else memory.client.capacity_tokens
        outside = [one for one in memory.pending.waiters if one.longest > capacity and not memory.released_by_admin]
        waits = (report.stats.wait for report in memory.client.reports)
        queueing = any(wait and wait.reason in ("kv_release", *get_args(PoolName)) for wait in waits)
        may_grow = self._shares and time.monotonic() > self._refused_s + self._config.tenant_dwell
        return TenantView(
            weight_bytes=self._weight_bytes,
            step_bytes=self._step_bytes,
            held_bytes=self.held_bytes,
            floor_bytes=self._bytes_for(memory.floor.sizes),
            busy=memory.open_requests > 0,
            needed_bytes=self._bytes_for(self._needed()) if outside else 0,
            waiting_s=outside[0].since_s if outside else 0.0,
            wanted_bytes=self._wanted_bytes(queueing) if may_grow and memory.open_requests else 0,
            queueing=queueing,
            stranded=memory.state == "stranded",
            woke_s=memory.woke_s,
            used_s=memory.used_s,
        )

    def row(self) -> dict[str, Any]:
        """Of GET /tenants."""
        memory, ranks, held = self.memory, [report.stats for report in self.memory.client.reports], self.held_bytes
        if memory.absent == {"kv_cache"}:
            held = self._weight_bytes
        elif memory.absent == {"weights"}:
            held = self._bytes_for(memory.sizes) - self._weight_bytes
        return {
            "model": self.name,
            "state": memory.state,
            "budget_bytes": held + self.fixed_bytes,
            "weight_bytes": memory.cost.weight_bytes,
            "resident_bytes": memory.jobs.resident_bytes,
            "running": sum(rank.running for rank in ranks),
            "waiting": sum(rank.waiting for rank in ranks)
            + len(memory.pending.waiters)
            + len(memory.client.failover.held),
        }

    def drain(self, draining: bool) -> None:
        if self.memory.transition == (None if draining else "draining"):
            self.memory.transition = "draining" if draining else None
            self.memory.pending.notify()

    async def resident_bytes(self) -> int | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._timeout_s):
                return None if self.memory.state == "stranded" else (await self.memory.measure()).resident_bytes
        return None

    async def give(self, to_bytes: int, *, by_admin: bool = False) -> None:
        """0 is sleep. Raises RequestError unless it is seen to have given."""
        memory = self.memory
        if memory.state != "stranded":
            self._moving_bytes = held_bytes = self.held_bytes
            self.drain(not to_bytes)
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._timeout_s):
                        if to_bytes:
                            await memory.set_budget(to_bytes + self.fixed_bytes)
                        else:
                            await memory.release(PARTS, by_admin=by_admin)
                            logger.info("%s is asleep.", self.name)
                    if not self._shares or self._is_within_its_share():
                        return
            finally:
                self._moving_bytes = 0
                self.drain(False)
            logger.warning("%s has not shown that it gave memory back: %d bytes are stranded.", self.name, held_bytes)
            memory.transition, self._moving_bytes = "stranded", held_bytes
            self.recovery = asyncio.create_task(self._recover())
        raise RequestError(f"{self.name} has not reported what it gave back. GET /tenants shows when it has.")

    async def grant(self, to_bytes: int) -> None:
        memory, began_s = self.memory, time.monotonic()
        needed = self._needed()  # A larger request may have come since the ask. It makes its own.
        try:
            if memory.absent:
                memory.transition = "waking"
            if self._shares:
                self._moving_bytes = to_bytes
                await memory.set_budget(
                    to_bytes + self.fixed_bytes, needed if self._bytes_for(needed) <= to_bytes else None
                )
            if memory.absent:
                await memory.restore(PARTS, by_admin=False)
                logger.info("%s woke in %.2f s.", self.name, time.monotonic() - began_s)
        except RequestError as error:
            self._refused_s = time.monotonic()
            if error.code != "below_floor":  # That one passes: the next ask starts from the new floor.
                logger.error("%s: %s", self.name, error)
                memory.pending.reject_all(str(error))
        finally:
            memory.transition, self._moving_bytes = None, 0

    @property
    def _own_bytes(self) -> int:
        return 0 if self.memory.absent else self._bytes_for(self.memory.sizes)

    def _bytes_for(self, sizes: PoolSizes) -> int:
        return self.memory.cost.of(sizes) - self.fixed_bytes

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self._config.page_size)

    def _needed(self) -> PoolSizes:
        longest = max((waiter.longest for waiter in self.memory.pending.waiters), default=1)
        return self.memory.floor.sizes.at_least(PoolSizes(self._pages(longest)))

    def _wanted_bytes(self, queueing: bool) -> int:
        memory, more = self.memory, PoolSizes(0)
        config = replace(self._config, chunked_prefill_size=memory.client.worker.chunked_prefill_size)
        spare = _SPARE_CHUNKS * min(config.chunk_tokens(memory.context_length), memory.pool_tokens)
        for report in memory.client.reports:
            tokens, states = spare + queueing * report.waiting_tokens, _SPARE_STATES + queueing * report.stats.waiting
            kv, window, slots = map(report.stats.pools.get, get_args(PoolName))
            pages, windows = (self._pages(pool.committed + tokens - pool.free) if pool else 0 for pool in (kv, window))
            more = more.at_least(PoolSizes(pages, windows, states - slots.free if slots else 0))
        return self._bytes_for(PoolSizes(*map(operator.add, memory.sizes, more)))

    def _is_within_its_share(self) -> bool:
        resident = self.memory.jobs.resident_bytes
        return resident is not None and resident <= self._own_bytes + self.fixed_bytes

    async def _recover(self) -> None:
        with suppress(UnavailableError):
            while True:
                with suppress(RequestError):  # Its last replica has died.
                    await self.memory.measure()
                    if self._is_within_its_share():
                        break
                await asyncio.sleep(REPORT_TIMEOUT_S)
            self.memory.transition, self._moving_bytes = None, 0
            logger.info("%s has reported its memory.", self.name)
            self.memory.on_change()
