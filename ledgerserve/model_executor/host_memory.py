"""How much memory and how many CPUs this process may take, and arrays that take memory only as they are written."""

import ctypes
import math
import mmap
import os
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

_OUR_CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the version of cgroups: the limits' files, the usage's file, and the prefix of keys in memory.stat.
# Above memory.high the kernel kills nothing, but it throttles the group almost to a stop.
_MEMORY_FILES = {1: (["limit_in_bytes"], "usage_in_bytes", "total_"), 2: (["max", "high"], "current", "")}


def lazy_zeros(shape: tuple[int, ...], dtype: type[T]) -> NDArray[T]:
    """Unlike np.zeros, which asks for huge pages and so pays 2 MiB for the first write to each row of a wide table."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"cannot map {size} bytes") from error
    if sys.platform == "linux":
        memory.madvise(mmap.MADV_DONTFORK)  # A fork would be charged for all that is only reserved.
        with suppress(OSError):  # A kernel without huge pages refuses the advice.
            memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)


def return_freed_memory() -> None:
    """Loading frees a copy of each tensor, and glibc keeps whatever lies between blocks that are still in use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def available_bytes() -> int:
    """Inside a container, the machine's figure alone would get us killed."""
    return min([psutil.virtual_memory().available, *cgroup_room(*_OUR_CGROUPS)])


def usable_cpus() -> int:
    """Inside a container, threads beyond its quota would get them all throttled."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min([allowed, *map(math.ceil, cgroup_quotas(*_OUR_CGROUPS))])


def cgroup_room(membership: Path, root: Path) -> Iterator[int]:
    """The room under each limit."""
    for folder, version in _cgroups(membership, root, "memory"):
        limit_files, usage_file, prefix = _MEMORY_FILES[version]
        stat = dict(row.split() for row in _read(folder / "memory.stat").splitlines())
        texts = [_read(folder / f"memory.{file}").strip() for file in limit_files]
        texts.append(stat.get("hierarchical_memory_limit", ""))  # Version 1 tells of groups that a container hides.
        if limits := [int(text) for text in texts if text.isdigit()]:
            # Usage counts cached files, our own checkpoint among them, which the kernel drops under pressure.
            cache = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
            yield max(min(limits) - max(int(_read(folder / f"memory.{usage_file}") or 0) - cache, 0), 0)


def cgroup_quotas(membership: Path, root: Path) -> Iterator[float]:
    """The CPUs that each limit allows."""
    for folder, version in _cgroups(membership, root, "cpu"):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if version == 1 else ("cpu.max",)
        match " ".join(_read(folder / file) for file in files).split():
            case [quota, period] if quota.isdigit():  # No limit is "max" or -1.
                yield int(quota) / int(period)


def _cgroups(membership: Path, root: Path, controller: str) -> Iterator[tuple[Path, int]]:
    """The folder of our own group and those of the groups around it, each with its version."""
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            yield from ((folder, 2) for folder in _nested(root, group))
        elif controller in controllers.split(","):
            # Controllers that are mounted together share a folder, which may list them in another order.
            mounts = {mount.resolve() for mount in root.glob("*") if controller in mount.name.split(",")}
            yield from ((folder, 1) for mount in sorted(mounts) for folder in _nested(mount, group))


def _nested(mount: Path, group: str) -> list[Path]:
    """A container may have one of the groups at the mount point, and still be told their paths as the host has them."""
    names = Path(group.lstrip("/")).parts
    tails = (Path(*names[start:]) for start in range(len(names)))
    own = next((tail for tail in tails if os.path.isdir(mount / tail)), Path(*names))
    return [mount / path for path in (own, *own.parents)]


def _read(path: Path) -> str:
    """Empty where this system has no such file, or hides it."""
    try:
        return path.read_text()
    except OSError:
        return ""
