"""Ollama's routes that describe the served models."""

import hashlib
from collections.abc import Sequence
from itertools import starmap

import msgspec
from fastapi import APIRouter, Request, Response

from ledgerserve.frontend import limits
from ledgerserve.frontend.chat.template import ChatTemplate
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.server.model_names import Named, listed_names
from ledgerserve.server.ollama.replies import timestamp
from ledgerserve.server.wire import Json, json_response, read_body, takes

API_VERSION = "0.12.11"  # Clients choose what to send by it. This one has every field that we read.


class OllamaShowRequest(msgspec.Struct):
    model: limits.Label | None = None


def ollama_models_router(frontend: Frontend, template: ChatTemplate, served: Sequence[Frontend]) -> APIRouter:
    router = APIRouter(tags=["Ollama"])

    @router.get("/api/tags")
    @router.get("/api/ps")
    async def ollama_tags() -> Response:
        return json_response({"models": list(starmap(_entry, listed_names(served).items()))})

    @router.get("/api/version")
    async def ollama_version() -> Response:
        """The version of Ollama whose API this is."""
        return json_response({"version": API_VERSION})

    @router.post("/api/show", openapi_extra=takes(OllamaShowRequest))
    async def ollama_show(request: Request) -> Response:
        await read_body(request, OllamaShowRequest)
        spec, entry = frontend.spec, _entry(frontend.config.model_name, Named(frontend))
        sizes = {
            "context_length": frontend.preparer.max_tokens,
            "embedding_length": spec.pooling.width if spec.pooling else spec.hidden_size,
            "block_count": len(spec.layers),
        }
        info = {"general.architecture": spec.model_type, "general.basename": frontend.config.model_name}
        defaults = msgspec.to_builtins(frontend.sampling_defaults)
        return json_response(
            {
                "modified_at": entry["modified_at"],
                "details": entry["details"],
                "template": frontend.tokenizer.chat_template() or "",
                "parameters": "\n".join(f"{name} {value}" for name, value in defaults.items()),
                "model_info": info | {f"{spec.model_type}.{name}": size for name, size in sizes.items()},
                "capabilities": _capabilities(frontend, template),
            }
        )

    return router


def _entry(name: str, named: Named) -> Json:
    frontend, adapter = named
    config, spec, status = frontend.config, frontend.spec, frontend.controller.status()
    return {
        "name": name,
        "model": name,
        "modified_at": timestamp((adapter or status).created_s),
        "size": status.workers[0].weight_bytes,
        "digest": hashlib.sha256(f"{name}\0{status.weight_version}".encode(errors="replace")).hexdigest(),
        "context_length": frontend.preparer.max_tokens,
        "details": {
            "format": "gguf" if spec.scheme and spec.scheme.method == "gguf" else "safetensors",
            "parent_model": frontend.adapters.base_name if adapter else "",
            "family": spec.model_type,
            "families": [spec.model_type],
            "quantization_level": spec.weight_format(config),
        },
    }


def _capabilities(frontend: Frontend, template: ChatTemplate) -> list[str]:
    task, chats = frontend.spec.task, frontend.spec.task == "generate" and frontend.tokenizer.chat_template()
    has = {
        "completion": task == "generate",
        "embedding": task == "embed",
        "tools": chats,
        "thinking": chats and template.reasoning_parser != "none",
        "vision": not frontend.no_images,
    }
    return [name for name, able in has.items() if able]
