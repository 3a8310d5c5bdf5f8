"""Runs jobs on a model's workers, one at a time, and keeps its schedulers paused for as long as anything needs that."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from typing import Any, Literal, TypeVar

from ledgerserve.config.settings import Config
from ledgerserve.controller.client import NO_REPLICA, SchedulerClient
from ledgerserve.protocol.errors import RequestError
from ledgerserve.protocol.maintenance import Job, Measure, Outcome, Profile, joined
from ledgerserve.protocol.messages import Answer, ForceLayout, Maintain, Pause, PauseMode, Resize, Resume
from ledgerserve.protocol.phase import Layout

T = TypeVar("T")
PauseReason = Literal["admin", "job", "sleep", "update", "weights"]  # The last: tensors are lost.


class JobRunner:
    def __init__(self, config: Config, client: SchedulerClient, on_unpause: Callable[[], None]) -> None:
        self._config, self._client, self._on_unpause = config, client, on_unpause
        self.paused_for: set[PauseReason] = set()
        self.resident_bytes: int | None = None  # As the last job measured it.
        self._lock = asyncio.Lock()
        self._task: asyncio.Future[Any] | None = None  # The loop holds a task only weakly.

    async def pause(self, reason: PauseReason, mode: PauseMode) -> None:
        self.paused_for.add(reason)
        if mode == "abort":
            self._client.expect_aborts()
        await self._client.ask_all(lambda ticket: Pause(ticket, mode))

    async def unpause(self, reason: PauseReason) -> None:
        self.paused_for.discard(reason)
        self._on_unpause()
        if not self.paused_for:
            await self._client.ask_all(Resume)

    async def profile(self, job: Profile) -> None:
        async def on_all_or_none() -> None:
            if refusal := (await self.run(job)).refusal:
                await self.run(Profile(0))
                raise RequestError(refusal)

        await self.exclusive(on_all_or_none)

    async def flip(self, layout: Layout) -> None:
        if not self._config.enable_phase_flip:
            raise RequestError("This server has one layout. Start it with --tp-size and --enable-phase-flip.")
        answers = await self.exclusive(lambda: self.ask(lambda ticket: ForceLayout(ticket, layout)))
        if refusal := next(filter(None, (answer.refusal for answer in answers)), None):
            raise RequestError(f"The flip was refused. {refusal}", status=409)

    async def exclusive(self, job: Callable[[], Awaitable[T]], *, needs_replica: bool = True) -> T:
        """Once begun, it runs to its end, even if whoever asked has gone. The methods below are for such jobs."""

        def end(task: "asyncio.Future[T]") -> None:
            self._lock.release()
            if not task.cancelled():
                task.exception()  # Seen, in case no one waits for it any more.

        await self._lock.acquire()
        while needs_replica and not self._client.reports:
            self._lock.release()  # A replica's return is such a job too.
            await self._client.wait_for_replica()
            await self._lock.acquire()
        self._task = task = asyncio.ensure_future(job())
        task.add_done_callback(end)
        return await asyncio.shield(task)

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        if len(self._client.reports) > 1:
            await self.run(Measure())  # While one rank is frozen, the others must not wait for it in a pause.
        try:
            await self.pause("job", "in_place")
            yield
        finally:
            await self.unpause("job")

    def paused_if_several(self) -> AbstractAsyncContextManager[None]:
        """One scheduler alone takes no step during its own job."""
        return self.paused() if len(self._client.reports) > 1 else nullcontext()

    async def run(self, job: Job, *, discard: bool = False, loads: bool = False) -> Outcome:
        """On every rank."""
        return self.outcome_of(await self.ask(lambda ticket: Maintain(ticket, job, discard), loads=loads))

    async def ask(
        self, question: Callable[[int], Maintain | Resize | ForceLayout], *, loads: bool = False
    ) -> list[Answer]:
        with self.deadline(loads=loads):
            answers = await self._client.ask_all(question)
        if not answers:
            raise RequestError(f"{NO_REPLICA} Try again when one has restarted.", status=503)
        return answers

    @contextmanager
    def deadline(self, *, loads: bool) -> Iterator[None]:
        """A replica that has not answered by then is dropped."""
        config = self._config
        flag, limit_s = (
            ("--load-timeout", config.load_timeout) if loads else ("--watchdog-timeout", config.watchdog_timeout)
        )
        reason = f"A job on the model's memory has not finished within {flag} ({limit_s:g} s)."
        deadline = asyncio.get_running_loop().call_later(limit_s, self._client.drop_late, reason)
        try:
            yield
        finally:
            deadline.cancel()

    def outcome_of(self, answers: list[Answer]) -> Outcome:
        outcome = joined([answer.outcome or Outcome() for answer in answers])
        if outcome.footprints and all(answer.outcome for answer in answers):  # Otherwise nothing was measured.
            self.resident_bytes = outcome.resident_bytes
        return outcome
