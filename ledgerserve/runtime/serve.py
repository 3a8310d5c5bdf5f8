"""`ledgerserve serve`: the stack behind HTTP, from binding the port to the exit status."""

import asyncio
import contextlib
import dataclasses
import errno
import gc
import logging
import resource
import signal
import socket
import sys
from collections.abc import AsyncIterator, Coroutine, Iterator, Sequence
from typing import Any

import uvicorn
import uvloop
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from ledgerserve.config.settings import Config
from ledgerserve.controller.client import SchedulerClient
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.runtime.node import joined_node
from ledgerserve.runtime.stack import running_stack
from ledgerserve.runtime.tenancy import running_tenancy
from ledgerserve.runtime.terminal import configure_logging, joint_summary, log_status, summary
from ledgerserve.server.app import create_app, create_joint_app

logger = logging.getLogger(__name__)

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
LINGER_S = 2.0  # After a failure, so that health checks see the 503; and for last replies to leave.
KEEP_ALIVE_S = 75  # Longer than routers keep idle connections, or they would reuse one that is closing.
UNREAD_TIMEOUT_S = 300
MAX_OPEN_FILES = 65536


def serve(configs: Sequence[Config]) -> int:
    """Serves a model for each config until stopped. Gives the exit status."""
    config = configs[0]
    configure_logging(config.log_level)
    # Until there is something to drain, Ctrl-C ends the process at once, even inside a download.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _allow_many_connections()
    return uvloop.run(_serve_node(config) if config.node_rank else _serve(configs))


async def _serve(configs: Sequence[Config]) -> int:
    async with listening(*configs) as (frontends, url):
        clients, signals, drain_s = [one.client for one in frontends], _catch_signals(), configs[0].drain_timeout
        several = len(frontends) > 1
        print(joint_summary(frontends, url) if several else summary(frontends[0], url), flush=True)
        statuses = (log_status(one.client, f"{one.config.model_name} | " * several) for one in frontends)
        await _until_first(signals.get(), *(client.failed.wait() for client in clients), *statuses)
        if not any(client.failure for client in clients):
            for client in clients:
                client.stop_accepting()
            logger.info("Stopping. Open requests get %g s; a second signal ends them now.", drain_s)
            await _until_first(_drained(clients), signals.get(), asyncio.sleep(drain_s))
        if not any(client.failure for client in clients):
            return 0
        await asyncio.sleep(LINGER_S)
        return 1


async def _serve_node(config: Config) -> int:
    """It lives as long as node 0 does, and answers only health checks."""
    health = Starlette(routes=[Route("/health", Response())])
    with _bind(config.host, config.port) as listener:
        config = dataclasses.replace(config, port=listener.getsockname()[1])
        async with joined_node(config) as ended, _serving(health, listener, config):
            signals = _catch_signals()
            print(
                f"\nledgerserve is node {config.node_rank} of {config.nnodes}\n  URL       {_url(config)}", flush=True
            )
            await _until_first(signals.get(), asyncio.wait([ended]))
            if not ended.done():
                # A service manager stops all nodes at once, and node 0 needs this one to finish its requests.
                logger.info("Stopping with node 0, or in %g s; a second signal stops now.", config.drain_timeout)
                await _until_first(signals.get(), asyncio.wait([ended], timeout=config.drain_timeout + LINGER_S))
            if ended.done():
                ended.result()
            return 0


def _catch_signals() -> "asyncio.Queue[int]":
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    return signals


@contextlib.asynccontextmanager
async def listening(*configs: Config) -> AsyncIterator[tuple[Sequence[Frontend], str]]:
    """A running server, and its URL."""
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(_bind(configs[0].host, configs[0].port))
        config, *others = (dataclasses.replace(config, port=listener.getsockname()[1]) for config in configs)
        if others:
            tenancy = await stack.enter_async_context(running_tenancy([config, *others]))
            frontends, app = tenancy.frontends, create_joint_app(tenancy.frontends, tenancy)
        else:
            frontends = [await stack.enter_async_context(running_stack(config))]
            app = create_app(frontends[0])
        await stack.enter_async_context(_serving(app, listener, config))
        for frontend in frontends:
            stack.callback(frontend.client.close)  # First, so that open requests get an error, not a cut connection.
        yield frontends, _url(config)


@contextlib.asynccontextmanager
async def _serving(app: ASGIApp, listener: socket.socket, config: Config) -> AsyncIterator[None]:
    _listen(listener, config)
    server = _Server(
        uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=round(LINGER_S),
        )
    )
    serving = asyncio.create_task(server.serve([listener]))
    gc.freeze()  # Keeps full collections, which stall every stream, short.
    try:
        yield
    finally:
        server.should_exit = True
        await serving


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Ours drain with the port still open, so that health checks and new requests get a 503."""
        yield


def _bind(host: str, port: int) -> socket.socket:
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


def _url(config: Config) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
    return f"http://[{host}]:{config.port}" if ":" in host else f"http://{host}:{config.port}"


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 files is below the queue's bound."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, MAX_OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        except (OSError, ValueError):
            logger.warning("Only about %d connections can be open. Raise the limit with `ulimit -n`.", soft)


async def _drained(clients: list[SchedulerClient]) -> None:
    while any(client.open_sequences for client in clients):
        await asyncio.sleep(0.05)


async def _until_first(*waits: Coroutine[Any, Any, object]) -> None:
    done, rest = await asyncio.wait([asyncio.create_task(wait) for wait in waits], return_when=asyncio.FIRST_COMPLETED)
    for task in rest:
        task.cancel()
    for task in done:
        task.result()
