"""Gathers rows of the pools into records in host memory, and scatters them back. A call ends before it returns."""

import math
import weakref
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ledgerserve.kv_transfer.records import Records, Staging

Numbers = Sequence[int]


class Port:
    """For pools in host memory. It uses numpy, as torch's threads would spin on the cores that the steps need."""

    slice_bytes = 4 << 20

    def adopt_thread(self) -> None:
        """Called first by the thread that gathers and scatters."""

    def buffer(self, count: int, width: int) -> Records:
        """For records on their way."""
        return np.empty((count, width), np.uint8)

    def reserve(self, count: int, width: int) -> Records:
        """For records that stay. Raises MemoryError."""
        return np.empty((count, width), np.uint8)

    def staging(self, size: int, *, on_device: bool) -> Staging | None:
        if on_device:
            return None
        (memory,) = self.reserve(1, size)
        return Staging("DRAM", 0, memory.ctypes.data, memory)

    def gather(self, pools: list[Tensor], ids: Numbers, records: Records, rows: Numbers) -> None:
        sources, targets = np.array(ids), np.array(rows)
        for pool, columns in _columns(pools):
            records[targets, columns] = pool.numpy()[sources].reshape(len(ids), -1)

    def scatter(self, pools: list[Tensor], ids: Numbers, records: Records, rows: Numbers) -> None:
        sources, targets = np.array(rows), np.array(ids)
        for pool, columns in _columns(pools):
            pool.numpy()[targets] = records[sources, columns].reshape(len(ids), *pool.shape[1:])


class CudaPort(Port):
    """Records are put together on the device, on a stream of their own, and cross the bus to or from pinned memory.

    Those of a staging on the device stay there. Their rows are consecutive.
    """

    slice_bytes = 16 << 20

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def adopt_thread(self) -> None:
        torch.cuda.set_device(self._device)  # A thread starts on GPU 0, and would leave a context there.

    def buffer(self, count: int, width: int) -> Records:
        with torch.cuda.device(self._device):
            return torch.empty((count, width), dtype=torch.uint8, pin_memory=True).numpy()

    def reserve(self, count: int, width: int) -> Records:
        # Torch's allocator of pinned memory rounds up to a power of two, which could take twice our share.
        records, runtime = super().reserve(count, width), torch.cuda.cudart()  # type: ignore[no-untyped-call]
        if records.size:
            if int(runtime.cudaHostRegister(records.ctypes.data, records.size, 0)):
                raise MemoryError(f"cannot pin {records.size} bytes")
            weakref.finalize(records, runtime.cudaHostUnregister, records.ctypes.data).atexit = False
        return records

    def staging(self, size: int, *, on_device: bool) -> Staging | None:
        if not on_device:
            return super().staging(size, on_device=False)
        memory = torch.empty(size, dtype=torch.uint8, device=self._device)
        return Staging("VRAM", self._device.index, memory.data_ptr(), memory)

    def gather(self, pools: list[Tensor], ids: Numbers, records: Records | Tensor, rows: Numbers) -> None:
        with torch.cuda.stream(self._stream):
            index = torch.tensor(ids).to(self._device)
            parts = [pool.index_select(0, index).flatten(1) for pool in pools]
            if isinstance(records, Tensor):
                torch.cat(parts, dim=1, out=records[rows[0] : rows[-1] + 1])
            else:
                for record, row in zip(torch.cat(parts, dim=1), rows, strict=True):
                    torch.from_numpy(records[row]).copy_(record, non_blocking=True)
            self._stream.synchronize()

    def scatter(self, pools: list[Tensor], ids: Numbers, records: Records | Tensor, rows: Numbers) -> None:
        with torch.cuda.stream(self._stream):
            index = torch.tensor(ids).to(self._device)
            if isinstance(records, Tensor):
                staged = records[rows[0] : rows[-1] + 1]
            else:
                staged = torch.empty((len(ids), records.shape[1]), dtype=torch.uint8, device=self._device)
                for record, row in zip(staged, rows, strict=True):
                    record.copy_(torch.from_numpy(records[row]), non_blocking=True)
            for pool, columns in _columns(pools):
                pool.index_copy_(0, index, staged[:, columns].unflatten(1, pool.shape[1:]))  # type: ignore[no-untyped-call]
            self._stream.synchronize()


def open_port(device: torch.device) -> Port:
    return CudaPort(device) if device.type == "cuda" else Port()


def row_bytes(pool: Tensor) -> int:
    return math.prod(pool.shape[1:])


def _columns(pools: list[Tensor]) -> Iterator[tuple[Tensor, slice]]:
    offset = 0
    for pool in pools:
        yield pool, slice(offset, offset := offset + row_bytes(pool))
