"""The routes that move a model's memory."""

from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Meta

from ledgerserve.protocol.control import (
    Controller,
    ListTenants,
    MemoryBudget,
    MemoryStatus,
    ReleaseMemory,
    RestoreMemory,
)
from ledgerserve.protocol.maintenance import PARTS, Part
from ledgerserve.server.wire import json_response, read_body, takes


class BudgetRequest(msgspec.Struct):
    budget_bytes: Annotated[int, Meta(ge=0, le=2**62)]


class OccupationRequest(msgspec.Struct):
    tags: list[Literal["kv_cache", "weights", "cuda_graph"]] | None = None
    model: str | None = None

    @property
    def parts(self) -> frozenset[Part]:
        """Graphs stay valid through a sleep, so they are never dropped."""
        return frozenset(part for part in PARTS if not self.tags or part in self.tags)


def _fields(status: MemoryStatus) -> dict[str, int | None]:
    fields = status._asdict()
    if status.wanted_bytes is None:
        del fields["wanted_bytes"], fields["short_bytes"]
    return fields


def memory_router(controller: Controller) -> APIRouter:
    router = APIRouter(tags=["monitoring"])

    @router.get("/memory_budget")
    async def memory_budget() -> Response:
        """The budget for weights and pools, how low it could go now, and what they take."""
        status = _fields(await controller.admin(MemoryBudget()))
        del status["released_bytes"]
        return json_response(status)

    @router.get("/tenants")
    async def tenants() -> Response:
        """Each model's state and share of the memory."""
        return json_response(await controller.admin(ListTenants()))

    return router


def memory_admin_router(controller: Controller) -> APIRouter:
    router = APIRouter(tags=["admin"])

    @router.post("/memory_budget", openapi_extra=takes(BudgetRequest))
    async def set_memory_budget(request: Request) -> Response:
        """Shrinks or grows the pools, under load too."""
        body = await read_body(request, BudgetRequest)
        return json_response(_fields(await controller.admin(MemoryBudget(body.budget_bytes))))

    @router.get("/release_memory_occupation")
    @router.post("/release_memory_occupation", openapi_extra=takes(OccupationRequest))
    async def release_memory_occupation(request: Request) -> Response:
        """Gives the weights, the pools or both back to the system."""
        body = await read_body(request, OccupationRequest)
        await controller.admin(ReleaseMemory(body.parts, body.model or request.query_params.get("model")))
        return json_response(None)

    @router.get("/resume_memory_occupation")
    @router.post("/resume_memory_occupation", openapi_extra=takes(OccupationRequest))
    async def resume_memory_occupation(request: Request) -> Response:
        """Takes them again. The model serves once it has both."""
        body = await read_body(request, OccupationRequest)
        await controller.admin(RestoreMemory(body.parts, body.model or request.query_params.get("model")))
        return json_response(None)

    return router
