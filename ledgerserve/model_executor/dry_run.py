"""The memory plan that a start would make, for a rank of each stage. It reads no weights, and allocates no pools."""

from dataclasses import replace
from typing import NamedTuple

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.choice import choose_backend
from ledgerserve.model_executor.backends.cuda.opening import check_base_gpu, chunk_size
from ledgerserve.model_executor.distributed.context import ParallelContext
from ledgerserve.model_executor.distributed.shares import for_stage, make_offer, sharded, split_layers
from ledgerserve.model_executor.host_memory import available_bytes
from ledgerserve.model_executor.loading import outline_worker
from ledgerserve.model_executor.memory_plan import Needs, plan_pools, step_bytes
from ledgerserve.model_executor.model_source import Folders
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.groups import PoolSizes

_AMPLE_BYTES = 2**62


class RankPlan(NamedTuple):
    spec: ModelSpec  # With the rank's shard.
    backend: str
    kv_dtype: str
    needs: Needs
    available_bytes: int
    pools: PoolSizes | None
    refusal: str | None  # Why there are no pools.
    warnings: list[str]


def plan_stages(config: Config, spec: ModelSpec, folders: Folders) -> list[RankPlan]:
    """A stage's ranks have equal shares. Other nodes are taken to be like this one."""
    check_base_gpu(config)
    topology, spec = config.topology, spec.in_groups(config)
    neighbours = topology.ranks // topology.nodes
    config = replace(config, base_gpu_id=config.base_gpu_id + neighbours - 1)  # The last that this node needs.
    config = replace(config, chunked_prefill_size=chunk_size(config))
    spec, host_bytes = sharded(spec, topology, topology.rank_info(0)), available_bytes() // neighbours
    if topology.stages == 1:
        return [_plan(config, spec, folders, host_bytes)]
    counts, refusal = list(topology.stage_layers), None
    if not counts:
        offer = make_offer(config, spec, folders, choose_backend(config, spec)[0], host_bytes)
        try:
            counts = split_layers(config, spec, offer, [offer.room] * topology.stages)
        except ConfigError as error:
            counts, refusal = split_layers(config, spec, offer, [_AMPLE_BYTES] * topology.stages), str(error)
    plans = [_plan(*for_stage(config, spec, counts, stage), folders, host_bytes) for stage in range(len(counts))]
    return [plan._replace(pools=None, refusal=refusal) if refusal else plan for plan in plans]


def _plan(config: Config, spec: ModelSpec, folders: Folders, host_bytes: int) -> RankPlan:
    outline = outline_worker(config, spec, folders, ParallelContext(host_bytes))
    spec, backend, needs, pools, refusal = outline.spec, outline.backends[0], outline.needs, None, None
    if needs.dedicated:  # A start would measure it.
        needs = replace(needs, step_bytes=max(needs.step_bytes, step_bytes(config, spec)))
    try:
        pools = plan_pools(config, needs, outline.available, spec.context_length)
    except ConfigError as error:
        refusal = str(error)
    warnings = [*outline.warnings, *spec.warnings, *outline.source.warnings]
    return RankPlan(spec, backend.name, backend.kv_dtype, needs, outline.available, pools, refusal, warnings)
