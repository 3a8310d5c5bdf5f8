"""How many CPUs this process may really use."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path


def usable_cpus() -> int:
    """Inside a container, threads beyond its quota would get them all throttled."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quotas = cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    return min([allowed, *map(math.ceil, quotas)])


def cgroup_quotas(membership: Path, root: Path) -> Iterator[float]:
    """The CPUs that each limit allows: that of our own group, and those of the groups around it."""
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount, files = ("cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us")) if controllers else ("", ("cpu.max",))
        # A container may see its own group at the mount point, under a path that names it as the host does.
        own = Path(group.lstrip("/"))
        for folder in (root / mount / path for path in (own, *own.parents)):
            match " ".join(_read(folder / file) for file in files).split():
                case [quota, period] if quota.isdigit():  # No limit is "max" or -1.
                    yield int(quota) / int(period)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
