"""Targets for what is read from files and sockets. Each gives whether its input was accepted."""

import asyncio
import functools
import socket
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import msgspec
import numpy as np
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from support.fuzzer import mutations
from support.fuzzer.engine import HANG_S

from ledgerserve.kv_transfer import disk_store, migration
from ledgerserve.kv_transfer.disaggregation import link
from ledgerserve.kv_transfer.disaggregation.bootstrap import PrefillRank, Route
from ledgerserve.kv_transfer.disaggregation.bootstrap_server import Registry
from ledgerserve.kv_transfer.disaggregation.signing import Reply, Verifier, call_signed
from ledgerserve.kv_transfer.records import Block, CopyError, KvLayout, Span, resplit, width_of
from ledgerserve.protocol.errors import ConfigError, RequestError, UnavailableError
from ledgerserve.transport import channel, node_link
from ledgerserve.transport.handshake import MAGIC, SecretError, demand_proof, prove
from ledgerserve.transport.http.server import HttpServer

_ASK = {"room": 1, "ticket": 2, "generation": 0, "first_page": 0, "end_page": 2, "prefix": bytes(32), "receiver": 0}
KV_MESSAGES = [
    link.Ask(**_ASK, receivers=1, at_once=[4, 4, 1], spans=[[Span(0, 0, 8)], [], []]),
    *(link.Decline(1, "No."), link.Pages(2), link.End(0, 16, "cpu"), link.Offer("DRAM", 0, 4096)),
]
NODE_MESSAGES = [node_link.Hello(1, {"tp_size": "2"}), node_link.Welcome({"a": [1, {"b": 0.5}]}), node_link.Bye("No.")]
NODE_MESSAGES += [node_link.Down(1, channel.Restart(2)), node_link.Up(1, 2, channel.Failed("It died.", killed=True))]
BLOCKS = Block("k", 0, 2, 8), Block("v", 0, 2, 8)
LAYOUT = KvLayout((Block("draft", 0, 1, 4), *BLOCKS))
RANK = PrefillRank(rank_ip="", rank_port=1, page_size=16, kv_cache_dtype="auto", layout=LAYOUT, card=b"c")
REQUESTS = [
    "GET /a?b=%20c HTTP/1.1\r\nHost: a\r\nAccept: */*\r\n\r\n",
    "HEAD http://localhost:1?a#b HTTP/1.0\r\nConnection: keep-alive\r\n\r\n",
    "POST /%C3%A9 HTTP/1.1\r\nContent-Length: 5\r\nExpect: 100-continue\r\n\r\nhello",
    "POST /unread HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2;a=b\r\nhe\r\n3\r\nllo\r\n0\r\nLate: 1\r\n\r\n",
    "PUT / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: 2\r\n\r\nhi",
]
HTTP_WORDS = ["CONNECT", "OPTIONS", "PRI", "HTTP/2.0", "HTTP/0.9", "chunked", "close", "upgrade", "%ff", "a" * 70_000]
HTTP_WORDS += [
    "\r\nConnection: close",
    "\r\nConnection: upgrade\r\nUpgrade: a",
    "\r\nContent-Length: 1",
    "\r\na: b" * 300,
]


def _in_a_loop(target):
    return functools.wraps(target)(lambda rng: asyncio.run(asyncio.wait_for(target(rng), HANG_S)))


def stored_entries(rng):
    """Whichever file of a disk tier is damaged, a read gives what was written or misses, and writing goes on."""
    entry, payload = disk_store.Entry(rng.randbytes(32), 1, flags=1), np.frombuffer(rng.randbytes(64), np.uint8)
    with tempfile.TemporaryDirectory() as name:
        disk_store.DiskStore(folder := Path(name), 2**14).write([entry], payload[None])
        file = rng.choice(sorted(path for path in folder.rglob("*") if path.is_file()))
        file.write_bytes(
            mutations.binary(rng, file.read_bytes(), [b"9" * 8, b'"a":' + b"[" * 5000, b',"a":' + b"[" * 5000])
        )
        with suppress(ConfigError):
            migration.read_note(folder)
        store, into = disk_store.DiskStore(folder, 2**14), np.zeros_like(payload)
        store.flags(entry.key, payload.size)
        found = store.read(entry.key, into)
        assert found is None or (found, into.tobytes()) == (entry.flags, payload.tobytes())
        store.write([entry], payload[None])
        assert (store.read(entry.key, into), into.tobytes()) == (entry.flags, payload.tobytes())
    return found is not None


@_in_a_loop
async def kv_messages(rng):
    with closing(link.Link(_socket_with(_frame(rng, KV_MESSAGES, "little")), "peer")) as ours:
        try:
            await ours.hear(*map(type, KV_MESSAGES))
        except CopyError:
            return False
    return True


