"""The routes that describe the model, the settings and the load, in the shapes that routers read."""

import dataclasses
import time
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Query, Response

from ledgerserve.protocol.errors import RequestError
from ledgerserve.protocol.version import VERSION
from ledgerserve.server.chat_template import ChatTemplate
from ledgerserve.server.fields import WEIGHT_VERSION, check_dp_rank
from ledgerserve.server.frontend import Frontend
from ledgerserve.server.wire import json_response

Json = dict[str, Any]

_SECRETS = ("api_key", "admin_api_key")
_LOAD_SECTIONS = ("core", "memory", "spec", "lora", "disagg", "queues", "all")
_GIB = 2**30


def info_router(frontend: Frontend, template: ChatTemplate) -> APIRouter:
    router, card = APIRouter(tags=["information"]), _model_card(frontend)
    reasoning_parser = None if template.reasoning_parser == "none" else template.reasoning_parser
    parsers = {"tool_call_parser": template.form.name, "reasoning_parser": reasoning_parser}

    @router.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @router.get("/v1/models/{model:path}")
    async def model(model: str) -> Response:
        if model != card["id"]:
            message = f"The model {model[:200]!r} is not served here. This server has {card['id']!r}."
            raise RequestError(message, "model", status=404, code="model_not_found")
        return json_response(card)

    @router.get("/model_info")
    @router.get("/get_model_info")
    async def model_info() -> Response:
        return json_response(_model_info(frontend) | parsers)

    @router.get("/server_info")
    @router.get("/get_server_info")
    async def server_info() -> Response:
        """Every setting as it was resolved, but for the keys."""
        return json_response(_server_info(frontend, _settings(frontend) | parsers))

    @router.get("/v1/loads")
    async def loads(
        dp_rank: Annotated[int, Query(ge=0)] = 0, include: str = "all", format: Literal["json"] = "json"
    ) -> Response:
        check_dp_rank(dp_rank=dp_rank)
        sections = {section.strip() for section in include.split(",")} - {""}
        if not sections.issubset(_LOAD_SECTIONS):
            raise RequestError(f"`include` is a comma-separated list of {', '.join(_LOAD_SECTIONS)}.", "include")
        head = {"timestamp": datetime.now(UTC).isoformat(), "version": VERSION}
        device = {"accelerator": frontend.client.worker.device, "num_accelerators": 1}
        return json_response(head | device | {"loads": [_load(frontend, sections or {"all"})]})

    @router.get("/get_load")
    async def get_load() -> Response:
        load = _load(frontend, set())
        running, waiting = load["num_running_reqs"], load["num_waiting_reqs"]
        counts = {"num_reqs": running + waiting, "num_waiting_reqs": waiting, "num_tokens": load["num_total_tokens"]}
        return json_response([{"dp_rank": load["dp_rank"], **counts}])

    return router


def _model_card(frontend: Frontend) -> Json:
    return {
        "id": frontend.config.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "sglang",  # Routers choose their dialect by this.
        "root": frontend.config.model_name,
        "parent": None,
        "max_model_len": frontend.preparer.max_tokens,
    }


def _model_info(frontend: Frontend) -> Json:
    config, spec = frontend.config, frontend.spec
    return {
        "model_path": config.model_path,
        "served_model_name": config.model_name,
        "tokenizer_path": config.tokenizer_path or config.model_path,
        "is_generation": True,
        "preferred_sampling_params": msgspec.to_builtins(frontend.sampling_defaults) or None,
        "weight_version": WEIGHT_VERSION,
        "load_format": config.load_format,
        "disaggregation_mode": "null",
        "has_image_understanding": False,
        "has_audio_understanding": False,
        "model_type": spec.model_type,
        "architectures": [spec.architecture],
    }


def _settings(frontend: Frontend) -> Json:
    config, worker = frontend.config, frontend.client.worker
    return {
        **dataclasses.asdict(config),
        **dict.fromkeys(_SECRETS),
        "tokenizer_path": config.tokenizer_path or config.model_path,
        "served_model_name": config.model_name,
        "context_length": frontend.spec.context_length,
        "model_impl": frontend.spec.implementation,
        "max_total_tokens": frontend.client.capacity_tokens,
        "max_prefill_tokens": config.chunk_tokens(frontend.spec.context_length),
        "device": worker.device,
        "dtype": worker.dtype,
        "kv_cache_dtype": worker.kv_cache_dtype,
        "kernel_backend": worker.kernel_backend,
        "kernel_detail": worker.kernel_detail,
        "deterministic": worker.deterministic,
        "tp_size": 1,
        "pp_size": 1,
        "dp_size": 1,
        "disaggregation_mode": "null",
        "is_embedding": False,
        "weight_version": WEIGHT_VERSION,
    }


def _server_info(frontend: Frontend, settings: Json) -> Json:
    client = frontend.client
    rank = {
        "last_gen_throughput": client.throughput,
        "effective_max_running_requests_per_dp": frontend.config.max_running_requests,
        "memory_usage": {
            "weight": client.worker.weight_bytes / _GIB,
            "kvcache": client.worker.kv_bytes_per_token * client.capacity_tokens / _GIB,
            "token_capacity": client.capacity_tokens,
        },
    }
    return settings | {
        "status": "ready",
        "version": VERSION,
        "max_total_num_tokens": client.capacity_tokens,
        "max_req_input_len": frontend.preparer.max_tokens - 1,
        "kv_events": None,
        "internal_states": [settings | rank],
    }


def _load(frontend: Frontend, sections: set[str]) -> Json:
    client, books = frontend.client, frontend.client.report.books
    pool = books.pools["kv"]
    load = {
        "timestamp": time.time(),
        "dp_rank": books.dp_rank,
        "num_running_reqs": books.running,
        "num_waiting_reqs": books.waiting,
        "num_used_tokens": pool.held,
        "num_total_tokens": pool.held + client.report.waiting_tokens,
        "max_total_num_tokens": pool.capacity,
        "max_running_requests": frontend.config.max_running_requests,
        "token_usage": pool.held / pool.capacity,
        "utilization": (pool.held + pool.committed) / pool.capacity,
        "gen_throughput": client.throughput,
        "cache_hit_rate": client.hit_rate,
    }
    memory = {
        "weight_gb": client.worker.weight_bytes / _GIB,
        "kv_cache_gb": client.worker.kv_bytes_per_token * pool.capacity / _GIB,
        "graph_gb": 0.0,
        "token_capacity": pool.capacity,
    }
    return load | {"memory": memory} if sections & {"memory", "all"} else load
