"""One of several models, as the tenancy policy sees it, and the moves that can be made on it."""

import asyncio
import logging
import math
import time
from contextlib import ExitStack, suppress

from ledgerserve.controller.budget import PoolSizes, joint_floor, least_shape
from ledgerserve.controller.memory_policy import Tenant
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.protocol.errors import RequestError, UnavailableError
from ledgerserve.protocol.maintenance import PARTS
from ledgerserve.server.admin.memory import TenantState

logger = logging.getLogger(__name__)

REPORT_TIMEOUT_S = 5.0  # A tenant that is merely slow is stranded only until it has answered.
_STEPS = 32  # In which a pool can grow to the whole budget.
_SPARE_CHUNKS, _SPARE_STATES = 2, 2  # A pool with less room than this is about to evict.


class Resident:
    """Its sizes leave out the fixed buffers, which a tenant may keep in its sleep."""

    def __init__(self, frontend: Frontend) -> None:
        self.frontend, self.memory, self.name = frontend, frontend.memory, frontend.config.model_name
        self._config, self._cost = frontend.config, frontend.memory.cost
        self.fixed_bytes = max(rank.fixed_bytes for rank in self._cost.ranks)
        self._smallest = PoolSizes(1, min(self._cost.first.states, 1))
        self.smallest_bytes = self._price(self._smallest)
        self._weight_bytes = self._price(PoolSizes(0, 0))
        self._step_bytes = 1
        self.woke_s = self._refused_s = -math.inf
        self._granted_bytes = self._giving_bytes = 0  # What it counts as holding while a move is under way.
        self._stranded_bytes: int | None = None
        self._recovery: asyncio.Task[None] | None = None
        self._draining: ExitStack | None = None

    @property
    def stranded(self) -> bool:
        return self._stranded_bytes is not None

    @property
    def held_bytes(self) -> int:
        return self._stranded_bytes or self._granted_bytes or self._giving_bytes or self._own_bytes

    @property
    def state(self) -> TenantState:
        if self.stranded:
            return "stranded"
        if self.memory.released and not self._giving_bytes:
            return "released" if self.memory.lent else "waking" if self._granted_bytes else "asleep"
        if self._draining or self.memory.released:
            return "draining"
        return "warm" if self.memory.warm else "unconfirmed"

    def promise(self, budget_bytes: int) -> None:
        """Requests are accepted that would fit if it had the whole budget."""
        most = self._cost.fit(budget_bytes + self.fixed_bytes, self._smallest)
        self.memory.promised_tokens = most.pages * self._config.page_size
        self._step_bytes = max((budget_bytes - self._weight_bytes) // _STEPS, self.smallest_bytes - self._weight_bytes)
        self.memory.pending.notify()

    def view(self) -> Tenant:
        pending, floor = self.memory.pending, self._floor()
        capacity = 0 if self.memory.released else self.frontend.client.capacity_tokens
        outside = [waiter for waiter in pending.waiters if waiter.longest > capacity and not self.memory.lent]
        waits = (report.stats.wait for report in self.frontend.client.reports)
        queueing = any(wait and wait.reason in ("kv", "kv_release", "state") for wait in waits)
        may_grow = pending.inside and time.monotonic() > self._refused_s + self._config.tenant_dwell
        return Tenant(
            weight_bytes=self._weight_bytes,
            step_bytes=self._step_bytes,
            held_bytes=self.held_bytes,
            floor_bytes=self._price(floor),
            busy=bool(pending.inside),
            needed_bytes=self._price(self._needed()) if outside else 0,
            waiting_s=outside[0].since_s if outside else 0.0,
            wanted_bytes=self._wanted_bytes(queueing) if may_grow else 0,
            queueing=queueing,
            stranded=self.stranded,
            woke_s=self.woke_s,
            used_s=pending.used_s,
        )

    def drain(self, draining: bool) -> None:
        if draining and self._draining is None:
            self._draining = ExitStack()
            self._draining.enter_context(self.memory.pending.closed())
        elif not draining and self._draining is not None:
            self._draining.close()
            self._draining = None

    async def resident_bytes(self) -> int | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(REPORT_TIMEOUT_S):
                return None if self.stranded else (await self.memory.measure()).resident_bytes
        return None

    async def give(self, to_bytes: int, *, lend: bool = False) -> None:
        """Raises RequestError unless it is seen to have given."""
        memory, held_bytes = self.memory, self.held_bytes
        self._giving_bytes = held_bytes
        try:
            async with asyncio.timeout(REPORT_TIMEOUT_S):
                await (memory.set_budget(to_bytes + self.fixed_bytes) if to_bytes else memory.release(PARTS, lend=lend))
            if self._is_within_its_share():
                return
        except TimeoutError:
            pass
        finally:
            self._giving_bytes = 0
        logger.warning(
            "%s has not shown that it gave memory back, so its %d bytes are stranded.", self.name, held_bytes
        )
        self._stranded_bytes, self._recovery = held_bytes, asyncio.create_task(self._recover())
        raise RequestError(f"{self.name} has not reported what it gave back. GET /tenants shows when it has.")

    async def grant(self, to_bytes: int) -> None:
        memory, self._granted_bytes = self.memory, to_bytes
        needed = self._needed()  # A larger request may have come since the ask. It makes its own.
        try:
            await memory.set_budget(to_bytes + self.fixed_bytes, needed if self._price(needed) <= to_bytes else None)
            if memory.released:
                await memory.restore(PARTS, lent_too=False)
                self.woke_s = time.monotonic()
                logger.info("%s is awake.", self.name)
        except RequestError as error:
            self._refused_s = time.monotonic()
            if error.code != "below_floor":  # That one passes: the next ask starts from the new floor.
                logger.error("%s: %s", self.name, error)
                memory.pending.reject_all(str(error))
        finally:
            self._granted_bytes = 0

    def close(self) -> None:
        if self._recovery:
            self._recovery.cancel()

    @property
    def _own_bytes(self) -> int:
        return 0 if self.memory.released else self._price(self.memory.shape)

    def _price(self, shape: PoolSizes) -> int:
        return self._cost.of(shape) - self.fixed_bytes

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self._config.page_size)

    def _floor(self) -> PoolSizes:
        return least_shape(joint_floor(report.floor for report in self.frontend.client.reports))

    def _needed(self) -> PoolSizes:
        longest = max((waiter.longest for waiter in self.memory.pending.waiters), default=1)
        return self._floor().at_least(PoolSizes(self._pages(longest), 0))

    def _wanted_bytes(self, queueing: bool) -> int:
        shape, tokens, states = self.memory.shape, 0, 0
        spare = _SPARE_CHUNKS * min(
            self._config.chunk_tokens(self.frontend.spec.context_length), self.memory.pool_tokens
        )
        for report in self.frontend.client.reports:
            kv, slots = report.stats.pools["kv"], report.stats.pools.get("state")
            tokens = max(tokens, kv.committed + spare + queueing * report.waiting_tokens - kv.free)
            states = max(states, _SPARE_STATES + queueing * report.stats.waiting - slots.free if slots else 0)
        return self._price(PoolSizes(shape.pages + self._pages(tokens), shape.states + states))

    def _is_within_its_share(self) -> bool:
        resident = self.memory.resident_bytes
        return resident is not None and resident <= self._own_bytes + self.fixed_bytes

    async def _recover(self) -> None:
        with suppress(UnavailableError):
            await self.memory.measure()
            while not self._is_within_its_share():
                await asyncio.sleep(REPORT_TIMEOUT_S)
                await self.memory.measure()
            self._stranded_bytes = None
            logger.info("%s has reported its memory.", self.name)
            self.memory.pending.on_change()
