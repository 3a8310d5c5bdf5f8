"""The routes that load and unload LoRA adapters. Those under /v1 are vLLM's spellings."""

import msgspec
from fastapi import APIRouter, Request, Response

from ledgerserve.protocol.adapters import AdapterName, AdapterPath, AdapterSource
from ledgerserve.protocol.control import Admin, Controller, LoadAdapter, UnloadAdapter
from ledgerserve.protocol.errors import RequestError
from ledgerserve.server.wire import Json, json_response, read_body, takes

_REFUSAL: Json = {"description": "`success` is false, or the body is invalid.", "content": {"application/json": {}}}


class LoadAdapterRequest(msgspec.Struct):
    lora_name: AdapterName
    lora_path: AdapterPath
    pinned: bool | None = None
    load_inplace: bool | None = None


class UnloadAdapterRequest(msgspec.Struct):
    lora_name: AdapterName


def adapters_router(controller: Controller) -> APIRouter:
    router = APIRouter(tags=["admin"], responses={400: _REFUSAL})

    def reply(refusal: str = "") -> Response:
        paths = {name: adapter.source.lora_path for name, adapter in controller.status().adapters.items()}
        body = {"success": not refusal, "error_message": refusal, "loaded_adapters": paths}
        return json_response(body, 400 if refusal else 200)

    async def obey(command: Admin[None]) -> Response:
        try:
            await controller.admin(command)
        except RequestError as error:
            return reply(str(error))
        return reply()

    @router.post("/load_lora_adapter", openapi_extra=takes(LoadAdapterRequest))
    @router.post("/v1/load_lora_adapter", openapi_extra=takes(LoadAdapterRequest))
    async def load_lora_adapter(request: Request) -> Response:
        """Gives a name to the adapter in a folder or on the hub. The folder is not needed afterwards."""
        body = await read_body(request, LoadAdapterRequest)
        source = AdapterSource(body.lora_name, body.lora_path, bool(body.pinned))
        return await obey(LoadAdapter(source, bool(body.load_inplace)))

    @router.post("/unload_lora_adapter", openapi_extra=takes(UnloadAdapterRequest))
    @router.post("/v1/unload_lora_adapter", openapi_extra=takes(UnloadAdapterRequest))
    async def unload_lora_adapter(request: Request) -> Response:
        """Frees the name at once. Open requests go on with the adapter that they chose."""
        return await obey(UnloadAdapter((await read_body(request, UnloadAdapterRequest)).lora_name))

    @router.post("/load_lora_adapter_from_tensors", include_in_schema=False)
    async def load_lora_adapter_from_tensors() -> Response:
        return reply(
            "This route takes a pickle, which is never read here. Save the adapter, and use /load_lora_adapter."
        )

    return router
