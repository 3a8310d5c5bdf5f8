"""SGLang's routes that change a model's weights. All answer `{success, message}`, with 200 or 400."""

import asyncio
import base64
import math
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Meta

from ledgerserve.frontend.limits import MAX_TENSOR_ELEMENTS, Count, Host, Label
from ledgerserve.protocol import control
from ledgerserve.protocol.errors import RequestError
from ledgerserve.protocol.updates import DTYPES, GroupBackend, Rendezvous, TensorSpec
from ledgerserve.server.wire import Json, json_response, openai_error, read_body, takes

B = TypeVar("B")
Handler = Callable[[B], Awaitable[Json]]
GroupName = Annotated[str, Meta(min_length=1, max_length=255)]
Size = Annotated[int, Meta(ge=1, le=2**31 - 1)]

DEFAULT_GROUP = "weight_update_group"
_UPDATED = "The weights are updated."


class UpdateOptions(msgspec.Struct, kw_only=True):
    weight_version: Label | None = None
    abort_all_requests: bool | None = None
    flush_cache: bool | None = None

    @property
    def options(self) -> tuple[str | None, bool, bool]:
        return self.weight_version, bool(self.abort_all_requests), self.flush_cache is not False


class UpdateRequest(UpdateOptions, kw_only=True):
    model_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    load_format: Literal["auto", "safetensors", "gguf"] | None = None
    keep_pause: bool | None = None


class InitGroupRequest(msgspec.Struct):
    master_address: Host
    master_port: int | Annotated[str, Meta(pattern="^[0-9]{1,5}$")]
    rank_offset: Size
    world_size: Annotated[int, Meta(ge=2, le=2**16)]
    group_name: GroupName | None = None
    backend: GroupBackend | None = None
    pp_rank: Count | None = None


class DestroyGroupRequest(msgspec.Struct):
    group_name: GroupName | None = None


class DistributedRequest(UpdateOptions, kw_only=True):
    names: list[Label]
    dtypes: list[Label]
    shapes: list[Annotated[list[Size], Meta(max_length=8)]]
    group_name: GroupName | None = None
    load_format: Literal["auto", "flattened_bucket"] | None = None


class TensorRequest(UpdateOptions, kw_only=True):
    serialized_named_tensors: Annotated[list[str], Meta(min_length=1)]
    load_format: Label | None = None


class VersionRequest(msgspec.Struct):
    new_version: Annotated[str, Meta(min_length=1, max_length=1024)]
    abort_all_requests: bool | None = None


class BeginRequest(msgspec.Struct):
    selector: Literal["all", "target"] | None = None  # A draft model is never updated.


class EndRequest(msgspec.Struct):
    pass


