"""One rank's copies. Each is a task on an event loop of their own, and reaches the pools only through one thread."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context, ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor

from ledgerserve.kv_transfer.records import BootstrapError, CopyError, Records, Staging, slices
from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.copies.ports import Numbers, Port, open_port, row_bytes
from ledgerserve.protocol.copies import Copy, CopyDone, CopyKind
from ledgerserve.protocol.groups import WINDOW, Moves

logger = logging.getLogger(__name__)

T = TypeVar("T")
Handler = Callable[[Copy], Coroutine[Any, Any, CopyDone]]
Move = Callable[[list[Tensor], Numbers, Records, Numbers], None]

_COPY_ID: ContextVar[int | None] = ContextVar("copy_id", default=None)  # Of the task that asks.


class DevicePool:
    """Pages or states, as records. Pools may be resized between any two slices of a copy, under `lock`."""

    def __init__(
        self, tensors: Callable[[], list[Tensor]], port: Port, mover: ThreadPoolExecutor, lock: threading.Lock
    ) -> None:
        self._tensors, self._port, self._mover, self._lock = tensors, port, mover, lock
        self.moved: dict[int | None, dict[int, int]] = {}  # By copy: where the ids that it began with are now.
        self.width = sum(map(row_bytes, tensors()))
        self.at_once = max(port.slice_bytes // max(self.width, 1), 1)

    def buffer(self, count: int) -> Records:
        return self._port.buffer(count, self.width)

    def reserve(self, count: int) -> Records:
        return self._port.reserve(count, self.width)

    def staging(self, size: int, *, on_device: bool) -> Staging | None:
        return self._port.staging(size, on_device=on_device)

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
            copy_id, loop = _COPY_ID.get(), asyncio.get_running_loop()
            for part in slices(len(ids), self.at_once):
                await loop.run_in_executor(self._mover, self._move_slice, move, copy_id, ids[part], records, rows[part])

    def _move_slice(self, move: Move, copy_id: int | None, ids: Numbers, records: Records, rows: Numbers) -> None:
        with self._lock:
            moved = self.moved.get(copy_id)
            move(self._tensors(), [moved[id] for id in ids] if moved else ids, records, rows)

    def follow(self, copy_id: int, ids: Iterable[int], moves: dict[int, int]) -> None:
        before = self.moved.get(copy_id) or {id: id for id in ids}
        self.moved[copy_id] = {first: moves.get(now, now) for first, now in before.items()}


class PoolCopier:
    """`report` is called once for each copy, on another thread. From then on the copy cannot touch the pools."""

    def __init__(
        self, backend: Backend[Any, Any], beside_kv: Callable[[], list[Tensor]], report: Callable[[CopyDone], None]
    ) -> None:
        self.handlers: dict[CopyKind, Handler] = {}
        self._backend, self._report = backend, report
        tensors: list[Callable[[], list[Tensor]]] = [
            lambda: backend.kv_pools() + beside_kv(),
            lambda: backend.kv_pools(WINDOW),
            backend.state_pools,
        ]
        port = open_port(next((pool.device for pools in tensors for pool in pools()), torch.device("cpu")))
        self._mover = ThreadPoolExecutor(1, thread_name_prefix="copy-mover", initializer=port.adopt_thread)
        self._lock = threading.Lock()
        self.pools = [DevicePool(pools, port, self._mover, self._lock) for pools in tensors]  # By group.
        self._copies: dict[int, Copy] = {}  # From `start` until they are reported.
        self._tasks: dict[int, asyncio.Task[CopyDone]] = {}
        self.loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self.loop.run_forever, name="copies", daemon=True)
        self._thread.start()

    def start(self, copy: Copy) -> None:
        self._copies[copy.id] = copy
        self._mover.submit(self._backend.mark().wait)
        self.loop.call_soon_threadsafe(self._begin, copy, time.perf_counter())

    def cancel(self, id: int) -> None:
        self.loop.call_soon_threadsafe(lambda: id in self._tasks and self._tasks[id].cancel())

    @contextmanager
    def resizing(self, moves: Moves) -> Iterator[None]:
        """Keeps copies out of the pools meanwhile. They go on wherever these moves put their pages and states."""
        with self._lock:
            for copy in self._copies.values():
                for group, ids in copy.ids().items():
                    self.pools[group].follow(copy.id, ids, moves.get(group, {}))
            try:
                yield
            finally:
                self._backend.mark().wait()  # A device moves them on another stream than that of the copies.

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
        (context := Context()).run(_COPY_ID.set, copy.id)
        self._tasks[copy.id] = task = self.loop.create_task(self.handlers[copy.kind](copy), context=context)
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
        self._mover.submit(self._let_go, done)

    def _let_go(self, done: CopyDone) -> None:
        with self._lock:
            del self._copies[done.id]
            for pool in self.pools:
                pool.moved.pop(done.id, None)
        self._report(done)


async def _cancel_others() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
