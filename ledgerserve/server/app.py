"""Puts the routes together, and answers every failure in the shape of its route's dialect."""

import inspect
from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from ledgerserve.frontend.chat.chat import Chat
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.frontend.quota import MakeQuota, Quota, Quotas
from ledgerserve.observability.context import note_failure
from ledgerserve.protocol.errors import UNEXPECTED, LedgerserveError, RequestError
from ledgerserve.protocol.version import VERSION
from ledgerserve.server.abilities import Abilities
from ledgerserve.server.access import AccessLog, AdminRoutes
from ledgerserve.server.admin.adapters import adapters_router
from ledgerserve.server.admin.control import admin_router
from ledgerserve.server.admin.logs import logs_router
from ledgerserve.server.admin.memory import memory_admin_router, memory_router
from ledgerserve.server.admin.monitoring import monitoring_router
from ledgerserve.server.admin.profiling import profiling_router
from ledgerserve.server.admin.weights import weights_router
from ledgerserve.server.anthropic.messages import messages_router
from ledgerserve.server.cors import with_cors
from ledgerserve.server.keep_alive import KeepAlive
from ledgerserve.server.middleware import RequestMiddleware
from ledgerserve.server.model_router import ModelRouter
from ledgerserve.server.native.info import info_router
from ledgerserve.server.native.routes import native_router
from ledgerserve.server.ollama.models import ollama_models_router
from ledgerserve.server.ollama.routes import ollama_router
from ledgerserve.server.openai.chat import chat_router
from ledgerserve.server.openai.completions import completions_router
from ledgerserve.server.openai.responses import responses_router
from ledgerserve.server.retrieval.rerank import rerank_router
from ledgerserve.server.retrieval.score import score_router
from ledgerserve.server.retrieval.vectors import vectors_router
from ledgerserve.server.wire import OLLAMA_PREFIX, SCHEMAS_KEY, error_response

_ERROR_SCHEMA = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["message", "type"],
            "properties": {
                "message": {"type": "string"},
                "type": {"type": "string"},
                "param": {"type": ["string", "null"], "description": "The field at fault."},
                "code": {"type": ["string", "null"]},
            },
        }
    },
}
_FAILURE = {
    "description": "An error. The health routes and a refused flush give it as plain text.",
    "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}, "text/plain": {}},
}

_OLLAMA_ERROR_SCHEMA = {"type": "object", "required": ["error"], "properties": {"error": {"type": "string"}}}
_OLLAMA_FAILURE = {"description": "An error.", "content": {"application/json": {"schema": _OLLAMA_ERROR_SCHEMA}}}


class _App(FastAPI):
    unserved: Sequence[str] = ()  # The paths that none of the server's models can answer.
    plain_routes: dict[tuple[str, str], APIRoute]  # By method and path: those that take nothing but the request.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A plain route needs none of FastAPI's layers, which would cost more than the route, and wrap each chunk."""
        if (route := self.plain_routes.get((scope.get("method", ""), scope.get("path", "")))) is None:
            await super().__call__(scope, receive, send)
            return
        scope["route"], request = route, Request(scope, receive)
        try:
            response = await route.endpoint(request)
        except LedgerserveError as error:
            response = await _answer(request, error)
        except Exception as error:
            await (await _answer(request, error))(scope, receive, send)
            raise
        await response(scope, receive, send)

    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema is None:
            spec = get_openapi(title=self.title, version=self.version, routes=self.routes, servers=self.servers)
            for path in self.unserved:
                del spec["paths"][path]
            schemas = spec.setdefault("components", {}).setdefault("schemas", {})
            schemas["Error"] = _ERROR_SCHEMA
            for path, operations in spec["paths"].items():
                for operation in operations.values():
                    schemas |= operation.pop(SCHEMAS_KEY, {})
                    if path.startswith(OLLAMA_PREFIX):
                        operation["responses"] |= dict.fromkeys(("4XX", "5XX"), _OLLAMA_FAILURE)
            self.openapi_schema = spec
        return self.openapi_schema


def quotas_of(served: Sequence[Frontend], make: MakeQuota = Quota) -> Quotas:
    config, pool_tokens = served[0].config, max(one.controller.status().pool_tokens for one in served)
    return Quotas(config.max_queued_tokens, pool_tokens, config.max_queued_image_bytes, make)


def create_app(served: Sequence[Frontend], quotas: Quotas) -> ASGIApp:
    first, abilities, apps = served[0], Abilities(served), {}
    for frontend in served:
        (routes, admin_routes), name = _model_app(frontend, served, abilities), frontend.config.model_name
        apps[name] = abilities.guarding(name, KeepAlive(routes, first.config.stream_keep_alive))
    app = ModelRouter(apps, served, abilities.models_by_path) if len(apps) > 1 else apps[first.config.model_name]
    app = with_cors(RequestMiddleware(app, first.config, quotas, admin_routes), first.config, admin_routes)
    return AccessLog(app, first.config, admin_routes, first.controller)


def _model_app(frontend: Frontend, served: Sequence[Frontend], abilities: Abilities) -> tuple[FastAPI, AdminRoutes]:
    app = _App(
        title="ledgerserve",
        version=VERSION,
        # FastAPI's documentation pages load their scripts from other hosts.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        servers=[{"url": root_path}] if (root_path := frontend.config.fastapi_root_path) else None,
        responses={"4XX": _FAILURE, "5XX": _FAILURE},
        exception_handlers=dict.fromkeys((LedgerserveError, HTTPException, RequestValidationError, Exception), _answer),
    )
    app.unserved = [path for path, able in abilities.models_by_path.items() if not able]
    controller, chat = frontend.controller, Chat(frontend)
    admin = (
        admin_router(controller),
        memory_admin_router(controller),
        weights_router(controller),
        adapters_router(controller),
        profiling_router(controller),
        logs_router(controller, frontend.config),
    )
    routers = (
        vectors_router(frontend),
        chat_router(frontend, chat),
        completions_router(frontend),
        responses_router(frontend, chat),
        messages_router(frontend, chat),
        native_router(frontend, chat),
        rerank_router(frontend),
        score_router(frontend, abilities),
        info_router(frontend, chat.template, served),
        ollama_router(frontend, chat),
        ollama_models_router(frontend, chat.template, served),
        monitoring_router(controller, served),
        memory_router(controller),
        *admin,
    )
    for router in routers:
        app.include_router(router)
    app.plain_routes = {key: route for key, route in _routes_of(routers).items() if _is_plain(route)}
    return app, _routes_of(admin).keys()


def _routes_of(routers: Sequence[APIRouter]) -> dict[tuple[str, str], APIRoute]:
    routes = [route for router in routers for route in router.routes if isinstance(route, APIRoute)]
    return {(method, route.path): route for route in routes for method in route.methods or ()}


def _is_plain(route: APIRoute) -> bool:
    signature = inspect.signature(route.endpoint)
    is_direct = list(signature.parameters) == ["request"] and signature.return_annotation is Response
    return is_direct and not route.dependencies


async def _answer(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, LedgerserveError):
        note_failure(error)  # A stream that has waited long has its 200 already.
        return error_response(path, error)
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        param = str(first["loc"][-1])
        return error_response(path, RequestError(f"`{param}` is invalid: {first['msg']}.", param))
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {path[:200]}. /openapi.json lists the routes."
        response = error_response(path, RequestError(message, status=error.status_code))
        response.headers.update(error.headers or {})
        return response
    # It is raised again after this answer, so the traceback reaches the log.
    return error_response(path, LedgerserveError(UNEXPECTED))
