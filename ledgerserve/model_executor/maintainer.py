"""Resizes a worker's pools, gives its memory back, and passes on the jobs that change its weights."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Protocol

import torch

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.base import is_out_of_memory
from ledgerserve.model_executor.backends.host_store import total
from ledgerserve.model_executor.host_memory import return_freed_memory
from ledgerserve.model_executor.loading import constant_bytes
from ledgerserve.model_executor.updates.keeper import WeightKeeper, WeightListener
from ledgerserve.model_executor.updates.trainer import TrainerLink
from ledgerserve.model_executor.worker import Worker
from ledgerserve.protocol import maintenance
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.groups import FULL, STATE, WINDOW, Moves, PoolSizes
from ledgerserve.protocol.maintenance import Footprint, Job, Outcome, Part, Reshape, Spare
from ledgerserve.protocol.updates import TrainerJob


class Listener(WeightListener, Protocol):
    def resizing(self, moves: Moves) -> AbstractContextManager[None]:
        """Around each change of the pools that copies may be using."""

    def after_load(self, *, can_run: bool) -> None:
        """Called on every rank after each job that may have read weights, even one that was refused."""


class WorkerMaintainer:
    def __init__(
        self,
        config: Config,
        spec: ModelSpec,
        folder: Path,
        worker: Worker,
        pools: PoolSizes,
        listener: Listener | None = None,
        rank: int = 0,
    ) -> None:
        """The sizes are those that the group agreed on, which may be below this worker's."""
        self._config, self._spec, self._worker, self._listener = config, spec, worker, listener
        self._backend, self._backends = worker.backend, worker.backends
        info, topology = worker.info, config.topology
        self._neighbours = 1 if worker.backend.dedicated_memory else topology.ranks // topology.nodes
        self._weights = WeightKeeper(config, spec, folder, worker, listener)
        self._trainer = TrainerLink(config, topology.rank_info(rank), self._weights)
        self._export_name = f"{rank % topology.replica_size}.weights"
        self._released: set[Part] = set()
        self._pools = pools
        self._allocate(self._pools)
        # What the plan counts as weights includes a drafter's buffers, and not the back ends' rounding.
        weights = min(info.weight_bytes, self._resident_bytes() or info.weight_bytes)
        fixed = max(constant_bytes(self._backends), info.weight_bytes) - weights
        self._footprint = Footprint(weights, fixed, info.unit_bytes(config.page_size))

    @property
    def obstacle(self) -> str | None:
        """Why its weights and pools are not whole, if so."""
        if self._released:
            return "The model's memory is released. Wake it first."
        return None if self._weights.can_run else "A weight update is under way. End it first."

    def maintain(self, job: Job) -> Outcome:
        if isinstance(job, TrainerJob):  # These come by the hundred, so nothing is measured.
            return Outcome(self._try(job), tally=self._weights.tally(busy=self._trainer.is_busy(job)))
        before, refusal = self._resident_bytes(), self._try(job)
        if isinstance(job, maintenance.LoadingJob):
            return_freed_memory()
            if self._listener:
                self._listener.after_load(can_run=self._weights.can_run and not (refusal or self._released))
        after = before if isinstance(job, maintenance.Measure) else self._resident_bytes()
        released = None if before is None or after is None else max(before - after, 0)
        spare = [Spare(self._footprint, after or 0, self._spare_bytes())] if self._config.min_free_memory else []
        return Outcome(refusal, after, released, frozenset([self._footprint]), self._weights.tally(), frozenset(spare))

    def _try(self, job: Job) -> str | None:
        """Gives the refusal, if any."""
        try:
            self._do(job)
        except ConfigError as error:
            return str(error)
        except OSError as error:
            return f"The system refused: {error}."
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            return "The system refused the memory. Free some, or ask for a lower budget."
        return None

    def _do(self, job: Job) -> None:
        match job:
            case Reshape():
                with self._listener.resizing(job.moves) if self._listener else nullcontext():
                    self._reshape(job)
            case maintenance.Release():
                self._release(job.parts, keep=job.keep)
            case maintenance.Restore():
                self._restore(job.parts & self._released, may_lose=job.may_lose)
            case maintenance.CheckWeights():
                self._weights.check_folder(Path(job.folder))
            case maintenance.LoadWeights():
                self._weights.load_folder(Path(job.folder), cache_kept=job.cache_kept)
            case maintenance.RevertWeights():
                self._weights.revert()
            case maintenance.CommitWeights():
                self._trainer.free_buffers()
                self._weights.commit(cache_kept=job.cache_kept)
            case maintenance.ForgetWeights():
                self._weights.forget()
            case maintenance.ExportWeights():
                self._weights.export(Path(job.folder, self._export_name))
            case maintenance.ImportWeights():
                self._weights.adopt(Path(job.folder, self._export_name))
            case _ if isinstance(job, TrainerJob):
                self._trainer.do(job)

    def _resident_bytes(self) -> int | None:
        return total([backend.resident_bytes() for backend in self._backends])

    def _spare_bytes(self) -> int:
        return (self._backend.available_bytes() - (self._config.min_free_memory or 0)) // self._neighbours

    def _allocate(self, pools: PoolSizes) -> None:
        for backend in self._backends:
            backend.allocate_kv(pools.pages)
        if self._spec.window:
            self._backend.allocate_kv(pools.window_pages, WINDOW)
        if self._spec.state is not None:
            self._backend.allocate_states(pools.states)

    def _reshape(self, job: Reshape) -> None:
        wanted, before = job.sizes, self._footprint.total_bytes(self._pools)
        self._pools = wanted.at_most(self._pools)
        if "kv_cache" not in self._released:
            self._move(job)
            self._allocate(self._pools)
        for group in (group for group in self._spec.groups if wanted[group] > self._backend.most_pages(group)):
            most = self._backend.most_pages(group) * self._config.page_size
            raise ConfigError(f"There are addresses for a pool of {most} tokens. Ask for less, or check `ulimit -v`.")
        if wanted != self._pools:
            if self._footprint.total_bytes(wanted) > before:
                self._check_room(wanted, weights=True)
            if "kv_cache" not in self._released:
                self._grow(self._pools, wanted)
        self._pools = wanted

    def _move(self, job: Reshape) -> None:
        for group, moves in job.moves.items():
            if moves and group == STATE and self._spec.state is not None:
                self._worker.move_states(moves)
            elif moves and group != STATE:
                for backend in self._backends if group == FULL else [self._backend]:
                    backend.move_pages(moves, group)

    def _grow(self, current: PoolSizes, wanted: PoolSizes) -> None:
        try:
            self._allocate(wanted)
        except MemoryError:
            self._allocate(current)
            raise

    def _check_room(self, pools: PoolSizes, *, weights: bool) -> None:
        """A CPU would hand out the addresses, and kill us when they are used."""
        size = self._footprint
        wanted = weights * size.weight_bytes + pools.times(size.unit_bytes)
        more, available = wanted - (self._resident_bytes() or 0), max(self._spare_bytes(), 0)
        if more > available:
            raise ConfigError(
                f"That would take {more >> 20} MiB more than is resident, and {available >> 20} MiB are available. "
                "Free some memory, or ask for a lower budget."
            )

    def _release(self, parts: frozenset[Part], *, keep: bool) -> None:
        self._released |= parts
        if "kv_cache" in parts:
            self._allocate(PoolSizes(0))
            if self._worker.images:
                self._worker.images.clear()
        if "weights" in parts:
            self._weights.release(keep=keep)
            for backend in self._backends[1:]:
                backend.release_weights()
        torch.cuda.empty_cache()  # What past steps took. The graphs keep theirs.
        return_freed_memory()

    def _restore(self, parts: frozenset[Part], *, may_lose: bool) -> None:
        """All of them or none."""
        absent = self._released - parts
        self._check_room(PoolSizes(0) if "kv_cache" in absent else self._pools, weights="weights" not in absent)
        try:
            if "weights" in parts:
                self._weights.restore(may_lose=may_lose)
                if self._worker.drafter:
                    self._worker.drafter.reload()
            if "kv_cache" in parts:
                self._allocate(self._pools)
        except BaseException:
            self._release(parts, keep=True)
            raise
        self._released = absent
