"""The keys of a GGUF model, and its table of tensors.

`gguf.GGUFReader` makes two arrays for each token and merge, which takes seconds in every process. Here a value is
decoded only when it is asked for.
"""

import functools
import math
import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from ledgerserve.architectures.gguf.names import part_paths
from ledgerserve.protocol.errors import ConfigError

T = TypeVar("T")
Stamp = tuple[int, int, int]  # A file's inode, size and time of change.

AGAIN = "Download or copy the file again."
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # By type of value.
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_LENGTH = struct.Struct("<Q")


class StoredTensor(NamedTuple):
    name: str
    type: str  # Such as Q4_K.
    shape: tuple[int, ...]  # Outermost first, as in torch.
    row_bytes: int
    path: Path
    stamp: Stamp
    offset: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def read_into(self, target: memoryview, first_row: int = 0) -> None:
        """The file is not mapped: it would count as resident beside the packed weights."""
        with _opened(self.path) as file:
            file.seek(self.offset + first_row * self.row_bytes)
            if file.readinto(target) != target.nbytes or _stamp(os.fstat(file.fileno())) != self.stamp:
                raise ConfigError(f"{self.path} has changed since it was opened. Start again.")


@dataclass(frozen=True)
class Header:
    path: Path
    values: dict[str, bytes]  # As stored: a type, then the value.
    tensors: dict[str, StoredTensor]

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """`{arch}` in a key stands for the architecture. Without a default, the key must be there."""
        if (value := self.find(key)) is None and default is None:
            raise ConfigError(f"{self.path} lacks the key {self._full(key)}. Convert the model again.")
        try:
            return msgspec.convert(default if value is None else value, kind)
        except msgspec.ValidationError as error:
            raise ConfigError(f"{self._full(key)} in {self.path} cannot be used: {error}. {AGAIN}") from error

    def find(self, key: str) -> Any:
        stored = self.values.get(self._full(key))
        return stored and _Cursor(stored).value()

    def tensor(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise ConfigError(f"{self.path} lacks the tensor {name}. {AGAIN}")
        return self.tensors[name]

    @property
    def architecture(self) -> str:
        return self.get("general.architecture", str)

    def _full(self, key: str) -> str:
        return key.replace("{arch}", self.architecture) if key.startswith("{arch}") else key


def read_header(path: Path) -> Header:
    """Of all the parts of a model. Refuses one that is missing or cut short."""
    paths = part_paths(path)
    first, *others = (_read_part(part, _stamp_of(part)) for part in paths)
    if (count := first.get("split.count", int, 1) or 1) != len(paths):
        raise ConfigError(
            f"{path} is one of {count} parts, and its name says {len(paths)}. "
            f"Name them NAME-00001-of-{count:05}.gguf and so on, in one folder."
        )
    tensors = {name: tensor for part in (first, *others) for name, tensor in part.tensors.items()}
    total = first.get("split.tensors.count", int, len(tensors)) if others else len(tensors)
    if total != len(tensors) or any(part.find("split.no") != at for at, part in enumerate(others, 1)):
        raise ConfigError(f"The {count} parts of {path} do not belong together. Download or copy them again.")
    return Header(first.path, first.values, tensors)


def architecture_at_start(start: bytes) -> str | None:
    """From the first bytes of a file, where converters put it."""
    cursor = _Cursor(start)
    try:
        is_ours = cursor.numbers("4sIQQ")[0] == b"GGUF" and cursor.string() == "general.architecture"
        return str(cursor.value()) if is_ours else None
    except (struct.error, KeyError):
        return None


class _Cursor:
    def __init__(self, data: bytes | mmap.mmap) -> None:
        self.data, self.at = data, 0

    def numbers(self, form: str) -> tuple[Any, ...]:
        found = struct.unpack_from(f"<{form}", self.data, self.at)
        self.at += struct.calcsize(f"<{form}")
        return found

    def string(self) -> str:
        return self._strings(1)[0]

    def value(self) -> Any:
        kind, count = self._kind()
        if count is not None:
            return self._strings(count) if kind == _STRING else list(self.numbers(f"{count}{_NUMBERS[kind]}"))
        value = self.string() if kind == _STRING else self.numbers(_NUMBERS[kind])[0]
        return _as_written(float(value)) if kind == _FLOAT32 else value

    def skip_value(self) -> bytes:
        start, (kind, count) = self.at, self._kind()
        data, at, length_at, count = self.data, self.at, _LENGTH.unpack_from, 1 if count is None else count
        if kind == _STRING:
            for _ in range(count):
                at += 8 + length_at(data, at)[0]
        else:
            at += count * struct.calcsize(f"<{_NUMBERS[kind]}")
        self._move_to(at)
        return data[start:at]

    def _kind(self) -> tuple[int, int | None]:
        """With the number of items, if it is an array."""
        (kind,) = self.numbers("I")
        kind, count = self.numbers("IQ") if kind == _ARRAY else (kind, None)
        return kind, count

    def _strings(self, count: int) -> list[str]:
        data, at, length_at, found = self.data, self.at, _LENGTH.unpack_from, []
        for _ in range(count):
            start = at + 8
            at = start + length_at(data, at)[0]
            found.append(data[start:at] if at <= len(data) else b"")
        self._move_to(at)
        return [text.decode(errors="replace") for text in found]

    def _move_to(self, at: int) -> None:
        if at > len(self.data):
            raise struct.error("a value runs past the end")
        self.at = at


def _as_written(value: float) -> float:
    """The shortest decimal with the same float32, so that 1e-5 is config.json's 1e-5 again."""
    shorter = (float(f"{value:.{digits}g}") for digits in range(6, 10) if abs(value) < 1e38)
    return next((one for one in shorter if struct.pack("f", one) == struct.pack("f", value)), value)


@functools.lru_cache(maxsize=64)
def _read_part(path: Path, stamp: Stamp) -> Header:
    with _opened(path) as file:
        _check_start(path, file.read(24))
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            cursor = _Cursor(data)
            try:
                _, _, tensor_count, key_count = cursor.numbers("4sIQQ")
                values = {cursor.string(): cursor.skip_value() for _ in range(key_count)}
                table = [_table_row(cursor) for _ in range(tensor_count)]
            except (struct.error, KeyError, OverflowError) as error:
                raise ConfigError(f"{path} is cut short or damaged in its header. {AGAIN}") from error
    alignment = max(Header(path, values, {}).get("general.alignment", int, 32), 1)
    start = -(-cursor.at // alignment) * alignment
    tensors = {name: _tensor(path, stamp, name, shape, kind, start + at) for name, shape, kind, at in table}
    return Header(path, values, tensors)


def _check_start(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ConfigError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull` in its folder.")
    if not start.startswith(b"GGUF"):
        remedy = AGAIN if path.suffix == ".gguf" else "Name one, or the folder that holds config.json and the weights."
        raise ConfigError(f"{path} is a file, but not a GGUF file. {remedy}")
    if len(start) >= 8 and int.from_bytes(start[4:8], "little") not in (2, 3):
        raise ConfigError(f"{path} is not a little-endian GGUF file of version 2 or 3. Convert the model again.")


def _table_row(cursor: _Cursor) -> tuple[str, tuple[int, ...], int, int]:
    name, (rank,) = cursor.string(), cursor.numbers("I")
    if not 1 <= rank <= 4:
        raise struct.error(f"a tensor has {rank} dimensions")
    *sizes, kind, offset = cursor.numbers(f"{rank}QIQ")
    return name, tuple(reversed(sizes)), kind, offset


def _tensor(path: Path, stamp: Stamp, name: str, shape: tuple[int, ...], number: int, offset: int) -> StoredTensor:
    # Imported late: it takes 50 ms, which other models need not wait for.
    from gguf import GGML_QUANT_SIZES

    kind = next((kind for kind in GGML_QUANT_SIZES if kind == number), None)
    if kind is None:
        raise ConfigError(
            f"{name} in {path} has the type {number}, which the gguf package does not know. "
            "Upgrade that package, or choose a file of another type."
        )
    weights, size = GGML_QUANT_SIZES[kind]
    if shape[-1] % weights:
        raise ConfigError(f"{path} is damaged: a row of {name} is not made of whole {kind.name} blocks. {AGAIN}")
    tensor = StoredTensor(name, kind.name, shape, shape[-1] // weights * size, path, stamp, offset)
    if (end := offset + tensor.rows * tensor.row_bytes) > stamp[1]:
        raise ConfigError(f"{path} is cut short: it has {stamp[1]:,} bytes, and {name} ends at {end:,}. {AGAIN}")
    return tensor


@contextmanager
def _opened(path: Path) -> Iterator[BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except FileNotFoundError as error:
        raise ConfigError(f"The GGUF file {path} is missing. {AGAIN}") from error
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror or error}. Check it.") from error


def _stamp_of(path: Path) -> Stamp:
    with _opened(path) as file:
        return _stamp(os.fstat(file.fileno()))


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns
