"""One HTTP connection: what it waits for and for how long, and how it ends without losing its last reply."""

import asyncio
import fcntl
import math
import socket
import struct
import sys
import termios
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, NamedTuple

import uvicorn
from starlette.responses import Response
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, RequestResponseCycle
from uvicorn.server import ServerState

from ledgerserve.protocol.errors import LedgerserveError, RequestError
from ledgerserve.transport.http.capacity import Capacity
from ledgerserve.transport.http.parser import MAX_HEAD_BYTES, HttpParser

Wait = Literal["headers", "body", "reply", "next request", "close"]

TIMEOUTS_S: dict[Wait, float] = {
    "headers": 30,
    "body": 60,  # How far it may fall behind `MIN_BODY_BYTES_PER_S`.
    "reply": math.inf,  # The scheduler has its watchdog, and the socket a timeout for unread bytes.
    "next request": 75,  # Longer than routers keep idle connections, or they would reuse one that is closing.
    "close": 15,
}
MIN_BODY_BYTES_PER_S = 2**10
_GATHERED_BYTES, _GATHERED_PIECES = 2**14, 4
_REQUEST_BYTES, _HEADER_BYTES = 2**10, 2**7  # Roughly, what Python's objects add to the text.
_LAST_DATA_SENT_MS = struct.Struct("44xI")  # In Linux's tcp_info.
CONNECTION_KEY = "ledgerserve.connection"  # In a request's scope,
DISCONNECT_KEY = "ledgerserve.disconnect"  # and so is a future that is done once its client has left.


class ErrorFormat(NamedTuple):
    """An error on a path, as a whole reply and as the last event of a stream."""

    reply: Callable[[str, LedgerserveError], Response]
    event: Callable[[str, LedgerserveError], bytes]


class _Flow(FlowControl):
    """uvicorn reads on after each reply, however many pipelined requests are still waiting."""

    is_full = False

    def resume_reading(self) -> None:
        if not self.is_full:
            super().resume_reading()


