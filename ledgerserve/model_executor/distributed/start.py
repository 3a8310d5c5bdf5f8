"""Finds one rank's share of the machine and of the model, and loads it. All ranks do this in step."""

import dataclasses
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.config.topology import LOOPBACK, Gather, RankInfo, Topology
from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.backends.choice import choose_backend
from ledgerserve.model_executor.backends.cuda.opening import check_base_gpu, chunk_size
from ledgerserve.model_executor.distributed.context import SINGLE_RANK, ParallelContext
from ledgerserve.model_executor.distributed.group_worker import GroupWorker
from ledgerserve.model_executor.distributed.merge import Hardware, check_alike, merge_infos
from ledgerserve.model_executor.distributed.messages import Message
from ledgerserve.model_executor.distributed.network import Network
from ledgerserve.model_executor.distributed.shard import ShardRunner
from ledgerserve.model_executor.distributed.shares import Offer, for_stage, make_offer, sharded, split_layers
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
    spec = spec.in_groups(config)
    if topology.ranks == 1:
        config = dataclasses.replace(config, chunked_prefill_size=chunk_size(config))
        worker = load(config, spec, SINGLE_RANK)
        return LoadedRank(worker, worker.spec, worker.info, None)
    rank_info = topology.rank_info(rank)
    threads = config.cpu_threads or max(usable_cpus() * topology.nodes // topology.ranks, 1)
    config = dataclasses.replace(config, base_gpu_id=config.base_gpu_id + rank_info.local, cpu_threads=threads)
    config = dataclasses.replace(config, chunked_prefill_size=min(gather(chunk_size(config), int)))
    # Everybody reads the available memory before anybody takes some.
    machines = gather((socket.gethostname(), available_bytes()), tuple[str, int], once=True)
    own_name, available = machines[rank]
    host_bytes = available // sum(name == own_name for name, _ in machines)
    if topology.ranks == topology.replicas:
        worker = load(config, spec, ParallelContext(host_bytes))
        check_alike(gather(_hardware(worker.backend, spec), Hardware), sharded=False)
        return LoadedRank(worker, worker.spec, worker.info, None)
    if len({other.node for other in topology.rank_infos if other.replica == rank_info.replica}) == 1:
        host = LOOPBACK
    spec = sharded(spec, topology, rank_info)
    network, counts = _connect(config, topology, spec, folders, rank_info, host, host_bytes, gather)
    if topology.stages > 1:
        config, spec = for_stage(config, spec, counts, rank_info.stage)
    shard = ShardRunner(spec, network, host_bytes, lambda parallel: load(config, spec, parallel))
    mesh = Mesh[Message](host, Message)
    mesh.addresses, infos = zip(*gather((mesh.address, shard.worker.info), tuple[Address, WorkerInfo]), strict=True)
    info = merge_infos([infos[other.rank] for other in topology.group(rank_info.dp_rank)])
    if topology.stages > 1:
        info = replace(info, stage_layers=counts, steps_in_flight=topology.stages)
    return LoadedRank(shard.worker, shard.worker.spec, info, GroupWorker(topology, rank_info, shard, mesh))


def _connect(
    config: Config,
    topology: Topology,
    spec: ModelSpec,
    folders: Folders,
    rank_info: RankInfo,
    host: str,
    host_bytes: int,
    gather: Gather,
) -> tuple[Network, list[int]]:
    """Also gives the layers of each stage."""
    backend, _ = choose_backend(config, spec)
    check_alike(gather(_hardware(backend, spec), Hardware), sharded=True)
    device = torch.device(backend.device, config.base_gpu_id if backend.device == "cuda" else 0)
    # A library's own sum moves less data, but its order depends on the size of the batch.
    ordered = backend.deterministic or backend.name != "cuda"
    network = Network(config, topology, rank_info, host, device, gather, ordered=ordered)
    if topology.stages == 1 or topology.stage_layers:
        return network, list(topology.stage_layers) or [len(spec.layers)]
    offers = gather(make_offer(config, spec, folders, backend, host_bytes), Offer, once=True)
    replica = [other for other in topology.rank_infos if other.replica == rank_info.replica]
    rooms = [min(offers[one.rank].room for one in replica if one.stage == stage) for stage in range(topology.stages)]
    return network, split_layers(config, spec, offers[replica[0].rank], rooms)


def _hardware(backend: Backend[Any, Any], spec: ModelSpec) -> Hardware:
    deterministic = backend.deterministic and spec.implementation == "native"
    return Hardware(backend.device, backend.name, backend.processor, deterministic)
