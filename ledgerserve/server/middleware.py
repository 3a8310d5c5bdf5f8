"""What every request passes on its way to a route: the key, the reading of its body, and a watch on the connection."""

import asyncio
import hmac
import io
from collections.abc import Awaitable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ledgerserve.config.settings import Config
from ledgerserve.frontend.limits import MAX_BODY_BYTES, MAX_TENSOR_BODY_BYTES
from ledgerserve.frontend.quota import CURRENT_ACCOUNT, Account, Quotas, Share
from ledgerserve.protocol.errors import RequestError, UnavailableError
from ledgerserve.server.access import ADMIN_BODY_KEY, AdminRoutes
from ledgerserve.server.admin.monitoring import status_page
from ledgerserve.server.cors import is_from_another_site
from ledgerserve.server.encodings import Recoding, recodings
from ledgerserve.server.wire import error_response, status_of
from ledgerserve.transport.http.connection import CONNECTION_KEY, DISCONNECT_KEY, HttpConnection

OPEN_PATHS = frozenset({"/health", "/health_generate", "/ready", "/ping", "/metrics"})
_SLICE_BYTES = 2**16


class RequestMiddleware:
    """Plain ASGI middleware: Starlette's BaseHTTPMiddleware hides disconnects and copies every chunk."""

    def __init__(self, app: ASGIApp, config: Config, quotas: Quotas, admin_routes: AdminRoutes) -> None:
        self._app, self._config, self._quotas, self._admin_routes = app, config, quotas, admin_routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A route's pattern also matches its path with a line feed at the end.
        headers, path = Headers(scope=scope), scope["path"].removesuffix("\n")
        account = Account(self._quotas, scope[CONNECTION_KEY])
        send = _Sender(send, account, scope[CONNECTION_KEY]).send
        try:
            self._check_access(scope["method"], path, headers)
            limit = MAX_TENSOR_BODY_BYTES if path == "/update_weights_from_tensor" else MAX_BODY_BYTES
            if (body := await _read_body(headers, receive, account.body, limit)) is not None:
                for recoding in recodings(headers):
                    body = await _recode(body, recoding, account.body, limit)
                if (scope["method"], path) in self._admin_routes:
                    scope[ADMIN_BODY_KEY] = body
                await self._run_while_connected(scope, body, send, account)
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
        if commands and is_from_another_site(headers):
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

    async def _run_while_connected(self, scope: Scope, body: bytes, send: Send, account: Account) -> None:
        """Cancels the route when its client leaves, whether it is preparing, waiting or streaming."""

        async def replay() -> Message:
            return {"type": "http.request", "body": body}

        def cancel(_: object) -> None:
            assert task is not None
            task.cancel()

        CURRENT_ACCOUNT.set(account)
        task, disconnect = asyncio.current_task(), scope[DISCONNECT_KEY]
        disconnect.add_done_callback(cancel)
        try:
            await self._app(scope, replay, send)
        except asyncio.CancelledError:
            if not disconnect.done():
                raise
        finally:
            disconnect.remove_done_callback(cancel)


class _Sender:
    """Keeps a large message on the request's account until the client has taken it, and notes when it takes nothing."""

    def __init__(self, send: Send, account: Account, connection: HttpConnection) -> None:
        self._send, self._account, self._flow = send, account, connection.flow

    def send(self, message: Message) -> Awaitable[None]:
        """No coroutine, which would cost each chunk of a stream a frame."""
        if len(message.get("body", b"")) > _SLICE_BYTES:
            return self._send_slices(message)
        return self._send_blocked(message) if self._flow.write_paused else self._send(message)

    async def _send_blocked(self, message: Message) -> None:
        with self._account.sending():
            await self._send(message)

    async def _send_slices(self, message: Message) -> None:
        body = message["body"]
        # Given whole, it would lie in the connection's buffer, uncounted, after the request has ended.
        self._account.output.add(len(body))
        for end in range(_SLICE_BYTES, len(body) + _SLICE_BYTES, _SLICE_BYTES):
            more = end < len(body) or message.get("more_body", False)
            await self.send({**message, "body": body[end - _SLICE_BYTES : end], "more_body": more})
        self._account.output.add(-len(body))


async def _read_body(headers: Headers, receive: Receive, share: Share, limit: int) -> bytes | None:
    """None if the client left first. The connection has the deadline."""
    body = io.BytesIO()  # It grows in place, and `getvalue` makes no copy.
    _check_size(int(headers.get("content-length", 0)), limit)
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            return None
        _append(body, message.get("body", b""), share, limit)
        if not message.get("more_body"):
            return body.getvalue()


async def _recode(body: bytes, recoding: Recoding, share: Share, limit: int) -> bytes:
    plain = io.BytesIO()
    for piece in recoding(body):
        _append(plain, piece, share, limit)
        await asyncio.sleep(0)
    share.add(-len(body))
    return plain.getvalue()


def _append(body: io.BytesIO, piece: bytes, share: Share, limit: int) -> None:
    _check_size(body.tell() + len(piece), limit)
    share.reserve(len(piece))
    body.write(piece)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RequestError(f"The body is larger than the limit of {limit // 2**20} MiB. Split it.", status=413)
