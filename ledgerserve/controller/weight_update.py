"""Puts other weights in the place of a model's, on every rank or on none."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.controller.model_memory import ModelMemory
from ledgerserve.protocol.control import UpdateWeights
from ledgerserve.protocol.errors import ConfigError, RequestError, UnavailableError
from ledgerserve.protocol.maintenance import CheckWeights, LoadWeights, RevertWeights

Fetch = Callable[[Config], Path]  # Gives the folder of the config's model, with its weights.

_DRAIN_POLL_S, _FIRST_PATIENCE_S = 0.02, 1.0
_NOT_FETCHED = "The weights were not fetched", "Download them first, and name their folder"
_OPEN_REQUESTS = "The open requests did not end", "Send `abort_all_requests`, or pause first"
_MAY_DIFFER = ("eos_token_ids", "warnings")


class WeightUpdater:
    """Says which weights are served."""

    def __init__(self, spec: ModelSpec, memory: ModelMemory, fetch: Fetch) -> None:
        self._config, self._spec, self._memory, self._jobs, self._fetch = (
            memory.config,
            spec,
            memory,
            memory.jobs,
            fetch,
        )
        self.model_path, self.version = memory.config.model_path, "default"
        self._lock = asyncio.Lock()

    async def update(self, command: UpdateWeights, abort_all: Callable[[], None]) -> int:
        """Open requests end first, unless they are paused. Gives how many sequences are, or raises RequestError."""
        memory, jobs = self._memory, self._jobs

        async def check() -> None:
            async with jobs.paused_if_several():  # Or one attention group would wait in a collective for another.
                outcome = await jobs.run(CheckWeights(folder), loads=True)
            if outcome.refusal:
                raise RequestError(outcome.refusal, "model_path")

        async def switch() -> int:
            async with jobs.paused():
                await self._load(LoadWeights(folder, cache_kept=not command.flush))
                self.model_path, self.version = command.model_path, command.version or self.version
                if command.keep_pause:
                    jobs.paused_for.add("admin")
                return memory.client.open_sequences

        async with self._lock:
            async with self._deadline(*_NOT_FETCHED, self._ends_at()):
                folder = str(await asyncio.to_thread(self._find, command.model_path))
            await jobs.exclusive(check)
            patience_s, ends_at = _FIRST_PATIENCE_S, self._ends_at()
            while True:
                with memory.pending.closed():
                    if command.abort:
                        abort_all()
                    async with self._deadline(*_OPEN_REQUESTS, ends_at):
                        stragglers = await self._drain(patience_s)
                    if not stragglers:
                        return await jobs.exclusive(switch)
                # They may wait for minutes, so others are served meanwhile. Next time it holds out for longer, or
                # transfers that are merely slow would put it off for ever.
                patience_s *= 2
                async with self._deadline(*_OPEN_REQUESTS, ends_at):
                    while self._must_drain() and not all(
                        map(stragglers.isdisjoint, memory.client.open_by_rank.values())
                    ):
                        await asyncio.sleep(_DRAIN_POLL_S)

    async def _drain(self, patience_s: float) -> set[int]:
        """Gives up once nothing could step for so long, and then gives the sequences that were waited for."""
        stepped_at = time.monotonic()
        while self._must_drain():
            if not (excused := self._memory.client.excused()):
                stepped_at = time.monotonic()
            elif time.monotonic() > stepped_at + patience_s:
                return excused
            await asyncio.sleep(_DRAIN_POLL_S)
        return set()

    def _must_drain(self) -> bool:
        return self._memory.open_requests > 0 and not self._jobs.paused_for & {"admin", "sleep"}

    def _ends_at(self) -> float:
        return asyncio.get_running_loop().time() + self._config.load_timeout

    @asynccontextmanager
    async def _deadline(self, problem: str, remedy: str, ends_at: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout_at(ends_at):
                yield
        except TimeoutError:
            raise RequestError(
                f"{problem} within --load-timeout ({self._config.load_timeout:g} s). {remedy}."
            ) from None

    def _find(self, model_path: str) -> Path:
        own = self._spec
        config = replace(
            self._config, model_path=model_path, tokenizer_path=None, revision=None, load_format="auto", dtype=own.dtype
        )
        try:
            folder = self._fetch(config)
            given = read_model_spec(folder, config).facts()
        except ConfigError as error:
            raise RequestError(str(error), "model_path") from error
        except (OSError, RuntimeError, ValueError) as error:  # Such as a name that is too long to be a path.
            raise RequestError(f"`model_path` cannot be read: {str(error)[:200]}.", "model_path") from error
        for name, value in own.facts().items():
            if name not in _MAY_DIFFER and (other := given.get(name)) != value:
                raise RequestError(
                    f"{model_path} is another model: its {name} is {other}, not {value}. Only the weights may "
                    "differ. Start a new server for it.",
                    "model_path",
                )
        return folder

    async def _load(self, job: LoadWeights) -> None:
        loaded = await self._jobs.run(job, discard=not job.cache_kept, loads=True)
        if loaded.refusal is None:
            return
        reverted = await self._jobs.run(RevertWeights(), loads=True)
        if reverted.refusal is None:
            raise RequestError(loaded.refusal, "model_path")
        reason = f"New weights failed halfway, and the old ones are gone. {loaded.refusal} {reverted.refusal}"
        self._memory.client.fail(reason)
        raise UnavailableError(reason)
