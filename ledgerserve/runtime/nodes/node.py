"""A node other than node 0. It starts its ranks, and passes their messages on."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing

from msgspec.structs import replace

from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError, LedgerserveError, UnavailableError
from ledgerserve.runtime.launch import complete_model, describe_model
from ledgerserve.runtime.nodes.agreement import facts
from ledgerserve.runtime.nodes.meeting import join_node_0
from ledgerserve.runtime.rank_process import NodeRanks
from ledgerserve.transport.node_link import Bye, Down, NodeLink, NodeMessage, Up, Welcome


@asynccontextmanager
async def joined_node(config: Config) -> AsyncIterator["asyncio.Task[None]"]:
    """Gives a task that ends when the server does, and raises if that is a failure."""
    with ExitStack() as stack:
        ranks = stack.enter_context(closing(NodeRanks(config.topology, config.node_rank)))
        launch = await complete_model(await describe_model(config))
        link = stack.enter_context(closing(await join_node_0(config, await asyncio.to_thread(facts, launch))))
        if not isinstance(welcome := await link.receive(), Welcome):
            raise _error(welcome)
        config = dataclasses.replace(launch.config, **welcome.settings)
        ranks.listen(lambda rank, epoch, notice: link.send(Up(rank, epoch, notice)))
        ranks.launch(replace(launch, config=config, host=link.own_host))
        relaying = asyncio.create_task(_relay(link, ranks))
        stack.callback(relaying.cancel)
        yield relaying


async def _relay(link: NodeLink, ranks: NodeRanks) -> None:
    while isinstance(message := await link.receive(), Down):
        ranks.send(message.rank, message.message)
    if message != Bye(None):
        raise _error(message)


def _error(message: NodeMessage) -> LedgerserveError:
    if not isinstance(message, Bye):
        return UnavailableError(f"Node 0 sent a {type(message).__name__} out of turn.")
    return (ConfigError if message.mendable else UnavailableError)(message.failure or "Node 0 has stopped.")
