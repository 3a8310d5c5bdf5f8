"""The memory plan that a start would make, for each rank that differs. It reads no weights, and allocates no pools."""

from dataclasses import replace
from typing import NamedTuple

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.choice import choose_backend
from ledgerserve.model_executor.backends.cuda.opening import check_base_gpu, chunk_size
from ledgerserve.model_executor.distributed.context import ParallelContext
from ledgerserve.model_executor.distributed.placement import (
    Readings,
    blank_backend,
    by_stage,
    choose_shares,
    needs_readings,
    own_config,
)
from ledgerserve.model_executor.distributed.shares import (
    for_stage,
    make_offer,
    room_bytes,
    sharded,
    split_layers,
    with_grid,
)
from ledgerserve.model_executor.host_memory import available_bytes
from ledgerserve.model_executor.loading import outline_worker
from ledgerserve.model_executor.memory_plan import Needs, plan_pools, step_bytes
from ledgerserve.model_executor.model_source import Folders
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.groups import PoolSizes

_AMPLE_BYTES = 2**62


class RankPlan(NamedTuple):
    title: str  # Empty if it stands for all.
    spec: ModelSpec  # With the rank's shard.
    backend: str
    kv_dtype: str
    needs: Needs
    available_bytes: int
    pools: PoolSizes | None
    refusal: str | None  # Why there are no pools.
    warnings: list[str]


class Plan(NamedTuple):
    ranks: list[RankPlan]
    shares: tuple[int, ...]  # The TP ranks' shards.
    stage_layers: list[int]  # Empty without a pipeline.


def plan_ranks(config: Config, spec: ModelSpec, folders: Folders) -> Plan:
    """Other nodes are taken to be like this one."""
    check_base_gpu(config)
    topology, spec = config.topology, spec.in_groups(config)
    neighbours = topology.ranks // topology.nodes
    host_bytes = (available_bytes() - (config.min_free_memory or 0)) // neighbours
    ranks, last = topology.rank_infos[: topology.replica_size], own_config(config, topology.rank_info(neighbours - 1))
    config, readings = replace(config, chunked_prefill_size=chunk_size(last)), None
    # Each on the last GPU that this node needs.
    configs = [replace(own_config(config, one), base_gpu_id=last.base_gpu_id) for one in ranks]
    if needs_readings(config, topology):
        blank = blank_backend(last, spec)
        readings = Readings([room_bytes(own, spec, blank, host_bytes) for own in configs], [1.0] * len(ranks))
    shares, warnings = choose_shares(config, topology, spec, readings)
    counts, refusal = list(topology.stage_layers), None
    if readings and topology.stages > 1 and not counts:
        fullest = sharded(spec, topology, ranks[shares.index(max(shares))], shares)
        offer = make_offer(configs[0], fullest, folders, choose_backend(configs[0], fullest)[0])
        try:
            counts = split_layers(config, spec, offer, *by_stage(topology, ranks, shares, readings))
        except ConfigError as error:
            counts, refusal = split_layers(config, spec, offer, [_AMPLE_BYTES] * topology.stages), str(error)
    alike, plans = len(set(shares)) == 1 and not (topology.flips or config.rank_gpu_memory_mib), []
    for one in (one for one in ranks if one.tp_rank == 0 or not alike):
        own, part = configs[one.rank], sharded(spec, topology, one, shares)
        if topology.flips:
            part = with_grid(own, part, folders, choose_backend(own, part)[0], one.tp_rank, shares)
        elif topology.stages > 1:
            own, part = for_stage(own, part, counts, one.stage)
        title = f"Rank {one.rank}" if not alike else f"Stage {one.stage}" * (topology.stages > 1)
        plan = _plan(title, own, part, folders, host_bytes)
        plan = plan._replace(warnings=warnings + plan.warnings)
        plans.append(plan._replace(pools=None, refusal=refusal) if refusal else plan)
    counts = list(part.shard.grid.stage_layers) if part.shard.grid else counts
    return Plan(plans, shares, counts if len(counts) > 1 else [])


def _plan(title: str, config: Config, spec: ModelSpec, folders: Folders, host_bytes: int) -> RankPlan:
    outline = outline_worker(config, spec, folders, ParallelContext(host_bytes))
    spec, backend, needs, pools, refusal = outline.spec, outline.backends[0], outline.needs, None, None
    if needs.dedicated:  # A start would measure it.
        needs = replace(needs, step_bytes=max(needs.step_bytes, step_bytes(config, spec)))
    try:
        pools = plan_pools(config, needs, outline.available, spec.context_length)
    except ConfigError as error:
        refusal = str(error)
    warnings = [*outline.warnings, *spec.warnings, *outline.source.warnings]
    return RankPlan(title, spec, backend.name, backend.kv_dtype, needs, outline.available, pools, refusal, warnings)