class HttpConnection(HttpParser):
    """It is also the transport of its cycles, so that every close is ours."""

    flow: _Flow

    def __init__(self, config: uvicorn.Config, state: ServerState, capacity: Capacity, errors: ErrorFormat) -> None:
        super().__init__(config, state)
        self._capacity, self._errors = capacity, errors
        self._wait: Wait | None = None
        self._deadline_s = math.inf
        self._heads: dict[RequestResponseCycle, int] = {}  # The memory of the last request, and of unanswered ones.
        self._unparsed = b""
        self._refusal: bytes | None = None  # It follows the replies to earlier requests. No more is parsed.
        self._last_event, self._between_events = b"", False
        self._gathered: list[bytes] = []
        self.in_head, self.written_s = True, time.monotonic()

    @property
    def is_replying(self) -> bool:
        """Whether the client still lacks a part of a reply."""
        return self in self.connections and (self._wait == "reply" or self._has_unsent_bytes())

    @property
    def can_shed(self) -> bool:
        return self._refusal is None and (self._wait != "reply" or self.in_head or bool(self._unparsed))

    def stalled_s(self) -> float:
        """How long no byte has left for the client. A write can wait far longer: until megabytes have left."""
        if sys.platform != "linux" or self.transport.is_closing():
            return math.inf
        info = self.transport.get_extra_info("socket").getsockopt(
            socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_SENT_MS.size
        )
        return float(_LAST_DATA_SENT_MS.unpack(info)[0] / 1000)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport)
        self._review()
        self._capacity.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._capacity.remove(self)
        self._drop_requests()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._refusal is not None:
            return
        if self._wait == "next request":
            self.in_head = True  # Blank lines begin no request, and would never end.
        elif self._wait == "body" and not self.cycle.response_complete:
            earned_s = self._deadline_s + len(data) / MIN_BODY_BYTES_PER_S
            self._deadline_s = min(earned_s, time.monotonic() + TIMEOUTS_S["body"])
            self._capacity.note_wait(self, waits=True)
        self._take(self._unparsed + data)
        self._capacity.make_room()

    def start_request(self) -> None:
        size = _REQUEST_BYTES + len(self.url) + sum(_HEADER_BYTES + len(name + value) for name, value in self.headers)
        self._capacity.check_room(self.url, size)
        self.scope[CONNECTION_KEY] = self  # type: ignore[literal-required]
        self.scope[DISCONNECT_KEY] = self.loop.create_future()  # type: ignore[literal-required]
        super().start_request()
        self.cycle.transport = self  # type: ignore[assignment]
        self._heads = {cycle: held for cycle, held in self._heads.items() if not cycle.response_complete}
        self._heads[self.cycle], self._wait = size, None

    def on_response_complete(self) -> None:
        if self.is_closing():
            return
        self._send_gathered()
        for cycle in self._heads:
            if cycle.response_complete:
                cycle.body = bytearray()  # What a refusal has left unread.
        super().on_response_complete()
        self._unset_keepalive_if_required()
        self._take(self._unparsed)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._note_wait()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._note_wait()

    def check_deadline(self, now_s: float) -> None:
        if now_s < self._deadline_s or self._wait is None:
            return
        timeout_s = TIMEOUTS_S[self._wait]
        if self.flow.read_paused or (self._wait in ("next request", "close") and self._has_unsent_bytes()):
            self._deadline_s = now_s + timeout_s
        elif self._wait == "close":
            self.abort()
        elif self._wait == "body":
            late = f"The body stopped, or fell {timeout_s:g} s behind {MIN_BODY_BYTES_PER_S} bytes a second."
            self.refuse(RequestError(f"{late} Send it again.", status=408))
        elif self.framing_bytes:
            self.refuse(RequestError(f"The headers were not complete after {timeout_s:g} s.", status=408))
        else:  # A client that has sent nothing would take a 408 for the reply to its next request.
            self.close()

    def refuse(self, error: LedgerserveError) -> None:
        """Answers the request that is being read, and closes. Earlier requests are answered first."""
        self._refusal = b"" if self._wait == "next request" else self._reply_to(self.url.decode("latin-1"), error)
        if self.in_body and self.cycle.response_started:
            self._refusal = b""
        elif self.in_body:
            _disconnect(self.cycle)
            del self._heads[self.cycle]
            if self.pipeline:
                self.pipeline.popleft()
        self._drop_input()
        self._review()

    def cut(self, error: LedgerserveError) -> None:
        """An open request gets the error as its reply, or a stream as its next event. A whole reply can only go on."""
        cycle = next((cycle for cycle in self._heads if not cycle.response_complete), None)
        if cycle is None or not cycle.response_started:
            self.write(self._reply_to(cycle.scope["path"], error) if cycle else b"")
            self.close()
        elif event := self._errors.event(cycle.scope["path"], error):
            self._last_event = b"%x\r\n%b\r\n0\r\n\r\n" % (len(event), event) if cycle.chunked_encoding else event
            self._end_stream()

    def write(self, data: bytes) -> None:
        """Small pieces of one turn leave together, as a head and its body do. Each write wakes the client."""
        if data and not self.is_closing():
            self._gathered.append(data)
            if len(data) > _GATHERED_BYTES or len(self._gathered) == _GATHERED_PIECES:
                self._send_gathered()
            elif len(self._gathered) == 1:
                self.loop.call_soon(self._send_gathered)
            begins_stream = data.startswith(b"HTTP/") and b"text/event-stream" in data
            self._between_events = begins_stream or data.endswith((b"\n\n", b"\n\n\r\n"))
            self._end_stream()

    def takes_events(self) -> bool:
        """Whether `write_events` may be called now, by a route that has begun a stream and is not sending."""
        return not (self.flow.write_paused or self._gathered or self._last_event or self.is_closing())

    def write_events(self, events: bytes, *, chunked: bool) -> None:
        """Whole events, past the layers of the app."""
        self._send(b"%x\r\n%b\r\n" % (len(events), events) if chunked else events)
        self.written_s = time.monotonic()

    def is_closing(self) -> bool:
        return self._wait == "close" or self.transport.is_closing()

    def close(self) -> None:
        """Reads on until the client closes too. Closing with bytes unread is a reset, which may destroy the reply."""
        if self.is_closing():
            return
        self._send_gathered()
        self._drop_requests()
        self._begin("close")
        self._capacity.note_held(self, 0)
        self.flow.is_full = False
        self.flow.resume_reading()
        self.flow.resume_writing()
        self._send_eof()

    def abort(self) -> None:
        self.transport.abort()

    def _send_gathered(self) -> None:
        pieces, self._gathered = self._gathered, []
        if pieces and not self.is_closing():
            self._send(b"".join(pieces))
            self.written_s = time.monotonic()

    def _send(self, data: bytes) -> None:
        self.transport.write(data)

    def _send_eof(self) -> None:
        with suppress(OSError):
            self.transport.write_eof()

    def _end_stream(self) -> None:
        if self._last_event and self._between_events and not self.is_closing():
            self._gathered.append(self._last_event)
            self.close()

    def _take(self, data: bytes) -> None:
        try:
            self._unparsed = self.parse(data)
        except LedgerserveError as error:
            self._wait = None
            self.refuse(error)
        else:
            self._review()

    def _review(self) -> None:
        """After anything that may have changed what it waits for, or what it holds."""
        unanswered = [cycle for cycle in self._heads if not cycle.response_complete]
        if self._refusal is not None and not unanswered:
            self.write(self._refusal)
            self.close()
            return
        wait: Wait = "body" if self.in_body else "headers" if self.in_head else "next request"
        if unanswered and not unanswered[0].more_body:
            wait = "reply"
        if wait != self._wait:
            self._begin(wait)
        arriving = self.framing_bytes + (_HEADER_BYTES * len(self.headers or ()) if self.in_head else 0)
        if self.in_body and self.flow.write_paused:  # Its route may be waiting to refuse it.
            arriving += len(self.cycle.body)
        self._capacity.note_held(self, sum(self._heads.values()) + arriving + len(self._unparsed))
        self.flow.is_full = len(self._unparsed) > MAX_HEAD_BYTES
        if self.flow.is_full:
            self.flow.pause_reading()
        elif wait != "body":  # Only a connection that is read shows that its client has left.
            self.flow.resume_reading()

    def _begin(self, wait: Wait) -> None:
        self._wait, self._deadline_s = wait, time.monotonic() + TIMEOUTS_S[wait]
        self._note_wait()

    def _note_wait(self) -> None:
        self._capacity.note_wait(self, waits=self._wait != "reply" or self.flow.write_paused)

    def _drop_input(self) -> None:
        self.parser = self.headers = self.scope = None  # type: ignore[assignment]
        self.in_head, self.framing_bytes, self.url, self._unparsed = False, 0, b"", b""

    def _drop_requests(self) -> None:
        """uvicorn would tell only the last of pipelined requests, so the one that runs would generate for nobody."""
        for cycle in self._heads:
            _disconnect(cycle)
        self._drop_input()
        self.pipeline.clear()
        self._heads, self._refusal, self.cycle = {}, b"", None  # type: ignore[assignment]

    def _reply_to(self, path: str, error: LedgerserveError) -> bytes:
        reply = self._errors.reply(path, error)
        headers = [*self.server_state.default_headers, *reply.raw_headers, (b"connection", b"close")]
        return b"".join(
            [STATUS_LINE[reply.status_code], *(b"%b: %b\r\n" % one for one in headers), b"\r\n", reply.body]
        )

    def _has_unsent_bytes(self) -> bool:
        """The kernel's count too: a container's network ends with its process."""
        if self._gathered or self.transport.get_write_buffer_size():
            return True
        if sys.platform != "linux" or self.transport.is_closing():
            return False
        return any(fcntl.ioctl(self.transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4)))


def _disconnect(cycle: RequestResponseCycle) -> None:
    cycle.disconnected = not cycle.response_complete
    cycle.message_event.set()
    if cycle.disconnected:
        cycle.scope[DISCONNECT_KEY].cancel()  # type: ignore[literal-required]
