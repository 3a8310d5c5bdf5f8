"""Who may join at --dist-init-addr."""

import asyncio
import contextlib
import dataclasses
import socket

import pytest
import uvloop
from support.ranks import free_ports

from ledgerserve.config.settings import Config
from ledgerserve.runtime.nodes.meeting import MAX_STRANGERS, await_nodes, join_node_0
from ledgerserve.transport import handshake, strangers
from ledgerserve.transport.handshake import MAGIC, SecretError
from ledgerserve.transport.node_link import Bye, Welcome


def _is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.asynccontextmanager
async def node_0(secret):
    """Gives its port, and a way to join. A node with its secret can always do so afterwards."""
    port, links = free_ports(1), []
    config = Config(nnodes=2, dist_init_addr=f"127.0.0.1:{port}", dist_timeout=20, cluster_secret=secret)
    waiting = asyncio.create_task(await_nodes(config, {}, links))
    while not _is_open(port):
        await asyncio.sleep(0.01)

    def join(secret):
        return join_node_0(dataclasses.replace(config, node_rank=1, cluster_secret=secret), {})

    yield port, join
    with contextlib.closing(await join(secret)) as link, contextlib.closing((await waiting)[1]):
        assert len(links) == 1 and links[0].send(Welcome({}))
        assert await link.receive() == Welcome({})


@pytest.mark.parametrize(
    ("ours", "theirs", "said"),
    [
        ("sesame", "barley", "The secrets of the joining node and node 0 differ"),
        ("sesame", None, "There is a secret on node 0, and none on the joining node"),
        (None, "sesame", "There is a secret on the joining node, and none on node 0"),
    ],
)
def test_both_nodes_name_a_wrong_secret_and_node_0_waits_on(caplog, monkeypatch, ours, theirs, said):
    monkeypatch.setattr(handshake, "LOG_INTERVAL_S", 0)

    async def meet():
        async with node_0(ours) as (_, join):
            if theirs:
                with pytest.raises(SecretError, match=said):
                    await join(theirs)
            else:
                with contextlib.closing(await join(theirs)) as link:
                    assert await link.receive() == Bye(f"{said}. Give both the same --cluster-secret.", mendable=True)

    uvloop.run(meet())
    assert f"Refused 127.0.0.1 at --dist-init-addr. {said}" in caplog.text


@pytest.mark.parametrize("secret", [None, "sesame"])
def test_strangers_are_few_and_do_not_stay(monkeypatch, secret):
    async def meet():
        async with node_0(secret) as (port, _), asyncio.timeout(20):
            crowd = [await asyncio.open_connection("127.0.0.1", port) for _ in range(MAX_STRANGERS + 3)]
            await crowd[0][0].read()
            monkeypatch.setattr(strangers, "GREETING_TIMEOUT_S", 0.1)
            crowd.append(await asyncio.open_connection("127.0.0.1", port))
            crowd[-1][1].write(bytes(4))  # A heartbeat.
            await crowd[-1][0].read()
            monkeypatch.undo()
        for reader, writer in crowd:
            await reader.read()
            writer.close()

    uvloop.run(meet())


def test_a_message_that_is_nested_too_deeply_is_a_strangers(caplog):
    async def meet():
        async with node_0(None) as (port, _):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            message = b"\x81\xa1a" + b"\x91" * 20_000 + b"\0"
            writer.write(len(message).to_bytes(4) + message)
            await reader.read()
            writer.close()

    uvloop.run(meet())
    assert "RecursionError" not in caplog.text


def test_the_secret_is_not_sent_and_a_proof_is_good_once():
    async def meet():
        async with node_0("sesame") as (port, _):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            sent = []

            async def write(data):
                sent.append(data)
                writer.write(data)

            await handshake.prove("sesame", reader.readexactly, write, "", "")
            writer.close()
            assert b"sesame" not in b"".join(sent)
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(b"".join(sent))
            answer = await reader.readexactly(68)
            assert answer.startswith(MAGIC) and answer.endswith(bytes(32))
            writer.close()

    uvloop.run(meet())
