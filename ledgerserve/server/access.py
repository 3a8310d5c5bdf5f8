"""The outermost layer: it gives each request an id, counts it, and logs how it ended."""

import json
import logging
import os
import re
import time
from collections.abc import Awaitable, Collection
from contextlib import suppress
from urllib.parse import parse_qsl

import msgspec
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ledgerserve.config.settings import Config
from ledgerserve.observability.context import HTTP_CONTEXT, HttpContext
from ledgerserve.observability.logs import ACCESS_LOGGER, set_log_level
from ledgerserve.protocol.control import Controller, HttpReply
from ledgerserve.protocol.errors import LedgerserveError
from ledgerserve.server.wire import error_response, status_of

access_logger, admin_logger = logging.getLogger(ACCESS_LOGGER), logging.getLogger("ledgerserve.admin")
access_logger.addHandler(logging.NullHandler())  # A program that embeds the server hears of a 4xx from its reply.

AdminRoutes = Collection[tuple[str, str]]  # Method and path.

REQUEST_ID = "x-request-id"
ADMIN_BODY_KEY = "ledgerserve.admin_body"  # In the scope of an admin request that was let in.
CLIENT_LEFT = 499
_ID_HEADER = REQUEST_ID.encode()
_PLAIN_ID = re.compile(rb"[\w.:/+=@|#~{}-]{1,200}")
_MOST_CHARS, _MOST_ARGUMENTS, _MOST_READ_BYTES = 500, 16, 2**16
_SECRET_NAME = re.compile(r"key|secret|password|auth|credential|token$", re.IGNORECASE)
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*@|(?<=\?)[^\s'\"]*=[^\s'\"]*")
_QUOTATION = re.compile(r": |(?<!\w)['\"]")


class AccessLog:
    def __init__(
        self, app: ASGIApp, config: Config, admin_routes: AdminRoutes = (), controller: Controller | None = None
    ) -> None:
        self._app, self._admin_routes, self._controller = app, admin_routes, controller
        self._log_level: str = config.log_level
        self._unlogged = tuple(config.uvicorn_access_log_exclude_prefixes or ())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = HttpContext(_request_id(scope), scope["headers"], time.monotonic())
        # A route's pattern also matches its path with a line feed at the end.
        method, path = scope["method"], scope["path"].removesuffix("\n")
        is_admin, status, refusal, ended = (method, path) in self._admin_routes, 0, b"", False
        if method == "HEAD" and ("GET", path) not in self._admin_routes:
            scope = {**scope, "method": "GET"}  # The server's own scope still says HEAD, so it sends no body.

        def noting_send(message: Message) -> Awaitable[None]:
            """No coroutine, since it runs for each chunk."""
            nonlocal status, refusal, ended
            if not status:
                status = message["status"]
                headers = [*message.get("headers", ()), (_ID_HEADER, context.request_id.encode())]
                return send({**message, "headers": headers})
            if not message.get("more_body"):
                refusal, ended = message.get("body", b"") if status >= 400 else b"", True
            return send(message)

        HTTP_CONTEXT.set(context)
        try:
            await self._app(scope, receive, noting_send)
            status = status or CLIENT_LEFT
        except Exception:
            context.failure = context.failure or LedgerserveError("The traceback follows.")
            raise
        finally:
            status = status or 500
            if self._controller:
                self._controller.record(
                    HttpReply(scope["route"].path if "route" in scope else "unrouted", method, status)
                )
                self._follow(self._controller.status().log_settings.log_level)
            outcome = max(status, status_of(context.failure)) if context.failure else status
            logger, level = admin_logger if is_admin else access_logger, _level(outcome)
            if logger.isEnabledFor(level) and (is_admin or outcome >= 400 or not path.startswith(self._unlogged)):
                line = _line(scope, method, status, time.monotonic() - context.began_s, context.request_id)
                if is_admin:
                    line += f" admin={_arguments(scope)}"
                if reason := str(context.failure or "") or _message_in(refusal):
                    line += _error(reason, whole=is_admin or outcome >= 500)
                elif not ended:
                    line += " (the client left)"
                logger.log(level, line)

    def _follow(self, log_level: str) -> None:
        """Another front end's process may have taken the request that changed it."""
        if log_level != self._log_level:
            self._log_level = log_level
            set_log_level(log_level)


def refusal_of_connection(path: str, error: LedgerserveError) -> Response:
    """The reply to a request that never reached the app, or that the server cut off."""
    response, request_id = error_response(path, error), _new_id()
    response.headers[REQUEST_ID] = request_id
    target, status = json.dumps(path.partition("?")[0][:_MOST_CHARS]), response.status_code
    access_logger.log(_level(status), "- - %s %d id=%s%s", target, status, request_id, _error(str(error), whole=True))
    return response


def _request_id(scope: Scope) -> str:
    for name, value in scope["headers"]:
        if name == _ID_HEADER and _PLAIN_ID.fullmatch(value):
            return str(value.decode())
    return _new_id()


def _new_id() -> str:
    return os.urandom(16).hex()


def _level(status: int) -> int:
    if status < 400 or status == CLIENT_LEFT:
        return logging.INFO
    return logging.ERROR if status == 500 else logging.WARNING


def _line(scope: Scope, method: str, status: int, took_s: float, request_id: str) -> str:
    """It begins as uvicorn's. The query is left out, since clients put keys there."""
    host, port = scope["client"] or ("-", 0)
    target = scope["raw_path"][:_MOST_CHARS].decode("latin-1").replace('"', "%22")  # The parser allows no controls.
    request = f"{method} {target} HTTP/{scope['http_version']}"
    return f'{host}:{port} - "{request}" {status} {1000 * took_s:.1f}ms id={request_id}'


def _arguments(scope: Scope) -> str:
    """An admin request's short arguments, as JSON."""
    if (body := scope.get(ADMIN_BODY_KEY)) is None:
        return "refused"
    given: dict[str, object] = dict(parse_qsl(scope["query_string"].decode("latin-1")))
    with suppress(ValueError, RecursionError):
        given |= msgspec.json.decode(body if len(body) <= _MOST_READ_BYTES else b"", type=dict[str, object])
    shown = {name[:_MOST_CHARS]: _shown(name, value) for name, value in list(given.items())[:_MOST_ARGUMENTS]}
    return json.dumps(shown)


def _shown(name: str, value: object) -> object:
    text = json.dumps(value)
    if _SECRET_NAME.search(name) or len(text) > _MOST_CHARS or _URL_SECRETS.search(text):
        return "..."
    is_nested = isinstance(value, dict) or (isinstance(value, list) and "{" in text)
    return "..." if is_nested else value


def _message_in(reply: bytes) -> str:
    """Of an error in any dialect, or in plain text."""
    try:
        found = msgspec.json.decode(reply)
    except ValueError:
        return "" if reply.startswith(b"<") else reply.decode(errors="replace").strip()
    while isinstance(found, dict):
        found = found.get("error") or found.get("message") or found.get("error_message")
    return str(found or "")


def _error(message: str, *, whole: bool) -> str:
    """What a refusal says after a colon or a quote may repeat the prompt."""
    message = message if whole else _QUOTATION.split(message, 1)[0].strip()
    return f" error={json.dumps(_URL_SECRETS.sub('...', message[:_MOST_CHARS]))}"
