"""Runs the tower stage by stage as the scheduler plans it, keeps the results, and feeds them to the model.

An image is always alone in its passes, so its bits depend on nothing else.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.backends.ops import Batch, RunPass
from ledgerserve.model_executor.model import Sight
from ledgerserve.model_executor.vision.patches import Patches, one_row
from ledgerserve.model_executor.vision.placement import Placement
from ledgerserve.model_executor.vision.tower import TokenMerger
from ledgerserve.protocol.step import Encode


@dataclass
class _Unfinished:
    digest: bytes
    patches: Patches
    x: Tensor
    early: list[Tensor]


class ImageEncoder:
    def __init__(self, spec: ModelSpec, sight: Sight[Any, Any], backend: Backend[Any, Any], text: RunPass) -> None:
        """`text` is the model's pass for a batch without tokens of an image."""
        tower, self._backend, self._text, self._scale = sight.tower, backend, text, 1 / spec.residual_scale
        self._positions, self._per_token = tower.positions, tower.spec.merge**2
        self._spec, self._width = tower.spec, spec.hidden_size * (1 + len(tower.early_mergers))
        self._embed_tokens, self._from_embeddings = map(backend.compile_fed, (sight.embed, sight.from_embeddings))
        self._embed_patches = self._compile(tower.embed)
        self._halves = [self._compile(half) for layer in tower.layers for half in (layer.attend, layer.transform)]
        self._merger = self._compile_merger(tower.merger)
        self._early = {2 * layer + 1: self._compile_merger(one) for layer, one in tower.early_mergers.items()}
        self._unfinished: _Unfinished | None = None
        self._results: dict[bytes, Tensor] = {}  # By digest: [tokens, the embedding and what early layers add].

    def encode(self, encode: Encode) -> None:
        image = encode.image
        if encode.first == 0:
            patches = Patches(self._spec, image)
            x = self._embed_patches(patches.batch._replace(fed=self._backend.upload(patches.values(image.pixels))))
            x = x.clone() if self._positions is None else x + patches.positions(self._positions).to(x.dtype)
            self._unfinished = _Unfinished(image.digest, patches, x, [])
        own = self._unfinished
        assert own is not None and own.digest == image.digest, "the tower was told to go on with another image"
        for half in range(max(encode.first - 1, 0), min(encode.end - 1, len(self._halves))):
            own.x = self._halves[half](own.patches.batch._replace(fed=own.x))
            if half in self._early:
                own.early.append(self._early[half](own.x).clone())
        if encode.end == len(self._halves) + 2:
            merged = torch.cat([self._merger(own.x), *own.early], dim=1) * self._scale
            self._results[image.digest] = merged[self._backend.upload(own.patches.order.argsort())]
            self._unfinished = None

    def drop(self, digests: list[bytes]) -> None:
        for digest in digests:
            self._results.pop(digest, None)
        if self._unfinished and self._unfinished.digest in digests:
            self._unfinished = None

    def clear(self) -> None:
        self._results, self._unfinished = {}, None

    def feed(self, batch: Batch, placement: Placement) -> Batch:
        """For `run`."""
        if not (pieces := placement.pieces(batch)):
            return batch
        embedded = self._embed_tokens(batch)
        fed = embedded.new_zeros(len(embedded), self._width)
        fed[:, : embedded.shape[1]] = embedded
        for image, own, in_batch in pieces:
            fed[in_batch] = self._results[image.digest][own]
        return batch._replace(fed=fed)

    def run(self, batch: Batch) -> Tensor:
        return self._text(batch) if batch.fed is None else self._from_embeddings(batch)

    def _compile(self, forward: Callable[[Any], Any]) -> RunPass:
        return self._backend.compile_fed(partial(forward, self._backend))

    def _compile_merger(self, merger: TokenMerger[Any]) -> Callable[[Tensor], Tensor]:
        of_patches, of_tokens = self._compile(merger.of_patches), self._compile(merger.of_tokens)

        def merge(x: Tensor) -> Tensor:
            squares = of_patches(one_row(len(x))._replace(fed=x.clone())).reshape(-1, self._per_token, x.shape[1])
            merged = squares.mean(1) if merger.spec.averaged else squares.flatten(1)
            return of_tokens(one_row(len(merged))._replace(fed=merged))

        return merge
