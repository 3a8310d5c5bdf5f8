"""The routes that show how the server is doing."""

from collections.abc import Sequence
from importlib import resources

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from ledgerserve.controller.ledger_view import ledger_row
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.protocol.control import Controller, Health, ProbeHealth, ReadHealth, ReadLoads, RenderMetrics
from ledgerserve.server.wire import json_response

PAGE_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; connect-src 'self'; img-src data:; "
    "frame-ancestors 'none'"
)


def status_page(status: int) -> Response:
    """The page holds no data, and asks for the API key itself, so it also serves as the body of a 401."""
    page = resources.files("ledgerserve.server.admin").joinpath("status.html").read_bytes()
    return HTMLResponse(page, status, headers={"Content-Security-Policy": PAGE_POLICY})


def monitoring_router(controller: Controller, served: Sequence[Frontend]) -> APIRouter:
    """Only /health_generate is about one model. The others speak for all."""
    router, controllers = APIRouter(tags=["monitoring"]), {one.config.model_name: one.controller for one in served}

    async def healths() -> list[Health]:
        return [await one.admin(ReadHealth()) for one in controllers.values()]

    @router.get("/health", response_class=PlainTextResponse)
    async def health() -> Response:
        """200 while every replica finishes steps, has nothing pending or is restarting; else 503 with the reason."""
        unhealthy, _, degraded, restarting = zip(*await healths(), strict=True)
        return _verdict(*unhealthy, *degraded, notice=" ".join(filter(None, restarting)))

    @router.get("/ready", response_class=PlainTextResponse)
    @router.get("/ping", response_class=PlainTextResponse)
    @router.post("/ping", response_class=PlainTextResponse)
    async def ready() -> Response:
        """As /health, but 200 while some replica serves, and 503 while an operator has released every model."""
        unhealthy, unready, *_ = zip(*await healths(), strict=True)
        return _verdict(*unhealthy, unready[0] if all(unready) else None)

    @router.get("/health_generate", response_class=PlainTextResponse)
    async def health_generate() -> Response:
        """200 once the model finishes a step, or during a pause; else 503 with the reason."""
        return _verdict(await controller.admin(ProbeHealth()))

    @router.get("/ledger")
    async def ledger(model: str = "") -> Response:
        """The ledger of each rank, as of its last step. `model` chooses among several."""
        several = len(controllers) > 1
        ranks = [
            ({"model": name} if several else {}) | ledger_row(load.report, one.status().workers[0])
            for name, one in controllers.items()
            if not several or model in ("", name)
            for load in await one.admin(ReadLoads())
        ]
        return json_response({"ranks": ranks})

    @router.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(await controller.admin(RenderMetrics()), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @router.get("/", include_in_schema=False)
    async def status() -> Response:
        return status_page(200)

    return router


def _verdict(*problems: str | None, notice: str = "") -> Response:
    problem = next(filter(None, problems), None)
    return PlainTextResponse(problem or notice, 503 if problem else 200)
