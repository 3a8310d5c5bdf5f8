"""The routes that show how the server is doing. None of them waits for the scheduler."""

from importlib import resources

import msgspec
from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from ledgerserve.controller.client import SchedulerClient
from ledgerserve.controller.ledger_view import ledger_row
from ledgerserve.controller.model_memory import LENT, ModelMemory

PAGE_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; connect-src 'self'; img-src data:; "
    "frame-ancestors 'none'"
)


def status_page(status: int) -> Response:
    """The page holds no data, and asks for the API key itself, so it also serves as the body of a 401."""
    page = resources.files("ledgerserve.server.admin").joinpath("status.html").read_bytes()
    return HTMLResponse(page, status, headers={"Content-Security-Policy": PAGE_POLICY})


def monitoring_router(client: SchedulerClient, memory: ModelMemory) -> APIRouter:
    router = APIRouter(tags=["monitoring"])

    @router.get("/health", response_class=PlainTextResponse)
    async def health() -> Response:
        """200 while steps finish or nothing is pending; else 503 with the reason."""
        reason = client.unhealthy()
        return PlainTextResponse(reason or "", status_code=503 if reason else 200)

    @router.get("/ready", response_class=PlainTextResponse)
    async def ready() -> Response:
        """As /health, but also 503 while an operator has released the model's memory."""
        reason = client.unhealthy() or (LENT if memory.lent else None)
        return PlainTextResponse(reason or "", status_code=503 if reason else 200)

    @router.get("/ledger")
    async def ledger() -> Response:
        """The ledger of each rank, as of its last step."""
        ranks = [ledger_row(report.stats, client.worker) for report in client.reports]
        return Response(msgspec.json.encode({"ranks": ranks}), media_type="application/json")

    @router.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(client.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @router.get("/", include_in_schema=False)
    async def status() -> Response:
        return status_page(200)

    return router
