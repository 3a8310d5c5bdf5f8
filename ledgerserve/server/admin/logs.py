"""SGLang's routes that change what is logged and traced."""

from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse

from ledgerserve.config.settings import Config, LogLevel, RequestLogLevel
from ledgerserve.protocol.control import ChangeLogSettings, Controller
from ledgerserve.protocol.errors import RequestError
from ledgerserve.server.wire import json_response, read_body, takes

_AT_START_ONLY = "log_requests_target", "dump_requests_folder", "crash_dump_folder"


class LoggingRequest(msgspec.Struct, omit_defaults=True):
    log_requests: bool | None = None
    log_requests_level: RequestLogLevel | None = None
    log_requests_format: Literal["text", "json"] | None = None
    log_level: LogLevel | Literal["DEBUG", "INFO", "WARNING", "ERROR"] | None = None
    log_requests_target: list[str] | None = None
    dump_requests_folder: str | None = None
    crash_dump_folder: str | None = None


def logs_router(controller: Controller, config: Config) -> APIRouter:
    router = APIRouter(tags=["admin"])

    @router.get("/configure_logging")
    @router.post("/configure_logging", openapi_extra=takes(LoggingRequest))
    async def configure_logging(request: Request) -> Response:
        """Changes the given settings for the requests that arrive from now on, and gives all."""
        changes = msgspec.to_builtins(await read_body(request, LoggingRequest))
        for name in (name for name in _AT_START_ONLY if changes.pop(name, None)):
            raise RequestError(f"No request may set `{name}`. Start the server with --log-requests-target.", name)
        if "log_level" in changes:
            changes["log_level"] = changes["log_level"].lower()
        return json_response(msgspec.to_builtins(await controller.admin(ChangeLogSettings(changes))))

    @router.get("/set_trace_level", response_class=PlainTextResponse)
    @router.post("/set_trace_level", response_class=PlainTextResponse)
    async def set_trace_level(level: Annotated[int, Query(ge=0, le=3)]) -> Response:
        """0 is off, and each further level adds spans."""
        if level and not config.enable_trace:
            raise RequestError("This server sends no traces. Start it with --enable-trace.", "level")
        await controller.admin(ChangeLogSettings({"trace_level": level}))
        return PlainTextResponse("success")

    return router
