"""Puts other weights in the place of a model's, on every rank or on none."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import msgspec

from ledgerserve.architectures.spec import ModelSpec, read_model_spec
from ledgerserve.config.settings import Config
from ledgerserve.controller.client import SchedulerClient
from ledgerserve.controller.model_memory import ModelMemory
from ledgerserve.protocol.errors import ConfigError, RequestError, UnavailableError
from ledgerserve.protocol.maintenance import CheckWeights, LoadWeights, RevertWeights

Fetch = Callable[[Config], Path]  # Gives the folder of the config's model, with its weights.

_DRAIN_POLL_S = 0.02
_MAY_DIFFER = ("eos_token_ids", "warnings")


class WeightUpdater:
    """Says which weights are served."""

    def __init__(
        self, config: Config, spec: ModelSpec, client: SchedulerClient, memory: ModelMemory, fetch: Fetch
    ) -> None:
        self._config, self._spec, self._client, self._memory, self._fetch = config, spec, client, memory, fetch
        self.model_path, self.version = config.model_path, "default"
        self._lock = asyncio.Lock()

    async def update(
        self, model_path: str, version: str | None, *, abort: Callable[[], None] | None, flush: bool, keep_pause: bool
    ) -> int:
        """Open requests end first, unless they are paused. Gives how many those are, or raises RequestError."""
        memory = self._memory

        async def check() -> None:
            async with memory.in_unison():  # Or one attention group would wait in a collective while another reads.
                outcome, _ = await memory.run(CheckWeights(folder), loads=True)
            if outcome.refusal:
                raise RequestError(outcome.refusal, "model_path")

        async def switch() -> int:
            async with memory.stillness():
                await self._load(LoadWeights(folder, cache_kept=not flush))
                self.model_path, self.version = model_path, version or self.version
                memory.paused |= keep_pause
                return self._client.open_sequences

        async with self._lock:
            folder = str(await asyncio.to_thread(self._find, model_path))
            await memory.alone(check)
            with memory.pending.closed():
                if abort:
                    abort()
                while memory.pending.inside and not (memory.paused or memory.released):
                    await asyncio.sleep(_DRAIN_POLL_S)
                return await memory.alone(switch)

    def _find(self, model_path: str) -> Path:
        own = self._spec
        config = replace(
            self._config, model_path=model_path, tokenizer_path=None, revision=None, load_format="auto", dtype=own.dtype
        )
        try:
            folder = self._fetch(config)
            given = msgspec.structs.asdict(read_model_spec(folder, config))
        except ConfigError as error:
            raise RequestError(str(error), "model_path") from error
        except (OSError, RuntimeError, ValueError) as error:  # Such as a name that is too long to be a path.
            raise RequestError(f"`model_path` cannot be read: {str(error)[:200]}.", "model_path") from error
        for name, value in msgspec.structs.asdict(own).items():
            if name not in _MAY_DIFFER and given[name] != value:
                raise RequestError(
                    f"{model_path} is another model: its {name} is {given[name]}, not {value}. Only the weights may "
                    "differ. Start a new server for it.",
                    "model_path",
                )
        return folder

    async def _load(self, job: LoadWeights) -> None:
        loaded, _ = await self._memory.run(job, discard=not job.cache_kept, loads=True)
        if loaded.refusal is None:
            return
        reverted, _ = await self._memory.run(RevertWeights(), loads=True)
        if reverted.refusal is None:
            raise RequestError(loaded.refusal, "model_path")
        reason = f"New weights failed halfway, and the old ones are gone. {loaded.refusal} {reverted.refusal}"
        self._client.fail(reason)
        raise UnavailableError(reason)
