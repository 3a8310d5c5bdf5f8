"""What pages of other sites may do."""

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from ledgerserve.config.settings import Config
from ledgerserve.server.access import REQUEST_ID, AdminRoutes


def with_cors(app: ASGIApp, config: Config, admin_routes: AdminRoutes) -> ASGIApp:
    """It stands before the check of the key, which a preflight lacks. Admin routes get no CORS headers."""
    if not config.allowed_origins:
        return app
    open_app = CORSMiddleware(
        app,
        allow_origins=config.allowed_origins,
        allow_methods=config.allowed_methods or ["*"],
        allow_headers=config.allowed_headers or ["*"],
        allow_credentials=config.allow_credentials,
        expose_headers=[REQUEST_ID, "retry-after"],
    )

    async def choose(scope: Scope, receive: Receive, send: Send) -> None:
        headers, method = Headers(scope=scope), scope["method"]
        if method == "OPTIONS":
            method = headers.get("access-control-request-method", method)
        is_open = "origin" in headers and (method, scope["path"].removesuffix("\n")) not in admin_routes
        await (open_app if is_open else app)(scope, receive, send)

    return choose


def is_from_another_site(headers: Headers) -> bool:
    """Browsers send the first header only to HTTPS and to loopback."""
    if site := headers.get("sec-fetch-site"):
        return site in ("cross-site", "same-site")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
