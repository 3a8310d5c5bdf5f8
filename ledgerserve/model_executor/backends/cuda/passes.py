"""Runs a forward pass on a batch: a decode batch from a graph, and any other kernel by kernel."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ledgerserve.model_executor.backends.cuda.device import Device, RunGraph
from ledgerserve.model_executor.backends.cuda.tables import (
    ADAPTER_TILE,
    DeviceBatch,
    Paging,
    Tables,
    firsts_of,
    look_up,
    pack,
    scratch_batch,
    unpack,
)
from ledgerserve.model_executor.backends.ops import Batch, Ints

_MOST_GRAPH_ROWS = 512  # Beyond this, launches are a small part of a step.


@dataclass
class PassTraits:
    """What a pass turned out to do when it was tried on scratch memory."""

    fed_width: int = 0
    narrows: bool = False  # To the rows of the outputs.
    multiplies: bool = False  # A pass without any matrix product is too short to gain from a graph.
    changes_rows: bool = False  # In an exchange, which no graph can hold.
    encodes: bool = False  # It reads indices or attends both ways, so it has no decode batches.


def graph_sizes(most_rows: int) -> list[int]:
    """Padding never crosses a power of two, by which attention decides how to split a batch."""
    most = min(most_rows, _MOST_GRAPH_ROWS)
    sizes = [1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, *range(128, _MOST_GRAPH_ROWS, 32)]
    return [*(size for size in sizes if size < most), most]


class Stager:
    """Takes batches to the device."""

    def __init__(self, device: Device, groups: list[Paging], sizes: list[int], longest: int) -> None:
        """`sizes` are those of the graphs, and `longest` is the most tokens in a sequence."""
        self.device, self.sizes, self.page_size, self._groups = device, sizes, groups[0].page_size, groups
        rows = max(sizes, default=0)
        # All graphs read these buffers. They are refilled on their stream, so never under a graph that still runs.
        room = len(Tables._fields) * (rows + 4) + rows * (2 + longest // self.page_size + 1)
        room += 2 * rows * (1 + ADAPTER_TILE) if groups[0].adapter_slots else 0
        self._fixed = [torch.zeros(room, dtype=torch.int32, device=device.torch) for _ in groups]

    def scratch(self, counts: list[int]) -> Batch:
        return scratch_batch(counts, self.page_size, len(self._groups))

    def loose(self, batch: Batch) -> DeviceBatch:
        decodes, steps = int(np.append(batch.counts > 1, True).argmax()), []
        last_seen = None if batch.last_seen is None else self.device.upload(batch.last_seen)
        for paging in self._groups:
            host = look_up(batch, paging)
            packed, offsets = pack(host)
            tables = unpack(self.device.upload(packed), offsets, host)
            steps.append(
                DeviceBatch(host, tables, decodes, batch.fed, fixed=False, group=paging.group, last_seen=last_seen)
            )
        given = batch.indices, batch.angles, None if batch.spans is None else firsts_of(batch.spans)
        indices, angles, span_firsts = (None if one is None else self.device.upload(one) for one in given)
        return steps[0]._replace(others=tuple(steps[1:]), indices=indices, angles=angles, span_firsts=span_firsts)

    def fixed(self, batch: Batch, rows: int, fed: Tensor | None) -> DeviceBatch:
        """Pads a decode batch to `rows`. Its tables then lie where those of every other such batch do."""
        outputs: Ints = np.zeros(rows, np.int32)
        outputs[: len(batch.outputs)] = batch.outputs
        if fed is not None and batch.fed is not None:
            fed[: len(batch.fed)] = batch.fed
        steps, fed = [], None if fed is None else fed[:rows]
        for paging, buffer in zip(self._groups, self._fixed, strict=True):
            host = look_up(batch._replace(outputs=outputs), paging, rows - len(batch.slots))
            packed, offsets = pack(host)
            buffer[: len(packed)].copy_(self.device.pinned(packed), non_blocking=True)
            steps.append(DeviceBatch(host, unpack(buffer, offsets, host), rows, fed, fixed=True, group=paging.group))
        return steps[0]._replace(others=tuple(steps[1:]))


class Pass:
    def __init__(
        self,
        run: Callable[[DeviceBatch], Tensor],
        traits: PassTraits,
        stager: Stager,
        plan_replay: Callable[[DeviceBatch], None],
    ) -> None:
        self._run, self._narrows, self._stager, self._plan_replay = run, traits.narrows, stager, plan_replay
        self._sizes = stager.sizes if traits.multiplies and not (traits.changes_rows or traits.encodes) else []
        self._fed = None
        if traits.fed_width and self._sizes:
            self._fed = torch.zeros(self._sizes[-1], traits.fed_width, device=stager.device.torch)
        runs: list[RunGraph] = []
        for rows in reversed(self._sizes):
            step = self._stage(stager.scratch([1] * rows), rows)
            runs.append(partial(run, step))
            run(step)  # Whatever compiles or sets itself up on first use must not do so during a capture.
        self._graphs = dict(zip(reversed(self._sizes), stager.device.capture(runs), strict=True))

    def __call__(self, batch: Batch) -> Tensor:
        rows = len(batch.slots)
        if len(batch.tokens) != rows or not 0 < rows <= max(self._sizes, default=0):
            return self._run(self._stager.loose(batch))
        size = self._sizes[bisect_left(self._sizes, rows)]
        self._stage(batch, size)
        return self._graphs[size]()[: len(batch.outputs) if self._narrows else rows]

    def _stage(self, batch: Batch, rows: int) -> DeviceBatch:
        step = self._stager.fixed(batch, rows, self._fed)
        self._plan_replay(step)
        return step
