"""Puts other weights in the place of a model's, so that no request ever runs on a mixture of old and new.

An update from a folder is one call. One by tensors may be many: it opens with the first, which pauses the model, and
closes when every tensor has come or the trainer shows that it has no more. After a failure it closes only when whole.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ledgerserve.architectures.origin import Origin, first_origin
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.controller.model_memory import ModelMemory
from ledgerserve.controller.weights.drain import load_deadline, when_drained
from ledgerserve.controller.weights.groups import TrainerGroups
from ledgerserve.controller.weights.sources import Fetch, find_checkpoint, read_safetensors
from ledgerserve.protocol import control
from ledgerserve.protocol.control import Broadcasts, UpdateTensors, UpdateWeights
from ledgerserve.protocol.errors import LedgerserveError, RequestError, UnavailableError
from ledgerserve.protocol.maintenance import (
    CheckWeights,
    CommitWeights,
    ForgetWeights,
    Job,
    LoadWeights,
    Outcome,
    RevertWeights,
)
from ledgerserve.protocol.updates import CheckTensors, Tally

logger = logging.getLogger(__name__)

T = TypeVar("T")

QUIET_S = 10.0  # Outside a pause, a trainer that has sent nothing for so long has meant to send only some tensors.
_NOT_FETCHED = "The weights were not fetched", "Download them first, and name their folder"
_UNTIL_WHOLE = "until every tensor has come, or /update_weights_from_disk has succeeded"


@dataclass
class _Update:
    version: str | None = None
    flush: bool = False
    announced: bool = False  # The trainer will say when it ends.
    group: str | None = None  # Of the last bucket.
    failure: str | None = None


class WeightUpdater:
    """Says which weights are served. Refusals are RequestErrors."""

    def __init__(self, spec: ModelSpec, folder: str, memory: ModelMemory, fetch: Fetch) -> None:
        self._config, self._spec, self._fetch = memory.config, spec, fetch
        self._memory, self._jobs, self._groups = memory, memory.jobs, TrainerGroups(memory, self._run)
        self.model_path, self.version = memory.config.model_path, memory.config.weight_version
        self.first_origin = first_origin(memory.config, Path(folder))
        self.origin: Origin | None = self.first_origin  # Where just these weights were read from, if anywhere.
        self.abort_all: Callable[[], None] = lambda: None
        self._update: _Update | None = None
        self._tally, self._lock = Tally(), asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def obstacle(self) -> str | None:
        """Why the model cannot run until more weights have come."""
        if self._update and self._update.failure:
            return f"An update failed halfway, so the server stays paused {_UNTIL_WHOLE}. {self._update.failure}"
        if lost := self._memory.lost_tensor:
            return f"The model lacks weights, such as {lost}, so requests wait {_UNTIL_WHOLE}."
        if self._update and len(self._tally.embedding) > 1:
            return "The embedding has come to only one of the pipeline stages that hold it. Send it to both."
        return None

    @property
    def is_half_updated(self) -> bool:
        return self._tally.begun

    async def do(self, command: control.WeightCommand) -> Any:
        match command:
            case control.JoinTrainer():
                return await self._groups.join(command.group)
            case control.LeaveTrainer():
                return await self._groups.leave(command.group)
            case UpdateWeights():
                async with self._lock:  # While it waits for open requests, its caller may still give up.
                    return await self._from_folder(command)
            case UpdateTensors():
                return await asyncio.shield(self._in_turn(self._from_tensors(command)))
            case control.BeginUpdate():
                return await asyncio.shield(self._in_turn(self._begin()))
            case control.EndUpdate():
                return await asyncio.shield(self._in_turn(self._close()))
            case control.SetWeightVersion():
                return await asyncio.shield(self._in_turn(self._rename(command)))

    async def end_with_pause(self) -> None:
        if self._update:
            await self.do(control.EndUpdate())

    def _in_turn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """It runs to its end, even if whoever asked has gone."""

        async def locked() -> T:
            async with self._lock:
                if self._timer:
                    self._timer.cancel()
                try:
                    return await work
                finally:
                    if update := self._update:
                        delay_s = self._config.dist_timeout if update.announced else QUIET_S
                        self._timer = asyncio.get_running_loop().call_later(delay_s, self._on_silence, update)

        def end(task: "asyncio.Task[T]") -> None:
            self._tasks.remove(task)
            if not task.cancelled():
                task.exception()  # Seen, in case no one waits for it any more.

        self._tasks.add(task := asyncio.ensure_future(locked()))
        task.add_done_callback(end)
        return task

    async def _run(self, job: Job, *, discard: bool = False) -> Outcome:
        return await self._jobs.exclusive(lambda: self._run_now(job, discard=discard))

    async def _run_now(self, job: Job, *, discard: bool = False) -> Outcome:
        outcome = await self._jobs.run(job, discard=discard, loads=True)
        self._tally = outcome.tally
        if outcome.tally.begun:
            self.origin = None
        await self._memory.note_weights(outcome)
        return outcome

    def _set_version(self, version: str | None) -> None:
        if version and version != self.version:
            self.version = version
            self._memory.client.name_weights(version)

    # From a folder.

    async def _from_folder(self, command: UpdateWeights) -> int:
        """Gives the number of paused sequences."""
        memory, jobs = self._memory, self._jobs

        async def check() -> None:
            async with jobs.paused_if_several():  # Or one attention group would wait in a collective for another.
                outcome = await jobs.run(CheckWeights(folder), loads=True)
            if outcome.refusal:
                raise RequestError(outcome.refusal, "model_path")

        async def switch() -> int:
            async with jobs.paused():
                await self._load(LoadWeights(folder, cache_kept=not command.flush))
                self.model_path, self.origin, self._update = command.model_path, found, None
                self._set_version(command.version)
                jobs.paused_for.discard("update")
                if command.keep_pause:
                    jobs.paused_for.add("admin")
                return memory.client.open_sequences

        try:
            async with load_deadline(memory, *_NOT_FETCHED, time.monotonic()):
                found = await asyncio.to_thread(
                    find_checkpoint, self._config, self._spec, self._fetch, command.model_path
                )
            folder = found.folder
            await jobs.exclusive(check)
            return await when_drained(memory, self.abort_all if command.abort else None, switch)
        except RequestError as error:
            raise self._explained(error) from error

    async def _load(self, job: LoadWeights) -> None:
        if not (refusal := (await self._run_now(job, discard=not job.cache_kept)).refusal):
            return
        reverted = await self._run_now(RevertWeights())
        if reverted.refusal:
            reason = f"New weights failed halfway, and the old ones are gone. {refusal} {reverted.refusal}"
            self._memory.client.fail(reason)
            raise UnavailableError(reason)
        if reverted.tally.lost:
            self._jobs.paused_for.add("update")
            self._update, self.origin = _Update(flush=True, failure=refusal), None
        raise RequestError(refusal, "model_path")

    def _explained(self, error: RequestError) -> RequestError:
        """Says which weights there are now."""
        state = self.obstacle or "The old weights stay."
        return RequestError(state if str(error) in state else f"{state} {error}", error.param)

    # By tensors.

    async def _from_tensors(self, command: UpdateTensors) -> str | None:
        try:
            update = await self._take_bucket(command)
        except RequestError as error:
            await self._fail(str(error))
            raise self._explained(error) from error
        update.version, update.flush = command.version or update.version, update.flush or command.flush
        update.announced = update.announced if command.last is None else not command.last
        if self._tally.whole:
            update.failure = None
        has_ended = command.last or not (update.announced or self._tally.begun != self._tally.whole)
        if has_ended and not self.obstacle:
            await self._close()
        return self.obstacle or ("Requests wait for the rest of the update." if self._update else None)

    async def _take_bucket(self, command: UpdateTensors) -> _Update:
        source = command.source
        if not isinstance(source, Broadcasts):
            job = await asyncio.to_thread(read_safetensors, source.data)
            update = await self._open(CheckTensors(job.tensors, None), abort=command.abort)
            if refusal := (await self._run(job)).refusal:
                raise RequestError(refusal)
            return update
        self._groups.check_known(source.group)
        try:
            update = await self._open(CheckTensors(source.tensors, source.group), abort=command.abort)
        except RequestError as error:
            raise RequestError(f"{error} {await self._groups.discard(source) or ''}".strip()) from error
        update.group = source.group
        await self._groups.receive(source)
        return update

    async def _open(self, check: CheckTensors, *, abort: bool) -> _Update:
        async def pause() -> _Update:
            async with self._jobs.paused():
                self._jobs.paused_for.add("update")
                self._update = _Update()
                return self._update

        if refusal := (await self._run(check)).refusal:
            raise RequestError(refusal)
        if self._update is None:
            return await when_drained(self._memory, self.abort_all if abort else None, pause)
        if abort:
            self.abort_all()
        return self._update

    async def _begin(self) -> None:
        (await self._open(CheckTensors([], None), abort=False)).announced = True

    async def _rename(self, command: control.SetWeightVersion) -> None:
        if command.abort:
            self.abort_all()
        if self._update and self._update.announced:
            self._update.version = command.version
        else:
            await self._close(command.version)

    async def _close(self, version: str | None = None) -> None:
        if (update := self._update) is None:
            return self._set_version(version)
        if self._tally.begun or update.failure:
            if self.obstacle:
                raise RequestError(self.obstacle)
            flush = update.flush or self._holds_no_kv()
            if refusal := (await self._run(CommitWeights(cache_kept=not flush), discard=flush)).refusal:
                await self._run(ForgetWeights())
                update.failure = refusal
                raise self._explained(RequestError(refusal))
        self._update = None
        self._set_version(version or update.version)
        return await self._jobs.unpause("update")

    async def _fail(self, reason: str) -> None:
        """If nothing has been written, the model goes on with the weights that it has."""
        if (update := self._update) is None:
            return
        if self._tally.begun:
            await self._run(ForgetWeights())
            update.failure, update.version, update.flush = reason, None, True
            logger.error("%s", self.obstacle)
        elif not (update.failure or update.announced):
            await self._close()

    def _on_silence(self, update: _Update) -> None:
        async def decide() -> None:
            if self._update is not update:
                return
            if update.announced and self._tally.begun != self._tally.whole:
                update.announced = False
                await self._fail(f"The trainer has been silent past --dist-timeout ({self._config.dist_timeout:g} s).")
            elif self._tally.begun and update.group and (fault := await self._groups.fault_of(update.group)):
                await self._fail(fault)
            else:
                with suppress(LedgerserveError):
                    await self._close()

        if not self.obstacle and "admin" not in self._jobs.paused_for and not self._tasks:
            self._in_turn(decide())

    def _holds_no_kv(self) -> bool:
        """Then a cache that is kept has nothing of the old weights, and may be shared."""
        pools = (pool for report in self._memory.client.reports for pool in report.stats.pools.values())
        return not any(pool.cached or pool.held for pool in pools)
