"""Starts everything below HTTP: the ranks' processes, the tokenizer and the front end."""

import asyncio
import logging
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path
from typing import Any

from ledgerserve.config.settings import Config
from ledgerserve.config.topology import Topology
from ledgerserve.controller.client import SchedulerClient
from ledgerserve.controller.dispatch import Dispatcher
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.runtime.launch import complete_model, describe_model
from ledgerserve.runtime.model_files import fetch_description, fetch_weights
from ledgerserve.runtime.progress import loading_bar
from ledgerserve.runtime.supervisor import RankSupervisor
from ledgerserve.server.sole_keeper import sleep_when_idle
from ledgerserve.transport.event_publisher import check_endpoints

logger = logging.getLogger(__name__)


@asynccontextmanager
async def running_stack(config: Config, *, bounded: bool = True, tenant: bool = False) -> AsyncIterator[Frontend]:
    """Raises ConfigError for what the user can mend, and UnavailableError if a rank dies while loading.

    A `tenant` is put to sleep and woken from outside.
    """
    dp_ranks = Topology.of(config).dp_ranks
    if config.node_rank:
        raise ConfigError(f"Only node 0 takes requests. Run `ledgerserve serve` for --node-rank {config.node_rank}.")
    if config.kv_events:
        check_endpoints(config.kv_events, dp_ranks)
    async with AsyncExitStack() as stack:
        supervisor = stack.enter_context(RankSupervisor(config))
        if config.disaggregation_mode == "prefill":
            from ledgerserve.kv_transfer.disaggregation.bootstrap import (
                bootstrap_server,  # Its imports would slow every other start.
            )

            config = await stack.enter_async_context(bootstrap_server(config))
        launch = await describe_model(config)
        tokenizer = asyncio.ensure_future(asyncio.to_thread(Tokenizer, config, Path(launch.tokenizer_folder)))
        try:
            launch = await complete_model(launch)
            with loading_bar(config.model_path) as progress:
                ready = await supervisor.load(launch, progress)
        finally:
            await asyncio.gather(tokenizer, return_exceptions=True)
        for warning in dict.fromkeys(warning for rank in ready for warning in rank.worker.warnings):
            logger.warning("%s", warning)
        dispatcher = Dispatcher(config, dp_ranks) if dp_ranks > 1 else None
        client = stack.enter_context(closing(SchedulerClient(config, supervisor, ready, dispatcher)))
        folder = Path(launch.model_folder)
        frontend = Frontend(config, launch.spec, folder, tokenizer.result(), client, _fetch, bounded=bounded)
        await frontend.memory.start()
        if config.sleep_after_idle and not tenant:
            keep_running(stack, client, sleep_when_idle(frontend, config.sleep_after_idle))
        yield frontend


def keep_running(stack: AsyncExitStack, client: SchedulerClient, loop: Coroutine[Any, Any, None]) -> None:
    """For what requests depend on to be woken. If a bug ends it, the server fails instead of hanging."""

    def end(task: "asyncio.Task[None]") -> None:
        if not task.cancelled() and (error := task.exception()):
            logger.error("Memory can no longer be moved.", exc_info=error)
            client.fail("The server's memory management has failed. The log has the cause.")

    task = asyncio.create_task(loop)
    task.add_done_callback(end)
    stack.callback(task.cancel)


def _fetch(config: Config) -> Path:
    folder, _ = fetch_description(config)
    fetch_weights(config, config.model_path, folder)
    return folder