def weights_router(controller: control.Controller) -> APIRouter:
    router = APIRouter(tags=["admin"])

    def route(kind: type[B], **on_failure: Any) -> Callable[[Handler[B]], None]:
        """The handler's name is the path."""

        def add(handle: Handler[B]) -> None:
            async def endpoint(request: Request) -> Response:
                try:
                    return json_response({"success": True} | await handle(await read_body(request, kind)))
                except RequestError as error:
                    failure = {"success": False, "message": str(error)} | openai_error(error) | on_failure
                    return json_response(failure, error.status)

            name = handle.__name__
            router.post(f"/{name}", name=name, description=handle.__doc__, openapi_extra=takes(kind))(endpoint)

        return add

    @route(UpdateRequest, num_paused_requests=0)
    async def update_weights_from_disk(body: UpdateRequest) -> Json:
        """Loads other weights of the same model. If that fails, the old ones stay."""
        paused = await controller.admin(control.UpdateWeights(body.model_path, *body.options, bool(body.keep_pause)))
        return {"message": _UPDATED, "num_paused_requests": paused}

    @route(InitGroupRequest)
    async def init_weights_update_group(body: InitGroupRequest) -> Json:
        """Joins a trainer's process group. It answers once all of the group have joined."""
        if not 0 < (port := int(body.master_port)) < 2**16:
            raise RequestError("`master_port` must be between 1 and 65535.", "master_port")
        backend = body.backend or ("nccl" if controller.status().workers[0].device == "cuda" else "gloo")
        name, place = body.group_name or DEFAULT_GROUP, (body.rank_offset, body.world_size)
        group = Rendezvous(name, body.master_address, port, *place, backend, body.pp_rank)
        await controller.admin(control.JoinTrainer(group))
        return {"message": "The group is joined."}

    @route(DestroyGroupRequest)
    async def destroy_weights_update_group(body: DestroyGroupRequest) -> Json:
        """Leaves a trainer's process group."""
        await controller.admin(control.LeaveTrainer(body.group_name or DEFAULT_GROUP))
        return {"message": "The group is left."}

    @route(DistributedRequest)
    async def update_weights_from_distributed(body: DistributedRequest) -> Json:
        """Takes the tensors that the group's rank 0 broadcasts while this call is open."""
        flattened = body.load_format == "flattened_bucket"
        source = control.Broadcasts(body.group_name or DEFAULT_GROUP, _tensor_specs(body), flattened)
        return {"message": await controller.admin(control.UpdateTensors(source, *body.options)) or _UPDATED}

    @route(TensorRequest)
    async def update_weights_from_tensor(body: TensorRequest) -> Json:
        """Takes tensors as safetensors in base64."""
        source = control.Safetensors(await asyncio.to_thread(_payload, body))
        return {"message": await controller.admin(control.UpdateTensors(source, *body.options)) or _UPDATED}

    @route(BeginRequest)
    async def begin_weight_update(body: BeginRequest) -> Json:
        """Optional. Requests wait from now until /end_weight_update."""
        await controller.admin(control.BeginUpdate())
        return {"message": "Requests wait for /end_weight_update."}

    @route(EndRequest)
    async def end_weight_update(body: EndRequest) -> Json:
        """Says that no more tensors will come. The others keep their values."""
        await controller.admin(control.EndUpdate())
        return {"message": _UPDATED}

    @route(VersionRequest)
    async def update_weight_version(body: VersionRequest) -> Json:
        """Gives the weights another name. Open requests are aborted, unless `abort_all_requests` is false."""
        await controller.admin(control.SetWeightVersion(body.new_version, body.abort_all_requests is not False))
        return {"message": "The weight version is updated.", "new_version": body.new_version}

    return router


def _tensor_specs(body: DistributedRequest) -> list[TensorSpec]:
    if not len(body.names) == len(body.dtypes) == len(body.shapes):
        counts = f"{len(body.names)}, {len(body.dtypes)} and {len(body.shapes)}"
        raise RequestError(f"`names`, `dtypes` and `shapes` hold {counts} values. Give each one for every tensor.")
    dtypes = [dtype.removeprefix("torch.") for dtype in body.dtypes]
    if unknown := set(dtypes) - DTYPES.keys():
        raise RequestError(f"`dtypes` holds {min(unknown)!r}. Use torch's names, such as bfloat16.", "dtypes")
    if sum(map(math.prod, body.shapes)) > MAX_TENSOR_ELEMENTS:
        raise RequestError(f"`shapes` add up to more than {MAX_TENSOR_ELEMENTS} numbers. Send buckets.", "shapes")
    return list(map(TensorSpec, body.names, dtypes, map(tuple, body.shapes)))


def _payload(body: TensorRequest) -> bytes:
    param, (first, *others) = "serialized_named_tensors", body.serialized_named_tensors
    if body.load_format not in (None, "safetensors"):
        raise RequestError(
            f'The `load_format` {body.load_format!r} stands for a pickle, which is never read. Send "safetensors" '
            "with `base64(safetensors.torch.save(tensors))`, or use /update_weights_from_distributed.",
            "load_format",
        )
    if any(other != first for other in others):
        raise RequestError(f"The entries of `{param}` differ. Send one, of safetensors with whole tensors.", param)
    try:
        return base64.urlsafe_b64decode(first)  # It takes the standard alphabet too.
    except ValueError as error:
        raise RequestError(f"`{param}` must hold safetensors in base64: {error}.", param) from error
