"""The routes that act on the scheduler."""

import asyncio
import time
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse

from ledgerserve.protocol.control import AbortByRid, Controller, FlushCache, PauseGeneration, SetLayout
from ledgerserve.protocol.messages import PauseMode
from ledgerserve.protocol.phase import Layout
from ledgerserve.server.wire import json_response, read_body, takes

_FLUSH_POLL_S = 0.05


class AbortRequest(msgspec.Struct):
    rid: str | None = None
    abort_all: bool | None = None


class PauseRequest(msgspec.Struct):
    mode: PauseMode | None = None


class FlipRequest(msgspec.Struct):
    direction: Literal["tp_to_pp", "pp_to_tp"]


def admin_router(controller: Controller) -> APIRouter:
    """Every route here needs --admin-api-key, if there is one."""
    router = APIRouter(tags=["admin"])

    @router.get("/flush_cache", response_class=PlainTextResponse)
    @router.post("/flush_cache", response_class=PlainTextResponse)
    async def flush_cache(timeout: Annotated[float, Query(ge=0, le=3600)] = 0) -> Response:
        """Empties the prefix cache, waiting up to `timeout` seconds for requests to end."""
        deadline = time.monotonic() + timeout
        while (refusal := await controller.admin(FlushCache())) and time.monotonic() < deadline:
            await asyncio.sleep(_FLUSH_POLL_S)
        return PlainTextResponse(f"{refusal or 'Cache flushed.'}\n", 400 if refusal else 200)

    @router.post("/abort_request", openapi_extra=takes(AbortRequest), response_class=PlainTextResponse)
    async def abort_request(request: Request) -> Response:
        """Ends one request, or all, with the finish reason `abort`. An unknown id is no error."""
        body = await read_body(request, AbortRequest)
        if body.abort_all or body.rid:
            await controller.admin(AbortByRid(None if body.abort_all else body.rid))
        return PlainTextResponse()

    @router.post("/pause_generation", openapi_extra=takes(PauseRequest))
    async def pause_generation(request: Request) -> Response:
        """Stops computing. Open requests are aborted (the default), retracted, or kept in place."""
        await controller.admin(PauseGeneration((await read_body(request, PauseRequest)).mode or "abort"))
        return json_response({"message": "Generation is paused.", "status": "ok"})

    @router.post("/continue_generation")
    async def continue_generation() -> Response:
        """Ends a pause."""
        await controller.admin(PauseGeneration(None))
        return json_response({"message": "Generation continues.", "status": "ok"})

    @router.post("/phase_flip", openapi_extra=takes(FlipRequest))
    async def phase_flip(request: Request) -> Response:
        """Turns the TP ranks into a pipeline, or back. It answers when they have that layout."""
        layout: Layout = "pp" if (await read_body(request, FlipRequest)).direction == "tp_to_pp" else "tp"
        await controller.admin(SetLayout(layout))
        return json_response({"layout": layout, "message": f"The layout is {layout.upper()}.", "status": "ok"})

    return router
