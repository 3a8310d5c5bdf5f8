"""Finds one rank's share of the machine and of the model, and loads it. All ranks do this in step."""

import dataclasses
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.config.topology import LOOPBACK, Gather, Topology
from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.backends.choice import choose_backend
from ledgerserve.model_executor.backends.cuda.opening import check_base_gpu, chunk_size
from ledgerserve.model_executor.distributed.context import ParallelContext
from ledgerserve.model_executor.distributed.group_worker import GroupWorker
from ledgerserve.model_executor.distributed.merge import Hardware, check_alike, merge_infos
from ledgerserve.model_executor.distributed.messages import Message
from ledgerserve.model_executor.distributed.network import Network
from ledgerserve.model_executor.distributed.placement import (
    by_stage,
    choose_shares,
    needs_readings,
    own_config,
    take_readings,
)
from ledgerserve.model_executor.distributed.shard import ShardRunner
from ledgerserve.model_executor.distributed.shares import Offer, for_stage, make_offer, sharded, split_layers, with_grid
from ledgerserve.model_executor.host_memory import available_bytes, usable_cpus
from ledgerserve.model_executor.model_source import Folders
from ledgerserve.model_executor.worker import Worker
from ledgerserve.protocol.messages import WorkerInfo
from ledgerserve.transport.mesh import Address, Mesh

Load = Callable[[Config, ModelSpec, ParallelContext], Worker]


class LoadedRank(NamedTuple):
    worker: Worker
    spec: ModelSpec  # With this rank's shard.
    info: WorkerInfo  # Of its whole group.
    group_worker: GroupWorker | None  # Unless it holds a whole model.


def start_rank(
    config: Config,
    topology: Topology,
    spec: ModelSpec,
    folders: Folders,
    rank: int,
    host: str,
    gather: Gather,
    load: Load,
) -> LoadedRank:
    """`host` is this node's address, as the other nodes know it."""
    check_base_gpu(config)
    spec, rank_info = spec.in_groups(config), topology.rank_info(rank)
    config, host_bytes = own_config(config, rank_info), None
    if topology.ranks == 1:
        config = dataclasses.replace(config, chunked_prefill_size=chunk_size(config))
    else:
        config, host_bytes = _share_machine(config, topology, rank, gather)
    readings = (
        take_readings(config, spec, host_bytes, gather) if host_bytes and needs_readings(config, topology) else None
    )
    shares, warnings = choose_shares(config, topology, spec, readings)
    spec = sharded(spec, topology, rank_info, shares)
    if host_bytes is None or topology.ranks == topology.replicas:
        worker = load(config, spec, ParallelContext(host_bytes))
        if topology.ranks > 1:
            check_alike(gather(_hardware(worker.backend, spec), Hardware), sharded=False)
        worker.info.shares = shares
        return LoadedRank(worker, worker.spec, worker.info, None)
    replica = [other for other in topology.rank_infos if other.replica == rank_info.replica]
    if len({other.node for other in replica}) == 1:
        host = LOOPBACK
    backend, _ = choose_backend(config, spec)
    check_alike(gather(_hardware(backend, spec), Hardware), sharded=True)
    device = torch.device(backend.device, config.base_gpu_id if backend.device == "cuda" else 0)
    # A library's own sum moves less data, but its order depends on the size of the batch.
    ordered = backend.deterministic or backend.name != "cuda"
    network = Network(config, topology, rank_info, host, device, gather, shares=shares, ordered=ordered)
    counts = list(topology.stage_layers)
    if topology.flips:
        spec = with_grid(config, spec, folders, backend, rank_info.tp_rank, shares)
        counts = list(spec.shard.grid.stage_layers if spec.shard.grid else ())
    elif topology.stages > 1:
        if readings and not counts:
            offers = gather(make_offer(config, spec, folders, backend), Offer, once=True)
            fullest = offers[replica[shares.index(max(shares))].rank]
            counts = split_layers(config, spec, fullest, *by_stage(topology, replica, shares, readings))
        config, spec = for_stage(config, spec, counts, rank_info.stage)
    del backend
    shard = ShardRunner(spec, network, host_bytes, lambda parallel: load(config, spec, parallel))
    mesh = Mesh[Message](host, Message)
    mesh.addresses, infos = zip(*gather((mesh.address, shard.worker.info), tuple[Address, WorkerInfo]), strict=True)
    info = merge_infos([infos[other.rank] for other in topology.group(rank_info.dp_rank)])
    info = replace(info, shares=shares, warnings=warnings + info.warnings)
    if topology.pipeline_length > 1:
        info = replace(
            info, stage_layers=counts, steps_in_flight=info.steps_in_flight if topology.flips else len(counts)
        )
    return LoadedRank(shard.worker, shard.worker.spec, info, GroupWorker(topology, rank_info, shard, mesh))


def _share_machine(config: Config, topology: Topology, rank: int, gather: Gather) -> tuple[Config, int]:
    """Gives this rank its threads and its part of the host's memory, and all ranks one size of chunk."""
    threads = config.cpu_threads or max(usable_cpus() * topology.nodes // topology.ranks, 1)
    config = dataclasses.replace(config, cpu_threads=threads, chunked_prefill_size=min(gather(chunk_size(config), int)))
    # Everybody reads the available memory before anybody takes some.
    machines = gather((socket.gethostname(), available_bytes()), tuple[str, int], once=True)
    own_name, available = machines[rank]
    return config, max((available - (config.min_free_memory or 0)) // sum(name == own_name for name, _ in machines), 1)


def _hardware(backend: Backend[Any, Any], spec: ModelSpec) -> Hardware:
    deterministic = backend.deterministic and spec.implementation == "native"
    return Hardware(backend.device, backend.name, backend.processor, deterministic)
