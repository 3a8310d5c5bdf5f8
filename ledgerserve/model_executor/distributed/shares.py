"""Which part of the model a rank holds: its shard of each layer, and its stage's layers."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from ledgerserve.architectures.grid import Grid
from ledgerserve.architectures.parts import Shard, Split
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.config.topology import RankInfo, Topology
from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.distributed.context import SINGLE_RANK
from ledgerserve.model_executor.distributed.partition import LayerNeeds, plan_partition
from ledgerserve.model_executor.drafters.choice import choose_drafter
from ledgerserve.model_executor.lora.slots import WorkerAdapters
from ledgerserve.model_executor.memory_plan import image_bytes, step_bytes, window_ratio
from ledgerserve.model_executor.model_source import Folders, ModelSource
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.groups import WINDOW

_PLANNED_SHARE = 0.9  # Of a stage's memory. The worker plans it exactly, once it has its layers.


class Offer(NamedTuple):
    """What a rank knows towards the split of a pipeline, in bytes."""

    layers: list[LayerNeeds]
    tower: int


def sharded(spec: ModelSpec, topology: Topology, rank_info: RankInfo, shares: tuple[int, ...]) -> ModelSpec:
    mlp = Split(sum(shares[: rank_info.tp_rank]), sum(shares))
    mixer = Split(rank_info.attention_rank, topology.attention_tp_size) if topology.attention_groups > 1 else mlp
    shard = Shard(mlp=mlp, mixer=mixer, count=shares[rank_info.tp_rank], expert_groups=topology.expert_groups)
    return replace(spec, shard=shard)


def with_grid(
    config: Config, spec: ModelSpec, folders: Folders, backend: Backend[Any, Any], rank: int, shares: tuple[int, ...]
) -> ModelSpec:
    """For the phase flip. A stage gets as much of the model as its rank has in TP, so both need the same memory."""
    if not (counts := config.topology.stage_layers):
        first = replace(spec, vision=None, shard=spec.shard.only(0))
        sizes, starts = ModelSource(config, first, folders.model).cell_bytes(backend), spec.stage_starts
        layers = [LayerNeeds(size, 0, 0, index in starts) for index, size in enumerate(sizes)]
        counts = tuple(plan_partition(layers, [0] * len(shares), 0, 0, shares))
    return replace(spec, shard=replace(spec.shard, grid=Grid(shares, counts), grid_rank=rank))


def make_offer(config: Config, spec: ModelSpec, folders: Folders, backend: Backend[Any, Any]) -> Offer:
    layers = _layer_needs(config, replace(spec, vision=None), folders, backend)
    return Offer(layers, _tower_bytes(config, spec, folders, backend))


def split_layers(
    config: Config, spec: ModelSpec, offer: Offer, rooms: list[int], speeds: Sequence[float] = ()
) -> list[int]:
    """The layers of each stage. `offer` is of a rank with the most shards."""
    wanted = config.max_total_tokens or len(rooms) * spec.context_length  # A sequence for each step in flight.
    with suppress(ConfigError):  # The first stage may yet leave the tower out.
        return plan_partition(offer.layers, [rooms[0] - offer.tower, *rooms[1:]], wanted, config.page_size, speeds)
    return plan_partition(offer.layers, rooms, wanted, config.page_size, speeds)


def for_stage(config: Config, spec: ModelSpec, counts: list[int], stage: int) -> tuple[Config, ModelSpec]:
    first = sum(counts[:stage])
    own = replace(spec, shard=replace(spec.shard, first_layer=first, end_layer=first + counts[stage]))
    return _for_pools(config, spec, own), own


def room_bytes(config: Config, spec: ModelSpec, backend: Backend[Any, Any], host_bytes: int) -> int:
    """For weights and pools."""
    available = backend.available_bytes() - (config.min_free_memory or 0) if backend.dedicated_memory else host_bytes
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
    state_bytes = 4 * spec.state.slot_floats // len(spec.recurrent_layers) if spec.state else 0
    source = ModelSource(config, spec, folders.model)
    adapters = WorkerAdapters(config, spec, backend, source.pieces).nbytes if config.enable_lora else 0
    recurrent, buffers = spec.recurrent_layers, (backend.constant_bytes() + adapters) // len(spec.layers)
    starts = spec.stage_starts
    needs = [
        LayerNeeds(size, size + buffers + state_bytes * (index in recurrent), kv_bytes[index], index in starts)
        for index, size in enumerate(source.layer_bytes(backend))
    ]
    # A step reads all of the head, but only a few rows of the embedding.
    needs[0] = needs[0]._replace(read=needs[0].read - backend.matrix_bytes(spec.vocab_size, spec.hidden_size))
    if drafter := choose_drafter(config, spec, backend.name, folders, SINGLE_RANK)[0]:  # It goes with the first layer.
        fixed, per_token = drafter.needs.weight_bytes, drafter.needs.kv_bytes_per_token
        needs[0] = needs[0]._replace(fixed=needs[0].fixed + fixed, per_token=needs[0].per_token + per_token)
    return needs


def _for_pools(config: Config, whole: ModelSpec, own: ModelSpec) -> Config:
    """A stage of a hybrid model may lack one of the pools, and a worker refuses flags for a pool that it lacks."""
    has_pages = own.kv or (config.drafts_with_kv and own.own_layers.start == 0)
    if (whole.kv or config.drafts_with_kv) and not has_pages:
        return dataclasses.replace(config, max_total_tokens=None, mamba_full_memory_ratio=None)
    if whole.state and not own.state:
        return dataclasses.replace(config, max_mamba_cache_size=None, mamba_full_memory_ratio=None)
    return config
