"""Keeps `--tokenizer-worker-num` workers behind the port."""

import asyncio
import itertools
import logging
import socket
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing

from ledgerserve.protocol.errors import UnavailableError
from ledgerserve.runtime.stack import ServedModel
from ledgerserve.runtime.tokenizer_workers.messages import LoadedModel, Start
from ledgerserve.runtime.tokenizer_workers.process import WorkerProcess
from ledgerserve.runtime.tokenizer_workers.quotas import QuotaTable
from ledgerserve.runtime.tokenizer_workers.relay import StatusPublisher
from ledgerserve.transport.http.acceptor import Acceptor
from ledgerserve.transport.http.server import LINGER_S

logger = logging.getLogger(__name__)

START_ATTEMPTS, RETRY_S = 3, 10.0  # A replacement is tried so often at once, and then at this interval.
TICK_S = 0.5
_STOP_WITHIN_S = 5 * LINGER_S


@asynccontextmanager
async def running_workers(models: Sequence[ServedModel], listener: socket.socket) -> AsyncIterator["WorkerPool"]:
    """Raises UnavailableError if one cannot start."""
    with tempfile.TemporaryFile() as quota_file, closing(Acceptor(listener)) as acceptor:
        pool = WorkerPool(models, acceptor, quota_file.fileno())
        try:
            await pool.start()
            yield pool
        finally:
            await pool.stop()


class WorkerPool:
    def __init__(self, models: Sequence[ServedModel], acceptor: Acceptor, quota_file: int) -> None:
        self._models, self._config, self._acceptor = models, models[0].frontend.config, acceptor
        self._publisher, self._serials = StatusPublisher([model.controller for model in models]), itertools.count()
        self._quota_file, self._quotas = quota_file, QuotaTable(quota_file, self._config.tokenizer_worker_num)
        self._workers: dict[int, WorkerProcess] = {}  # By number, and those that are starting too.
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        numbers, models = range(self._config.tokenizer_worker_num), self._loaded_models()
        failures = await asyncio.gather(*(self._start_worker(number, models) for number in numbers))
        if failure := next(filter(None, failures), None):
            raise UnavailableError(failure)
        self._tasks = [asyncio.create_task(job) for job in (self._watch(), *map(self._keep, numbers))]

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._acceptor.close()
        try:
            await asyncio.gather(*(worker.stop(_STOP_WITHIN_S) for worker in self._serving()))
        finally:
            for worker in self._workers.values():
                worker.close()

    def open_replies(self) -> Callable[[], int]:
        """As `HttpServer.open_replies`, over all workers."""
        for worker in self._serving():
            worker.count_replies()
        return lambda: sum(worker.open_replies for worker in self._serving())

    def _serving(self) -> list[WorkerProcess]:
        return [worker for worker in self._workers.values() if worker.is_serving]

    def _loaded_models(self) -> list[LoadedModel]:
        """Not kept, since a tokenizer's export takes megabytes."""
        frontends = [model.frontend for model in self._models]
        return [LoadedModel(one.config, one.spec, one.sampling_defaults, one.tokenizer.export()) for one in frontends]

    async def _start_worker(self, number: int, models: list[LoadedModel]) -> str | None:
        """Gives why it could not start, if so."""
        try:
            worker = self._workers[number] = WorkerProcess(self._publisher, self._quota_file, number)
        except OSError as error:
            return f"Tokenizer worker {number} cannot be started: {error}."
        await worker.start(Start(number, next(self._serials), models), self._config.load_timeout)
        if worker.ended.done():
            return self._forget(number)
        self._acceptor.add(worker.taker)
        return None

    def _forget(self, number: int) -> str:
        worker = self._workers.pop(number)
        self._acceptor.remove(worker.taker)
        worker.close()
        self._quotas.clear(number)
        return worker.ended.result()

    async def _keep(self, number: int) -> None:
        while True:
            await asyncio.wait([self._workers[number].ended])
            logger.error("%s Its requests are aborted, and it is being replaced.", self._forget(number))
            for attempt in itertools.count(1):
                if (failure := await self._start_worker(number, self._loaded_models())) is None:
                    logger.info("Tokenizer worker %d serves again.", number)
                    break
                logger.error("%s", failure)
                if attempt >= START_ATTEMPTS and not self._serving():
                    self._models[0].controller.client.fail(f"No tokenizer worker is left. {failure}")
                    return
                await asyncio.sleep(RETRY_S * (attempt >= START_ATTEMPTS))

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            self._publisher.publish()
            for worker in self._serving():
                worker.tick(TICK_S, self._config.watchdog_timeout)
