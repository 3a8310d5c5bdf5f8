"""HTTP as clients, proxies and monitors speak it."""

import contextlib
import gzip
import json
import socket
import zlib

import h11
import pytest
from support.dialects import COMPLETIONS, ask, body_for, paused, refusal
from support.server import wait_until

from ledgerserve.frontend import limits

TEXT = json.dumps({"prompt": "café ledger"}, ensure_ascii=False)
BODY = TEXT.encode()
CHUNKED = b"5\r\n%b\r\n%x;note=1\r\n%b\r\n0\r\nChecksum: 1\r\n\r\n" % (BODY[:5], len(BODY) - 5, BODY[5:])
H2C = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAAAAIAAAAB"


def request(*headers, first="POST /tokenize HTTP/1.1", body=BODY):
    framing = "Transfer-Encoding: chunked" if body is CHUNKED else f"Content-Length: {len(body)}"
    return "\r\n".join([first, "Host: test", framing, *headers, "", ""]).encode() + body


@contextlib.contextmanager
def connected(server):
    with socket.create_connection((server.http.base_url.host, server.http.base_url.port), timeout=60) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with connection.makefile("rb") as incoming:
            yield connection.sendall, incoming


def read_reply(incoming, method="POST"):
    """Its status and body. It takes no byte of the next reply."""
    client, body = h11.Connection(h11.CLIENT), b""
    client.send(h11.Request(method=method, target="/", headers=[("Host", "test")]))
    while not isinstance(event := client.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            client.receive_data(incoming.read(1))
        elif isinstance(event, h11.Data):
            body += event.data
        else:
            status = event.status_code
    return status, body


@pytest.fixture
def tokens(tiny_server):
    return 200, tiny_server.http.post("/tokenize", json=json.loads(TEXT)).content


REQUESTS = {
    "h2c": request(*H2C),
    "h2c, chunked": request(*H2C, body=CHUNKED),
    "websocket": request("Connection: keep-alive, Upgrade", "Upgrade: websocket"),
    "tls": request("upgrade: TLS/1.2", "connection: upgrade"),
    "a proxy's Connection alone": request("Connection: upgrade"),
    "Upgrade alone": request("Upgrade: h2c"),
    "chunked": request(body=CHUNKED),
    "a full URL": request(first="POST http://test:80/tokenize?x=1 HTTP/1.1"),
    "utf-8": request('Content-Type: Application/JSON; charset="UTF-8"'),
    "latin-1": request("Content-Type: application/json; charset=ISO-8859-1", body=TEXT.encode("latin-1")),
    "utf-8 called latin-1": request("Content-Type: application/json; charset=ISO-8859-1"),
    "utf-16": request("Content-Type: application/json;charset=utf-16", body=TEXT.encode("utf-16")),
    "gzip": request("Content-Encoding: gzip", body=gzip.compress(BODY)),
    "deflate": request("Content-Encoding: Deflate", body=zlib.compress(BODY)),
    "a charset as the coding": request("Content-Encoding: utf-8"),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_is_understood_whole_in_pieces_and_pipelined(tiny_server, tokens, name):
    data = REQUESTS[name]
    with connected(tiny_server) as (send, incoming):
        for pieces, count in (([data], 1), ([bytes([byte]) for byte in data], 1), ([data * 3], 3)):
            for piece in pieces:
                send(piece)
            assert [read_reply(incoming) for _ in range(count)] == [tokens] * count


def test_an_upgrade_that_also_closes(tiny_server, tokens):
    with connected(tiny_server) as (send, incoming):
        send(request("Connection: close, Upgrade", "Upgrade: h2c"))
        assert (read_reply(incoming), incoming.read()) == (tokens, b"")


def test_a_full_url_needs_no_path(tiny_server):
    with connected(tiny_server) as (send, incoming):
        send(request(first="GET http://test HTTP/1.1", body=b""))
        assert read_reply(incoming) == (200, tiny_server.http.get("/").content)


def test_http_2_is_told_what_the_port_speaks(tiny_server):
    with connected(tiny_server) as (send, incoming):
        send(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        status, body = read_reply(incoming)
    assert status == 400 and b"speaks HTTP/1.1" in body


@pytest.mark.parametrize("headers", [(), H2C], ids=["plain", "h2c"])
def test_a_client_that_expects_100_is_told_to_continue(tiny_server, tokens, headers):
    with connected(tiny_server) as (send, incoming):
        send(request("Expect: 100-continue", *headers).removesuffix(BODY))
        assert incoming.readline() + incoming.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
        send(BODY)
        assert read_reply(incoming) == tokens


def test_a_refusal_in_place_of_100_closes_the_connection(tiny_server):
    with connected(tiny_server) as (send, incoming):
        send(b"POST /tokenize HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 99999999\r\n\r\n")
        assert (read_reply(incoming)[0], incoming.read()) == (413, b"")


def test_http_1_0_gets_neither_chunks_nor_a_100(tiny_server, tokens):
    def answer(route, body):
        with connected(tiny_server) as (send, incoming):
            send(request("Expect: 100-continue", first=f"POST {route} HTTP/1.0", body=body))
            head, _, rest = incoming.read().partition(b"\r\n\r\n")
        assert b" 200 " in head and b"chunked" not in head
        return rest

    assert answer("/tokenize", BODY) == tokens[1]
    *events, done, rest = answer(COMPLETIONS, json.dumps(body_for(COMPLETIONS, stream=True)).encode()).split(b"\n\n")
    text = "".join(json.loads(event.removeprefix(b"data: "))["choices"][0]["text"] for event in events if event)
    assert (text, done, rest) == (ask(tiny_server, COMPLETIONS).only.text, b"data: [DONE]", b"")


def test_hanging_up_aborts_a_request_that_others_are_pipelined_behind(tiny_server):
    first = request(first=f"POST {COMPLETIONS} HTTP/1.1", body=json.dumps(body_for(COMPLETIONS)).encode())
    with paused(tiny_server):
        with connected(tiny_server) as (send, _):
            send(first + request())
            wait_until(lambda: tiny_server.stats()["waiting"] == 1)
        tiny_server.assert_balanced()


@pytest.mark.parametrize(
    ("headers", "body", "status", "said"),
    [
        ({"Content-Encoding": "br"}, b"\x0b\x01", 415, "br is not supported"),
        ({"Content-Encoding": "gzip"}, b"words", 400, "not valid gzip"),
        ({"Content-Encoding": "gzip"}, gzip.compress(BODY)[:-3], 400, "cut short"),
        ({"Content-Encoding": "gzip"}, gzip.compress(BODY) * 2, 400, "more follows"),
        ({"Content-Encoding": "gzip"}, gzip.compress(BODY.ljust(limits.MAX_BODY_BYTES + 9), 1), 413, "32 MiB"),
        ({"Content-Type": "application/json; charset=utf-16"}, b"{\0}", 400, "not in utf-16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_that_cannot_be_decoded(tiny_server, headers, body, status, said):
    assert said in refusal(tiny_server.http.post("/tokenize", content=body, headers=headers), status)["message"]


def test_head_is_get_without_a_body_unless_get_changes_something(tiny_server):
    changing = {"/flush_cache", "/release_memory_occupation", "/resume_memory_occupation"}
    changing |= {"/configure_logging", "/set_trace_level", "/start_profile", "/stop_profile"}
    paths = {
        path for path, methods in tiny_server.http.get("/openapi.json").json()["paths"].items() if "get" in methods
    }
    assert paths > changing | {"/health", "/metrics", "/v1/models"}
    ask(tiny_server, COMPLETIONS, "the ledger counts " * 20)
    with connected(tiny_server) as (send, incoming):  # A stray body would spoil the next reply.
        for path in sorted(paths | {"/", "/openapi.json", "/nowhere"}):
            send(request(first=f"HEAD {path} HTTP/1.1", body=b""))
            expected = 405 if path in changing else tiny_server.http.get(path).status_code
            assert read_reply(incoming, "HEAD") == (expected, b""), path
    assert tiny_server.stats()["pools"]["kv"]["cached"] > 0
    head, get = tiny_server.http.head("/model_info"), tiny_server.http.get("/model_info")
    assert int(head.headers["content-length"]) == len(get.content)
    assert 'endpoint="/model_info",method="HEAD"' in tiny_server.http.get("/metrics").text
