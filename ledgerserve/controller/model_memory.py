"""One model's memory: its state, the size of its pools, and sleep and wake.

Sizes are read from the schedulers' reports, and measurements from the workers' answers.
"""

import math
import time
from collections.abc import Callable
from typing import Literal

from ledgerserve.config.settings import Config
from ledgerserve.controller.budget import MemoryCost, joint_floor
from ledgerserve.controller.client import SchedulerClient
from ledgerserve.controller.jobs import JobRunner
from ledgerserve.controller.pending import PendingQueue
from ledgerserve.protocol.errors import RequestError
from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.protocol.maintenance import Measure, Outcome, Part, Release, Restore
from ledgerserve.protocol.messages import Answer, Floor, Resize

RELEASED = "The model's memory has been released. Wake it with POST /resume_memory_occupation."
_MOST_UNITS = 2**31 - 1

Transition = Literal["waking", "draining", "stranded"]  # The last has not shown that it gave memory back.
ModelState = Literal["warm", "unconfirmed", "asleep", "released"] | Transition


class ModelMemory:
    """Refusals are RequestErrors."""

    cost: MemoryCost  # From `start` on.

    def __init__(self, config: Config, context_length: int, client: SchedulerClient) -> None:
        self.config, self.context_length, self.client = config, context_length, client
        self.on_change: Callable[[], None] = lambda: None  # Called when a request comes or goes.
        self.pending = PendingQueue(config.pause_timeout, self._lets_in, lambda: self.on_change())
        self.jobs = JobRunner(config, client, self.pending.notify)
        client.on_closed = self.pending.reject_all
        self.absent: frozenset[Part] = frozenset()
        self.released_by_admin = False  # Then no request may wake it.
        self.lost_tensor: str | None = None  # One of those that must come before the model can run.
        self.transition: Transition | None = None
        self.promised_tokens: int | None = None  # Among several: the pool that it can get when a request needs it.
        self.wanted_tokens = 0  # While it has given way to other programs: the pool that it will have again.
        self.open_requests, self.used_s, self.woke_s = 0, time.monotonic(), -math.inf
        self.resized = False  # Until then, each DP rank has the pools that it planned for itself.
        self._shrinking_to = _MOST_UNITS

    async def start(self) -> None:
        config, window = self.config, self.client.worker.window
        window_pages = window.most_pages(config.decode_lead, config.page_size) if window else 0
        self.cost = MemoryCost((await self.jobs.run(Measure(), loads=True)).footprints, self.sizes, window_pages)

    @property
    def state(self) -> ModelState:
        if self.transition:
            return self.transition
        if self.absent:
            return "released" if self.released_by_admin else "asleep"
        return "warm" if (self.jobs.resident_bytes or 0) >= self.cost.weight_bytes else "unconfirmed"

    @property
    def sizes(self) -> PoolSizes:
        return self.client.sizes

    @property
    def floor(self) -> Floor:
        longest = max((len(one.tokens) + one.max_new_tokens for one in self.client.failover.held), default=0)
        pages = -(-longest // self.config.page_size)  # For a sequence that is between two schedulers.
        return joint_floor([Floor(PoolSizes(pages), 0, pages), *(report.floor for report in self.client.reports)])

    @property
    def pool_tokens(self) -> int:
        """What a request may count on."""
        return self.promised_tokens or self.client.capacity_tokens

    @property
    def refusal(self) -> str | None:
        """Why no request may even wait for it. An operator who has paused it is expected to wake it."""
        return RELEASED if self.released_by_admin and "admin" not in self.jobs.paused_for else None

    def note_use(self, opened: int = 0) -> None:
        self.open_requests += opened
        self.used_s = time.monotonic()
        self.on_change()

    def reject_if_released(self) -> None:
        if self.refusal:
            self.pending.reject_all(self.refusal)

    async def note_weights(self, outcome: Outcome) -> None:
        """Requests wait for as long as the workers lack tensors."""
        was_lost, self.lost_tensor = self.lost_tensor, outcome.tally.lost
        if self.lost_tensor and not was_lost:
            await self.jobs.pause("weights", "in_place")
        elif was_lost and not self.lost_tensor:
            await self.jobs.unpause("weights")

    async def measure(self) -> Outcome:
        return await self.jobs.exclusive(lambda: self.jobs.run(Measure()))

    async def set_budget(self, budget_bytes: int, wanted: PoolSizes | None = None) -> Outcome:
        """`wanted` is a least size beside the floor."""

        async def job() -> Outcome:
            async with self.jobs.paused_if_several():  # Or a floor might rise after other ranks have shrunk.
                return await self._fit_pools(budget_bytes, wanted or PoolSizes(0))

        return await self.jobs.exclusive(job)

    async def release(self, parts: frozenset[Part], *, by_admin: bool) -> None:
        """Refused while requests are open, unless an operator has paused them and will wake the model."""

        async def job() -> None:
            if self.open_requests and not (by_admin and "admin" in self.jobs.paused_for):
                raise RequestError(
                    f"Nothing was released: {self.open_requests} requests are open. Wait for them, or call "
                    "/pause_generation first."
                )
            self.absent |= parts
            self.released_by_admin |= by_admin
            self.reject_if_released()
            await self.jobs.pause("sleep", "in_place")
            # Whoever releases a server's only model is expected to bring its next weights.
            keep = not by_admin or self.promised_tokens is not None
            loads = keep or self.config.enable_weights_cpu_backup
            await self.jobs.run(Release(parts, keep), discard="kv_cache" in parts, loads=loads)

        await self.jobs.exclusive(job)

    async def restore(self, parts: frozenset[Part], *, by_admin: bool) -> None:
        """If it is refused, the parts stay absent on every rank."""

        async def job() -> None:
            if not (missing := parts & self.absent) or (self.released_by_admin and not by_admin):
                return
            outcome = await self.jobs.run(Restore(missing, may_lose=by_admin), loads=True)
            if outcome.refusal:
                await self.jobs.run(Release(missing, keep=True), loads=True)
                raise RequestError(f"The model cannot wake. {outcome.refusal}")
            await self.note_weights(outcome)
            self.absent -= missing
            self.note_use()
            if not self.absent:
                self.released_by_admin, self.woke_s = False, self.used_s
                await self.jobs.unpause("sleep")

        await self.jobs.exclusive(job)

    def _lets_in(self, tokens: int) -> bool:
        """One that the pool has shrunk below is let in too, to be refused."""
        fits = tokens <= min(self.client.capacity_tokens, self._shrinking_to * self.config.page_size)
        serves = not self.absent and self.transition != "draining" and self.jobs.paused_for <= {"admin", "sleep"}
        return (fits and serves) or tokens > self.pool_tokens

    async def _fit_pools(self, budget_bytes: int, wanted: PoolSizes) -> Outcome:
        before, cost = self.sizes, self.cost
        while cost.of(least := self.floor.sizes.at_least(wanted)) <= budget_bytes:
            keeping = least.at_least(before)
            answers = await self._resize(cost.fit(budget_bytes, keeping if cost.of(keeping) <= budget_bytes else least))
            outcome = self.jobs.outcome_of(answers)
            if not any(answer.refusal for answer in answers):
                return outcome
            if len(answers) > 1 or outcome.refusal:
                await self._resize(before)
            if outcome.refusal:
                raise RequestError(f"A budget of {budget_bytes} bytes cannot be had. {outcome.refusal}", "budget_bytes")
            # The floor has risen since it was read. Pools in another proportion may still fit.
        raise RequestError(cost.explain(budget_bytes, self.floor), "budget_bytes", code="below_floor")

    async def _resize(self, sizes: PoolSizes) -> list[Answer]:
        self._shrinking_to, self.resized = sizes.pages, True
        try:
            return await self.jobs.ask(
                lambda ticket: Resize(ticket, PoolSizes(*(min(size, _MOST_UNITS) for size in sizes)))
            )
        finally:
            self._shrinking_to = _MOST_UNITS
            self.pending.notify()
