"""Knows what a worker's weights are: a checkpoint, and over it the tensors that a trainer has sent.

Old weights never come back. A tensor that cannot be had again is *lost*, and the model runs only once it has come anew.
"""

import hashlib
import io
import logging
import tempfile
from functools import cached_property
from pathlib import Path
from typing import IO, Protocol

import msgspec
import numpy as np
import torch
from torch import Tensor

from ledgerserve.architectures.gguf.names import is_gguf
from ledgerserve.architectures.origin import Origin, files_in
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.updates.names import NamedTensors, TensorNames
from ledgerserve.model_executor.updates.reader import CheckpointReader
from ledgerserve.model_executor.updates.repacker import Repacker
from ledgerserve.model_executor.updates.snapshot import read_snapshot, write_snapshot
from ledgerserve.model_executor.weights.checkpoint import EMBEDDING, check_finite
from ledgerserve.model_executor.worker import Worker
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.updates import Tally, TensorSpec

logger = logging.getLogger(__name__)

_ALL = frozenset(["the checkpoint"])  # Stands for the tensors of a model that cannot take them one by one.


class WeightListener(Protocol):
    lineage: dict[str, str]  # What the weights mean for stored KV. It goes with a copy of them.

    def weights_changed(self, folder: Path | None, *, cache_kept: bool) -> None:
        """None stands for dummy weights."""

    def tensors_changed(self, digests: dict[str, str], *, whole: bool, cache_kept: bool) -> None:
        """On every rank, with all its tensors that are not the checkpoint's. `whole` says that none is left."""


class _History(msgspec.Struct):
    origin: Origin
    sent: dict[str, str]  # The tensors that are not the origin's. Each has a digest, if stored KV needs one.
    lineage: dict[str, str] = {}


