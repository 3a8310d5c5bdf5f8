"""The quotas of all workers together, in shared memory: a request reserves too often to ask the main process."""

import mmap
import os
from array import array

from ledgerserve.frontend.quota import Account, Quota, Quotas
from ledgerserve.protocol.errors import UnavailableError

_HELD, _HELD_BY_SMALL, _REFUSALS = _COLUMNS = range(3)
_ROW = 16 * len(_COLUMNS)  # Room for so many quotas.


class QuotaTable:
    """Each worker writes only its own row, so there is no lock. Two that reserve at once may both get the last room."""

    def __init__(self, file: int, workers: int) -> None:
        os.ftruncate(file, size := 8 * _ROW * workers)
        self.cells = memoryview(mmap.mmap(file, size)).cast("q")

    def clear(self, worker: int) -> None:
        self.cells[worker * _ROW : (worker + 1) * _ROW] = array("q", [0] * _ROW)


class WorkerQuotas:
    """One worker's view of the table."""

    def __init__(self, table: QuotaTable, worker: int) -> None:
        self._table, self._worker = table, worker
        self._refusals: dict[_SharedQuota, int] = {}  # Of all workers, when it last looked.

    def make(self, what: str, flag: str, most: float, small: int) -> Quota:
        """All workers make the same quotas, in the same order."""
        quota, first = _SharedQuota(what, flag, most, small), len(self._refusals) * len(_COLUMNS)
        quota.own = self._table.cells[self._worker * _ROW + first :]
        quota.columns = [self._table.cells[first + column :: _ROW] for column in _COLUMNS]
        self._refusals[quota] = sum(quota.columns[_REFUSALS])
        return quota

    def drop_stalled_holders(self, quotas: Quotas) -> None:
        """Of each quota that has refused a request since the last call. Only their own worker can disconnect them."""
        for quota, before in self._refusals.items():
            self._refusals[quota] = sum(quota.columns[_REFUSALS])
            while self._refusals[quota] != before and Account(quotas).drop_stalled_holder(quota):
                pass


class _SharedQuota(Quota):
    own: memoryview
    columns: list[memoryview]

    def totals(self) -> tuple[int, int]:
        return sum(self.columns[_HELD]), sum(self.columns[_HELD_BY_SMALL])

    def change(self, old: int, new: int) -> None:
        super().change(old, new)
        self.own[_HELD], self.own[_HELD_BY_SMALL] = self.held, self.held_by_small

    def refusal(self) -> UnavailableError:
        self.own[_REFUSALS] += 1
        return super().refusal()
