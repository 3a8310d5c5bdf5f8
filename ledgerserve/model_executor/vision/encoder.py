"""Runs the tower stage by stage as the scheduler plans it, keeps the results, and feeds them to the model.

An image is always alone in its passes, so its bits depend on nothing else.
"""

from typing import Any

from torch import Tensor

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.backends.ops import Batch, RunPass
from ledgerserve.model_executor.model import Model, Sight
from ledgerserve.model_executor.vision.placement import Placement
from ledgerserve.model_executor.vision.stages import TowerStages, Unfinished
from ledgerserve.protocol.step import Encode


class ImageEncoder:
    def __init__(self, spec: ModelSpec, sight: Sight[Any, Any], backend: Backend[Any, Any]) -> None:
        self._stages, self._embed_tokens = TowerStages(spec, sight.tower, backend), backend.compile_fed(sight.embed)
        self._unfinished: Unfinished | None = None
        self._results: dict[bytes, Tensor] = {}  # By digest: [tokens, the embedding and what early layers add].

    def encode(self, encode: Encode) -> None:
        if encode.first == 0:
            self._unfinished = self._stages.begin(encode.image)
        own = self._unfinished
        assert own is not None and own.digest == encode.image.digest, "the tower was told to go on with another image"
        self._stages.run(own, encode.first, encode.end)
        if encode.end == self._stages.count:
            self._results[own.digest], self._unfinished = own.result, None

    def drop(self, digests: list[bytes]) -> None:
        for digest in digests:
            self._results.pop(digest, None)
        if self._unfinished and self._unfinished.digest in digests:
            self._unfinished = None

    def clear(self) -> None:
        self._results, self._unfinished = {}, None

    def feed(self, batch: Batch, placement: Placement) -> Batch:
        """For the pass of `compile_model`."""
        if not (pieces := placement.pieces(batch)):
            return batch
        embedded = self._embed_tokens(batch)
        fed = embedded.new_zeros(len(embedded), self._stages.result_width)
        fed[:, : embedded.shape[1]] = embedded
        for image, own, in_batch in pieces:
            fed[in_batch] = self._results[image.digest][own]
        return batch._replace(fed=fed)


def compile_model(model: Model[Any, Any], backend: Backend[Any, Any]) -> RunPass:
    """One that sees takes a batch with tokens of an image from its embeddings."""
    text = model.compile()
    if model.sight is None:
        return text
    from_embeddings = backend.compile_fed(model.sight.from_embeddings)
    return lambda batch: text(batch) if batch.fed is None else from_embeddings(batch)
