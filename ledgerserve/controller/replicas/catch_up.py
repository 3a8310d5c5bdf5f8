"""Gives a restarted replica what the others have been given since the start: weights, pool sizes, sleep and pause.

Adapters need nothing, since each sequence brings its own.
"""

import math
import tempfile
import time
from collections.abc import Callable

from ledgerserve.controller.model_memory import ModelMemory
from ledgerserve.controller.weights.updater import WeightUpdater
from ledgerserve.protocol.errors import UnavailableError
from ledgerserve.protocol.maintenance import (
    PARTS,
    ExportWeights,
    ForgetWeights,
    ImportWeights,
    Job,
    LoadWeights,
    Measure,
    Outcome,
    Release,
    Restore,
)
from ledgerserve.protocol.messages import Answer, Maintain, Pause, Question, Resize, Resume

EXPORT_RETRY_S = 15.0  # An export that fails may have stalled a serving replica for as long as one that succeeds.
_FROM_DISK = "It serves after the next /update_weights_from_disk."


class CatchUp:
    """Of one replica, from its start until it serves."""

    def __init__(self, number: int, memory: ModelMemory, weights: WeightUpdater) -> None:
        self._number, self._memory, self._client, self._weights = number, memory, memory.client, weights
        self._export_refusal, self._export_refused_s = "", -math.inf
        self._asleep = False

    async def bring_up(self) -> str | None:
        """An exclusive job. Gives why the replica cannot have the weights yet, if so. Raises UnavailableError."""
        memory = self._memory
        if obstacle := await self._give_weights():
            if not self._asleep:  # Its memory may be meant for a trainer, or for another model.
                await self._run(Release(PARTS))
                self._asleep = True
            return obstacle
        if memory.absent:
            await self._run(Release(memory.absent, keep=True))
        sizes = memory.sizes if memory.resized else self._client.workers[self._number].pools
        await self._ask(lambda ticket: Resize(ticket, sizes))
        outcome = await self._run(Measure())
        if outcome.tally.lost or not self._client.reports:  # Otherwise it is up to the others whether any is lost.
            await memory.note_weights(outcome)
        paused = False
        while paused != bool(memory.jobs.paused_for):  # An operator's pause does not wait for exclusive jobs.
            paused = not paused
            await self._ask((lambda ticket: Pause(ticket, "in_place")) if paused else Resume)
        return None

    async def _give_weights(self) -> str | None:
        origin = self._weights.origin
        if origin and origin.is_readable():
            await self._wake()
            if origin != self._weights.first_origin:
                await self._run(LoadWeights(origin.folder))
            if origin.is_readable():  # Still, so it has read the files that the others have.
                return None
        if not self._client.reports or (self._memory.lost_tensor and not self._weights.is_half_updated):
            await self._wake()
            await self._run(ForgetWeights())  # No replica has them, so all wait for the trainer.
            return None
        return self._why_no_copy() or await self._copy_weights()

    def _why_no_copy(self) -> str | None:
        if self._memory.config.topology.nodes > 1:
            return f"They are in no files, and are not copied between nodes. {_FROM_DISK}"
        if self._weights.is_half_updated:
            return "It gets a copy when the update has ended."
        if "weights" in self._memory.absent:
            return "It gets a copy when the model wakes."
        return self._export_refusal if time.monotonic() < self._export_refused_s + EXPORT_RETRY_S else None

    async def _copy_weights(self) -> str | None:
        source = self._client.reports[0].stats.dp_rank
        try:
            with tempfile.TemporaryDirectory(prefix="ledgerserve-weights-") as folder:
                try:
                    await self._run(ExportWeights(folder), source)
                except UnavailableError as error:
                    self._export_refusal = f"DP rank {source} could not copy them. {error} {_FROM_DISK}"
                    self._export_refused_s = time.monotonic()
                    return self._export_refusal
                await self._wake()
                await self._run(ImportWeights(folder))
        except OSError as error:
            raise UnavailableError(f"There is no folder for a copy of the weights: {error}. Set TMPDIR.") from error
        return None

    async def _wake(self) -> None:
        if self._asleep:
            await self._run(Restore(PARTS, may_lose=True))
            self._asleep = False

    async def _run(self, job: Job, other: int | None = None) -> Outcome:
        outcome = (await self._ask(lambda ticket: Maintain(ticket, job), other)).outcome
        assert outcome is not None
        return outcome

    async def _ask(self, question: Callable[[int], Question], other: int | None = None) -> Answer:
        with self._memory.jobs.deadline(loads=True):
            answer = await self._client.ask(self._number if other is None else other, question)
        if answer.refusal:
            raise UnavailableError(answer.refusal)
        return answer
