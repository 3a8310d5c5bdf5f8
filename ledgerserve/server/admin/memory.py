"""The routes that move a model's memory and change its weights."""

from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Meta

from ledgerserve.frontend.limits import Label
from ledgerserve.protocol.control import (
    Controller,
    ListTenants,
    MemoryBudget,
    ReleaseMemory,
    RestoreMemory,
    UpdateWeights,
)
from ledgerserve.protocol.errors import RequestError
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


class UpdateRequest(msgspec.Struct):
    model_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    load_format: Literal["auto", "safetensors", "gguf"] | None = None
    weight_version: Label | None = None
    abort_all_requests: bool | None = None
    flush_cache: bool | None = None
    keep_pause: bool | None = None


def memory_router(controller: Controller) -> APIRouter:
    router = APIRouter(tags=["monitoring"])

    @router.get("/memory_budget")
    async def memory_budget() -> Response:
        """The budget for weights and pools, how low it could go now, and what they take."""
        status = (await controller.admin(MemoryBudget()))._asdict()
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
        return json_response((await controller.admin(MemoryBudget(body.budget_bytes)))._asdict())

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

    @router.post("/update_weights_from_disk", openapi_extra=takes(UpdateRequest))
    async def update_weights_from_disk(request: Request) -> Response:
        """Loads other weights of the same model. If that fails, the old ones stay."""
        body = await read_body(request, UpdateRequest)
        options = bool(body.abort_all_requests), body.flush_cache is not False, bool(body.keep_pause)
        try:
            paused = await controller.admin(UpdateWeights(body.model_path, body.weight_version, *options))
        except RequestError as error:
            failure = {"success": False, "message": f"The old weights stay. {error}", "num_paused_requests": 0}
            return json_response(failure, 400)
        return json_response({"success": True, "message": "The weights are updated.", "num_paused_requests": paused})

    return router
