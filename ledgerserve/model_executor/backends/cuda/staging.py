"""Takes batches to the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ledgerserve.architectures.layers import LatentSpec
from ledgerserve.architectures.parts import KvShape
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.cuda.device import Device
from ledgerserve.model_executor.backends.cuda.fast_paths import FastPaths
from ledgerserve.model_executor.backends.cuda.graphs import Shape, graph_shapes
from ledgerserve.model_executor.backends.cuda.kernels import attention, latent, scan_chunks
from ledgerserve.model_executor.backends.cuda.tables import (
    TOKEN_TABLES,
    DeviceBatch,
    Paging,
    Tables,
    firsts_of,
    look_up,
    pack,
)
from ledgerserve.model_executor.backends.ops import Batch, Ints
from ledgerserve.model_executor.weights.checkpoint import TORCH_DTYPES
from ledgerserve.protocol.groups import WINDOW


class Stager:
    def __init__(self, config: Config, spec: ModelSpec, device: Device, paths: FastPaths) -> None:
        self.device, self.shapes, self.page_size = device, graph_shapes(config, spec), config.page_size
        self._longest, self._groups = spec.context_length, [self._paging(config, spec, g, paths) for g in spec.groups]
        # All graphs read these buffers. They are refilled on their stream, so never under a graph that still runs.
        self._fixed = [torch.zeros(self._room(one), dtype=torch.int32, device=device.torch) for one in self._groups]

    def scratch(self, counts: list[int]) -> Batch:
        """Rows of these sizes that touch only scratch memory. Every token is an output."""
        sizes = np.array([part for count in counts for part in self._in_rows(count)], np.int32)
        zeros, outputs = np.zeros_like(sizes), np.arange(sizes.sum(), dtype=np.int32)
        table = np.full((len(self._groups), 1, sizes.max() // self.page_size + 1), -1, np.int32)
        return Batch(np.zeros_like(outputs), zeros, zeros, sizes, outputs, table)

    def loose(self, batch: Batch) -> DeviceBatch:
        """With no padding, at any addresses."""
        last_seen, steps = None if batch.last_seen is None else self.device.upload(batch.last_seen), []
        for paging in self._groups:
            host, short = look_up(batch, paging, whole=False)
            tables = Tables[Tensor](*self._upload(host))
            steps.append(DeviceBatch(host, tables, paging, short, whole=False, fed=batch.fed, last_seen=last_seen))
        given = batch.indices, batch.angles, None if batch.spans is None else firsts_of(batch.spans)
        indices, angles, span_firsts = (None if one is None else self.device.upload(one) for one in given)
        return steps[0]._replace(others=tuple(steps[1:]), indices=indices, angles=angles, span_firsts=span_firsts)

    def fixed(self, batch: Batch, shape: Shape, fed: Tensor | None) -> DeviceBatch:
        """Pads it to a graph's shape. The tables that the graph reads then lie where they did at its capture."""
        outputs: Ints = np.zeros(shape.outputs, np.int32)
        outputs[: len(batch.outputs)] = batch.outputs
        if fed is not None and batch.fed is not None:
            fed[: len(batch.fed)] = batch.fed
        padding, held = self._padding(batch, shape), len(Tables._fields) if shape.whole else TOKEN_TABLES
        steps, fed = [], None if fed is None else fed[: shape.tokens]
        for paging, buffer in zip(self._groups, self._fixed, strict=True):
            host, short = look_up(batch._replace(outputs=outputs), paging, padding, whole=shape.whole)
            packed, places = pack(host[:held])
            buffer[: len(packed)].copy_(self.device.pinned(packed), non_blocking=True)
            if shape.whole:  # Its pages may be any number.
                places[-1] = slice(places[-1].start, None)
            tables = Tables[Tensor](*(buffer[place] for place in places), *self._upload(host[held:]))
            steps.append(DeviceBatch(host, tables, paging, short, shape.whole, fed))
        return steps[0]._replace(others=tuple(steps[1:]))

    def _upload(self, tables: Sequence[Ints]) -> list[Tensor]:
        if not tables:
            return []
        packed, places = pack(tables)
        uploaded = self.device.upload(packed)
        return [uploaded[place] for place in places]

    def _padding(self, batch: Batch, shape: Shape) -> list[int]:
        """A whole graph has as many rows as tokens, so one serves any mix of decodes and verifications."""
        lacking = shape.tokens - len(batch.tokens)
        return [1] * lacking + [0] * (len(batch.tokens) - len(batch.slots)) if shape.whole else self._in_rows(lacking)

    def _in_rows(self, tokens: int) -> list[int]:
        return [min(tokens - first, self._longest) for first in range(0, tokens, self._longest)]

    def _room(self, paging: Paging) -> int:
        def size(shape: Shape, held: int) -> int:
            batch = self.scratch([1] * shape.tokens)
            return len(pack(look_up(batch, paging, whole=shape.whole)[0][:held])[0])

        whole, pieces = self.shapes.decode[-1], self.shapes.prefill[-1]
        pages = whole.tokens * (self._longest // self.page_size + 1)
        return max(size(whole, len(Tables._fields)) + pages, size(pieces, TOKEN_TABLES))

    def _paging(self, config: Config, spec: ModelSpec, group: int, paths: FastPaths) -> Paging:
        """A tile has as many tokens as fit in those of each of the group's layers."""
        layers = [_tiling(spec, shape) for shape in spec.kv if shape.group == group] or [(1, 1, 1)]
        tokens, short_tokens, programs = map(min, zip(*layers, strict=True))
        splits = max(2 * self.device.processors // programs, 1) if "split_attention" in paths else 0
        chunked = spec.state if "chunked_scan" in paths else None
        return Paging(
            group,
            config.page_size,
            spec.window if group == WINDOW else None,
            self.shapes.short_row,
            tokens,
            short_tokens if splits else tokens,
            splits,
            scan_chunks.chunk_size(chunked, TORCH_DTYPES[spec.dtype]) if chunked else 0,
            bool(spec.rotary_axes),
            config.adapter_slots,
        )


def _tiling(spec: ModelSpec, shape: KvShape) -> tuple[int, int, int]:
    """The most tokens in a tile and in a short row's, and the programs that a tile takes."""
    layer, heads, dtype = spec.attention_layers[shape.layer], spec.heads(shape.layer), TORCH_DTYPES[spec.dtype]
    if isinstance(layer, LatentSpec):
        lanes = latent.lanes_of(layer.rank, dtype)
        tokens = 1 if layer.budget else max(lanes // heads, 1)
        return tokens, tokens, -(-heads // lanes)
    group = heads // shape.kv_heads
    sizes = attention.tiling(group, shape.head_dim, dtype)
    return sizes.lanes // group, sizes.short_lanes // group, shape.kv_heads
