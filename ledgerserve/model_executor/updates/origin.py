"""The checkpoint that a worker's weights were read from, and can be read from again."""

from dataclasses import replace
from pathlib import Path

import msgspec

from ledgerserve.architectures.files import weight_files
from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.model_source import open_model
from ledgerserve.model_executor.worker import Worker
from ledgerserve.protocol.errors import ConfigError

Files = list[tuple[str, int, int]]  # Each one's name, size and time of change.


class Origin(msgspec.Struct, frozen=True):
    folder: str
    files: Files | None  # None for dummy weights.
    cache_kept: bool = False

    def check_unchanged(self) -> None:
        if self.files is not None and files_in(Path(self.folder)) != self.files:
            raise ConfigError(
                f"The weights in {self.folder} have changed since they were loaded. To serve the new ones, name that "
                "folder to /update_weights_from_disk."
            )

    def is_readable(self) -> bool:
        try:
            self.check_unchanged()
        except ConfigError:
            return False
        return True


def files_in(folder: Path) -> Files:
    try:
        found = [(path.name, path.stat()) for path in weight_files(folder)]
    except OSError as error:
        raise ConfigError(f"Cannot read the weights in {folder}: {error.strerror}. Check the folder.") from error
    return [(name, status.st_size, status.st_mtime_ns) for name, status in found]


class CheckpointReader:
    def __init__(self, config: Config, spec: ModelSpec, folder: Path, worker: Worker) -> None:
        self._config, self._spec, self._worker = config, spec, worker
        self.first = Origin(str(folder), None if config.load_format == "dummy" else files_in(folder))

    def check(self, folder: Path) -> None:
        """Refuses a checkpoint that could not take the place of the weights."""
        source = open_model(replace(self._config, load_format="auto"), self._spec_for(folder), folder)
        ours, theirs = self._worker.encodings, source.encodings
        if name := next((name for name in ours | theirs if ours.get(name) != theirs.get(name)), None):
            raise ConfigError(
                f"{name} is quantized in another way in {folder} than in place. Start a new server for it."
            )
        if (size := source.weight_bytes(self._worker.backend)) != (own := self._worker.weight_bytes):
            raise ConfigError(
                f"The weights in {folder} take {size} bytes, and those in place {own}: one of them "
                "has a head of its own, or a vision tower. Start a new server for them."
            )
        source.check_finite()

    def load(self, origin: Origin) -> None:
        """Into the addresses that the compiled passes point to, so the model that comes of it is not needed."""
        origin.check_unchanged()
        folder, backend = Path(origin.folder), self._worker.backend
        config = replace(self._config, load_format="dummy" if origin.files is None else "auto")
        source = open_model(config, self._spec if origin == self.first else self._spec_for(folder), folder)
        backend.release_weights()
        source.load(backend, lambda done, total: None)
        origin.check_unchanged()

    def _spec_for(self, folder: Path) -> ModelSpec:
        """The served one, with these files' scheme: equal encodings may be stored in unlike ways."""
        scheme = read_model_spec(folder, replace(self._config, dtype=self._spec.dtype)).scheme
        return msgspec.structs.replace(self._spec, scheme=scheme)
