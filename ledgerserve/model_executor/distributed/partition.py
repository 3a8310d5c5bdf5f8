"""Splits a model's layers among the stages of a pipeline."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ledgerserve.protocol.errors import ConfigError


class LayerNeeds(NamedTuple):
    """In bytes, on one rank."""

    read: int  # What a step reads, which stands for the time that it takes.
    fixed: int  # Its weights, its pool's fixed buffers, and one sequence's recurrent state.
    per_token: int
    may_begin: bool = True  # A stage.


def plan_partition(
    layers: list[LayerNeeds], rooms: list[int], wanted_tokens: int, least_tokens: int, speeds: Sequence[float] = ()
) -> list[int]:
    """The layers of each stage, so that the slowest is as fast as the stages' memory allows.

    Each stage keeps room for the KV of `wanted_tokens`, or for as many as all stages can. Without
    `speeds`, the stages are equally fast.
    """
    tokens = max(wanted_tokens, least_tokens)
    while (counts := _balance(layers, rooms, speeds or [1] * len(rooms), tokens)) is None:
        if tokens == least_tokens:
            sizes = ", ".join(f"{max(room, 0) >> 20:,}" for room in rooms)
            raise ConfigError(
                f"The model's layers take {sum(layer.fixed for layer in layers) >> 20:,} MiB, and no split fits stages "
                f"of {sizes} MiB. Raise --pp-size, --tp-size or --memory-budget, or free some memory."
            )
        tokens = max(tokens * 7 // 8, least_tokens)
    return counts


def _balance(layers: list[LayerNeeds], rooms: list[int], speeds: Sequence[float], tokens: int) -> list[int] | None:
    times = [0, *itertools.accumulate(layer.read for layer in layers)]
    sizes = [0, *itertools.accumulate(layer.fixed + tokens * layer.per_token for layer in layers)]

    @functools.cache
    def best(stage: int, first: int) -> tuple[float, tuple[int, ...]]:
        """The slowest time and the counts, for the stages and layers from these on."""
        if stage == len(rooms):
            return 0 if first == len(layers) else math.inf, ()
        if first < len(layers) and not layers[first].may_begin:
            return math.inf, ()
        found: tuple[float, tuple[int, ...]] = math.inf, ()
        for end in range(first + 1, len(layers) + 1):
            if sizes[end] - sizes[first] > rooms[stage]:
                break
            slowest, counts = best(stage + 1, end)
            if (slowest := max(slowest, (times[end] - times[first]) / speeds[stage])) <= found[0]:
                found = slowest, (end - first, *counts)
        return found

    slowest, counts = best(0, 0)
    return None if slowest == math.inf else list(counts)
