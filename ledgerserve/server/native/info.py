"""The routes that describe the model, the settings and the load, in the shapes that routers read."""

import dataclasses
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Query, Response

from ledgerserve.config.scale_out import balance_method
from ledgerserve.config.secrets import SECRETS
from ledgerserve.config.settings import Config
from ledgerserve.controller.gauges import accept_length, usage
from ledgerserve.frontend.chat.template import ChatTemplate
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.protocol.control import ModelStatus, RankLoad, ReadLoads, ReadReplicas
from ledgerserve.protocol.errors import RequestError, unknown_model
from ledgerserve.protocol.messages import Report
from ledgerserve.protocol.version import VERSION
from ledgerserve.server.abilities import abilities_of
from ledgerserve.server.model_names import Named, listed_names
from ledgerserve.server.wire import json_response
from ledgerserve.transport.event_publisher import discovery

Json = dict[str, Any]

_LOAD_SECTIONS = ("core", "memory", "spec", "lora", "disagg", "queues", "all")
_GIB = 2**30


def info_router(frontend: Frontend, template: ChatTemplate, served: Sequence[Frontend]) -> APIRouter:
    router = APIRouter(tags=["information"])
    reasoning_parser = None if template.reasoning_parser == "none" else template.reasoning_parser
    parsers = {"tool_call_parser": template.call_format.name, "reasoning_parser": reasoning_parser}
    parsers = dict.fromkeys(parsers) if frontend.spec.pooling else parsers

    @router.get("/v1/models")
    async def models() -> Response:
        cards = [_model_card(name, named) for name, named in listed_names(served).items()]
        return json_response({"object": "list", "data": cards})

    @router.get("/v1/models/{model:path}")
    async def model(model: str) -> Response:
        if model not in (names := listed_names(served)):
            raise unknown_model(model, (one.config.model_name for one in served))
        return json_response(_model_card(model, names[model]))

    @router.get("/model_info")
    @router.get("/get_model_info")
    async def model_info() -> Response:
        return json_response(_model_info(frontend) | parsers)

    @router.get("/get_weight_version")
    async def get_weight_version() -> Response:
        return json_response({"weight_version": frontend.controller.status().weight_version})

    @router.get("/server_info")
    @router.get("/get_server_info")
    async def server_info() -> Response:
        """Every setting as it was resolved, but for the keys."""
        loads, replicas = await frontend.controller.admin(ReadLoads()), await frontend.controller.admin(ReadReplicas())
        return json_response(_server_info(frontend, loads, parsers) | {"replicas": msgspec.to_builtins(replicas)})

    @router.get("/v1/loads")
    async def loads(
        dp_rank: Annotated[int | None, Query(ge=0)] = None, include: str = "all", format: Literal["json"] = "json"
    ) -> Response:
        ranks, status = await frontend.controller.admin(ReadLoads()), frontend.controller.status()
        if (dp_rank or 0) >= len(status.workers):
            raise RequestError(f"`dp_rank` must be below {len(status.workers)}, this server's ranks.", "dp_rank")
        sections = {section.strip() for section in include.split(",")} - {""}
        if not sections.issubset(_LOAD_SECTIONS):
            raise RequestError(f"`include` is a comma-separated list of {', '.join(_LOAD_SECTIONS)}.", "include")
        head = {"timestamp": datetime.now(UTC).isoformat(), "version": VERSION}
        device = {"accelerator": status.workers[0].device, "num_accelerators": frontend.config.topology.ranks}
        sections = set(_LOAD_SECTIONS) if not sections or "all" in sections else sections
        loads = [
            _load(frontend.config, status, one, sections)
            for one in ranks
            if dp_rank in (None, one.report.stats.dp_rank)
        ]
        return json_response(head | device | {"loads": loads})

    @router.get("/get_load")
    async def get_load() -> Response:
        return json_response([_short_load(load.report) for load in await frontend.controller.admin(ReadLoads())])

    return router


def _model_card(name: str, named: Named) -> Json:
    frontend, adapter = named
    return {
        "id": name,
        "object": "model",
        "created": (adapter or frontend.controller.status()).created_s,
        "owned_by": "sglang",  # Routers choose their dialect by this.
        "root": adapter.source.lora_path if adapter else name,
        "parent": frontend.adapters.base_name if adapter else None,
        "max_model_len": frontend.preparer.max_tokens,
        "abilities": abilities_of(frontend),
    }


def _model_info(frontend: Frontend) -> Json:
    config, spec, status = frontend.config, frontend.spec, frontend.controller.status()
    return {
        "model_path": status.model_path,
        "served_model_name": config.model_name,
        "tokenizer_path": config.tokenizer_path or config.model_path,
        "is_generation": spec.pooling is None,
        "abilities": abilities_of(frontend),
        "id2label": dict(enumerate(spec.pooling.labels)) if spec.pooling and spec.pooling.labels else None,
        "preferred_sampling_params": msgspec.to_builtins(frontend.sampling_defaults) or None,
        "weight_version": status.weight_version,
        "load_format": config.load_format,
        "disaggregation_mode": config.disaggregation_mode,
        "has_image_understanding": not frontend.no_images,
        "has_audio_understanding": False,
        "model_type": spec.model_type,
        "architectures": [spec.architecture],
    }


