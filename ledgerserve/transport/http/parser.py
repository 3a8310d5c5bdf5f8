"""uvicorn's fast HTTP parser, corrected where it fails ordinary clients, and with limits on what is not a body."""

import re
from functools import partial

import httptools
import uvicorn
from uvicorn._types import ASGISendCallable, ASGISendEvent
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from ledgerserve.protocol.errors import LedgerserveError, RequestError

MAX_HEAD_BYTES = 64 * 2**10  # The request line and the headers. Chunk extensions and trailers get as much again.
MAX_URL_BYTES = 32 * 2**10
MAX_HEADERS = 256
_PIECE_BYTES = 2**11  # The parser cannot be stopped within what it is fed, so limits are checked between pieces.
_CHUNK_FRAME_BYTES = 32  # What a chunk's size and extensions may take without being counted.
_WITHOUT_PATH = re.compile(rb"^(https?://[^/?]*)(?=\?|$)", re.IGNORECASE)


class HttpParser(HttpToolsProtocol):
    """Turns bytes into uvicorn's cycles, one for each request."""

    url: bytes = b""
    in_head = in_body = False
    framing_bytes = 0  # Of the headers that are being read, or of the chunk extensions and trailers.

    def __init__(self, config: uvicorn.Config, state: ServerState) -> None:
        super().__init__(config, state, {})
        # uvicorn would put it before every path. We take it off, if the proxy has not, so routes never see it.
        self._prefix, self.root_path = config.root_path.encode(), ""

    def parse(self, data: bytes) -> bytes:
        """Gives what must wait until pipelined requests have had their turn. Raises what the client is to be told."""
        at = 0
        while at < len(data) and not self.pipeline:
            piece = data[at : at + min(_PIECE_BYTES, MAX_HEAD_BYTES - self.framing_bytes)]
            at += len(piece)
            self.framing_bytes += len(piece)
            self._feed(piece)
            if self.framing_bytes >= MAX_HEAD_BYTES:
                what = "chunk extensions and trailers" if self.in_body else "headers"
                raise RequestError(f"The {what} exceed the limit of {MAX_HEAD_BYTES // 2**10} KiB.", status=431)
        return data[at:]

    def start_request(self) -> None:
        """Its headers are complete."""
        super().on_headers_complete()
        cycle = self.cycle
        if self.scope["http_version"] == "1.0":
            cycle.waiting_for_100_continue = False
            cycle.send = partial(_send_unchunked, cycle, cycle.send)  # type: ignore[method-assign]

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.in_head = True

    def on_url(self, url: bytes) -> None:
        super().on_url(url)
        if len(self.url) > MAX_URL_BYTES:
            raise RequestError(f"The URL exceeds the limit of {MAX_URL_BYTES // 2**10} KiB.", status=414)

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.in_body:  # uvicorn would pass a trailer off as a header.
            return
        if len(self.headers) == MAX_HEADERS:
            raise RequestError(f"The request has more than the limit of {MAX_HEADERS} headers.", status=431)
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if not self._offers_upgrade():
            self.url = _WITHOUT_PATH.sub(rb"\1/", self.url)
            if self._prefix and self.url.startswith(self._prefix):
                rest = self.url[len(self._prefix) :]
                self.url = b"/" + rest.removeprefix(b"/") if rest[:1] in b"/?" else self.url
            self.start_request()
            self.in_head, self.in_body, self.framing_bytes = False, True, 0

    def on_body(self, body: bytes) -> None:
        self.framing_bytes = max(self.framing_bytes - len(body) - _CHUNK_FRAME_BYTES, 0)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._offers_upgrade():
            super().on_message_complete()
            self.in_body, self.framing_bytes = False, 0

    def _feed(self, data: bytes) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                # The parser takes the body for the new protocol's. We decline, so the request is parsed again.
                if not self._offers_upgrade():
                    return
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn's own.
            except httptools.HttpParserError as error:
                if isinstance(error.__context__, LedgerserveError):  # From a callback.
                    raise error.__context__ from None
                raise RequestError(
                    "Invalid request. This port speaks HTTP/1.1 and HTTP/1.0, and TLS only with --ssl-certfile."
                ) from None

    def _offers_upgrade(self) -> bool:
        return self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT"

    def _head_without_upgrade(self) -> bytes:
        first = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([first, *headers, b"", b""])


async def _send_unchunked(cycle: RequestResponseCycle, send: ASGISendCallable, message: ASGISendEvent) -> None:
    """HTTP/1.0 has no chunks: a stream ends when the connection closes."""
    cycle.chunked_encoding = False
    if message["type"] == "http.response.body":
        cycle.expected_content_length = len(message.get("body", b""))
    await send(message)
