"""Checks a checkpoint against a worker's weights, and reads it into their place."""

from dataclasses import replace
from pathlib import Path

import msgspec

from ledgerserve.architectures.origin import Origin, first_origin
from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.model_source import open_model
from ledgerserve.model_executor.worker import Worker
from ledgerserve.protocol.errors import ConfigError


class CheckpointReader:
    def __init__(self, config: Config, spec: ModelSpec, folder: Path, worker: Worker) -> None:
        self._config, self._spec, self._worker = config, spec, worker
        self.first = first_origin(config, folder)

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
