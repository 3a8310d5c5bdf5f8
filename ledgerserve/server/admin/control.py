"""SGLang's routes that act on the scheduler."""

import asyncio
import time
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse

from ledgerserve.controller.client import SchedulerClient
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.protocol.messages import PauseMode, SequenceRequest
from ledgerserve.server.wire import json_response, read_body, takes

PROBE_TIMEOUT_S = 20
_PROBE_POLL_S = 0.02
_FLUSH_POLL_S = 0.05


class AbortRequest(msgspec.Struct):
    rid: str | None = None
    abort_all: bool | None = None


class PauseRequest(msgspec.Struct):
    mode: PauseMode | None = None


def admin_router(frontend: Frontend) -> APIRouter:
    """Every route here needs --admin-api-key, if there is one."""
    router, client = APIRouter(tags=["admin"]), frontend.client

    @router.get("/flush_cache", response_class=PlainTextResponse)
    @router.post("/flush_cache", response_class=PlainTextResponse)
    async def flush_cache(timeout: Annotated[float, Query(ge=0, le=3600)] = 0) -> Response:
        """Empties the prefix cache, waiting up to `timeout` seconds for requests to end."""
        deadline = time.monotonic() + timeout
        while (refusal := await client.flush()) and time.monotonic() < deadline:
            await asyncio.sleep(_FLUSH_POLL_S)
        return PlainTextResponse(f"{refusal or 'Cache flushed.'}\n", 400 if refusal else 200)

    @router.post("/abort_request", openapi_extra=takes(AbortRequest), response_class=PlainTextResponse)
    async def abort_request(request: Request) -> Response:
        """Ends one request, or all, with the finish reason `abort`. An unknown id is no error."""
        body = await read_body(request, AbortRequest)
        if body.abort_all:
            frontend.abort_all()
        elif body.rid:
            frontend.abort(body.rid)
        return PlainTextResponse()

    @router.post("/pause_generation", openapi_extra=takes(PauseRequest))
    async def pause_generation(request: Request) -> Response:
        """Stops computing. Open requests are aborted (the default), retracted, or kept in place."""
        await frontend.memory.pause((await read_body(request, PauseRequest)).mode or "abort")
        return json_response({"message": "Generation is paused.", "status": "ok"})

    @router.post("/continue_generation")
    async def continue_generation() -> Response:
        """Ends a pause."""
        await frontend.memory.resume()
        return json_response({"message": "Generation continues.", "status": "ok"})

    return router


def probe_router(client: SchedulerClient) -> APIRouter:
    router = APIRouter(tags=["monitoring"])

    @router.get("/health_generate", response_class=PlainTextResponse)
    async def health_generate() -> Response:
        """200 once the model finishes a step, or during a pause; else 503 with the reason."""
        reason = await _probe(client)
        return PlainTextResponse(reason or "", 503 if reason else 200)

    return router


async def _probe(client: SchedulerClient) -> str | None:
    before, deadline = list(client.reports), time.monotonic() + PROBE_TIMEOUT_S
    while not client.unhealthy():
        unproven = [
            rank for rank, now in enumerate(client.reports) if now.steps == before[rank].steps and not now.paused
        ]
        if not unproven:
            break
        if time.monotonic() > deadline:
            return f"The model has finished no step for {PROBE_TIMEOUT_S} s."
        # Anyone's step is proof. An earlier probe counts as open work too, so a rank never has more than one.
        if sequences := [
            SequenceRequest(tokens=[0], max_new_tokens=1, dp_rank=r) for r in unproven if not client.open_by_rank[r]
        ]:
            client.submit(sequences, lambda index, event: None, streaming=False)
        await asyncio.sleep(_PROBE_POLL_S)
    return client.unhealthy()
