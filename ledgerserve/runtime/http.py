"""Puts running models behind a port."""

import contextlib
import dataclasses
import errno
import gc
import importlib
import socket
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from starlette.types import ASGIApp

from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.runtime.stack import ServedModel, running_models
from ledgerserve.runtime.tokenizer_workers.pool import WorkerPool, running_workers
from ledgerserve.server.access import refusal_of_connection
from ledgerserve.server.keep_alive import error_event
from ledgerserve.transport.http.connection import ErrorFormat
from ledgerserve.transport.http.server import HttpServer
from ledgerserve.transport.http.tls import Certificates
from ledgerserve.transport.strangers import within_file_limit

SPARE_CONNECTIONS = 8192  # Besides one for each request that may be queued or running.


class Listening(NamedTuple):
    models: list[ServedModel]
    server: HttpServer | WorkerPool
    url: str


@contextlib.asynccontextmanager
async def listening(*configs: Config) -> AsyncIterator[Listening]:
    async with contextlib.AsyncExitStack() as stack:
        certificates_of(configs[0])  # A wrong file should not wait for the model to load.
        listener = stack.enter_context(bind(configs[0].host, configs[0].port))
        bound = [dataclasses.replace(config, port=listener.getsockname()[1]) for config in configs]
        if bound[0].tokenizer_worker_num > 1:
            models = await stack.enter_async_context(running_models(bound))
            _listen(listener, bound[0])
            server: HttpServer | WorkerPool = await stack.enter_async_context(running_workers(models, listener))
        else:
            models = await stack.enter_async_context(running_models(bound, meanwhile=_import_app))
            from ledgerserve.server.app import create_app, quotas_of

            frontends = [model.frontend for model in models]
            app = create_app(frontends, quotas_of(frontends))
            server = await stack.enter_async_context(serving(app, listener, *bound))
        for _, controller in models:
            stack.callback(controller.client.close)  # First, so that open requests get an error, not a cut connection.
        yield Listening(models, server, url_of(bound[0]))


def _import_app() -> None:
    """It takes longer than all other imports, so it waits until the ranks have begun theirs."""
    importlib.import_module("ledgerserve.server.app")


@contextlib.asynccontextmanager
async def serving(app: ASGIApp, listener: socket.socket, *configs: Config) -> AsyncIterator[HttpServer]:
    _listen(listener, configs[0])
    async with (server := http_server(app, configs)).serving(listener):
        gc.freeze()  # Keeps full collections, which stall every stream, short.
        yield server


def http_server(app: ASGIApp, configs: Sequence[Config]) -> HttpServer:
    requests = sum(c.max_queued_requests + c.max_running_requests * c.topology.dp_ranks for c in configs)
    most = within_file_limit(requests + SPARE_CONNECTIONS, 3 / 4)
    errors, root_path = ErrorFormat(refusal_of_connection, error_event), configs[0].fastapi_root_path
    return HttpServer(app, most, errors, certificates=certificates_of(configs[0]), root_path=root_path)


def certificates_of(config: Config) -> Certificates | None:
    return Certificates(config) if config.ssl_certfile else None


def bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a busy port costs no wait. Connections are refused until `_listen`."""
    try:
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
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
    scheme, host = "https" if config.ssl_certfile else "http", f"[{host}]" if ":" in host else host
    return f"{scheme}://{host}:{config.port}"
