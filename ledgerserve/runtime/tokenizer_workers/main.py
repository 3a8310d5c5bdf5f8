"""A tokenizer worker's process: a whole front end, which serves the connections that the main process hands it."""

import asyncio
import gc
import logging
import os
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import NoReturn

import uvloop

from ledgerserve.frontend.frontend import Frontend, introduce
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.observability.logs import configure_logging
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.runtime.children import leave_signals_to_parent
from ledgerserve.runtime.http import http_server
from ledgerserve.runtime.tokenizer_workers import messages
from ledgerserve.runtime.tokenizer_workers.quotas import QuotaTable, WorkerQuotas
from ledgerserve.runtime.tokenizer_workers.remote import MainProcess, RemoteController
from ledgerserve.server.app import create_app, quotas_of
from ledgerserve.transport.link import Link

_POLL_S, _QUOTA_POLL_S = 0.05, 0.5


class _Worker:
    def __init__(self, link_end: socket.socket) -> None:
        self._link = Link[messages.ToWorker, messages.ToMain](link_end, messages.ToWorker)
        self._link.listen(self._hear, on_end=lambda: os._exit(1))
        self._main = MainProcess(self._link.send)
        self._orders: asyncio.Queue[messages.ToWorker] = asyncio.Queue()

    async def run(self, channel: socket.socket, quota_file: int) -> None:
        start = await self._orders.get()
        assert isinstance(start, messages.Start)
        configs = [model.config for model in start.models]
        configure_logging(configs[0])
        with ExitStack() as stack:
            frontends = [stack.enter_context(closing(self._frontend(start, at))) for at in range(len(configs))]
            introduce(frontends)
            start.models.clear()
            shared = WorkerQuotas(QuotaTable(quota_file, configs[0].tokenizer_worker_num), start.number)
            quotas = quotas_of(frontends, shared.make)
            server = http_server(create_app(frontends, quotas), configs)
            async with server.serving_passed(channel):
                stack.callback(_repeat(lambda: shared.drop_stalled_holders(quotas), _QUOTA_POLL_S).cancel)
                gc.freeze()  # Keeps full collections, which stall every stream, short.
                self._link.send(messages.Serving())
                while isinstance(await self._orders.get(), messages.CountReplies):
                    stack.callback(_repeat(partial(self._tell_count, server.open_replies()), _POLL_S).cancel)

    def _frontend(self, start: messages.Start, at: int) -> Frontend:
        model, controller = start.models[at], RemoteController(self._main, at, start.serial)
        tokenizer = Tokenizer(model.config, model.tokenizer)
        return Frontend(model.config, model.spec, model.sampling_defaults, tokenizer, controller)

    def _tell_count(self, count: Callable[[], int]) -> None:
        self._link.send(messages.OpenReplies(count()))

    def _hear(self, message: messages.ToWorker) -> None:
        if isinstance(message, messages.Deliveries | messages.Return | messages.Statuses):
            self._main.hear(message)
        else:
            self._orders.put_nowait(message)


def _repeat(action: Callable[[], None], interval_s: float) -> "asyncio.Task[NoReturn]":
    async def repeat() -> NoReturn:
        while True:
            action()
            await asyncio.sleep(interval_s)

    return asyncio.create_task(repeat())


async def main(link_end: int, channel: int, quota_file: int, _number: int) -> NoReturn:
    """The number is for `ps`. It exits within the event loop: once the link closes, the main process kills it."""
    try:
        await _Worker(socket.socket(fileno=link_end)).run(socket.socket(fileno=channel), quota_file)
    except ConfigError as error:  # Such as a certificate that has changed since the start.
        logging.getLogger("ledgerserve").error("%s", error)
        os._exit(1)
    except Exception:  # noqa: BLE001
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    leave_signals_to_parent()
    uvloop.run(main(*map(int, sys.argv[1:])))
