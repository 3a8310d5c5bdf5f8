"""A folder of checksummed entries under a size cap, which servers may share. See docs/reference/stored-formats.md."""

import fcntl
import os
import stat
import struct
import sys
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ledgerserve.kv_transfer.migration import NO_OLD_ENTRIES, NOTE
from ledgerserve.kv_transfer.records import CopyError, Records
from ledgerserve.protocol.errors import ConfigError

MAGIC, FORMAT = b"LSKV", 1
HEADER = struct.Struct("<4sHHQ32s")  # Magic, format, flags, the payload's size, the key. Then comes the checksum.
CHECKSUM = struct.Struct("<I")
OVERHEAD = HEADER.size + CHECKSUM.size
BLOCK_BYTES = 4096
EVICT_TO = 0.9  # Of the cap. Eviction lists the whole folder, so it must be rare.
LOCK_TIMEOUT_S = 10.0
USAGE, INCOMING = "ledgerserve.usage", "ledgerserve.incoming"  # The folder may hold files of its owner's too.
_ENTRIES = "[0-9a-f]" * 2 + "/" + "[0-9a-f]" * 64 + ".kv"


class Entry(NamedTuple):
    key: bytes
    used_ns: int  # The least recently used entries go first.
    flags: int = 0
    old_keys: Sequence[bytes] = ()  # Under which release 0.1.0 may have stored it.


class DiskStore:
    """Readers take no lock. Writers take turns, so the count of bytes is exact and one temporary name is enough."""

    def __init__(self, folder: Path, cap_bytes: int) -> None:
        self.folder, self._cap_bytes = folder, cap_bytes
        try:
            with suppress(CopyError), self._locked() as usage:  # If another server has it locked, it works.
                if (used := _read_count(usage)) is None or used > cap_bytes:
                    _write_count(usage, self._evict(cap_bytes))
        except OSError as error:
            raise ConfigError(
                f"Cannot keep a cache in {folder}: {error}. Give another --hicache-storage-dir."
            ) from error

    def flags(self, key: bytes, size: int) -> int | None:
        """None unless the entry looks whole. Only `read` checks its contents."""
        with suppress(OSError), open(self._path(key), "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size == OVERHEAD + size:
                return _flags(file.read(OVERHEAD), key, size)
        return None

    def expect(self, key: bytes) -> bool:
        """Whether the entry is there. The disk starts on it, so that many are read at once."""
        with suppress(OSError), open(self._path(key), "rb", buffering=0) as file:
            if sys.platform == "linux":
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)
            return True
        return False

    def read(self, key: bytes, payload: Records) -> int | None:
        """Fills `payload`, and gives the entry's flags. A damaged entry is a miss, and makes way for a new one."""
        path = self._path(key)
        with suppress(OSError):
            with open(path, "rb") as file:
                header, whole = file.read(OVERHEAD), file.readinto(payload.data) == payload.size
            flags = _flags(header, key, payload.size)
            if whole and flags is not None and header == _header(key, flags, payload):
                return flags
            os.unlink(path)
        return None

    def touch(self, entry: Entry) -> None:
        with suppress(OSError):
            os.utime(self._path(entry.key), ns=(entry.used_ns, entry.used_ns))

    def write(self, entries: Sequence[Entry], payloads: Records) -> None:
        headers = [_header(entry.key, entry.flags, payload) for entry, payload in zip(entries, payloads, strict=True)]
        size = stored_bytes(payloads.shape[1])
        try:
            with self._locked() as usage:
                used = _read_count(usage)
                for entry, header, payload in zip(entries, headers, payloads, strict=True):
                    if used is None or used + size > self._cap_bytes:
                        used = self._evict(min(int(EVICT_TO * self._cap_bytes), self._cap_bytes - size))
                    if not used:
                        self._begin_folder()
                    used += size
                    _write_count(usage, used)  # First: a crash may leave the count too high, but never too low.
                    self._put(entry, header, payload)
        except OSError as error:
            raise CopyError(f"Cannot write to {self.folder}: {error.strerror}.") from error

    def _begin_folder(self) -> None:
        """Entries in a folder without a note are taken for those of release 0.1.0."""
        with suppress(FileExistsError), open(self._create(self.folder / NOTE, os.O_WRONLY | os.O_EXCL), "wb") as file:
            file.write(NO_OLD_ENTRIES)

    def _put(self, entry: Entry, header: bytes, payload: Records) -> None:
        """Without fsync. What a power cut tears fails its checksum."""
        incoming, path = self.folder / INCOMING, self._path(entry.key)
        try:
            with open(self._create(incoming, os.O_WRONLY | os.O_TRUNC), "wb") as file:
                file.writelines([header, payload.data])
            os.utime(incoming, ns=(entry.used_ns, entry.used_ns))
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.replace(incoming, path)
        except OSError:
            incoming.unlink(missing_ok=True)
            raise

    def _evict(self, most_bytes: int) -> int:
        """Gives the bytes that are left. Files that are not entries are neither counted nor touched."""
        found = []
        for path in self.folder.glob(_ENTRIES):
            with suppress(FileNotFoundError):
                status = path.stat()
                found.append((status.st_mtime_ns, stored_bytes(status.st_size - OVERHEAD), path))
        used = sum(size for _, size, _ in found)
        for _, size, path in sorted(found):
            if used <= most_bytes:
                break
            path.unlink(missing_ok=True)
            used -= size
        return used

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """Gives the file that holds the count of bytes. An operator may have removed it, or the whole folder."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        usage, give_up_s = self._create(self.folder / USAGE, os.O_RDWR), time.monotonic() + LOCK_TIMEOUT_S
        try:
            while not _try_lock(usage):
                if time.monotonic() > give_up_s:
                    raise CopyError(f"Another server has kept {self.folder} locked for {LOCK_TIMEOUT_S:g} s.")
                time.sleep(0.001)
            yield usage
        finally:
            os.close(usage)

    def _create(self, path: Path, flags: int) -> int:
        """KV reveals prompts, so a file is for its owner alone, unless the folder was made for a group to write to."""
        mode = 0o660 if self.folder.stat().st_mode & stat.S_IWGRP else 0o600
        return os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, mode)

    def _path(self, key: bytes) -> str:
        name = key.hex()
        return f"{self.folder}/{name[:2]}/{name}.kv"


def has_entries(folder: Path) -> bool:
    return any(folder.glob(_ENTRIES))


def stored_bytes(payload_bytes: int) -> int:
    return -(-(OVERHEAD + payload_bytes) // BLOCK_BYTES) * BLOCK_BYTES


def _header(key: bytes, flags: int, payload: Records) -> bytes:
    fields = HEADER.pack(MAGIC, FORMAT, flags, payload.size, key)
    return fields + CHECKSUM.pack(zlib.crc32(payload.data, zlib.crc32(fields)))


def _flags(header: bytes, key: bytes, size: int) -> int | None:
    if len(header) < OVERHEAD:
        return None
    magic, format, flags, *rest = HEADER.unpack_from(header)
    return int(flags) if (magic, format, *rest) == (MAGIC, FORMAT, size, key) else None


def _try_lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _read_count(usage: int) -> int | None:
    text = os.pread(usage, 20, 0)
    return int(text) if len(text) == 20 and text.isdigit() else None


def _write_count(usage: int, count: int) -> None:
    os.pwrite(usage, b"%020d" % count, 0)
