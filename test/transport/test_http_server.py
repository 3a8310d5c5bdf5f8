"""The limits and deadlines of every HTTP port, on real sockets with and without TLS, with the deadlines shortened."""

import asyncio
import contextlib
import http.client
import select
import socket
import sys
import time

import pytest
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route
from support.certificates import make_certificate, trusting
from support.server import wait_until

from ledgerserve.config.settings import Config
from ledgerserve.runtime.background import Background
from ledgerserve.transport.http import capacity, connection, server
from ledgerserve.transport.http.parser import MAX_HEAD_BYTES, MAX_HEADERS, MAX_URL_BYTES
from ledgerserve.transport.http.tls import Certificates

HEALTH = b"GET /health HTTP/1.1\r\n\r\n"
HELD = b"GET /held HTTP/1.1\r\n\r\n"
CHUNKED = b"POST /size HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
LARGE = 2**23  # More than the sockets' buffers hold.


class Port:
    def __init__(self, stack, most, certificate):
        self._stack, self.release, self.holding = stack, asyncio.Event(), 0
        routes = [Route(f"/{name}", getattr(self, name), methods=["GET", "POST"]) for name in ("size", "held", "large")]
        app = Starlette(routes=[*routes, Route("/health", PlainTextResponse("OK")), Route("/stream", self.stream)])
        self._trust = certificate and trusting(certificate)
        certificates = certificate and Certificates(Config(ssl_certfile=str(certificate)))
        if certificates:
            certificates.context.num_tickets = 0  # They would make a socket readable before any reply.
        errors = connection.ErrorFormat(server.plain_error, lambda *_: b"cut")
        self.server = server.HttpServer(app, most, errors, certificates=certificates)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.address = listener.getsockname()
        self.loop = stack.enter_context(contextlib.closing(Background(lambda: self.server.serving(listener))))

    async def size(self, request):
        with contextlib.suppress(ClientDisconnect):
            return PlainTextResponse(f"{len(await request.body())} {request.headers.get('late')}")
        return Response()

    async def held(self, request):
        self.holding += 1
        left, released = asyncio.create_task(self._leaving(request)), asyncio.create_task(self.release.wait())
        for task in (await asyncio.wait([left, released], return_when=asyncio.FIRST_COMPLETED))[1]:
            task.cancel()
        return PlainTextResponse("released")

    async def _leaving(self, request):
        while (await request.receive())["type"] != "http.disconnect":
            pass

    async def large(self, request):
        return Response(bytes(LARGE))

    async def stream(self, request):
        async def events():
            yield b"first" if "within" in request.query_params else b"first\n\n"
            while all(not one.is_closing() for one in self.server._connections):  # Until the others are cut.
                await asyncio.sleep(0.01)
            yield b"\n\n"
            yield b"second\n\n"

        return StreamingResponse(events())

    def send(self, data=b"", *, raw=False):
        client = socket.create_connection(self.address, timeout=20)
        if self._trust and not raw:
            client = self._trust.wrap_socket(client, server_hostname="127.0.0.1", suppress_ragged_eofs=False)
        self._stack.callback(client.close)
        client.sendall(data)
        return client

    def on_loop(self, function):
        async def call():
            return function()

        return self.loop.call(call())

    def connections(self):
        return self.on_loop(lambda: list(self.server._connections))


