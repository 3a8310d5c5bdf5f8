"""Runs an asynchronous context on a thread and event loop of its own, for callers that have none or another."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

import uvloop

from ledgerserve.protocol.errors import UnavailableError

T = TypeVar("T")
R = TypeVar("R")


class Background(Generic[T]):
    """`value` is what the context gave. If entering it fails, the constructor raises that error."""

    def __init__(self, context: Callable[[], AbstractAsyncContextManager[T]]) -> None:
        self._loop = uvloop.new_event_loop()
        self._entered: Future[T] = Future()
        self._task = self._loop.create_task(self._hold(context))
        self._task.add_done_callback(self._pass_on_failure)
        self._closing = threading.Lock()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="ledgerserve", daemon=True)
        self._thread.start()
        try:
            self.value = self._entered.result()
        except BaseException:
            self.close()
            raise

    def submit(self, job: Coroutine[Any, Any, R]) -> Future[R]:
        """Cancelling the future cancels the job."""
        with self._closing:
            if not self._closed:
                return asyncio.run_coroutine_threadsafe(job, self._loop)
        job.close()
        raise UnavailableError("The engine has been shut down. Make a new one.")

    def call(self, job: Coroutine[Any, Any, R]) -> R:
        future = self.submit(job)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, no one is left to take the result.

    def call_soon(self, action: Callable[[], None]) -> None:
        """For clean-ups: it takes no lock, so a finalizer may call it, and does nothing once closed."""
        if not self._closed:
            self._loop.call_soon_threadsafe(action)

    def close(self) -> None:
        with self._closing:
            was_open, self._closed = not self._closed, True
        if was_open:
            self._loop.call_soon_threadsafe(self._task.cancel)
            self._thread.join()
            self._loop.close()

    async def _hold(self, context: Callable[[], AbstractAsyncContextManager[T]]) -> None:
        async with context() as value:
            self._entered.set_result(value)
            await asyncio.Event().wait()

    def _pass_on_failure(self, task: asyncio.Task[None]) -> None:
        if not self._entered.done() and not task.cancelled():
            self._entered.set_exception(task.exception())

    def _run(self) -> None:
        self._loop.run_until_complete(asyncio.wait([self._task]))
        # Leaving the context has failed whatever the jobs were waiting for. Their callers must hear of it.
        while jobs := asyncio.all_tasks(self._loop):
            self._loop.run_until_complete(asyncio.wait(jobs))
