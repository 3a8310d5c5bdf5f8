"""How much memory this process may take, and arrays that take it only as they are written."""

import ctypes
import math
import mmap
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
import psutil
from numpy.typing import NDArray

T = TypeVar("T", bound=np.generic)

# The mount point under the cgroup root, the limit's file, the usage's file, and the prefix of keys in memory.stat.
_CGROUP_V2 = ("", "memory.max", "memory.current", "")
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def lazy_zeros(shape: tuple[int, ...], dtype: type[T]) -> NDArray[T]:
    """Unlike np.zeros, which asks for huge pages and so pays 2 MiB for the first write to each row of a wide table."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"cannot map {size} bytes") from error
    if sys.platform == "linux":
        with suppress(OSError):  # A kernel without huge pages refuses the advice.
            memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)


def return_freed_memory() -> None:
    """Loading frees a copy of each tensor, and glibc keeps whatever lies between blocks that are still in use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def available_bytes() -> int:
    """Inside a container, the machine's figure alone would get us killed."""
    return min([psutil.virtual_memory().available, *cgroup_room(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


def cgroup_room(membership: Path, root: Path) -> Iterator[int]:
    """The room under each limit: that of our own group, and those of the groups around it."""
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
        # A container may see its own group at the mount point, under a path that names it as the host does.
        own = Path(group.lstrip("/"))
        for folder in (root / mount / path for path in (own, *own.parents)):
            limit = _read(folder / limit_file).strip()
            if limit.isdigit():
                stat = dict(row.split() for row in _read(folder / "memory.stat").splitlines())
                # Usage counts cached files, our own checkpoint among them, which the kernel drops under pressure.
                cache = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                yield max(int(limit) - max(int(_read(folder / usage_file) or 0) - cache, 0), 0)


def _read(path: Path) -> str:
    """Empty where this system has no such file, or hides it."""
    try:
        return path.read_text()
    except OSError:
        return ""