@pytest.fixture(scope="module", params=["plain", "tls"])
def certificate(request, tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls") / "server.pem") if request.param == "tls" else None


only_tls = pytest.mark.parametrize("certificate", ["tls"], indirect=True)


@pytest.fixture
def start(monkeypatch, caplog, certificate):
    monkeypatch.setattr(server, "TICK_S", 0.02)

    def start(most=1000, **timeouts_s):
        for wait, seconds in timeouts_s.items():
            monkeypatch.setitem(connection.TIMEOUTS_S, wait.replace("_", " "), seconds)
        return Port(stack, most, certificate)

    with contextlib.ExitStack() as stack:
        yield start
    assert not [record for when in ("call", "teardown") for record in caplog.get_records(when)]


def reply(client):
    with http.client.HTTPResponse(client) as response:
        response.begin()
        return response.status, response.read()


def rest(client):
    with client.makefile("rb") as incoming:
        return incoming.read()


def is_readable(client, within_s=0):
    return bool(select.select([client], [], [], within_s)[0])


def head(size, first=b"GET /health HTTP/1.1"):
    return (first + b"\r\nX: ").ljust(size - 4, b"a") + b"\r\n\r\n"


REQUESTS = {
    "the largest head": (200, lambda: head(MAX_HEAD_BYTES)),
    "one byte more": (431, lambda: head(MAX_HEAD_BYTES + 1)),
    "a huge value": (431, lambda: head(LARGE)),
    "a huge name": (431, lambda: b"GET / HTTP/1.1\r\n" + b"a" * LARGE),
    "spaces before a value": (431, lambda: b"GET / HTTP/1.1\r\nX:" + b" " * LARGE),
    "blank lines": (431, lambda: b"\r\n" * MAX_HEAD_BYTES),
    "the most headers": (200, lambda: b"GET /health HTTP/1.1\r\n" + b"a:\r\n" * MAX_HEADERS + b"\r\n"),
    "one header more": (431, lambda: b"GET /health HTTP/1.1\r\n" + b"a:\r\n" * (MAX_HEADERS + 1) + b"\r\n"),
    "the longest URL": (200, lambda: b"GET %b HTTP/1.1\r\n\r\n" % b"/health?".ljust(MAX_URL_BYTES, b"a")),
    "one letter more": (414, lambda: b"GET %b HTTP/1.1\r\n\r\n" % b"/health?".ljust(MAX_URL_BYTES + 1, b"a")),
    "a huge URL": (414, lambda: b"GET /" + b"a" * LARGE),
    "a huge trailer": (431, lambda: CHUNKED + b"1\r\na\r\n0\r\nX: " + b"a" * LARGE),
    "many trailers": (431, lambda: CHUNKED + b"0\r\n" + b"a:\r\n" * MAX_HEAD_BYTES),
    "a huge extension": (431, lambda: CHUNKED + b"1;" + b"a" * LARGE),
    "many extensions": (431, lambda: CHUNKED + (b"1;" + b"a" * 1000 + b"\r\nb\r\n") * 100),
    "many small chunks": (200, lambda: CHUNKED + b"1\r\nb\r\n" * 30_000 + b"0\r\n\r\n"),
    "a broken chunk": (400, lambda: CHUNKED + b"zz\r\n" + bytes(LARGE)),
}


def test_a_client_that_sends_everything_first_still_gets_its_refusal(start):
    port = start()
    for name, (status, data) in REQUESTS.items():
        assert reply(port.send(data()))[0] == status, name
        client = port.send(HEALTH)
        assert reply(client) == (200, b"OK")
        client.sendall(data())
        assert reply(client)[0] == status, f"{name}, on a connection that was kept alive"


def test_a_refusal_that_closes_reaches_a_client_that_is_still_sending(start):
    first = b"POST /nowhere HTTP/1.1\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % LARGE
    assert reply(start().send(first + bytes(LARGE)))[0] == 404


def test_a_trailer_is_no_header(start):
    assert reply(start().send(CHUNKED + b"1\r\na\r\n0\r\nLate: 1\r\n\r\n")) == (200, b"1 None")


@pytest.mark.parametrize("bad", [head(2**17), CHUNKED + b"zz"], ids=["head", "body"])
def test_a_refusal_waits_for_the_replies_before_it(start, bad):
    port = start()
    client = port.send(HELD + bad)
    assert not is_readable(client, 0.1)
    port.on_loop(port.release.set)
    assert rest(client).index(b"releasedHTTP/1.1 4") > 0


def test_pipelined_requests_are_all_answered_but_not_all_held(start):
    port = start()
    client = port.send(HELD + HEALTH * 3000 + b"GET /health HTTP/1.0\r\n\r\n")
    assert not is_readable(client, 0.1)
    assert len(port.connections()[0].pipeline) < 100
    port.on_loop(port.release.set)
    assert rest(client).count(b"\r\n\r\nOK") == 3001


def test_pipelining_without_reading_is_held_back(start):
    port = start()
    (client := port.send(b"GET /large HTTP/1.1\r\n\r\n")).settimeout(0.3)
    with pytest.raises(TimeoutError):
        client.sendall(HEALTH * 2**21)
    assert len(port.connections()[0]._unparsed) < 2**19


@pytest.mark.parametrize("kept_alive", [False, True])
@pytest.mark.parametrize(
    ("first", "drop"),
    [
        (b"GET / HTTP/1.1\r\nX: ", b"a"),
        (b"\r\n", b"\r\n"),
        (b"POST /size HTTP/1.1\r\nContent-Length: 99999\r\n\r\n", b"a"),
        (CHUNKED + b"0\r\nX: ", b"a"),
    ],
    ids=["headers", "blank lines", "body", "trailer"],
)
def test_dripping_bytes_does_not_keep_a_connection(start, kept_alive, first, drop):
    port = start(headers=0.2, body=0.2, close=0.1)
    client = port.send(HEALTH if kept_alive else first)
    if kept_alive:
        assert reply(client)[0] == 200
        client.sendall(first)
    wait_until(lambda: is_readable(client) or client.sendall(drop), 10)
    assert reply(client)[0] == 408
    wait_until(lambda: not port.connections(), 10)


def test_silence_ends_a_connection_unless_a_reply_is_due(start):
    port = start(headers=0.2, body=0.2, next_request=0.2)
    waiting, silent, idle = port.send(HELD + b"GET /he"), port.send(), port.send(HEALTH)
    refused = port.send(b"POST /health HTTP/1.1\r\nContent-Length: 9\r\n\r\n")
    assert rest(silent) == b"" and rest(idle).endswith(b"OK") and rest(refused).count(b"HTTP/1.1") == 1
    port.on_loop(port.release.set)
    assert reply(waiting) == (200, b"released")


def test_a_slow_body_and_a_slow_reader_are_not_cut_off(start):
    port = start(body=0.5, next_request=0.1, close=0.1)
    readers = [port.send(b"GET /large HTTP/1.%d\r\n\r\n" % version) for version in (0, 1)]
    client = port.send(b"POST /size HTTP/1.1\r\nContent-Length: 20000\r\n\r\n")
    for _ in range(20):
        time.sleep(0.04)
        client.sendall(bytes(1000))
    assert reply(client) == (200, b"20000 None")
    assert [len(reply(reader)[1]) for reader in readers] == [LARGE] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="the deadline is Linux's")
