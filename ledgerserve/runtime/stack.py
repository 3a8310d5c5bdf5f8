"""Starts everything below HTTP: for each model its ranks, its controller and a front end."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.settings import Config
from ledgerserve.controller.client import SchedulerClient
from ledgerserve.controller.controller import ModelController
from ledgerserve.controller.corridor import Corridor
from ledgerserve.controller.lora.registry import AdapterRegistry
from ledgerserve.controller.memory_manager import MemoryManager
from ledgerserve.controller.model_memory import ModelMemory
from ledgerserve.controller.replicas.restarts import Restarter
from ledgerserve.controller.weights.updater import WeightUpdater
from ledgerserve.frontend.frontend import Frontend, introduce
from ledgerserve.frontend.prepare import read_sampling_defaults
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.maintenance import PARTS
from ledgerserve.runtime.adapters import open_registry
from ledgerserve.runtime.launch import Launch, complete_model, describe_model
from ledgerserve.runtime.model_files import fetch_description, fetch_stages, fetch_weights
from ledgerserve.runtime.progress import loading_bar
from ledgerserve.runtime.supervisor import RankSupervisor
from ledgerserve.transport.event_publisher import check_endpoints

logger = logging.getLogger(__name__)


class ServedModel(NamedTuple):
    frontend: Frontend
    controller: ModelController


@asynccontextmanager
async def running_models(
    configs: Sequence[Config], *, bounded: bool = True, meanwhile: Callable[[], None] = lambda: None
) -> AsyncIterator[list[ServedModel]]:
    """Raises ConfigError for what the user can mend, and UnavailableError if a rank dies while loading.

    `meanwhile` is called while each model's ranks import torch.
    """
    several, loaded = len(configs) > 1, list[tuple[Launch, Tokenizer, ModelMemory, AdapterRegistry]]()
    for config in configs if several else ():
        await describe_model(config)  # A mistake in the last name should not wait for the others to load.
    async with AsyncExitStack() as stack:
        for config in configs:
            try:
                loaded.append(await _load(config, stack, len(configs), len(loaded), meanwhile))
            except ConfigError as error:
                raise ConfigError(f"{config.model_path} cannot start. " * several + str(error)) from error
            if several:  # Each loads while the others sleep, so the budget holds from the start.
                await loaded[-1][2].release(PARTS, by_admin=False)
        manager, models = MemoryManager([memory for _, _, memory, _ in loaded]), []
        metrics = [memory.client.metrics for _, _, memory, _ in loaded]
        for launch, tokenizer, memory, adapters in loaded:
            weights = WeightUpdater(launch.spec, launch.model_folder, memory, _fetch)
            restarter = stack.enter_context(closing(Restarter(memory, weights)))
            controller = ModelController(memory, manager, weights, adapters, restarter, metrics)
            defaults = read_sampling_defaults(launch.config, Path(launch.model_folder))
            frontend = Frontend(launch.config, launch.spec, defaults, tokenizer, controller, bounded=bounded)
            stack.callback(frontend.close)
            models.append(ServedModel(frontend, controller))
        introduce([model.frontend for model in models])
        await manager.start()
        stack.callback(_keep_running(manager, models[0].controller.client).cancel)
        if manager.corridor:
            stack.callback(_keep_running(manager.corridor, models[0].controller.client).cancel)
        yield models


async def _load(
    config: Config, stack: AsyncExitStack, models: int, earlier_models: int, meanwhile: Callable[[], None]
) -> tuple[Launch, Tokenizer, ModelMemory, AdapterRegistry]:
    dp_ranks = config.topology.dp_ranks
    if config.node_rank:
        raise ConfigError(f"Only node 0 takes requests. Run `ledgerserve serve` for --node-rank {config.node_rank}.")
    if config.kv_events:
        check_endpoints(config.kv_events, dp_ranks)
    supervisor = stack.enter_context(RankSupervisor(config))
    meanwhile()
    if config.disaggregation_mode == "prefill":
        # Its imports would slow every other start.
        from ledgerserve.kv_transfer.disaggregation.bootstrap_server import Registry, bootstrap_server

        config = await stack.enter_async_context(bootstrap_server(config, registry := Registry()))
        supervisor.before_restart = registry.vacate
    launch = await describe_model(config)
    tokenizer = asyncio.ensure_future(asyncio.to_thread(Tokenizer, config, Path(launch.tokenizer_folder)))
    try:
        launch = await complete_model(launch)
        config, adapters = await open_registry(launch.config, launch.spec, launch.model_folder, stack)
        launch = replace(launch, config=config, models=models, earlier_models=earlier_models)
        with loading_bar(config.model_path) as progress:
            ready = await supervisor.load(launch, progress)
    finally:
        await asyncio.gather(tokenizer, return_exceptions=True)
    for warning in dict.fromkeys(warning for rank in ready for warning in rank.worker.warnings):
        logger.warning("%s", warning)
    client = stack.enter_context(closing(SchedulerClient(config, supervisor, ready)))
    memory = ModelMemory(config, launch.spec.context_length, client)
    await memory.start()
    return launch, tokenizer.result(), memory, adapters


def _keep_running(keeper: MemoryManager | Corridor, client: SchedulerClient) -> "asyncio.Task[None]":
    """Requests depend on it to be woken. If a bug ends it, the server fails instead of hanging."""

    def end(task: "asyncio.Task[None]") -> None:
        if not task.cancelled() and (error := task.exception()):
            logger.error("Memory can no longer be moved.", exc_info=error)
            client.fail("The server's memory management has failed. The log has the cause.")

    task = asyncio.create_task(keeper.run())
    task.add_done_callback(end)
    return task


def _fetch(config: Config) -> Path:
    folder, _ = fetch_description(config)
    fetch_weights(config, config.model_path, folder)
    fetch_stages(config, read_model_spec(folder, config), folder)
    return folder
