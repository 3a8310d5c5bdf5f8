"""Serves an ASGI app on a listening socket, until its last replies have left."""

import asyncio
import socket
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from email.utils import formatdate
from typing import cast

import uvicorn
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp
from uvicorn.server import ServerState

from ledgerserve.protocol.errors import LedgerserveError, RequestError, UnavailableError
from ledgerserve.transport.http.acceptor import taking
from ledgerserve.transport.http.capacity import Capacity
from ledgerserve.transport.http.connection import ErrorFormat, HttpConnection
from ledgerserve.transport.http.tls import Certificates, TlsConnection

LINGER_S = 2.0  # After a failure, so that health checks see the 503; and for last replies to leave.
UNREAD_TIMEOUT_S = 300
TICK_S = 1.0
_OWN_ERRORS_S = 0.25  # For routes whose work has just been ended to say so themselves.
_POLL_S = 0.02
_STOPPED = "The server is shutting down, and could not finish this reply. Send the request to another one."


def plain_error(path: str, error: LedgerserveError) -> Response:
    return PlainTextResponse(str(error), error.status if isinstance(error, RequestError) else 503)


PLAIN_ERRORS = ErrorFormat(plain_error, lambda path, error: b"")


class HttpServer:
    """In place of uvicorn's, which closes its port to drain, and does not wait for what it has written to be read."""

    def __init__(
        self,
        app: ASGIApp,
        most_connections: int,
        errors: ErrorFormat = PLAIN_ERRORS,
        *,
        certificates: Certificates | None = None,
        root_path: str = "",
    ) -> None:
        self._config = uvicorn.Config(
            app, ws="none", log_config=None, access_log=False, proxy_headers=False, root_path=root_path
        )
        self._certificates = certificates
        self._config.load()
        self._state, self._capacity, self._errors = ServerState(), Capacity(most_connections), errors
        self._connections = cast(set[HttpConnection], self._state.connections)

    @asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[None]:
        _set_options(listener)
        port = await asyncio.get_running_loop().create_server(self._connect, sock=listener, backlog=socket.SOMAXCONN)
        async with self._running():
            with closing(port):
                yield

    @asynccontextmanager
    async def serving_passed(self, channel: socket.socket) -> AsyncIterator[None]:
        """Serves the connections that another process's `Acceptor` passes on."""

        def serve(connection: socket.socket) -> None:
            self._state.tasks.add(task := asyncio.create_task(self._take_over(connection)))
            task.add_done_callback(self._state.tasks.discard)

        async with self._running():
            with taking(channel, serve):
                yield

    def open_replies(self) -> Callable[[], int]:
        """Gives a count of the replies that are open now, which falls as their clients receive the last byte."""
        replying = list(self._connections)

        def count() -> int:
            replying[:] = [connection for connection in replying if connection.is_replying]
            return len(replying)

        return count

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        ticking = asyncio.create_task(self._tick())
        try:
            yield
        finally:
            ticking.cancel()
            await self._stop()

    async def _take_over(self, connection: socket.socket) -> None:
        try:
            _set_options(connection)
            await asyncio.get_running_loop().connect_accepted_socket(self._connect, connection)
        except OSError:  # Its client has left already.
            connection.close()

    def _connect(self) -> HttpConnection:
        common = self._config, self._state, self._capacity, self._errors
        return TlsConnection(*common, self._certificates.context) if self._certificates else HttpConnection(*common)

    async def _tick(self) -> None:
        while True:
            self._state.default_headers = [(b"date", formatdate(usegmt=True).encode()), *self._config.encoded_headers]
            now_s = time.monotonic()
            for connection in list(self._connections):
                connection.check_deadline(now_s)
            if self._certificates:
                self._certificates.refresh()
            await asyncio.sleep(TICK_S)

    async def _stop(self) -> None:
        await _until_none(self.open_replies(), _OWN_ERRORS_S)
        for connection in list(self._connections):
            connection.cut(UnavailableError(_STOPPED))
        await _until_none(self.open_replies(), LINGER_S)
        for connection in list(self._connections):
            connection.abort()
        await _until_none(lambda: len(self._connections) + len(self._state.tasks), LINGER_S)


def _set_options(port: socket.socket) -> None:
    """A listener's connections inherit them."""
    port.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if sys.platform == "linux":  # Without this, a client that never reads again would keep its socket for ever.
        port.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(UNREAD_TIMEOUT_S * 1000))


async def _until_none(count: Callable[[], int], timeout_s: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while count():
                await asyncio.sleep(_POLL_S)