def test_a_client_that_never_reads_is_disconnected(start, monkeypatch):
    monkeypatch.setattr(server, "UNREAD_TIMEOUT_S", 0.2)
    port = start()
    assert is_readable(port.send(b"GET /large HTTP/1.1\r\n\r\n"), 20)
    wait_until(lambda: not port.connections(), 20)


@pytest.mark.parametrize(
    "stalled", [b"", b"GET /", HEALTH, CHUNKED, b"\0", b"GET /large HTTP/1.1\r\n\r\n" * 2], ids=lambda data: data[:12]
)
def test_stalled_connections_give_way_to_new_ones(start, stalled):
    port = start(most=8)
    served = port.send(HELD)
    wait_until(lambda: port.holding)
    for _ in range(12):
        client = port.send(stalled)
        assert stalled in (b"", b"GET /", CHUNKED) or is_readable(client, 20)
    assert reply(port.send(b"GET /size HTTP/1.1\r\n\r\n"))[0] == 200
    assert len(port.connections()) <= 8
    port.on_loop(port.release.set)
    assert reply(served) == (200, b"released")


def test_requests_that_are_being_served_leave_room_for_health(start):
    port = start(most=8)
    for count in range(1, 7):
        port.send(HELD)
        wait_until(lambda count=count: port.holding == count)
    assert reply(port.send(HELD))[0] == 503
    assert reply(port.send(HEALTH)) == (200, b"OK")


