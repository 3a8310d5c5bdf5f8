"""What the server prints for people: the start-up summary and the status line."""

import asyncio
import json
import logging
import shlex
from collections.abc import Sequence

from ledgerserve.config.topology import Topology
from ledgerserve.controller.client import SchedulerClient
from ledgerserve.controller.ledger_view import describe_wait
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.runtime.progress import format_size
from ledgerserve.runtime.stack import ServedModel
from ledgerserve.server.abilities import abilities_of

logger = logging.getLogger(__name__)

STATUS_INTERVAL_S = 10.0


def summary(models: Sequence[ServedModel], url: str) -> str:
    (frontend, controller), several = models[0], len(models) > 1
    config, worker, tokens = frontend.config, controller.client.worker, controller.client.capacity_tokens
    kv_bytes = worker.kv_bytes(controller.client.reports[0].stats)
    promise = "same bits under any load" if worker.deterministic else "output may depend on load"
    rows = [("Back end", f"{worker.kernel_backend} ({worker.kernel_detail}); {promise}")]
    if several:
        served = f"{len(models)} models within {format_size(config.memory_budget or 0)}"
        rows += [("Model", _model_row(model)) for model in models]
    else:
        served = config.model_name
        rows += [
            ("Weights", f"{format_size(worker.weight_bytes)}, {frontend.spec.weight_format(config)}"),
            ("KV pool", f"{tokens:,} tokens, {format_size(kv_bytes)} when full" * (not frontend.spec.is_bidirectional)),
            ("Gives", _result(frontend)),
            ("Adapters", _adapters_row(frontend)),
            ("Context", f"{frontend.preparer.max_tokens:,} tokens"),
        ]
    each = "; weights and pool are those of each DP rank" * (config.topology.dp_ranks > 1)
    rows += [("Ranks", describe_ranks(config.topology, worker.shares, worker.stage_layers) + each), ("URL", url)]
    table = "".join(f"  {name:10}{text}\n" for name, text in rows if text)
    curls: dict[str, str] = {}
    for model in models:
        curls.setdefault(abilities_of(model.frontend)[-1], _curl(model.frontend, url, named=several))
    return f"\nledgerserve is serving {served}\n{table}\n{''.join(curls.values())}"


def _curl(frontend: Frontend, url: str, *, named: bool) -> str:
    examples: dict[str, tuple[str, dict[str, object]]] = {
        "generate": ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}),
        "embed": ("embeddings", {"input": "Hello!"}),
        "classify": ("classify", {"input": "Hello!"}),
        "rerank": ("rerank", {"query": "What do bees make?", "documents": ["Cows give milk.", "Bees make honey."]}),
    }
    if frontend.tokenizer.chat_template() is None:
        examples["generate"] = "completions", {"prompt": "Hello"}
    route, body = examples[abilities_of(frontend)[-1]]
    data = shlex.quote(json.dumps({"model": frontend.config.model_name} | body if named else body))
    key = ' -H "Authorization: Bearer $LEDGERSERVE_API_KEY"' if frontend.config.api_key else ""
    return f"curl {url}/v1/{route} -H 'Content-Type: application/json'{key} -d {data}\n"


def _model_row(model: ServedModel) -> str:
    frontend, weights = model.frontend, format_size(model.controller.client.worker.weight_bytes)
    facts = f"weights {weights}", f"context {frontend.preparer.max_tokens:,} tokens", _result(frontend)
    asleep = "asleep" * bool(model.controller.memory.absent)
    return f"{frontend.config.model_name}: {', '.join(filter(None, (*facts, asleep)))}"


def _adapters_row(frontend: Frontend) -> str:
    config, loaded = frontend.config, len(frontend.controller.status().adapters)
    slots = f"{config.adapter_slots} slots of rank {config.max_lora_rank}"
    return f"{loaded} loaded over {frontend.adapters.base_name}; {slots}" if config.enable_lora else ""


def _result(frontend: Frontend) -> str:
    """Empty for a model that generates."""
    if (pooling := frontend.spec.pooling) is None:
        return ""
    if not pooling.labels:
        return f"embeddings of {pooling.default_dimensions or pooling.width} dimensions"
    return "a score" if pooling.width == 1 else f"scores for {pooling.width} labels"


def describe_ranks(topology: Topology, shares: Sequence[int], layers: list[int]) -> str:
    """Empty for one."""
    names = "DP", "TP", "EP", "attention DP", "PP"
    sizes = topology.replicas, topology.tp_size, topology.expert_groups, topology.attention_groups, topology.stages
    shards = f" ({' + '.join(map(str, shares))} shards)" if max(shares) > 1 else ""
    parts = {name: f"{name} {size}" + shards * (name == "TP") for name, size in zip(names, sizes, strict=True)}
    shape = ", ".join(
        parts[name] for name, size in zip(names, sizes, strict=True) if size > 1 or (name == "TP" and shards)
    )
    shape += f", flipping to PP {topology.tp_size}" * topology.flips
    split = f" ({' + '.join(map(str, layers))} layers)" if layers else ""
    nodes = f" on {topology.nodes} nodes" if topology.nodes > 1 else ""
    return f"{topology.ranks}{nodes}: {shape}{split}" if shape else ""


async def log_status(client: SchedulerClient, prefix: str = "") -> None:
    """One line each interval for each DP rank, and none while it is idle."""
    while True:
        last = {report.stats.dp_rank: report for report in client.reports}
        await asyncio.sleep(STATUS_INTERVAL_S)
        for now in client.reports:
            rank, stats, kv = now.stats.dp_rank, now.stats, now.stats.pools["kv"]
            if rank not in last or now.steps < last[rank].steps:  # It has restarted.
                continue
            if now.steps != last[rank].steps or client.open_by_rank[rank]:
                logger.info(
                    "%srunning %d, waiting %d | %.0f tokens/s computed, %.0f out | hit rate %.0f%% | "
                    "kv held %d, committed %d, cached %d, free %d | retractions %d%s",
                    prefix + (f"DP rank {rank} | " if len(client.workers) > 1 else ""),
                    stats.running,
                    stats.waiting,
                    (now.computed_tokens - last[rank].computed_tokens) / STATUS_INTERVAL_S,
                    client.metrics.throughput(rank),
                    100 * client.metrics.hit_rate(rank),
                    kv.held,
                    kv.committed,
                    kv.cached,
                    kv.free,
                    stats.retractions,
                    f" | waiting for {describe_wait(stats)}" if stats.wait else "",
                )
