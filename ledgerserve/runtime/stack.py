"""Starts everything below HTTP: the scheduler process, the tokenizer and the front end."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from ledgerserve.protocol.config import Config
from ledgerserve.protocol.model_spec import read_model_spec
from ledgerserve.runtime.model_files import fetch_description, fetch_weights
from ledgerserve.runtime.scheduler_main import Launch
from ledgerserve.runtime.scheduler_process import SchedulerProcess
from ledgerserve.runtime.terminal import loading_bar
from ledgerserve.server.client import SchedulerClient
from ledgerserve.server.frontend import Frontend
from ledgerserve.server.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@asynccontextmanager
async def running_stack(config: Config, *, bounded: bool = True) -> AsyncIterator[Frontend]:
    """Raises ConfigError for what the user can mend, and UnavailableError if the scheduler dies while loading."""
    with closing(SchedulerProcess()) as process:
        model_folder, tokenizer_folder = await asyncio.to_thread(fetch_description, config)
        spec = read_model_spec(model_folder, config)
        tokenizer = asyncio.ensure_future(asyncio.to_thread(Tokenizer, config, tokenizer_folder))
        try:
            await asyncio.to_thread(fetch_weights, config, model_folder)
            with loading_bar(config.model_path) as progress:
                ready = await process.load(Launch(config, spec, str(model_folder), str(tokenizer_folder)), progress)
        finally:
            await asyncio.gather(tokenizer, return_exceptions=True)
        for warning in ready.worker.warnings:
            logger.warning("%s", warning)
        with closing(SchedulerClient(config, process.channel, ready)) as client:
            process.watch(client.fail)
            yield Frontend(config, spec, model_folder, tokenizer.result(), client, bounded=bounded)
