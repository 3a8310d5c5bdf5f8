"""Finds one rank's share of the machine and of the model, and loads it. All ranks do this in step."""

import dataclasses
import math
import socket
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from ledgerserve.architectures.parts import Shard, Split
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.config.topology import LOOPBACK, Gather, RankInfo, Topology
from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.backends.choice import choose_backend
from ledgerserve.model_executor.backends.cuda.opening import check_base_gpu
from ledgerserve.model_executor.distributed.context import SINGLE_RANK, ParallelContext
from ledgerserve.model_executor.distributed.group_worker import GroupWorker
from ledgerserve.model_executor.distributed.merge import Hardware, check_alike, merge_infos
from ledgerserve.model_executor.distributed.messages import Message
from ledgerserve.model_executor.distributed.network import Network
from ledgerserve.model_executor.distributed.partition import LayerNeeds, plan_partition
from ledgerserve.model_executor.distributed.shard import ShardRunner
from ledgerserve.model_executor.drafters.choice import choose_drafter
from ledgerserve.model_executor.host_memory import available_bytes, usable_cpus
from ledgerserve.model_executor.memory_plan import image_bytes, step_bytes, window_ratio
from ledgerserve.model_executor.model_source import Folders, ModelSource
from ledgerserve.model_executor.worker import Worker
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.groups import WINDOW
from ledgerserve.protocol.messages import WorkerInfo
from ledgerserve.transport.mesh import Address, Mesh

Load = Callable[[Config, ModelSpec, ParallelContext], Worker]

_PLANNED_SHARE = 0.9  # Of a stage's memory. The worker plans it exactly, once it has its layers.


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
        worker = load(config, spec, SINGLE_RANK)
        return LoadedRank(worker, worker.spec, worker.info, None)
    rank_info = topology.rank_info(rank)
    threads = config.cpu_threads or max(usable_cpus() * topology.nodes // topology.ranks, 1)
    config = dataclasses.replace(config, base_gpu_id=config.base_gpu_id + rank_info.local, cpu_threads=threads)
    # Everybody reads the available memory before anybody takes some.
    own_name, available = socket.gethostname(), available_bytes()
    host_bytes = available // gather(own_name, str).count(own_name)
    if topology.ranks == topology.replicas:
        worker = load(config, spec, ParallelContext(host_bytes))
        check_alike(gather(_hardware(worker.backend, spec), Hardware), sharded=False)
        return LoadedRank(worker, worker.spec, worker.info, None)
    if len({other.node for other in topology.rank_infos if other.replica == rank_info.replica}) == 1:
        host = LOOPBACK
    mlp, mixer = Split(rank_info.tp_rank, topology.tp_size), Split(rank_info.attention_rank, topology.attention_tp_size)
    spec = replace(spec, shard=Shard(mlp=mlp, mixer=mixer, expert_groups=topology.expert_groups))
    network, counts = _connect(config, topology, spec, folders, rank_info, host, host_bytes, gather)
    first = sum(counts[: rank_info.stage])
    if topology.stages > 1:
        stage = replace(spec, shard=replace(spec.shard, first_layer=first, end_layer=first + counts[rank_info.stage]))
        config, spec = _for_stage(config, spec, stage), stage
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
    network = Network(config, topology, rank_info, host, device, gather)
    if topology.stages == 1 or topology.stage_layers:
        return network, list(topology.stage_layers) or [len(spec.layers)]
    layers = _layer_needs(config, replace(spec, vision=None), folders, backend)
    offer = _room(config, spec, backend, host_bytes), layers, _tower_bytes(config, spec, folders, backend)
    offers = gather(offer, tuple[int, list[LayerNeeds], int])
    replica = [other for other in topology.rank_infos if other.replica == rank_info.replica]
    rooms = [min(offers[one.rank][0] for one in replica if one.stage == stage) for stage in range(topology.stages)]
    wanted = config.max_total_tokens or topology.stages * spec.context_length  # A sequence for each step in flight.
    _, layers, tower = offers[replica[0].rank]
    with suppress(ConfigError):  # The first stage may yet leave the tower out.
        return network, plan_partition(layers, [rooms[0] - tower, *rooms[1:]], wanted, config.page_size)
    return network, plan_partition(layers, rooms, wanted, config.page_size)


def _hardware(backend: Backend[Any, Any], spec: ModelSpec) -> Hardware:
    deterministic = backend.deterministic and spec.implementation == "native"
    return Hardware(backend.device, backend.name, backend.processor, deterministic)


def _room(config: Config, spec: ModelSpec, backend: Backend[Any, Any], host_bytes: int) -> int:
    """For weights and pools."""
    available = backend.available_bytes() if backend.dedicated_memory else host_bytes
    if config.mem_fraction_static is not None:
        return int(config.mem_fraction_static * available)
    return config.memory_budget or int(_PLANNED_SHARE * (available - step_bytes(config, spec)))


def _tower_bytes(config: Config, spec: ModelSpec, folders: Folders, backend: Backend[Any, Any]) -> int:
    if spec.vision is None:
        return 0
    seeing, blind = (ModelSource(config, one, folders.model) for one in (spec, replace(spec, vision=None)))
    return seeing.weight_bytes(backend) - blind.weight_bytes(backend) + image_bytes(spec)[0]


def _layer_needs(config: Config, spec: ModelSpec, folders: Folders, backend: Backend[Any, Any]) -> list[LayerNeeds]:
    kv_bytes, ratio = Counter[int](), window_ratio(config, spec.window, spec.context_length) if spec.window else 1
    for shape, size in zip(backend.kv_shapes, backend.kv_row_bytes, strict=True):
        kv_bytes[shape.layer] += math.ceil(size * ratio) if shape.group == WINDOW else size
    state_bytes = 4 * spec.state.slot_floats // spec.state.layers if spec.state else 0
    recurrent, buffers = spec.recurrent_layers, backend.constant_bytes() // len(spec.layers)
    starts = spec.stage_starts
    needs = [
        LayerNeeds(size, size + buffers + state_bytes * (index in recurrent), kv_bytes[index], index in starts)
        for index, size in enumerate(ModelSource(config, spec, folders.model).layer_bytes(backend))
    ]
    # A step reads all of the head, but only a few rows of the embedding.
    needs[0] = needs[0]._replace(read=needs[0].read - backend.matrix_bytes(spec.vocab_size, spec.hidden_size))
    if drafter := choose_drafter(config, spec, backend.name, folders, SINGLE_RANK)[0]:  # It goes with the first layer.
        fixed, per_token = drafter.needs.weight_bytes, drafter.needs.kv_bytes_per_token
        needs[0] = needs[0]._replace(fixed=needs[0].fixed + fixed, per_token=needs[0].per_token + per_token)
    return needs


def _for_stage(config: Config, whole: ModelSpec, own: ModelSpec) -> Config:
    """A stage of a hybrid model may lack one of the pools, and a worker refuses flags for a pool that it lacks."""
    has_pages = own.kv or (config.drafts_with_kv and own.own_layers.start == 0)
    if (whole.kv or config.drafts_with_kv) and not has_pages:
        return dataclasses.replace(config, max_total_tokens=None, mamba_full_memory_ratio=None)
    if whole.state and not own.state:
        return dataclasses.replace(config, max_mamba_cache_size=None, mamba_full_memory_ratio=None)
    return config