def test_large_headers_are_bounded_in_sum_and_the_oldest_give_way(start, monkeypatch):
    monkeypatch.setattr(capacity, "MAX_LARGE_HEADS_BYTES", 100_000)
    port = start()
    stalled = [port.send(head(30_000)[:-4]) for _ in range(8)]
    wait_until(lambda: sum(map(is_readable, stalled)) == 5)
    assert {reply(client)[0] for client in stalled if is_readable(client)} == {503}
    for count in range(1, 5):  # The last one takes the sum past the bound.
        port.send(head(30_000, b"GET /held HTTP/1.1"))
        wait_until(lambda count=count: port.holding == count)
    assert all(map(is_readable, stalled))
    assert reply(port.send(head(10_000)))[0] == 503
    assert reply(port.send(HEALTH))[0] == 200


@pytest.mark.parametrize("version", [0, 1])
def test_a_reply_is_open_until_its_client_has_it(start, version):
    port = start()
    port.send(), port.send(b"GET /"), port.send(CHUNKED)
    client = port.send(b"GET /large HTTP/1.%d\r\n\r\n" % version)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    assert is_readable(client, 20)
    count = port.on_loop(port.server.open_replies)
    with client.makefile("rb") as incoming:
        incoming.read(LARGE - 2**20)
        assert port.on_loop(count) == 1
        incoming.read(2**20)
        wait_until(lambda: not port.on_loop(count), 20)


def test_stopping_tells_every_open_request(start):
    port = start()
    targets = b"/stream HTTP/1.1", b"/stream HTTP/1.0", b"/stream?within HTTP/1.1"
    streams = [port.send(b"GET %b\r\n\r\n" % target) for target in targets]
    sending, waiting = port.send(CHUNKED), port.send(HELD)
    wait_until(lambda: port.holding and all(map(is_readable, streams)))
    port.loop.close()
    assert [reply(stream) for stream in streams] == [(200, b"first\n\ncut")] * 3
    assert reply(waiting)[0] == reply(sending)[0] == 503


def client_hello(size):
    """The first records of a handshake message that says it has 100,000 bytes."""
    message = (b"\x01" + (100_000).to_bytes(3)).ljust(size, b"\0")
    pieces = [message[at : at + 2**14] for at in range(0, size, 2**14)]
    return b"".join(b"\x16\x03\x01" + len(piece).to_bytes(2) + piece for piece in pieces)


@only_tls
def test_a_handshake_has_the_deadline_of_headers(start):
    port = start(headers=0.2, close=0.1)
    assert [rest(port.send(data, raw=True)) for data in (b"", client_hello(100))] == [b"", b""]
    wait_until(lambda: not port.connections(), 10)


@only_tls
def test_unfinished_handshakes_give_way_in_number_and_in_size(start, monkeypatch):
    monkeypatch.setattr(capacity, "MAX_LARGE_HEADS_BYTES", 100_000)
    port = start(most=8)
    large = [port.send(client_hello(30_000), raw=True) for _ in range(6)]
    wait_until(lambda: sum(map(is_readable, large)) == 3)
    for _ in range(12):
        port.send(client_hello(100), raw=True)
    assert reply(port.send(HEALTH)) == (200, b"OK") and len(port.connections()) <= 8


@only_tls
def test_plain_http_is_told_to_use_tls_and_a_client_may_end_the_session(start):
    port = start()
    assert reply(port.send(HEALTH, raw=True)) == (400, b"This port speaks TLS. Use https://.")
    client = port.send(HELD)
    wait_until(lambda: port.holding)
    client.unwrap()
    wait_until(lambda: not port.server._state.tasks, 10)
