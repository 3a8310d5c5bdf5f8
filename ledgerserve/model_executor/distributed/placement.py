"""Gives each rank its device, its budget and its number of shards."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from ledgerserve.architectures.layers import Layer
from ledgerserve.architectures.spec import ModelSpec, check_shards
from ledgerserve.config.settings import Config
from ledgerserve.config.topology import Gather, RankInfo, Topology, numbers_in
from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.backends.choice import choose_backend
from ledgerserve.model_executor.backends.ops import whole_rows
from ledgerserve.model_executor.distributed.shares import room_bytes
from ledgerserve.model_executor.weights.checkpoint import TORCH_DTYPES
from ledgerserve.protocol.errors import ConfigError

_MOST_CHOSEN_SHARDS = 16
_COST_OF_A_SHARD = 0.02  # Narrower matrices, and one more part to send.
_TOLERATED_EXCESS = 1.25


class Readings(NamedTuple):
    """By rank."""

    rooms: list[int]
    speeds: list[float]


def own_config(config: Config, rank_info: RankInfo) -> Config:
    budgets = numbers_in(config.rank_gpu_memory_mib)
    budget = budgets[rank_info.rank] << 20 if budgets else config.memory_budget
    return replace(config, base_gpu_id=config.gpu_of(rank_info), memory_budget=budget)


def take_readings(config: Config, spec: ModelSpec, host_bytes: int, gather: Gather) -> Readings:
    """Ranks with like processors count as equally fast, so that noise does not change a split from start to start."""
    backend = blank_backend(config, spec)
    own = backend.detail, room_bytes(config, spec, backend, host_bytes)
    kinds, rooms = zip(*gather(own, tuple[str, int], once=True), strict=True)
    speeds = gather(_speed(backend, spec) if len(set(kinds)) > 1 else 1.0, float, once=True)
    by_kind = {kind: median(speed for one, speed in zip(kinds, speeds, strict=True) if one == kind) for kind in kinds}
    return Readings(list(rooms), [2 ** (round(4 * math.log2(by_kind[kind] / max(speeds))) / 4) for kind in kinds])


def blank_backend(config: Config, spec: ModelSpec) -> Backend[Any, Any]:
    """For a model whose shards are not known yet."""
    return choose_backend(config, msgspec.structs.replace(spec, layers=(Layer(),), window=None))[0]


def by_stage(
    topology: Topology, replica: list[RankInfo], shares: tuple[int, ...], readings: Readings
) -> tuple[list[int], list[float]]:
    """Each stage has the room and the speed of its worst rank, were that to hold the most shards."""

    def worst(values: Sequence[float], stage: int) -> float:
        return min(values[one.rank] * max(shares) / shares[one.tp_rank] for one in replica if one.stage == stage)

    stages = range(topology.stages)
    return [int(worst(readings.rooms, at)) for at in stages], [worst(readings.speeds, at) for at in stages]


def needs_readings(config: Config, topology: Topology) -> bool:
    return (config.rank_tp_ratio or "").startswith("auto") or (topology.stages > 1 and not topology.stage_layers)


def choose_shares(
    config: Config, topology: Topology, spec: ModelSpec, readings: Readings | None
) -> tuple[tuple[int, ...], list[str]]:
    """The shards of each rank of a stage, and warnings."""
    ratio = config.rank_tp_ratio
    if ratio is None or topology.tp_size == 1:
        return _apportion(topology.shards or topology.tp_size, [1.0] * topology.tp_size), []
    if ratio.startswith("auto"):
        assert readings is not None
        values = readings.rooms if ratio == "auto" else readings.speeds
        wanted = [max(float(min(values[at :: topology.tp_size])), 1e-9) for at in range(topology.tp_size)]
    else:
        wanted = list(map(float, numbers_in(ratio)))

    def excess(shares: tuple[int, ...]) -> float:
        """Of the rank that gets the most beyond its wish."""
        return max(count / sum(shares) / (wish / sum(wanted)) for count, wish in zip(shares, wanted, strict=True))

    options = [
        _apportion(count, wanted) for count in ([topology.shards] if topology.shards else _counts(topology, spec))
    ]
    shares = min(options, key=lambda shares: excess(shares) * (1 + _COST_OF_A_SHARD * sum(shares)))
    missed = (
        f"--rank-tp-ratio {ratio} is met only roughly: the ranks get {','.join(map(str, shares))} of {sum(shares)} "
        "shards. The model's heads and --tp-shards decide how fine a share can be."
    )
    return shares, [missed] if excess(shares) > _TOLERATED_EXCESS else []


def _counts(topology: Topology, spec: ModelSpec) -> list[int]:
    """Those that the model can be cut into."""
    ranks, counts, refusal = topology.tp_size, [], None
    for count in range(ranks, max(_MOST_CHOSEN_SHARDS, 2 * ranks) + 1):
        try:
            check_shards(spec, count, topology)
            counts.append(count)
        except ConfigError as error:
            refusal = refusal or error
    if not counts:
        raise ConfigError(f"--rank-tp-ratio finds no number of shards for {ranks} ranks. {refusal}")
    return counts


def _apportion(shards: int, wanted: list[float]) -> tuple[int, ...]:
    """Each gets one, and each further one goes where it weighs least."""
    counts = [1] * len(wanted)
    for _ in range(shards - len(wanted)):
        counts[min(range(len(wanted)), key=lambda at: (counts[at] + 1) / wanted[at])] += 1
    return tuple(counts)


def _speed(backend: Backend[Any, Any], spec: ModelSpec) -> float:
    """Of products that are too large for a cache, with about as many rows as make reading and arithmetic take alike."""
    width, rows = (8192, 256) if backend.dedicated_memory else (2048, 32)
    matrix = backend.matrix((torch.randn(width).repeat(width, 1) / width).to(TORCH_DTYPES[spec.dtype]), None)
    run = backend.compile_fed(lambda: backend.linear(backend.linear(backend.fed(width), matrix), matrix))
    batch, times = whole_rows(np.zeros(rows, np.int32), np.ones(rows, np.int32)), []
    for _ in range(10):
        fed, began_s = backend.upload(np.ones((rows, width), np.float32)), time.perf_counter()
        run(batch._replace(fed=fed))
        backend.mark().wait()
        times.append(time.perf_counter() - began_s)
    return 1 / min(times)
