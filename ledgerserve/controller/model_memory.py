"""A model's memory, as the front end commands it: the dial, sleep and wake, and the pause that they need.

It keeps no books. Sizes are read from the schedulers' reports, and measurements from the workers' answers.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from typing import Any, NamedTuple, TypeVar

from ledgerserve.config.settings import Config
from ledgerserve.controller.budget import MemoryCost, PoolSizes, joint_floor, least_shape
from ledgerserve.controller.client import SchedulerClient
from ledgerserve.controller.pending import PendingQueue
from ledgerserve.frontend.prepare import Prepared
from ledgerserve.protocol.errors import RequestError, UnavailableError
from ledgerserve.protocol.maintenance import Job, Measure, Outcome, Part, Release, Restore, joined
from ledgerserve.protocol.messages import Answer, Floor, Maintain, PauseMode, Resize

T = TypeVar("T")

LENT = "The model's memory has been released. Wake it with POST /resume_memory_occupation."
_MOST_UNITS = 2**31 - 1


class MemoryStatus(NamedTuple):
    """What is so after a job."""

    budget_bytes: int
    floor_bytes: int
    resident_bytes: int | None
    released_bytes: int | None


class ModelMemory:
    """Its changes run one at a time, and to their end even if whoever asked has gone."""

    cost: MemoryCost  # From `start` on.

    def __init__(self, config: Config, client: SchedulerClient) -> None:
        self._config, self._client = config, client
        self.pending = PendingQueue(config, self._lets_in)
        client.on_closed = self.pending.reject_all
        self.released: frozenset[Part] = frozenset()
        self.lent = False  # Released by an operator, so no request may wake it.
        self.paused = False  # By an operator.
        self.resident_bytes: int | None = None  # As last measured.
        self.warm = False  # Its weights were measured to be there, after they were last loaded.
        self.promised_tokens: int | None = None  # For a tenant: the pool that it can get when a request needs it.
        self._still = False
        self._shrinking_to = _MOST_UNITS
        self._lock = asyncio.Lock()
        self._task: asyncio.Future[Any] | None = None  # The loop holds a task only weakly.

    async def start(self) -> None:
        outcome, _ = await self.run(Measure(), loads=True)
        self.cost = MemoryCost(outcome.footprints, self.shape)
        self._read_back()
        config = self._config
        budget = None if config.max_total_tokens or config.max_mamba_cache_size else config.memory_budget
        if budget is not None and self.budget_bytes > budget:  # The plan could not know the fixed buffers.
            with suppress(RequestError):
                await self.set_budget(budget)

    @property
    def shape(self) -> PoolSizes:
        stats = [report.stats.pools for report in self._client.reports]
        states = min(pools["state"].capacity if "state" in pools else 0 for pools in stats)
        return PoolSizes(self._client.capacity_tokens // self._config.page_size, states)

    @property
    def budget_bytes(self) -> int:
        return self.cost.of(self.shape)

    @property
    def pool_tokens(self) -> int:
        """What a request may count on."""
        return self.promised_tokens or self._client.capacity_tokens

    async def admit(self, prompts: Sequence[Prepared]) -> set[str]:
        """`PendingQueue.wait`. It also returns if `pool_tokens` has fallen below what the prompts need."""
        if self.lent and not self.paused:
            raise UnavailableError(LENT)
        if reason := self._client.unhealthy():
            raise UnavailableError(reason)
        return await self.pending.wait(prompts)

    async def pause(self, mode: PauseMode) -> None:
        self.paused = True
        if mode == "abort":
            self.pending.abort(None)
        await self._client.pause(mode)

    async def resume(self) -> None:
        self.paused = False
        if self.lent:
            self.pending.reject_all(LENT)
        await self._go_on()

    async def measure(self) -> MemoryStatus:
        async def job() -> MemoryStatus:
            return self._reading(*await self.run(Measure()))

        return await self.alone(job)

    async def set_budget(self, budget_bytes: int, wanted: PoolSizes | None = None) -> MemoryStatus:
        """Raises RequestError if it is refused. `wanted` is a least size beside the floor."""

        async def job() -> MemoryStatus:
            async with self.in_unison():  # Or a floor might rise after other ranks have shrunk.
                return await self._turn_dial(budget_bytes, wanted or PoolSizes(0, 0))

        return await self.alone(job)

    async def release(self, parts: frozenset[Part], *, lend: bool) -> MemoryStatus:
        """Raises RequestError while requests are open, unless an operator has paused them and will wake the model."""

        async def job() -> MemoryStatus:
            if self.pending.inside and not (self.paused and lend):
                raise RequestError(
                    f"Nothing was released: {self.pending.inside.total()} requests are open. Wait for them, or call "
                    "/pause_generation first."
                )
            self.released |= parts
            self.lent = bool(self.released) and (self.lent or lend)
            if self.lent and not self.paused:
                self.pending.reject_all(LENT)
            async with self.stillness():
                if not self.pending.inside:
                    await self._client.pause("abort")  # A health probe would wait for as long as the model sleeps.
                return self._reading(*await self.run(Release(parts), discard="kv_cache" in parts))

        return await self.alone(job)

    async def restore(self, parts: frozenset[Part], *, lent_too: bool) -> None:
        """Raises RequestError if it is refused. The parts then stay released on every rank."""

        async def job() -> None:
            if not (missing := parts & self.released) or (self.lent and not lent_too):
                return
            outcome, _ = await self.run(Restore(missing), loads=True)
            if outcome.refusal:
                await self.run(Release(missing))
                raise RequestError(f"The model cannot wake. {outcome.refusal}")
            self.released -= missing
            self._read_back()
            self.lent &= bool(self.released)
            self.pending.note_use()
            self.pending.notify()
            await self._go_on()

        await self.alone(job)

    async def alone(self, job: Callable[[], Awaitable[T]]) -> T:
        def end(task: "asyncio.Future[T]") -> None:
            self._lock.release()
            if not task.cancelled():
                task.exception()  # Seen, in case no one waits for it any more.

        await self._lock.acquire()
        self._task = task = asyncio.ensure_future(job())
        task.add_done_callback(end)
        return await asyncio.shield(task)

    @asynccontextmanager
    async def stillness(self) -> AsyncIterator[None]:
        """No rank takes a step meanwhile. Only within `alone`."""
        self._still = True
        try:
            await self._client.pause("in_place")
            yield
        finally:
            self._still = False
            self.pending.notify()
            await self._go_on()

    def in_unison(self) -> AbstractAsyncContextManager[None]:
        """`stillness`, if there are several schedulers. One alone takes no step during its own job."""
        return self.stillness() if len(self._client.reports) > 1 else nullcontext()

    async def run(self, job: Job, *, discard: bool = False, loads: bool = False) -> tuple[Outcome, Floor]:
        """On every rank. Only within `alone`."""
        return self._sum_up(await self._ask(lambda ticket: Maintain(ticket, job, discard), loads=loads))

    def _read_back(self) -> None:
        self.warm = (self.resident_bytes or 0) >= self.cost.weight_bytes

    def _lets_in(self, tokens: int) -> bool:
        fits = tokens <= min(self._client.capacity_tokens, self._shrinking_to * self._config.page_size)
        return (fits and not self.released and not self._still) or tokens > self.pool_tokens

    async def _go_on(self) -> None:
        if not (self.paused or self._still or self.released):
            await self._client.resume()

    async def _turn_dial(self, budget_bytes: int, wanted: PoolSizes) -> MemoryStatus:
        before, cost = self.shape, self.cost
        _, floor = await self.run(Measure())
        while cost.of(least := least_shape(floor).at_least(wanted)) <= budget_bytes:
            keeping = least.at_least(before)
            shape = cost.fit(budget_bytes, keeping if cost.of(keeping) <= budget_bytes else least)
            answers = await self._resize(shape)
            outcome, floor = self._sum_up(answers)
            if not any(answer.refusal for answer in answers):
                return self._reading(outcome, floor)
            if len(answers) > 1 or outcome.refusal:
                await self._resize(before)
            if outcome.refusal:
                raise RequestError(f"A budget of {budget_bytes} bytes cannot be had. {outcome.refusal}", "budget_bytes")
            # The floor has risen since it was read. Pools in another proportion may still fit.
        raise RequestError(cost.explain(budget_bytes, floor), "budget_bytes", code="below_floor")

    async def _resize(self, shape: PoolSizes) -> list[Answer]:
        self._shrinking_to = shape.pages
        try:
            return await self._ask(lambda ticket: Resize(ticket, *(min(size, _MOST_UNITS) for size in shape)))
        finally:
            self._shrinking_to = _MOST_UNITS
            self.pending.notify()

    async def _ask(self, question: Callable[[int], Maintain | Resize], *, loads: bool = False) -> list[Answer]:
        config = self._config
        flag, limit_s = (
            ("--load-timeout", config.load_timeout) if loads else ("--watchdog-timeout", config.watchdog_timeout)
        )
        transfer_s = 0 if config.disaggregation_mode == "null" else config.disaggregation_timeout
        try:
            async with asyncio.timeout(limit_s + transfer_s):
                return await self._client.ask_all(question)
        except TimeoutError:
            reason = f"A job on the model's memory has not finished within {flag} ({limit_s:g} s)."
            self._client.fail(reason)
            raise UnavailableError(reason) from None

    def _sum_up(self, answers: list[Answer]) -> tuple[Outcome, Floor]:
        outcome = joined([answer.outcome or Outcome() for answer in answers])
        if all(answer.outcome for answer in answers):
            self.resident_bytes = outcome.resident_bytes
        return outcome, joint_floor(report.floor for report in self._client.reports)

    def _reading(self, outcome: Outcome, floor: Floor) -> MemoryStatus:
        floor_bytes = self.cost.of(least_shape(floor))
        return MemoryStatus(self.budget_bytes, floor_bytes, outcome.resident_bytes, outcome.released_bytes)
