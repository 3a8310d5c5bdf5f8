"""Sends bytes on a silent stream, so that proxies and clients do not take it for a dead connection."""

import asyncio
import time
from functools import partial

import msgspec
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ledgerserve.frontend.body import decode_body
from ledgerserve.frontend.limits import SMALL_BODY_BYTES
from ledgerserve.protocol.errors import LedgerserveError, RequestError
from ledgerserve.server.wire import DONE, EVENT_STREAM_HEADERS, JSON_LINES_HEADERS, Json, error_response, json_line, sse
from ledgerserve.transport.http.connection import CONNECTION_KEY, HttpConnection

_MESSAGES, _RESPONSES = "/v1/messages", "/v1/responses"
# SGLang's bench_serving fails on a comment, and a load tool may take a chunk without text for the first token.
_BLANK_LINES = b"\n\n"
_FILLERS = dict.fromkeys(("/generate", "/v1/completions", "/v1/chat/completions", _RESPONSES), _BLANK_LINES) | {
    _MESSAGES: sse({"type": "ping"}, "ping")
}
_OLLAMA = "/api/chat", "/api/generate"
_FILLERS |= dict.fromkeys(_OLLAMA, b" ")  # Its clients fail on a blank line, but JSON may begin with spaces.


class _Streamed(msgspec.Struct):
    stream: bool | None = None


class KeepAlive:
    """It stands behind the middleware, which has read the body and gives it whole at each `receive`."""

    def __init__(self, app: ASGIApp, interval_s: float) -> None:
        self._app, self._interval_s = app, interval_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") not in _FILLERS:
            await self._app(scope, receive, send)
            return
        reply = _Reply(scope, receive, send, self._interval_s)
        try:
            await self._app(scope, receive, reply.send)
        finally:
            reply.close()


class _Reply:
    """A route may wait before it answers, as for a sleeping model. Then the stream begins without it."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, interval_s: float) -> None:
        self._path, self._receive, self._send, self._interval_s = scope["path"], receive, send, interval_s
        self._connection: HttpConnection = scope[CONNECTION_KEY]  # Some events go straight to it.
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(interval_s, self._watch)
        self._filling: asyncio.Task[None] | None = None
        self._status: int | None = None  # The route's.
        self._streams: bool | None = None  # Most requests end before that is worth a second look at their bodies.
        self._is_sending = self._began_early = self._ended = False

    async def send(self, message: Message) -> None:
        self._is_sending = True
        if self._filling:
            await self._filling
        if self._status is None:
            self._status = message["status"]
            if not self._began_early:
                await self._send(message)
        else:
            self._ended = not message.get("more_body")
            if self._began_early and self._status != 200:
                message = {**message, "body": _as_event(self._path, msgspec.json.decode(message["body"]))}
            await self._send(message)
        self._is_sending = False

    def close(self) -> None:
        self._timer.cancel()
        if self._filling:
            self._filling.cancel()

    def _watch(self) -> None:
        if self._ended or self._streams is False or self._status not in (None, 200):
            return
        left_s = self._connection.written_s + self._interval_s - time.monotonic()
        if left_s <= 0 and not (self._is_sending or self._filling):
            self._filling = self._loop.create_task(self._fill())
        self._timer = self._loop.call_later(left_s if left_s > 0 else self._interval_s, self._watch)

    async def _fill(self) -> None:
        if self._streams is None:
            body = (await self._receive())["body"]
            streams = partial(_streams, body, by_default=self._path in _OLLAMA)
            self._streams = streams() if len(body) <= SMALL_BODY_BYTES else await asyncio.to_thread(streams)
        if self._streams and not self._is_sending:
            if self._status is None and not self._began_early:
                self._began_early = True
                headers = JSON_LINES_HEADERS if self._path in _OLLAMA else EVENT_STREAM_HEADERS
                await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            await self._send({"type": "http.response.body", "body": _FILLERS[self._path], "more_body": True})
        self._filling = None


def _streams(body: bytes, *, by_default: bool) -> bool:
    try:
        return by_default if (asked := decode_body(body, _Streamed).stream) is None else asked
    except RequestError:  # The route refuses it.
        return False


def error_event(path: str, error: LedgerserveError) -> bytes:
    """Ends a stream of this route."""
    return _as_event(path, msgspec.json.decode(error_response(path, error).body)) if path in _FILLERS else b""


def _as_event(path: str, refusal: Json) -> bytes:
    if path in _OLLAMA:
        return json_line(refusal)
    if path == _MESSAGES:
        return sse(refusal, "error")
    if path == _RESPONSES:  # The API's schema has the fields at the top, and the SDK raises only for `error`.
        return sse(refusal["error"] | refusal | {"type": "error", "sequence_number": 0}, "error")
    return sse(refusal) + DONE
