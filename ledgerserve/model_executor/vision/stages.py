"""The tower's work on one image, cut into stages so short that they fit between the tokens of running streams.

Each phase has as many stages as there are heads: attention takes a head in each, and the others a share of the tokens.
Neighbouring stages run as one pass. No cut changes a bit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.backends.ops import RunPass
from ledgerserve.model_executor.vision.patches import Patches, one_row
from ledgerserve.model_executor.vision.tower import TokenMerger, Tower
from ledgerserve.protocol.inputs import Image


@dataclass(frozen=True)
class Unfinished:
    digest: bytes
    patches: Patches
    x: Tensor  # [tokens, the patches of one, width]
    qkv: Tensor  # [tokens, the patches of one, 3 * width]. A head's result takes the place of its queries.
    result: Tensor  # Unlike those, in the order of the prompt.


Phase = Callable[[Unfinished, range], None]


class TowerStages:
    """In the order of `VisionSpec.shape`."""

    def __init__(self, spec: ModelSpec, tower: Tower[Any], backend: Backend[Any, Any]) -> None:
        self._spec, self._positions, self._backend = tower.spec, tower.positions, backend
        self._hidden_size, self._scale = spec.hidden_size, 1 / spec.residual_scale
        self._mergers = 1  # Each has its own columns of the result, and the last has the first.
        self._phases: list[Phase] = [self._by_tokens(self._embed, self._compile(tower.embed))]
        self._whole_attention: dict[int, RunPass] = {}  # By the first of the three phases that it stands for.
        for index, layer in enumerate(tower.layers):
            self._whole_attention[len(self._phases)] = self._compile(layer.attend)
            self._phases += [
                self._by_tokens(self._project, self._compile(layer.project)),
                partial(self._attend, self._compile(layer.attend_one_head)),
                self._by_tokens(self._add_attention, self._compile(layer.add_attention)),
                self._by_tokens(self._transform, self._compile(layer.transform)),
            ]
            if index in tower.early_mergers:
                self._phases.append(self._merging(tower.early_mergers[index], self._mergers))
                self._mergers += 1
        self._phases.append(self._merging(tower.merger, 0))
        self.count, self.result_width = len(self._phases) * self._spec.heads, self._mergers * spec.hidden_size

    def begin(self, image: Image) -> Unfinished:
        spec, empty = self._spec, self._backend.upload(np.zeros(1, np.float32)).new_empty
        x, qkv = (empty(image.tokens, spec.merge**2, times * spec.width) for times in (1, 3))
        return Unfinished(image.digest, Patches(spec, image), x, qkv, empty(image.tokens, self.result_width))

    def run(self, own: Unfinished, first: int, end: int) -> None:
        heads = self._spec.heads
        while first < end:
            phase, part = divmod(first, heads)
            if part == 0 and phase in self._whole_attention and first + 3 * heads <= end:  # It saves copies.
                patches = own.x.flatten(0, 1)
                patches[:] = self._whole_attention[phase](own.patches.batch._replace(fed=patches))
                first += 3 * heads
            else:
                parts = range(part, min(heads, part + end - first))
                self._phases[phase](own, parts)
                first += len(parts)

    def _compile(self, forward: Callable[[Any], Any]) -> RunPass:
        return self._backend.compile_fed(partial(forward, self._backend))

    def _by_tokens(self, work: Callable[..., None], *given: Any) -> Phase:
        def phase(own: Unfinished, parts: range) -> None:
            first, end = (len(own.x) * part // self._spec.heads for part in (parts.start, parts.stop))
            if first < end:
                work(*given, own, slice(first, end))

        return phase

    def _merging(self, merger: TokenMerger[Any], place: int) -> Phase:
        passes = self._compile(merger.of_patches), self._compile(merger.of_tokens)
        columns = slice(place * self._hidden_size, (place + 1) * self._hidden_size)
        return self._by_tokens(self._merge, *passes, merger.spec.averaged, columns)

    def _embed(self, run: RunPass, own: Unfinished, tokens: slice) -> None:
        own.x[tokens] = _on_rows(run, self._backend.upload(own.patches.values(tokens)))
        if self._positions is not None:
            own.x[tokens] += own.patches.positions(self._positions, tokens)

    def _project(self, run: RunPass, own: Unfinished, tokens: slice) -> None:
        own.qkv[tokens] = _on_rows(run, own.x[tokens])

    def _attend(self, run: RunPass, own: Unfinished, heads: range) -> None:
        qkv = own.qkv.view(-1, 3, self._spec.heads, self._spec.width // self._spec.heads)
        for head in heads:
            qkv[:, 0, head] = run(own.patches.batch._replace(fed=qkv[:, :, head].flatten(1)))

    def _add_attention(self, run: RunPass, own: Unfinished, tokens: slice) -> None:
        own.x[tokens] = _on_rows(run, torch.cat([own.x[tokens], own.qkv[tokens, :, : self._spec.width]], dim=2))

    def _transform(self, run: RunPass, own: Unfinished, tokens: slice) -> None:
        own.x[tokens] = _on_rows(run, own.x[tokens])

    def _merge(
        self, of_patches: RunPass, of_tokens: RunPass, averaged: bool, columns: slice, own: Unfinished, tokens: slice
    ) -> None:
        squares = _on_rows(of_patches, own.x[tokens].clone())
        merged = _on_rows(of_tokens, squares.mean(1) if averaged else squares.flatten(1))
        own.result[self._backend.upload(own.patches.order[tokens]), columns] = merged.float() * self._scale


def _on_rows(run: RunPass, fed: Tensor) -> Tensor:
    """Keeps all dimensions but the last."""
    rows = fed.flatten(0, -2)
    return run(one_row(len(rows))._replace(fed=rows)).reshape(*fed.shape[:-1], -1)