class WeightKeeper:
    """Refusals are ConfigErrors."""

    def __init__(
        self, config: Config, spec: ModelSpec, folder: Path, worker: Worker, listener: WeightListener | None
    ) -> None:
        self._config, self._spec, self._worker, self._backend = config, spec, worker, worker.backend
        self._reader, self._listener = CheckpointReader(config, spec, folder, worker), listener
        self._quantized = bool(spec.scheme) or is_gguf(folder)
        self._takes_tensors = worker.load_record is not None and not self._quantized
        self._block_sizes = [len(block) for block in self._backend.weight_blocks()]
        self._history = self._previous = _History(self._reader.first, {})
        self._lost: set[str] = set()
        self._arrived: set[str] = set()  # In the update that is under way.
        self._table: tuple[str, int] | None = None  # The last name and checksum of a tied embedding.
        self._released = self._touched = False
        self._backup: IO[bytes] | None = None

    @property
    def can_run(self) -> bool:
        return not (self._released or self._lost or self._arrived)

    def tally(self, *, busy: bool = False) -> Tally:
        names = self._names if self._touched else frozenset()
        lost = None if self._released else next(iter(self._lost), None)
        embedding = frozenset([EMBEDDING in self._arrived] if EMBEDDING in names else [])
        return Tally(bool(self._arrived), bool(names) and len(self._arrived) == len(names), busy, lost, embedding)

    # From a folder.

    def check_folder(self, folder: Path) -> None:
        self._reader.check(folder)

    def load_folder(self, folder: Path, *, cache_kept: bool) -> None:
        self._previous = _History(self._history.origin, dict(self._history.sent))
        origin = Origin(str(folder), files_in(folder), cache_kept)
        if not self._released:
            self._reader.load(origin)
        self._start_over(_History(origin, {}))
        self._announce_origin()

    def revert(self) -> None:
        """To what was in place before `load_folder`, as far as that can be read."""
        self._start_over(self._previous)
        if not self._released:
            self._reload(may_lose=True)
        if self._history.origin.is_readable():
            self._announce_origin()

    # From a trainer.

    def check_tensors(self, tensors: list[TensorSpec]) -> None:
        if not self._takes_tensors:
            kind = "has a quantized checkpoint" if self._quantized else "runs on transformers' code"
            raise ConfigError(f"This model {kind}, so it takes new weights only by /update_weights_from_disk.")
        self._touched = True
        for tensor in tensors:
            self._tensor_names.check(tensor)

    def take(self, tensors: NamedTensors) -> None:
        """All of them or none."""
        own, table = dict[str, Tensor](), self._table
        for key, tensor in tensors:
            for name, part in self._tensor_names.split(key, tensor).items():
                if name == EMBEDDING and name in self._names and self._spec.tied_head:
                    last, table = table, (key, _checksum(part))
                    if last and last[0] != key and self._is_repeated(last, table, own):
                        continue
                if name in self._names:
                    check_finite(key, part, self._spec.dtype)
                    own[name] = part
        self._table = table
        self._arrived.update(own)
        self._lost.difference_update(own)
        self._history.sent |= {name: _digest(part) if self._config.names_kv else "" for name, part in own.items()}
        self._repacker.stage(own, pack=not self._released)

    def commit(self, *, cache_kept: bool) -> None:
        if self._listener:
            sent = self._history.sent
            self._listener.tensors_changed(sent, whole=len(sent) == len(self._names), cache_kept=cache_kept)
        if not self._released:
            self._repacker.pack(partial=True)
        self._arrived = set()

    def forget(self) -> None:
        self._start_over(_History(self._history.origin, dict.fromkeys(self._names, "")))

    # Sleep and wake.

    def release(self, *, keep: bool) -> None:
        """With `keep`, it makes a copy of weights that could not be read again."""
        if self._released:
            return
        self._released = True
        readable = not self._history.sent and self._history.origin.is_readable()
        if self._config.enable_weights_cpu_backup or (keep and not readable):
            self._back_up()
        self._backend.release_weights()

    def restore(self, *, may_lose: bool) -> None:
        """Unless it `may_lose` tensors, files that are gone are a refusal."""
        try:
            self._reload(may_lose=may_lose or bool(self._history.sent))
        except BaseException:
            self._backend.release_weights()
            raise
        self._released = False
        self._drop_backup()

    # For a replica that starts anew.

    def export(self, path: Path) -> None:
        if self._quantized or not self.can_run:
            raise ConfigError("These weights cannot be copied: they are quantized, released or not whole.")
        self._history.lineage = self._listener.lineage if self._listener else {}
        with path.open("wb") as file:
            file.write(msgspec.json.encode(self._history) + b"\n")
            write_snapshot(self._backend, file)

    def adopt(self, path: Path) -> None:
        self.forget()
        with path.open("rb") as file:
            history = msgspec.json.decode(file.readline(), type=_History)
            read_snapshot(self._backend, self._block_sizes, file)
        self._start_over(history)
        self._lost, self._released = set(), False
        if self._listener:
            self._listener.lineage = history.lineage

    @cached_property
    def _repacker(self) -> Repacker:
        assert self._worker.load_record is not None
        self._touched = True
        return Repacker(self._backend, self._worker.load_record)

    @cached_property
    def _tensor_names(self) -> TensorNames:
        assert self._worker.load_record is not None
        spec = self._worker.load_record.spec
        return TensorNames(spec, self._repacker.shapes, either_way=self._spec.stacking.either_way)

    @property
    def _names(self) -> frozenset[str]:
        """Of this rank's tensors."""
        return self._repacker.names if self._takes_tensors else _ALL

    def _is_repeated(self, last: tuple[str, int], table: tuple[str, int], own: dict[str, Tensor]) -> bool:
        """Whether a tied matrix has just come under its other name, which may have completed the last update."""
        in_this_update = EMBEDDING in own or EMBEDDING in self._arrived
        if in_this_update and last[1] != table[1]:
            raise ConfigError(f"{table[0]} differs from {last[0]}, and this model ties them. Send one of the two.")
        return last[1] == table[1] and (in_this_update or not (own or self._arrived or self._lost))

    def _start_over(self, history: _History) -> None:
        self._history, self._lost, self._arrived, self._table = history, set(history.sent), set(), None
        self._drop_backup()
        if self._touched:
            self._repacker.clear()

    def _announce_origin(self) -> None:
        if self._listener:
            origin = self._history.origin
            folder = None if origin.files is None else Path(origin.folder)
            self._listener.weights_changed(folder, cache_kept=origin.cache_kept)

    def _reload(self, *, may_lose: bool) -> None:
        sent = self._history.sent
        if self._backup:
            self._backup.seek(0)
            read_snapshot(self._backend, self._block_sizes, self._backup)
        elif (not sent or len(sent) < len(self._names)) and self._read_origin(may_lose=may_lose):
            self._lost = set(sent)
        else:
            read_snapshot(self._backend, self._block_sizes, None)
            self._lost = set(self._names)
        if self._takes_tensors and self._touched:
            self._lost.difference_update(self._repacker.staged)
            self._arrived -= self._lost
            self._repacker.after_reload()
            self._repacker.pack(partial=not (self._arrived or self._lost))

    def _read_origin(self, *, may_lose: bool) -> bool:
        try:
            self._reader.load(self._history.origin)
        except ConfigError as error:
            if not may_lose:
                raise
            logger.warning("%s", error)
            return False
        return True

    def _back_up(self) -> None:
        """On a CPU, a copy in memory would free nothing."""
        try:
            self._backup = io.BytesIO() if self._backend.dedicated_memory else tempfile.TemporaryFile()  # noqa: SIM115
            write_snapshot(self._backend, self._backup)
        except (OSError, MemoryError) as error:
            logger.error("The weights are released without a copy: %s. Free some room, or set TMPDIR.", error)
            self._backup = None

    def _drop_backup(self) -> None:
        if self._backup:
            self._backup.close()
        self._backup = None


def _bytes_of(tensor: Tensor) -> "np.ndarray[tuple[int], np.dtype[np.uint8]]":
    return tensor.contiguous().flatten().view(torch.uint8).numpy()


def _checksum(tensor: Tensor) -> int:
    data = _bytes_of(tensor)
    return int(data[: len(data) // 8 * 8].view(np.uint64).sum())


def _digest(tensor: Tensor) -> str:
    return f"{tensor.dtype} {hashlib.sha256(_bytes_of(tensor).data).hexdigest()[:32]}"
