"""The doctor's check that pages and states leave the device and come back unchanged."""

import queue
from typing import Any

import torch
from torch import Tensor

from ledgerserve.kv_transfer.host_tier import HostTier
from ledgerserve.kv_transfer.records import CopyError
from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.copies.copier import DevicePool, PoolCopier
from ledgerserve.protocol.copies import Copy, CopyDone, CopyKind
from ledgerserve.protocol.groups import FULL, STATE, PoolSizes

MOST_PAGES = 64
TIMEOUT_S = 60.0


def check_copies(backend: Backend[Any, Any], pages: int, state_slots: int) -> str:
    """The pools must be unused, with at least three pages, and no state slots or three. Raises CopyError."""
    reports: queue.SimpleQueue[CopyDone] = queue.SimpleQueue()
    copier, count, states = (
        PoolCopier(backend, list, reports.put),
        min(pages // 3, MOST_PAGES),
        min(state_slots // 3, 1),
    )
    pools = [(pool, count) for pool in backend.kv_pools()] + [(pool, states) for pool in backend.state_pools()]

    def move(kind: CopyKind, third: int) -> CopyDone:
        copy = Copy(id=third, kind=kind, sequence=0, first_page=0, pages=_third(count, third))
        copy.host_pages = list(reversed(range(count)))
        copy.units, copy.host_units = ({STATE: {count: third}}, {STATE: {count: 0}}) if states else ({}, {})
        copier.start(copy)
        try:
            done = reports.get(timeout=TIMEOUT_S)
        except queue.Empty:
            raise CopyError(f"A copy did not end in {TIMEOUT_S:g} s.") from None
        if done.error:
            raise CopyError(done.error)
        return done

    try:
        tier = HostTier(copier.pools, PoolSizes(count, states=states))
        copier.handlers |= {"backup": tier.backup, "load": tier.load}
        for pool, rows in pools:
            pool[0 : 3 * rows : 3].random_(0, 256)  # On a GPU, this is still under way when the copy starts.
        out, back = move("backup", 0), move("load", 1)
        _compare(pools, 1, "the host tier")
        for device_pool, rows in (copier.pools[FULL], count), (copier.pools[STATE], states):
            copier.run(_through_buffer(device_pool, rows))
        _compare(pools, 2, "a transfer's buffer")
    finally:
        copier.close()
    for pool, rows in pools:
        pool[: 3 * rows].zero_()
    rates = (done.moved_bytes / done.seconds / 1e9 for done in (out, back))
    return "{:.1f} GB/s to the host and {:.1f} GB/s back, with the same bytes".format(*rates)


def _third(rows: int, which: int) -> list[int]:
    return list(range(which, 3 * rows, 3))


async def _through_buffer(pool: DevicePool, rows: int) -> None:
    await pool.write(_third(rows, 2), await pool.read(_third(rows, 0)))


def _compare(pools: list[tuple[Tensor, int]], third: int, route: str) -> None:
    if not all(torch.equal(pool[0 : 3 * rows : 3], pool[third : 3 * rows : 3]) for pool, rows in pools):
        raise CopyError(f"Pages or states came back changed from {route}.")
