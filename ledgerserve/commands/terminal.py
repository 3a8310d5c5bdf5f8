"""What the server prints for people: the start-up summary and the status line."""

import asyncio
import json
import logging
import shlex
from collections.abc import Sequence

from ledgerserve.config.topology import Topology
from ledgerserve.controller.client import SchedulerClient
from ledgerserve.controller.ledger_view import describe_wait
from ledgerserve.runtime.progress import format_size
from ledgerserve.runtime.stack import ServedModel

logger = logging.getLogger(__name__)

STATUS_INTERVAL_S = 10.0


def configure_logging(level: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger().setLevel("ERROR" if level == "error" else "WARNING")
    logging.getLogger("ledgerserve").setLevel(level.upper())


def summary(model: ServedModel, url: str) -> str:
    frontend, config, client = model.frontend, model.frontend.config, model.controller.client
    worker, tokens = client.worker, client.capacity_tokens
    promise = "same bits under any load" if worker.deterministic else "output may depend on load"
    key = ' -H "Authorization: Bearer $KEY"' if config.api_key else ""
    body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}]})
    route = "/v1/chat/completions"
    if frontend.tokenizer.chat_template() is None:
        route, body = "/v1/completions", json.dumps({"prompt": "Hello"})
    return (
        f"\nledgerserve is serving {config.model_name}\n"
        f"  Back end  {worker.kernel_backend} ({worker.kernel_detail}); {promise}\n"
        f"  Weights   {format_size(worker.weight_bytes)}, {config.quantization or worker.dtype}\n"
        f"  KV pool   {tokens:,} tokens, {format_size(tokens * worker.kv_bytes_per_token)} when full\n"
        f"  Context   {min(frontend.spec.context_length, tokens):,} tokens\n"
        f"{_ranks_line(Topology.of(config), worker.stage_layers)}"
        f"  URL       {url}\n\n"
        f"curl {url}{route} -H 'Content-Type: application/json'{key} -d '{body}'\n"
    )


def _ranks_line(topology: Topology, layers: list[int]) -> str:
    sizes = {
        "DP": topology.replicas,
        "TP": topology.tp_size,
        "attention DP": topology.attention_groups,
        "PP": topology.stages,
    }
    shape = ", ".join(f"{name} {size}" for name, size in sizes.items() if size > 1)
    split = f" ({' + '.join(map(str, layers))} layers)" if layers else ""
    nodes = f" on {topology.nodes} nodes" if topology.nodes > 1 else ""
    each = "; weights and pool are those of each DP rank" if topology.dp_ranks > 1 else ""
    return f"  Ranks     {topology.ranks}{nodes}: {shape}{split}{each}\n" if shape else ""


def joint_summary(served: Sequence[ServedModel], url: str) -> str:
    config, worker = served[0].frontend.config, served[0].controller.client.worker
    key = ' -H "Authorization: Bearer $KEY"' if config.api_key else ""
    body = shlex.quote(json.dumps({"model": config.model_name, "prompt": "Hello"}))
    models = "".join(
        f"  Model     {one.config.model_name}: weights {format_size(controller.client.worker.weight_bytes)}, "
        f"context {one.preparer.max_tokens:,} tokens{', asleep' * bool(controller.memory.absent)}\n"
        for one, controller in served
    )
    return (
        f"\nledgerserve is serving {len(served)} models within {format_size(config.memory_budget or 0)}\n"
        f"  Back end  {worker.kernel_backend} ({worker.kernel_detail})\n"
        f"{models}  URL       {url}\n\n"
        f"curl {url}/v1/completions -H 'Content-Type: application/json'{key} -d {body}\n"
    )


async def log_status(client: SchedulerClient, prefix: str = "") -> None:
    """One line each interval for each DP rank, and none while it is idle."""
    while True:
        last = list(client.reports)
        await asyncio.sleep(STATUS_INTERVAL_S)
        for rank, now in enumerate(client.reports):
            stats, kv = now.stats, now.stats.pools["kv"]
            if now.steps != last[rank].steps or client.open_by_rank[rank]:
                logger.info(
                    "%srunning %d, waiting %d | %.0f tokens/s computed, %.0f out | hit rate %.0f%% | "
                    "kv held %d, committed %d, cached %d, free %d | retractions %d%s",
                    prefix + (f"DP rank {rank} | " if len(last) > 1 else ""),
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
