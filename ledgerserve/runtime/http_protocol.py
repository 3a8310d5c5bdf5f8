"""uvicorn's fast HTTP parser, corrected where it fails ordinary clients."""

import re
from functools import partial

import httptools
from uvicorn._types import ASGISendCallable, ASGISendEvent
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

_WITHOUT_PATH = re.compile(rb"^(https?://[^/?]*)(?=\?|$)", re.IGNORECASE)


class HttpProtocol(HttpToolsProtocol):
    _unanswered: tuple[RequestResponseCycle, ...] = ()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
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
            except httptools.HttpParserError:
                self.send_400_response("Invalid request. This port speaks HTTP/1.1 and HTTP/1.0, without TLS.")
                return

    def on_headers_complete(self) -> None:
        if self._offers_upgrade():
            return
        self.url: bytes = _WITHOUT_PATH.sub(rb"\1/", self.url)
        super().on_headers_complete()
        cycle = self.cycle
        self._unanswered = (*(one for one in self._unanswered if not one.response_complete), cycle)
        if self.scope["http_version"] == "1.0":
            cycle.waiting_for_100_continue = False
            cycle.send = partial(_send_unchunked, cycle, cycle.send)  # type: ignore[method-assign]

    def on_message_complete(self) -> None:
        if not self._offers_upgrade():
            super().on_message_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        """uvicorn tells only the last of pipelined requests, so the one that runs would generate for nobody."""
        for cycle in self._unanswered:
            cycle.disconnected = not cycle.response_complete
            cycle.message_event.set()
        super().connection_lost(exc)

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