@_in_a_loop
async def node_messages(rng):
    streams = await asyncio.open_connection(sock=_socket_with(_frame(rng, NODE_MESSAGES, "big")))
    with closing(node_link.NodeLink(*streams, HANG_S)) as ours:
        try:
            await ours.receive(greeting=rng.random() < 0.5)
        except (UnavailableError, SecretError):
            return False
    return True


def kv_routes(rng):
    """From a prefill rank's registration to decode's plan, which must fill its record once from within the rank's."""
    registry, changed = Registry(), mutations.value(rng, msgspec.json.decode(msgspec.json.encode(RANK)))
    try:
        registry.put(mutations.json_bytes(rng, changed))
        route = registry.get({"room": rng.choice(["7", mutations.text(rng, "7")])})
        (rank,) = msgspec.json.decode(msgspec.json.encode(route), type=Route).ranks
        (spans,) = resplit([rank.layout.page], BLOCKS)
    except (RequestError, CopyError):
        return False
    assert [at for span in spans for at in range(span.target, span.target + span.size)] == [*range(width_of(BLOCKS))]
    assert all(0 <= span.source <= width_of(rank.layout.page) - span.size for span in spans), rank.layout
    link._frame(msgspec.structs.replace(KV_MESSAGES[0], generation=rank.generation, spans=[spans, [], []]))
    return True


@_in_a_loop
async def handshakes(rng):
    """No side of a link accepts the other if a byte that it read was changed on the way."""
    readers, damaged, read, written = [asyncio.StreamReader() for _ in "ab"], rng.randrange(6), [b"", b""], [b"", b""]

    async def side(own, part):
        async def take(size):
            read[own] += (data := await readers[own].readexactly(size))
            return data

        async def write(data):
            is_damaged = damaged == own + 2 * bool(written[own])
            written[own] += data
            changed = mutations.binary(rng, data, [MAGIC]).ljust(len(data), b"\0") if is_damaged else data
            readers[1 - own].feed_data(changed)

        try:
            await part("secret", take, write, "caller", "listener")
        except (SecretError, EOFError):
            return False
        assert written[1 - own].startswith(read[own])
        return True

    sides = [asyncio.create_task(side(0, prove)), asyncio.create_task(side(1, demand_proof))]
    await asyncio.wait(sides, return_when=asyncio.FIRST_COMPLETED)
    for reader in readers:
        reader.feed_eof()
    return all(await asyncio.gather(*sides))


@_in_a_loop
async def signatures(rng):
    """The bootstrap port takes a request only with the very header that was signed."""
    verifier = Verifier("secret")

    async def send(authorization):
        if verifier.wants_challenge(authorization):
            return Reply(401, b"", verifier.challenge())
        changed = mutations.text(rng, authorization).encode().decode("latin-1")
        verifier.check_request(changed, "PUT ")
        verifier.check_body(changed, b"body")
        assert changed == authorization
        return verifier.signed(changed, Reply(200, b"OK"))

    try:
        return (await call_signed("secret", send, "PUT ", b"body")).status == 200
    except SecretError:
        return False


@_in_a_loop
async def http(rng):
    """Pipelined requests in pieces, to a port of its own. The connection must end once the client has."""
    text = mutations.text(rng, "".join(rng.choices(REQUESTS, k=rng.randint(1, 3))), HTTP_WORDS)
    data = mutations.binary(rng, text.encode()) if rng.random() < 0.2 else text.encode()
    listener = socket.create_server(("127.0.0.1", 0))
    async with HttpServer(_echo, 8).serving(listener):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        with closing(writer):
            for piece in [*mutations.chunks(rng, data), *[b""] * rng.choice([0, 20, 20])]:
                writer.write(piece)
                await asyncio.sleep(0)
            writer.write_eof()
            answers = await reader.read()
    assert b"HTTP/1.1 5" not in answers
    return answers.startswith((b"HTTP/1.1 100", b"HTTP/1.1 200"))


async def _echo(scope, receive, send):
    with suppress(ClientDisconnect):
        body = b"" if scope["path"] == "/unread" else await Request(scope, receive).body()
        await Response(str(len(body)))(scope, receive, send)


def _frame(rng, messages, byte_order):
    message = msgspec.msgpack.decode(msgspec.msgpack.encode(rng.choice(messages)))
    changed = mutations.value(rng, message, [("unknown", "deep")], numbers=mutations.NUMBERS)
    body = msgspec.msgpack.encode(changed).replace(b"\xa4deep", b"\x91" * 20_000 + b"\0")
    if rng.random() < 0.3:
        body = mutations.binary(rng, body, [b"\xdd\x7f\xff\xff\xff", b"\xdf\x01\0\0\0", b"\xd6\xff", b"\xc7\x01"])
    frame = len(body).to_bytes(4, byte_order) + body
    return mutations.binary(rng, frame, [MAGIC]) if rng.random() < 0.1 else frame


def _socket_with(data):
    """Its peer has sent this, as far as the buffer holds it, and no more will come."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as peer:
        peer.send(data, socket.MSG_DONTWAIT)
        return listener.accept()[0]
