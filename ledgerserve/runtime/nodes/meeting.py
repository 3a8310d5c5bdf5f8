"""How the nodes find each other at --dist-init-addr."""

import asyncio
import contextlib
import logging

from ledgerserve.config.scale_out import meeting_address
from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError, UnavailableError
from ledgerserve.runtime.nodes.agreement import differences
from ledgerserve.transport.handshake import SecretError, Write, demand_proof, prove
from ledgerserve.transport.node_link import CALLER, LISTENER, Bye, Hello, NodeLink
from ledgerserve.transport.strangers import Strangers

logger = logging.getLogger(__name__)

RETRY_S = 0.2
MAX_STRANGERS = 16  # Besides the nodes.


async def await_nodes(config: Config, facts: dict[str, str], links: list[NodeLink]) -> dict[int, NodeLink]:
    """On node 0. Every node that greets us goes into `links`, so that the caller can tell it of a failure."""
    greetings: asyncio.Queue[tuple[Hello, NodeLink]] = asyncio.Queue()
    strangers = Strangers(config.topology.nodes + MAX_STRANGERS)

    async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # A port scan, a health check or a wrong secret is no reason to give up.
        with contextlib.suppress(UnavailableError, OSError, EOFError):
            async with strangers.greeting():
                if greeting := await _hear_greeting(config, reader, writer):
                    links.append(greeting[1])
                    greetings.put_nowait(greeting)
                    return
        writer.close()

    try:
        server = await asyncio.start_server(greet, *meeting_address(config))
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"Node 0 cannot listen on --dist-init-addr {config.dist_init_addr}: {error}. Give an address of its own."
        ) from error
    logger.info("Waiting for the other nodes at %s", config.dist_init_addr)
    nodes: dict[int, NodeLink] = {}
    with contextlib.closing(server), contextlib.suppress(TimeoutError):
        async with asyncio.timeout(config.dist_timeout):
            while len(nodes) < config.topology.nodes - 1:
                _admit(config, facts, nodes, *await greetings.get())
    strangers.keep(0)
    if missing := [str(node) for node in range(1, config.topology.nodes) if node not in nodes]:
        raise UnavailableError(
            f"Node {', '.join(missing)} did not come to {config.dist_init_addr} within --dist-timeout "
            f"{config.dist_timeout:g}. Start it, and check its --cluster-secret and that it can reach this address."
        )
    return nodes


async def _hear_greeting(
    config: Config, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> tuple[Hello, NodeLink] | None:
    try:
        if config.cluster_secret is not None:
            await demand_proof(config.cluster_secret, reader.readexactly, _write_to(writer), CALLER, LISTENER)
        link = NodeLink(reader, writer, config.dist_timeout)
        return (hello, link) if isinstance(hello := await link.receive(greeting=True), Hello) else None
    except SecretError as error:
        link = NodeLink(reader, writer, config.dist_timeout)
        error.log(f"Refused {link.peer_host} at --dist-init-addr")
        link.send(Bye(str(error), mendable=True))
        while await reader.read(2**16):  # Closing with bytes unread is a reset, which may destroy the refusal.
            pass
        return None


def _write_to(writer: asyncio.StreamWriter) -> Write:
    async def write(data: bytes) -> None:
        await writer.drain()  # Raises if the peer has gone.
        writer.write(data)

    return write


def _admit(config: Config, facts: dict[str, str], nodes: dict[int, NodeLink], hello: Hello, link: NodeLink) -> None:
    if difference := differences(facts, hello.facts, hello.node):
        raise ConfigError(difference)
    if hello.node in nodes or not 0 < hello.node < config.topology.nodes:
        raise ConfigError(
            f"Two nodes have --node-rank {hello.node}. Number them from 0 to {config.topology.nodes - 1}."
        )
    link.peer = f"Node {hello.node} ({link.peer_host})"
    nodes[hello.node] = link


async def join_node_0(config: Config, facts: dict[str, str]) -> NodeLink:
    logger.info("Joining node 0 at %s", config.dist_init_addr)
    cause = "no answer"
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(config.dist_timeout):
            while True:
                try:
                    link = await _connect(config)
                except (OSError, EOFError, UnicodeError) as error:
                    cause = str(error)
                    await asyncio.sleep(RETRY_S)
                    continue
                link.peer = f"Node 0 ({link.peer_host})"
                link.send(Hello(config.node_rank, facts))
                return link
    raise UnavailableError(
        f"Node 0 could not be reached at {config.dist_init_addr} within --dist-timeout {config.dist_timeout:g}: "
        f"{cause}. Start it, and check --dist-init-addr."
    )


async def _connect(config: Config) -> NodeLink:
    reader, writer = await asyncio.open_connection(*meeting_address(config))
    try:
        if config.cluster_secret is not None:
            await prove(config.cluster_secret, reader.readexactly, _write_to(writer), CALLER, LISTENER)
    except BaseException:
        writer.close()
        raise
    return NodeLink(reader, writer, config.dist_timeout)
