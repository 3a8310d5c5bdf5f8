"""Floats from a safetensors file. That library gives bfloat16 only to torch."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ledgerserve.protocol.errors import ConfigError

Floats = NDArray[np.float32]
_TYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8"}


class _Entry(msgspec.Struct):
    dtype: str = ""
    shape: tuple[int, ...] = ()
    data_offsets: tuple[int, int] = (0, 0)


class Stored(NamedTuple):
    key: str
    dtype: str
    shape: tuple[int, ...]
    file: BinaryIO
    offset: int

    @property
    def holds_floats(self) -> bool:
        return self.dtype in _TYPES

    def read(self, first: int = 0, rows: int | None = None) -> Floats:
        """Up to so many rows. They are not mapped: a trainer may cut the file short at any time."""
        kind, row, left = np.dtype(_TYPES[self.dtype]), math.prod(self.shape[1:]), self.shape[0] - first
        count = min(rows or left, left)
        self.file.seek(self.offset + first * row * kind.itemsize)
        values: NDArray[Any] = np.fromfile(self.file, kind, count * row)
        if len(values) < count * row:
            raise ConfigError(f"{self.file.name} changed while it was read. Try again once it is saved.")
        if self.dtype == "BF16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        with np.errstate(over="ignore"):
            return values.astype(np.float32, copy=False).reshape(count, *self.shape[1:])


@contextmanager
def open_tensors(path: Path) -> Iterator[list[Stored]]:
    try:
        with safe_open(path, "numpy", backend="pread"), path.open("rb") as file:  # The first checks the header.
            size = min(int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size)
            header = msgspec.json.decode(file.read(size), type=dict[str, msgspec.Raw])
            header.pop("__metadata__", None)
            entries = {key: msgspec.json.decode(entry, type=_Entry) for key, entry in sorted(header.items())}
            yield [
                Stored(key, one.dtype, one.shape, file, 8 + size + one.data_offsets[0]) for key, one in entries.items()
            ]
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror or error}. Check it.") from error
    except (SafetensorError, msgspec.DecodeError) as error:
        raise ConfigError(f"{path} is cut short or damaged ({error}). Save or download it again.") from error
