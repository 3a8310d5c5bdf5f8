"""What every request passes on its way to a route: the key, the reading of its body, and a watch on the connection."""

import asyncio
import hmac
import io
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ledgerserve.config.settings import Config
from ledgerserve.controller.metrics import Metrics
from ledgerserve.frontend.limits import MAX_BODY_BYTES, MAX_BODY_SILENCE_S
from ledgerserve.frontend.quota import CURRENT_ACCOUNT, Account, Quotas, Share
from ledgerserve.protocol.errors import RequestError, UnavailableError
from ledgerserve.server.admin.monitoring import status_page
from ledgerserve.server.encodings import Recoding, recodings
from ledgerserve.server.wire import error_response, status_of
from ledgerserve.transport.http.connection import CONNECTION_KEY

OPEN_PATHS = frozenset({"/health", "/health_generate", "/ready", "/metrics"})
CLIENT_LEFT = 499
_SLICE_BYTES = 2**16

AdminRoutes = Collection[tuple[str, str]]  # Method and path.


class RequestMiddleware:
    """Plain ASGI middleware: Starlette's BaseHTTPMiddleware hides disconnects and copies every chunk."""

    def __init__(
        self, app: ASGIApp, config: Config, metrics: Metrics, pool_tokens: int, admin_routes: AdminRoutes
    ) -> None:
        self._app, self._config, self._metrics, self._admin_routes = app, config, metrics, admin_routes
        self._quotas = Quotas(config.max_queued_tokens, pool_tokens, config.max_queued_image_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        status: int | None = None
        # A route's pattern also matches its path with a line feed at the end.
        method, path = scope["method"], scope["path"].removesuffix("\n")
        if method == "HEAD" and ("GET", path) not in self._admin_routes:
            scope = {**scope, "method": "GET"}  # The server's own scope still says HEAD, so it sends no body.

        async def noting_send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._serve(scope, path, receive, noting_send)
            status = status or CLIENT_LEFT
        finally:
            # The route's template, never the path: a label must not take its values from clients.
            endpoint = scope["route"].path if "route" in scope else "unrouted"
            self._metrics.count_http(endpoint, method, status or 500)

    async def _serve(self, scope: Scope, path: str, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        account = Account(self._quotas, scope.get(CONNECTION_KEY))
        try:
            self._check_access(scope["method"], path, headers)
            if (body := await _read_body(headers, receive, account.body)) is not None:
                for recoding in recodings(headers):
                    body = await _recode(body, recoding, account.body)
                await self._run_while_connected(scope, body, receive, send, account)
        except (RequestError, UnavailableError) as error:
            # A browser cannot send the key before the page, which holds no data, has asked for it.
            is_page = scope["path"] == "/" and status_of(error) == 401
            response = status_page(401) if is_page else error_response(scope["path"], error)
            if response.status_code == 405:
                response.headers["Allow"] = "GET, POST"
            if "expect" in headers and not account.body.held:  # The next request would be taken for its body.
                response.headers["Connection"] = "close"
            await response(scope, receive, send)
        finally:
            account.close()

    def _check_access(self, method: str, path: str, headers: Headers) -> None:
        if method == "HEAD":  # FastAPI would run the GET, which on an admin route changes something.
            raise RequestError(f"HEAD is not allowed on {path}. Use POST.", status=405)
        commands = (method, path) in self._admin_routes
        # These need no JSON body, so a browser would send them for any page without asking us first.
        if commands and headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise RequestError("Pages of other sites may not call this route. Call it directly.", status=403)
        admin = commands and self._config.admin_api_key is not None
        key = self._config.admin_api_key if admin else self._config.api_key
        if key is None or path in OPEN_PATHS:
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offers = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if not any(hmac.compare_digest(offer.encode("latin-1"), key.encode()) for offer in offers):
            flag = "--admin-api-key" if admin else "--api-key"
            message = f"Unauthorized. Send the server's {flag} as `Authorization: Bearer KEY`."
            raise RequestError(message, status=401, code="invalid_api_key")

    async def _run_while_connected(
        self, scope: Scope, body: bytes, receive: Receive, send: Send, account: Account
    ) -> None:
        """Cancels the route when its client leaves, whether it is preparing, waiting or streaming."""

        async def replay() -> Message:
            return {"type": "http.request", "body": body}

        CURRENT_ACCOUNT.set(account)
        route = asyncio.ensure_future(self._app(scope, replay, _Sender(send, account)))
        # After the body, the next message can only be the disconnect.
        watch = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((route, watch), return_when=asyncio.FIRST_COMPLETED)
        finally:
            watch.cancel()
            route.cancel()
        if route.done():
            route.result()


class _Sender:
    """Keeps a large message on the request's account until the client has taken it, and notes when it takes nothing."""

    def __init__(self, send: Send, account: Account) -> None:
        self._send, self._account = send, account

    async def __call__(self, message: Message) -> None:
        body = message.get("body", b"")
        if len(body) <= _SLICE_BYTES:
            with self._account.sending():
                await self._send(message)
            return
        # Given whole, it would lie in the connection's buffer, uncounted, after the request has ended.
        self._account.output.add(len(body))
        for end in range(_SLICE_BYTES, len(body) + _SLICE_BYTES, _SLICE_BYTES):
            more = end < len(body) or message.get("more_body", False)
            await self({**message, "body": body[end - _SLICE_BYTES : end], "more_body": more})
        self._account.output.add(-len(body))


async def _read_body(headers: Headers, receive: Receive, share: Share) -> bytes | None:
    """None if the client left first."""
    body = io.BytesIO()  # It grows in place, and `getvalue` makes no copy.
    _check_size(int(headers.get("content-length", 0)))
    while True:
        try:
            async with asyncio.timeout(MAX_BODY_SILENCE_S):
                message = await receive()
        except TimeoutError:
            raise RequestError(f"The body stopped for {MAX_BODY_SILENCE_S} s. Send it again.", status=408) from None
        if message["type"] == "http.disconnect":
            return None
        _append(body, message.get("body", b""), share)
        if not message.get("more_body"):
            return body.getvalue()


async def _recode(body: bytes, recoding: Recoding, share: Share) -> bytes:
    plain = io.BytesIO()
    for piece in recoding(body):
        _append(plain, piece, share)
        await asyncio.sleep(0)
    share.add(-len(body))
    return plain.getvalue()


def _append(body: io.BytesIO, piece: bytes, share: Share) -> None:
    _check_size(body.tell() + len(piece))
    share.reserve(len(piece))
    body.write(piece)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise RequestError(f"The body is larger than the limit of {MAX_BODY_BYTES // 2**20} MiB. Split it.", status=413)
