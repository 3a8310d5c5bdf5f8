"""How many threads the cpu back end takes, and that they sleep and end."""

import gc
import os
import sys
import time

import psutil
import pytest
from support.operations import cpu, randn

from ledgerserve.model_executor.host_memory import cgroup_quotas

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's affinity masks and thread ids")


def v1_quota(folder, cpus):
    return {f"{folder}/cpu.cfs_quota_us": f"{cpus}00000", f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/pod/box", {"pod/box/cpu.max": "400000 100000", "pod/cpu.max": "150000 100000"}, [4, 1.5]),
        ("0::/as/the/host/names/it", {"cpu.max": "50000 100000"}, [0.5]),
        ("4:memory:/\n3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, [2]),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
        ("3:cpu,cpuacct:/pod/box", v1_quota("cpu,cpuacct/pod/box", 4) | v1_quota("cpu,cpuacct/pod", 3), [4, 3]),
        ("3:cpuacct,cpu:/docker/id", v1_quota("cpu,cpuacct", 2) | v1_quota("cpuset", 1), [2]),
        ("3:cpu,cpuacct:/docker/id/job", v1_quota("cpu,cpuacct/job", 1) | v1_quota("cpu,cpuacct", 2), [1, 2]),
        ("", {}, []),
    ],
)
def test_container_quotas(tmp_path, membership, files, quotas):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n" * bool(text))
    assert list(cgroup_quotas(tmp_path / "membership", tmp_path)) == quotas


@linux_only
def test_default_follows_the_affinity_mask():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert cpu(threads=None).detail.endswith(", 1 thread")
    finally:
        os.sched_setaffinity(0, allowed)


@linux_only
def test_threads_sleep_when_idle_and_end_with_their_back_end():
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    def eventually(condition):
        return any(condition() or time.sleep(0.01) for _ in range(3000))

    table, before = randn(999, 64), threads()
    ops = cpu(threads=4)
    ours = threads() - before
    assert len(ours) == 3
    ops.logits(table[:9], ops.matrix(table, None))
    assert eventually(lambda: all(psutil.Process(one).status() == psutil.STATUS_SLEEPING for one in ours))
    del ops
    gc.collect()
    assert eventually(lambda: not ours & threads())
