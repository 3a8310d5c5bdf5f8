"""A node other than node 0. It starts its ranks, and passes their messages on."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing

from msgspec.structs import replace

from ledgerserve.protocol.config import Config
from ledgerserve.protocol.errors import ConfigError, UnavailableError
from ledgerserve.protocol.layout import Layout
from ledgerserve.runtime.agreement import facts
from ledgerserve.runtime.launch import Launch, complete_model, describe_model
from ledgerserve.runtime.meeting import join_node_0
from ledgerserve.runtime.rank_process import RankProcess, start_ranks
from ledgerserve.transport.node_link import Bye, Down, NodeLink, Up, Welcome


@asynccontextmanager
async def joined_node(config: Config) -> AsyncIterator["asyncio.Task[None]"]:
    """Gives a task that ends when the server does, and raises if that is a failure."""
    with ExitStack() as stack:
        processes = start_ranks(Layout.of(config), config.node_rank, stack)
        launch = await complete_model(await describe_model(config))
        link = stack.enter_context(closing(await join_node_0(config, await asyncio.to_thread(facts, launch))))
        for process in processes.values():
            process.listen(lambda rank, notice: link.send(Up(rank, notice)))
        relaying = asyncio.create_task(_relay(link, processes, launch))
        stack.callback(relaying.cancel)
        yield relaying


async def _relay(link: NodeLink, processes: dict[int, RankProcess], launch: Launch) -> None:
    while True:
        match message := await link.receive():
            case Down():
                processes[message.rank].send(message.message)
            case Welcome():
                config = dataclasses.replace(launch.config, **message.settings)
                for process in processes.values():
                    process.launch(replace(launch, config=config, host=link.own_host))
            case Bye(failure=None):
                return
            case Bye():
                raise (ConfigError if message.mendable else UnavailableError)(str(message.failure))
