"""One rank's copies. Each is a task on an event loop of their own, and reaches the pools only through one thread."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from torch import Tensor

from ledgerserve.kv_transfer.records import BootstrapError, CopyError, Records, slices
from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.copies.ports import Numbers, Port, open_port, row_bytes
from ledgerserve.protocol.copies import Copy, CopyDone, CopyKind

logger = logging.getLogger(__name__)

T = TypeVar("T")
Handler = Callable[[Copy], Coroutine[Any, Any, CopyDone]]
Move = Callable[[list[Tensor], Numbers, Records, Numbers], None]


class DevicePool:
    """Pages or states, as records. `tensors` is asked each time, because pools may be resized between copies."""

    def __init__(self, tensors: Callable[[], list[Tensor]], port: Port, mover: ThreadPoolExecutor) -> None:
        self._tensors, self._port, self._mover = tensors, port, mover
        self.width = sum(map(row_bytes, tensors()))
        self.at_once = max(port.slice_bytes // max(self.width, 1), 1)

    def buffer(self, count: int) -> Records:
        return self._port.buffer(count, self.width)

    def reserve(self, count: int) -> Records:
        return self._port.reserve(count, self.width)

    async def read(self, ids: Sequence[int]) -> Records:
        records = self.buffer(len(ids))
        await self.gather(ids, records, range(len(ids)))
        return records

    async def write(self, ids: Sequence[int], records: Records) -> None:
        await self.scatter(ids, records, range(len(ids)))

    async def gather(self, ids: Numbers, records: Records, rows: Numbers) -> None:
        await self._move(self._port.gather, ids, records, rows)

    async def scatter(self, ids: Numbers, records: Records, rows: Numbers) -> None:
        await self._move(self._port.scatter, ids, records, rows)

    async def _move(self, move: Move, ids: Numbers, records: Records, rows: Numbers) -> None:
        """In slices, so that a short copy need not wait for a long one."""
        if self.width and ids:
            tensors, loop = self._tensors(), asyncio.get_running_loop()
            for part in slices(len(ids), self.at_once):
                await loop.run_in_executor(self._mover, move, tensors, ids[part], records, rows[part])


class PoolCopier:
    """`report` is called once for each copy, on another thread. From then on the copy cannot touch the pools."""

    def __init__(
        self, backend: Backend[Any, Any], draft_kv: Callable[[], list[Tensor]], report: Callable[[CopyDone], None]
    ) -> None:
        self.handlers: dict[CopyKind, Handler] = {}
        self._backend, self._report = backend, report
        port = open_port([*backend.kv_pools(), *backend.state_pools()][0].device)
        self._mover = ThreadPoolExecutor(1, thread_name_prefix="copy-mover", initializer=port.adopt_thread)
        self.pages = DevicePool(lambda: backend.kv_pools() + draft_kv(), port, self._mover)
        self.states = DevicePool(backend.state_pools, port, self._mover)
        self._tasks: dict[int, asyncio.Task[CopyDone]] = {}
        self.loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self.loop.run_forever, name="copies", daemon=True)
        self._thread.start()

    def start(self, copy: Copy) -> None:
        self._mover.submit(self._backend.mark().wait)
        self.loop.call_soon_threadsafe(self._begin, copy, time.perf_counter())

    def cancel(self, id: int) -> None:
        self.loop.call_soon_threadsafe(lambda: id in self._tasks and self._tasks[id].cancel())

    def run(self, job: Coroutine[Any, Any, T]) -> T:
        """Runs a job on the copies' loop, and waits for it."""
        return asyncio.run_coroutine_threadsafe(job, self.loop).result()

    def close(self) -> None:
        self.run(_cancel_others())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self._mover.shutdown()
        self.loop.close()

    def _begin(self, copy: Copy, began_s: float) -> None:
        self._tasks[copy.id] = task = self.loop.create_task(self.handlers[copy.kind](copy))
        task.add_done_callback(lambda _: self._end(copy, began_s))

    def _end(self, copy: Copy, began_s: float) -> None:
        task, done = self._tasks.pop(copy.id), CopyDone(id=copy.id, kind=copy.kind)
        if task.cancelled():
            done.error = "The copy was cancelled."
        elif (error := task.exception()) is None:
            done = task.result()
        elif isinstance(error, CopyError):
            done.error, done.in_bootstrap = str(error), isinstance(error, BootstrapError)
        else:
            logger.error("A copy failed.", exc_info=error)
            done.error = f"A copy of KV failed with {type(error).__name__}. The server's log has the cause."
        done.seconds = done.seconds or time.perf_counter() - began_s
        # A cancelled task may have left a slice with the mover. Reported before that ends, its pages could be reused.
        self._mover.submit(self._report, done)


async def _cancel_others() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
