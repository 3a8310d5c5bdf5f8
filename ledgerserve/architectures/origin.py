"""The files that weights were read from, and whether they are still the same."""

from pathlib import Path

import msgspec

from ledgerserve.architectures.files import weight_files
from ledgerserve.config.settings import Config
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


def first_origin(config: Config, folder: Path) -> Origin:
    return Origin(str(folder), None if config.load_format == "dummy" else files_in(folder))