def _settings(frontend: Frontend, status: ModelStatus) -> Json:
    worker, topology = status.workers[0], frontend.config.topology
    config = dataclasses.replace(frontend.config, chunked_prefill_size=worker.chunked_prefill_size)
    scheme = frontend.spec.scheme
    return {
        **dataclasses.asdict(config),
        **dict.fromkeys((*SECRETS, "ssl_keyfile_password")),
        "model_path": status.model_path,
        "tokenizer_path": config.tokenizer_path or config.model_path,
        "served_model_name": config.model_name,
        "context_length": frontend.spec.context_length,
        "model_impl": frontend.spec.implementation,
        "max_total_tokens": status.sizes.pages * config.page_size,
        "max_prefill_tokens": config.chunk_tokens(frontend.spec.context_length),
        "device": worker.device,
        "dtype": worker.dtype,
        "quantization": config.quantization or (scheme and scheme.method),
        "weight_format": frontend.spec.weight_format(config),
        "kv_cache_dtype": worker.kv_cache_dtype,
        "kernel_backend": worker.kernel_backend,
        "kernel_detail": worker.kernel_detail,
        "deterministic": worker.deterministic,
        "attention_backend": worker.attention_backend,
        "fast_paths": worker.fast_paths,
        "failed_fast_paths": {path: why for one in status.workers for path, why in one.failed_fast_paths.items()},
        "disable_overlap_schedule": worker.steps_in_flight == 1,
        "max_mamba_cache_size": status.sizes.states if worker.state_bytes else None,
        "dp_size": topology.dp_ranks,  # Routers make one worker of each, so attention groups count.
        "attn_dp_size": topology.attention_groups,
        "pp_layer_partition": ",".join(map(str, worker.stage_layers)) or None,
        "tp_shards": sum(worker.shares),
        "shards_by_rank": worker.shares,
        "load_balance_method": balance_method(config),
        "is_embedding": frontend.spec.pooling is not None,
        "weight_version": status.weight_version,
    }


def _server_info(frontend: Frontend, loads: list[RankLoad], parsers: Json) -> Json:
    config, status = frontend.config, frontend.controller.status()
    settings = _settings(frontend, status) | parsers
    return settings | {
        "status": "ready",
        "version": VERSION,
        "max_total_num_tokens": settings["max_total_tokens"],
        "max_req_input_len": frontend.preparer.max_tokens - (frontend.spec.pooling is None),
        "kv_events": discovery(config, len(status.workers), status.hosts),
        "phase": [msgspec.structs.asdict(load.report.phase) for load in loads if load.report.phase] or None,
        "internal_states": [settings | _rank_state(config, status, load) for load in loads],
    }


def _rank_state(config: Config, status: ModelStatus, load: RankLoad) -> Json:
    memory = _memory(status, load.report)
    state = {
        "last_gen_throughput": load.throughput,
        "effective_max_running_requests_per_dp": config.max_running_requests,
        "memory_usage": {
            "weight": memory["weight_gb"],
            "kvcache": memory["kv_cache_gb"],
            "token_capacity": memory["token_capacity"],
        },
    }
    length = accept_length(load.report.acceptance)
    return state if length is None else state | {"avg_spec_accept_length": length}


def _memory(status: ModelStatus, report: Report) -> Json:
    worker, tokens = status.workers[report.stats.dp_rank], report.stats.pools["kv"].capacity
    return {
        "weight_gb": worker.weight_bytes / _GIB,
        "kv_cache_gb": worker.kv_bytes(report.stats) / _GIB,
        "token_capacity": tokens,
    }


def _short_load(report: Report) -> Json:
    stats = report.stats
    return {
        "dp_rank": stats.dp_rank,
        "num_reqs": stats.running + stats.waiting,
        "num_waiting_reqs": stats.waiting,
        "num_tokens": stats.pools["kv"].held + report.waiting_tokens,
    }


def _load(config: Config, status: ModelStatus, rank: RankLoad, sections: set[str]) -> Json:
    report = rank.report
    worker, stats, pool = status.workers[0], report.stats, report.stats.pools["kv"]
    load: Json = {
        "timestamp": time.time(),
        "dp_rank": stats.dp_rank,
        "num_running_reqs": stats.running,
        "num_waiting_reqs": stats.waiting,
        "num_used_tokens": pool.held,
        "num_total_tokens": pool.held + report.waiting_tokens,
        "max_total_num_tokens": pool.capacity,
        "max_running_requests": config.max_running_requests,
        "token_usage": usage(report, worker),
        "utilization": (pool.held + pool.committed) / pool.capacity,
        "gen_throughput": rank.throughput,
        "cache_hit_rate": rank.hit_rate,
    }
    if "memory" in sections:
        # What graphs take on a GPU is not measured apart from the rest of a step.
        load["memory"] = _memory(status, report) | ({"graph_gb": 0.0} if worker.device == "cpu" else {})
    if "lora" in sections and (slots := stats.pools.get("adapter")):
        used, total = slots.held, slots.capacity
        load["lora"] = {"slots_used": used, "slots_total": total, "utilization": used / total}
    if "spec" in sections and (length := accept_length(report.acceptance)):
        rate = report.acceptance.accepted / report.acceptance.proposed
        load["speculative"] = {"accept_length": length, "accept_rate": rate}
    return load
