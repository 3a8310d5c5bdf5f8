"""The routes that show how the server is doing."""

from collections.abc import Sequence
from importlib import resources

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from ledgerserve.controller.ledger_view import ledger_row
from ledgerserve.controller.metrics import Metrics, render
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.protocol.control import Controller, ProbeHealth
from ledgerserve.server.wire import json_response

PAGE_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; connect-src 'self'; img-src data:; "
    "frame-ancestors 'none'"
)


def status_page(status: int) -> Response:
    """The page holds no data, and asks for the API key itself, so it also serves as the body of a 401."""
    page = resources.files("ledgerserve.server.admin").joinpath("status.html").read_bytes()
    return HTMLResponse(page, status, headers={"Content-Security-Policy": PAGE_POLICY})


def monitoring_router(controller: Controller, models: Sequence[tuple[Frontend, Metrics]]) -> APIRouter:
    """Only /health_generate is about one model. The others speak for all."""
    router, controllers = APIRouter(tags=["monitoring"]), {one.config.model_name: one.controller for one, _ in models}

    def unhealthy() -> str | None:
        return next(filter(None, (one.status().unhealthy for one in controllers.values())), None)

    @router.get("/health", response_class=PlainTextResponse)
    async def health() -> Response:
        """200 while every replica finishes steps or has nothing pending; else 503 with the reason."""
        degraded = filter(None, (one.status().degraded for one in controllers.values()))
        return _verdict(unhealthy() or next(degraded, None))

    @router.get("/ready", response_class=PlainTextResponse)
    async def ready() -> Response:
        """As /health, but 200 while some replica serves, and 503 while an operator has released every model."""
        reasons = [one.status().unready for one in controllers.values()]
        return _verdict(unhealthy() or (reasons[0] if all(reasons) else None))

    @router.get("/health_generate", response_class=PlainTextResponse)
    async def health_generate() -> Response:
        """200 once the model finishes a step, or during a pause; else 503 with the reason."""
        return _verdict(await controller.admin(ProbeHealth()))

    @router.get("/ledger")
    async def ledger(model: str = "") -> Response:
        """The ledger of each rank, as of its last step. `model` chooses among several."""
        several, statuses = len(controllers) > 1, {name: one.status() for name, one in controllers.items()}
        ranks = [
            ({"model": name} if several else {}) | ledger_row(report.stats, status.workers[0])
            for name, status in statuses.items()
            for report in status.reports
            if not several or model in ("", name)
        ]
        return json_response({"ranks": ranks})

    @router.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(render([one for _, one in models]), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @router.get("/", include_in_schema=False)
    async def status() -> Response:
        return status_page(200)

    return router


def _verdict(problem: str | None) -> Response:
    return PlainTextResponse(problem or "", 503 if problem else 200)
