"""What every route needs from HTTP: a validated body, JSON and event-stream replies, and errors in its dialect."""

import asyncio
import io
import math
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from itertools import chain
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ledgerserve.frontend.body import Body
from ledgerserve.frontend.generation import GenerationError
from ledgerserve.frontend.limits import SMALL_BODY_BYTES
from ledgerserve.frontend.quota import current_account
from ledgerserve.observability.context import note_failure
from ledgerserve.protocol.errors import LedgerserveError, RequestError, UnavailableError
from ledgerserve.server.rows import json_pieces

T = TypeVar("T")
Json = dict[str, Any]

DONE = b"data: [DONE]\n\n"
SCHEMAS_KEY = "x-schemas"
EVENT_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)
JSON_LINES_HEADERS = ((b"content-type", b"application/x-ndjson"), *EVENT_STREAM_HEADERS[1:])
OLLAMA_PREFIX = "/api/"

_ENCODER = msgspec.json.Encoder()
_JSON = ("/json", "+json")
_OPENAI_TYPES = {401: "authentication_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}

_WHOLE_REPLY_BYTES, _PIECE_BYTES, _LARGE_BODY_BYTES = 2**16, 2**17, 2**20
# This work holds the GIL, so with a thread for each request the event loop would wait for them all in turn.
_large_bodies, _long_replies = (ThreadPoolExecutor(1, thread_name_prefix=name) for name in ("bodies", "replies"))


async def read_body(request: Request, kind: type[T]) -> T:
    """`kind` is a msgspec struct. Its optional fields are `X | None = None`, so that null equals absent."""
    # The middleware gives it whole. `request.body` would make a copy, unless it finds this.
    data = request._body = (await request.receive())["body"]
    # Any web page may post a form or plain text to a server on loopback; JSON it may not.
    is_json = request.headers.get("content-type", "/json").partition(";")[0].strip().lower().endswith(_JSON)
    if data and not is_json and not _is_ollamas_curl(request):
        raise RequestError("The body must be JSON. Send the header `Content-Type: application/json`.")
    is_small = len(data) <= SMALL_BODY_BYTES
    body = Body(data, kind) if is_small else await _off_the_loop(data, lambda: Body(data, kind))
    current_account().input.reserve(body.cost)
    return body.decode() if is_small else await _off_the_loop(data, body.decode)


def _is_ollamas_curl(request: Request) -> bool:
    """Ollama's examples name no type, so curl calls their bodies forms. A browser's post would name its origin."""
    return request.scope["route"].path.startswith(OLLAMA_PREFIX) and "origin" not in request.headers


async def _off_the_loop(data: bytes, job: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(
        _large_bodies if len(data) > _LARGE_BODY_BYTES else None, job
    )


def takes(kind: type, *, streams: bool = False, lines: bool = False) -> Json:
    """The `openapi_extra` of a route that reads this body. The app moves the schemas among the components."""
    prefix = f"{kind.__name__}."  # Dialects reuse names such as Message.
    (schema,), parts = msgspec.json.schema_components([kind], ref_template=f"#/components/schemas/{prefix}{{name}}")
    types = {"application/json": True, "text/event-stream": streams, "application/x-ndjson": lines}
    content: Json = {name: {} for name, given in types.items() if given}
    return {
        "requestBody": {
            "required": bool(parts[kind.__name__].get("required")),
            "content": {"application/json": {"schema": schema}},
        },
        "responses": {"200": {"content": content}},
        SCHEMAS_KEY: {prefix + name: part for name, part in parts.items()},
    }


def json_response(payload: object, status: int = 200) -> Response:
    pieces = json_pieces(payload)
    first, rest = _gather(pieces, _WHOLE_REPLY_BYTES), next(pieces, None)
    if rest is None:
        return Response(first, status, media_type="application/json")
    return _LongResponse(chain([first, rest], pieces), status)


def _gather(pieces: Iterator[bytes], size: float) -> bytes:
    """Joins pieces until they have this size, without holding them twice."""
    gathered = io.BytesIO(next(pieces, b""))
    gathered.seek(0, io.SEEK_END)
    while gathered.tell() < size and (piece := next(pieces, None)) is not None:
        gathered.write(piece)
    return gathered.getvalue()


class _LongResponse(Response):
    """Is written only as fast as the client reads it."""

    def __init__(self, pieces: Iterator[bytes], status: int) -> None:
        super().__init__(status_code=status)
        self.raw_headers, self._pieces = [(b"content-type", b"application/json")], pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        while piece := await asyncio.wrap_future(_long_replies.submit(_gather, self._pieces, _PIECE_BYTES)):
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body"})


def sse(payload: object, event: str | None = None) -> bytes:
    data = _one_line(payload)
    return b"data: %b\n\n" % data if event is None else b"event: %b\ndata: %b\n\n" % (event.encode(), data)


def json_line(payload: object) -> bytes:
    return _one_line(payload) + b"\n"


def _one_line(payload: object) -> bytes:
    # Some clients cut lines as str.splitlines does, which also cuts at these three characters.
    try:
        data = _ENCODER.encode(payload)
    except TypeError:  # It holds `Rows`, or an array.
        data = _gather(json_pieces(payload), math.inf)
    if not data.isascii():
        data = data.replace(b"\xc2\x85", rb"\u0085").replace(b"\xe2\x80\xa8", rb"\u2028")
        data = data.replace(b"\xe2\x80\xa9", rb"\u2029")
    return data


def status_of(error: LedgerserveError) -> int:
    if isinstance(error, RequestError | GenerationError):
        return error.status
    return 503 if isinstance(error, UnavailableError) else 500


def openai_error(error: LedgerserveError) -> Json:
    param, code = (error.param, error.code) if isinstance(error, RequestError) else (None, None)
    kind = _OPENAI_TYPES.get(status_of(error), "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": param, "code": code}}


def anthropic_error(error: LedgerserveError) -> Json:
    kind = _ANTHROPIC_TYPES.get(status_of(error), "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def ollama_error(error: LedgerserveError) -> Json:
    return {"error": str(error)}


def error_response(path: str, error: LedgerserveError) -> Response:
    """Routes only raise; the app answers with this."""
    dialects = ("/v1/messages", anthropic_error), (OLLAMA_PREFIX, ollama_error)
    body_of = next((body_of for prefix, body_of in dialects if path.startswith(prefix)), openai_error)
    response = json_response(body_of(error), status_of(error))
    if isinstance(error, UnavailableError):
        response.headers["Retry-After"] = str(error.retry_after_s or 1)
    elif response.status_code == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def openai_failure(error: GenerationError) -> bytes:
    return sse(openai_error(error)) + DONE


class EventStream(Response):
    """Sends `events`, as they are. Calls `close` however it ends; a disconnect reaches it as a cancellation."""

    def __init__(
        self,
        events: AsyncGenerator[bytes, None],
        close: Callable[[], None],
        failure: Callable[[GenerationError], bytes] = openai_failure,
        headers: Sequence[tuple[bytes, bytes]] = EVENT_STREAM_HEADERS,
    ) -> None:
        super().__init__()
        self.raw_headers = list(headers)
        self._events, self._close, self._failure = events, close, failure

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last = b""
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            async with aclosing(self._events) as events:
                async for event in events:
                    await send({"type": "http.response.body", "body": event, "more_body": True})
        except GenerationError as error:
            note_failure(error)
            last = self._failure(error)
        finally:
            self._close()
        await send({"type": "http.response.body", "body": last})
