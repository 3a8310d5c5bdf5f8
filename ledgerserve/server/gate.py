"""What every request passes on its way to a route: the key, the size limit, and a watch on the connection."""

import asyncio
import hmac
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ledgerserve.protocol.config import Config
from ledgerserve.protocol.errors import RequestError
from ledgerserve.server.limits import MAX_BODY_BYTES, MAX_BODY_SILENCE_S
from ledgerserve.server.metrics import Metrics
from ledgerserve.server.wire import error_response

OPEN_PATHS = frozenset({"/", "/health", "/health_generate", "/ready", "/metrics"})
CLIENT_LEFT = 499


class Gate:
    """Plain ASGI middleware: Starlette's BaseHTTPMiddleware hides disconnects and copies every chunk."""

    def __init__(self, app: ASGIApp, config: Config, metrics: Metrics, admin_paths: Collection[str]) -> None:
        self._app, self._config, self._metrics, self._admin_paths = app, config, metrics, admin_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        status: int | None = None

        async def noting_send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._serve(scope, receive, noting_send)
            status = status or CLIENT_LEFT
        finally:
            # The route's template, never the path: a label must not take its values from clients.
            endpoint = scope["route"].path if "route" in scope else "unrouted"
            self._metrics.count_http(endpoint, scope["method"], status or 500)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            self._check_key(scope["path"], headers)
            body = await _read_body(headers, receive)
        except RequestError as error:
            await error_response(scope["path"], error)(scope, receive, send)
            return
        if body is not None:
            await self._run_while_connected(scope, body, receive, send)

    def _check_key(self, path: str, headers: Headers) -> None:
        admin = path in self._admin_paths and self._config.admin_api_key is not None
        key = self._config.admin_api_key if admin else self._config.api_key
        if key is None or path in OPEN_PATHS:
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offers = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if not any(hmac.compare_digest(offer.encode("latin-1"), key.encode()) for offer in offers):
            flag = "--admin-api-key" if admin else "--api-key"
            message = f"Unauthorized. Send the server's {flag} as `Authorization: Bearer KEY`."
            raise RequestError(message, status=401, code="invalid_api_key")

    async def _run_while_connected(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Cancels the route when its client leaves, whether it is preparing, waiting or streaming."""

        async def replay() -> Message:
            return {"type": "http.request", "body": body}

        route = asyncio.ensure_future(self._app(scope, replay, send))
        # After the body, the next message can only be the disconnect.
        watch = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((route, watch), return_when=asyncio.FIRST_COMPLETED)
        finally:
            watch.cancel()
            route.cancel()
        if route.done():
            route.result()


async def _read_body(headers: Headers, receive: Receive) -> bytes | None:
    """None if the client left first."""
    chunks, size, declared = [], 0, int(headers.get("content-length", 0))
    while max(size, declared) <= MAX_BODY_BYTES:
        try:
            async with asyncio.timeout(MAX_BODY_SILENCE_S):
                message = await receive()
        except TimeoutError:
            raise RequestError(f"The body stopped for {MAX_BODY_SILENCE_S} s. Send it again.", status=408) from None
        if message["type"] == "http.disconnect":
            return None
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        if size <= MAX_BODY_BYTES and not message.get("more_body"):
            return b"".join(chunks)
    raise RequestError(f"The body is larger than the limit of {MAX_BODY_BYTES // 2**20} MiB. Split it.", status=413)
