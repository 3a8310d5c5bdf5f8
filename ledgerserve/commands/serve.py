"""`ledgerserve serve`: from the start to the signals and the exit status."""

import asyncio
import dataclasses
import logging
import resource
import signal
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import uvloop

from ledgerserve.commands.terminal import log_status, summary
from ledgerserve.config.settings import Config
from ledgerserve.controller.client import SchedulerClient
from ledgerserve.observability.logs import configure_logging
from ledgerserve.runtime.http import bind, certificates_of, listening, serving, url_of
from ledgerserve.runtime.nodes.node import joined_node
from ledgerserve.runtime.stack import ServedModel
from ledgerserve.runtime.tokenizer_workers.pool import WorkerPool
from ledgerserve.server.node import node_app
from ledgerserve.transport.http.server import LINGER_S, HttpServer

logger = logging.getLogger(__name__)

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
MAX_OPEN_FILES = 65536


def serve(configs: Sequence[Config]) -> int:
    """Serves a model for each config until stopped. Gives the exit status."""
    config = configs[0]
    configure_logging(config)
    # Until there is something to drain, Ctrl-C ends the process at once, even inside a download.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _allow_many_connections()
    return uvloop.run(_serve_node(config) if config.node_rank else _serve(configs))


async def _serve(configs: Sequence[Config]) -> int:
    async with listening(*configs) as (models, server, url):
        clients, drain_s = [model.controller.client for model in models], configs[0].drain_timeout
        signals = _catch_signals()
        print(summary(models, url), flush=True)
        prefixes = [f"{config.model_name} | " if len(configs) > 1 else "" for config in configs]
        statuses = map(log_status, clients, prefixes)
        await _until_first(signals.get(), *(client.failed.wait() for client in clients), *statuses)
        if configs[0].drain_delay and not any(client.failure for client in clients):
            await _warn_balancers(models, signals, configs[0].drain_delay)
        if not any(client.failure for client in clients):
            await _drain(clients, server, signals, drain_s)
        if not any(client.failure for client in clients):
            return 0
        await asyncio.sleep(LINGER_S)
        return 1


async def _serve_node(config: Config) -> int:
    """It lives as long as node 0 does, and answers only probes and /metrics."""
    certificates_of(config)  # A wrong file should not wait for the other nodes.
    stopping, patience_s = asyncio.Event(), config.drain_delay + config.drain_timeout
    with bind(config.host, config.port) as listener:
        config = dataclasses.replace(config, port=listener.getsockname()[1])
        async with joined_node(config) as ended, serving(node_app(config, stopping.is_set), listener, config):
            signals = _catch_signals()
            print(
                f"\nledgerserve is node {config.node_rank} of {config.topology.nodes}\n  URL       {url_of(config)}",
                flush=True,
            )
            await _until_first(signals.get(), asyncio.wait([ended]))
            if not ended.done():
                # A service manager stops all nodes at once, and node 0 needs this one to finish its requests.
                logger.info("Stopping with node 0, or in %g s; a second signal stops now.", patience_s)
                stopping.set()
                await _until_first(signals.get(), asyncio.wait([ended], timeout=patience_s + LINGER_S))
            if ended.done():
                ended.result()
            return 0


def _catch_signals() -> "asyncio.Queue[int]":
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    return signals


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 files is below the queue's bound."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, MAX_OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        except (OSError, ValueError):
            logger.warning("Only about %d connections can be open. Raise the limit with `ulimit -n`.", soft)


async def _warn_balancers(models: list[ServedModel], signals: "asyncio.Queue[int]", delay_s: float) -> None:
    """They go on sending requests until they have seen /ready fail. A second signal ends only this wait."""
    for model in models:
        model.controller.is_leaving = True
    logger.info("Stopping in %g s (--drain-delay). Until then /ready fails, and requests are served.", delay_s)
    failures = (model.controller.client.failed.wait() for model in models)
    await _until_first(signals.get(), asyncio.sleep(delay_s), *failures)


async def _drain(
    clients: list[SchedulerClient], server: HttpServer | WorkerPool, signals: "asyncio.Queue[int]", timeout_s: float
) -> None:
    """The port stays open, so that health checks and new requests get a 503."""
    for client in clients:
        client.stop_accepting()
    logger.info("Stopping. Open requests get %g s; a second signal ends them now.", timeout_s)
    open_replies = server.open_replies()
    await _until_first(_drained(clients, open_replies), signals.get(), asyncio.sleep(timeout_s))
    if count := open_replies():
        logger.warning("Cutting off %d unfinished or unread replies. --drain-timeout is %g s.", count, timeout_s)


async def _drained(clients: list[SchedulerClient], open_replies: Callable[[], int]) -> None:
    while not any(client.failure for client in clients):
        if not open_replies() and not any(client.open_sequences for client in clients):
            return
        await asyncio.sleep(0.05)


async def _until_first(*waits: Coroutine[Any, Any, object]) -> None:
    done, rest = await asyncio.wait([asyncio.create_task(wait) for wait in waits], return_when=asyncio.FIRST_COMPLETED)
    for task in rest:
        task.cancel()
    for task in done:
        task.result()
