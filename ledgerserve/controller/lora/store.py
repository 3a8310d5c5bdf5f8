"""The server's own copies of adapters. Trainers delete or overwrite a folder as soon as it has been loaded."""

import asyncio
import fcntl
import itertools
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from ledgerserve.architectures.lora.adapter import CheckedAdapter
from ledgerserve.config.settings import Config
from ledgerserve.protocol.adapters import AdapterRef, AdapterSource
from ledgerserve.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

# Takes a `lora_path`, and the folder of the weights in use, if they have one. It blocks, and raises ConfigError.
Read = Callable[[str, str | None], CheckedAdapter]

_PREFIX = "ledgerserve-adapters-"
_READERS = 2  # Each holds a whole adapter in memory.


class StoredAdapter(NamedTuple):
    ref: AdapterRef
    rank: int
    targets: frozenset[str]


class AdapterStore:
    """It makes its folder when the first copy is wanted."""

    def __init__(self, config: Config) -> None:
        self._parent = Path(os.path.expanduser(config.lora_storage_dir or tempfile.gettempdir())).absolute()
        self._may_be_shared, self._timeout_s = bool(config.lora_storage_dir), config.load_timeout
        self._stack, self._numbers = ExitStack(), itertools.count()
        self._folder: Path | None = None
        self._readers = ThreadPoolExecutor(_READERS, thread_name_prefix="adapters")

    async def add(self, source: AdapterSource, read: Read, weights: str | None) -> StoredAdapter:
        """Raises ConfigError."""
        try:
            self._folder = self._folder or self._make_folder()
            file = self._folder / str(next(self._numbers))
            job = self._readers.submit(_copy, source, read, weights, file)
            try:
                return await asyncio.wait_for(asyncio.wrap_future(job), self._timeout_s)
            except BaseException:
                job.add_done_callback(lambda _: _remove(file))  # Its thread may have yet to write it.
                raise
        except TimeoutError:
            raise ConfigError(
                f"{source.lora_path} was not read within --load-timeout ({self._timeout_s:g} s)."
            ) from None
        except OSError as error:
            raise ConfigError(
                f"{source.lora_path} cannot be copied to {self._parent}: {error}. "
                "Unload some adapters, or give another --lora-storage-dir."
            ) from error

    def remove(self, ref: AdapterRef) -> None:
        _remove(Path(ref.file))

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)
        self._stack.close()

    def _make_folder(self) -> Path:
        self._parent.mkdir(parents=True, exist_ok=True)
        if not self._may_be_shared:  # Another machine's locks may not show.
            _remove_abandoned(self._parent)
        made = tempfile.TemporaryDirectory(prefix=_PREFIX, dir=self._parent, ignore_cleanup_errors=True)
        folder = Path(self._stack.enter_context(made))
        with suppress(OSError):
            _lock(folder, self._stack)  # It also keeps systemd from clearing out old files.
        return folder


def _copy(source: AdapterSource, read: Read, weights: str | None, file: Path) -> StoredAdapter:
    adapter = read(source.lora_path, weights)
    file.write_bytes(adapter.data)
    for warning in adapter.warnings:
        logger.warning("%s", warning)
    ref = AdapterRef(source.lora_name, adapter.digest, str(file), source.pinned)
    return StoredAdapter(ref, adapter.rank, adapter.targets)


def _remove(file: Path) -> None:
    with suppress(OSError):  # What stays goes with the folder.
        file.unlink()


def _lock(folder: Path, stack: ExitStack, *, wait: bool = True) -> None:
    stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_abandoned(parent: Path) -> None:
    """Those of servers that were killed. A living one locks its folder before it writes the first file."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError), ExitStack() as stack:
            _lock(folder, stack, wait=False)
            if any(folder.iterdir()):
                shutil.rmtree(folder)
