"""Resizes a worker's pools, gives its memory back, and loads its weights again."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec
import torch

from ledgerserve.architectures.files import weight_files
from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.host_store import total
from ledgerserve.model_executor.host_memory import return_freed_memory
from ledgerserve.model_executor.loading import constant_bytes, is_out_of_memory
from ledgerserve.model_executor.model_source import open_model
from ledgerserve.model_executor.worker import Worker
from ledgerserve.protocol import maintenance
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.groups import FULL, STATE, WINDOW, Moves, PoolSizes
from ledgerserve.protocol.maintenance import Footprint, Job, Outcome, Part, Reshape


class Listener(Protocol):
    def resizing(self, moves: Moves) -> AbstractContextManager[None]:
        """Around each change of the pools that copies may be using."""

    def weights_changed(self, folder: Path | None, *, cache_kept: bool) -> None:
        """None stands for dummy weights."""

    def after_load(self, *, can_run: bool) -> None:
        """Called on every rank after each job that may have read weights, even one that was refused."""


class _Origin(NamedTuple):
    """Where the weights can be read again."""

    folder: Path
    files: list[tuple[str, int, int]] | None  # Each one's name, size and time of change. None for dummy weights.
    spec: ModelSpec  # The served one, with these files' scheme: equal encodings may be stored in unlike ways.
    cache_kept: bool = False


class WorkerMaintainer:
    def __init__(
        self,
        config: Config,
        spec: ModelSpec,
        folder: Path,
        worker: Worker,
        pools: PoolSizes,
        listener: Listener | None = None,
    ) -> None:
        """The sizes are those that the group agreed on, which may be below this worker's."""
        self._config, self._spec, self._worker, self._listener = config, spec, worker, listener
        self._backend, self._backends = worker.backend, worker.backends
        info, topology = worker.info, config.topology
        self._neighbours = 1 if worker.backend.dedicated_memory else topology.ranks // topology.nodes
        self._origin = self._previous = _Origin(folder, None if config.load_format == "dummy" else _files(folder), spec)
        self._released: set[Part] = set()
        self._pools = pools
        self._allocate(self._pools)
        # What the plan counts as weights includes a drafter's buffers, and not the back ends' rounding.
        weights = min(info.weight_bytes, self._resident_bytes() or info.weight_bytes)
        fixed = max(constant_bytes(self._backends), info.weight_bytes) - weights
        self._footprint = Footprint(weights, fixed, info.unit_bytes(config.page_size))

    def maintain(self, job: Job) -> Outcome:
        before, refusal = self._resident_bytes(), None
        try:
            self._do(job)
        except ConfigError as error:
            refusal = str(error)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            refusal = "The system refused the memory. Free some, or ask for a lower budget."
        if self._listener and isinstance(
            job, maintenance.LoadWeights | maintenance.RevertWeights | maintenance.Restore
        ):
            self._listener.after_load(can_run=not (refusal or self._released))
        after = before if isinstance(job, maintenance.Measure) else self._resident_bytes()
        released = None if before is None or after is None else max(before - after, 0)
        return Outcome(refusal, after, released, frozenset([self._footprint]))

    def _do(self, job: Job) -> None:
        match job:
            case Reshape():
                with self._listener.resizing(job.moves) if self._listener else nullcontext():
                    self._reshape(job)
            case maintenance.Release():
                self._release(job.parts)
            case maintenance.Restore():
                self._restore(job.parts & self._released)
            case maintenance.CheckWeights():
                self._previous = self._origin
                self._check(Path(job.folder))
            case maintenance.LoadWeights():
                folder = Path(job.folder)
                self._switch_to(_Origin(folder, _files(folder), self._spec_for(folder), job.cache_kept))
            case maintenance.RevertWeights():
                self._switch_to(self._previous)

    def _resident_bytes(self) -> int | None:
        return total([backend.resident_bytes() for backend in self._backends])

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
        more, available = wanted - (self._resident_bytes() or 0), self._backend.available_bytes() // self._neighbours
        if more > available:
            raise ConfigError(
                f"That would take {more >> 20} MiB more than is resident, and {available >> 20} MiB are available. "
                "Free some memory, or ask for a lower budget."
            )

    def _release(self, parts: frozenset[Part]) -> None:
        self._released |= parts
        if "kv_cache" in parts:
            self._allocate(PoolSizes(0))
            if self._worker.images:
                self._worker.images.clear()
        for backend in self._backends if "weights" in parts else ():
            backend.release_weights()
        torch.cuda.empty_cache()  # What past steps took. The graphs keep theirs.
        return_freed_memory()

    def _restore(self, parts: frozenset[Part]) -> None:
        """All of them or none."""
        absent = self._released - parts
        self._check_room(PoolSizes(0) if "kv_cache" in absent else self._pools, weights="weights" not in absent)
        try:
            if "weights" in parts:
                self._load(self._origin)
                if self._worker.drafter:
                    self._worker.drafter.reload()
            if "kv_cache" in parts:
                self._allocate(self._pools)
        except BaseException:
            self._release(parts)
            raise
        self._released = absent

    def _spec_for(self, folder: Path) -> ModelSpec:
        scheme = read_model_spec(folder, replace(self._config, dtype=self._spec.dtype)).scheme
        return msgspec.structs.replace(self._spec, scheme=scheme)

    def _check(self, folder: Path) -> None:
        source = open_model(replace(self._config, load_format="auto"), self._spec_for(folder), folder)
        ours, theirs = self._worker.encodings, source.encodings
        if name := next((name for name in ours | theirs if ours.get(name) != theirs.get(name)), None):
            raise ConfigError(
                f"{name} is quantized in another way in {folder} than in place. Start a new server for it."
            )
        if (size := source.weight_bytes(self._backend)) != (own := self._worker.weight_bytes):
            raise ConfigError(
                f"The weights in {folder} take {size} bytes, and those in place {own}: one of them "
                "has a head of its own, or a vision tower. Start a new server for them."
            )
        source.check_finite()

    def _switch_to(self, origin: _Origin) -> None:
        if "weights" not in self._released:
            self._load(origin)
        self._origin = origin
        if self._listener:
            self._listener.weights_changed(
                None if origin.files is None else origin.folder, cache_kept=origin.cache_kept
            )

    def _load(self, origin: _Origin) -> None:
        """Into the addresses that the compiled passes point to, so the model that comes of it is not needed."""
        _check_unchanged(origin)
        config = replace(self._config, load_format="dummy" if origin.files is None else "auto")
        source = open_model(config, origin.spec, origin.folder)
        self._backend.release_weights()
        source.load(self._backend, lambda done, total: None)
        _check_unchanged(origin)
        return_freed_memory()


def _files(folder: Path) -> list[tuple[str, int, int]]:
    try:
        found = [(path.name, path.stat()) for path in weight_files(folder)]
    except OSError as error:
        raise ConfigError(f"Cannot read the weights in {folder}: {error.strerror}. Check the folder.") from error
    return [(name, status.st_size, status.st_mtime_ns) for name, status in found]


def _check_unchanged(origin: _Origin) -> None:
    if origin.files is not None and _files(origin.folder) != origin.files:
        raise ConfigError(
            f"The weights in {origin.folder} have changed since they were loaded. To serve the new ones, name that "
            "folder to /update_weights_from_disk."
        )
