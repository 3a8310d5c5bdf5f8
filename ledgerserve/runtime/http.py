"""Puts running models behind a port."""

import asyncio
import contextlib
import dataclasses
import errno
import gc
import socket
import sys
from collections.abc import AsyncIterator, Iterator

import uvicorn
from starlette.types import ASGIApp

from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.runtime.http_protocol import HttpProtocol
from ledgerserve.runtime.stack import ServedModel, running_models
from ledgerserve.server.app import create_app

LINGER_S = 2.0  # After a failure, so that health checks see the 503; and for last replies to leave.
KEEP_ALIVE_S = 75  # Longer than routers keep idle connections, or they would reuse one that is closing.
UNREAD_TIMEOUT_S = 300


@contextlib.asynccontextmanager
async def listening(*configs: Config) -> AsyncIterator[tuple[list[ServedModel], str]]:
    """A running server, and its URL."""
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(bind(configs[0].host, configs[0].port))
        bound = [dataclasses.replace(config, port=listener.getsockname()[1]) for config in configs]
        models = await stack.enter_async_context(running_models(bound))
        app = create_app([(frontend, controller.client.metrics) for frontend, controller in models])
        await stack.enter_async_context(serving(app, listener, bound[0]))
        for _, controller in models:
            stack.callback(controller.client.close)  # First, so that open requests get an error, not a cut connection.
        yield models, url_of(bound[0])


@contextlib.asynccontextmanager
async def serving(app: ASGIApp, listener: socket.socket, config: Config) -> AsyncIterator[None]:
    _listen(listener, config)
    server = _Server(
        uvicorn.Config(
            app,
            http=HttpProtocol,
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=round(LINGER_S),
        )
    )
    task = asyncio.create_task(server.serve([listener]))
    gc.freeze()  # Keeps full collections, which stall every stream, short.
    try:
        yield
    finally:
        server.should_exit = True
        await task


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Ours drain with the port still open, so that health checks and new requests get a 503."""
        yield


def bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a busy port costs no wait. Connections are refused until `_listen`."""
    try:
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if sys.platform == "linux":
            # Connections inherit this. Without it, a client that never reads again would keep its socket for ever.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_TIMEOUT_S * 1000)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(host, port, error) from error
    return listener


def _listen(listener: socket.socket, config: Config) -> None:
    try:
        listener.listen()  # Fails if another server, bound beside us, was ready first.
    except OSError as error:
        raise _cannot_listen(config.host, config.port, error) from error


def _cannot_listen(host: str, port: int, error: Exception) -> ConfigError:
    if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
        return ConfigError(f"Port {port} on {host} is already in use. Stop what uses it, or pick another with --port.")
    return ConfigError(f"Cannot listen on {host}, port {port}: {error}. Check --host and --port.")


def url_of(config: Config) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
    return f"http://[{host}]:{config.port}" if ":" in host else f"http://{host}:{config.port}"
