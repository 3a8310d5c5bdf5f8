"""A model that attends in both directions has no slots to tell it positions, so they go into its batches."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ledgerserve.architectures.pooling.spec import EncoderSpec
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.model_executor.backends.ops import Batch, Floats, Ints
from ledgerserve.model_executor.layers.rope import rotary_frequencies


def with_positions(spec: ModelSpec) -> Callable[[Batch, list[bytes]], Batch]:
    """What it gives also takes each row's `Pool.types`."""
    if spec.encoder:
        return partial(_with_indices, spec.encoder)
    if not spec.is_bidirectional:
        return lambda batch, types: batch
    layer = spec.attention_layers[0]
    return partial(_with_angles, rotary_frequencies(layer.rope, layer.head_dim)[0].numpy())


def _with_indices(encoder: EncoderSpec, batch: Batch, types: list[bytes]) -> Batch:
    if (padding := encoder.padding_id) is None:
        positions = _positions(batch)
    else:
        real = (batch.tokens != padding).astype(np.int32)
        positions = _counted(batch, real) * real + padding
    kinds = b"".join(given or bytes(count) for given, count in zip(types, batch.counts.tolist(), strict=True))
    return batch._replace(indices=np.array([positions, np.frombuffer(kinds, np.uint8)], np.int32))


def _with_angles(frequencies: Floats, batch: Batch, types: list[bytes]) -> Batch:
    return batch._replace(angles=_positions(batch).astype(np.float32)[:, None] * frequencies)


def _positions(batch: Batch) -> Ints:
    return np.concatenate([np.arange(count, dtype=np.int32) for count in batch.counts.tolist()])


def _counted(batch: Batch, marks: Ints) -> Ints:
    """For each token, the sum of its row's marks up to its own."""
    totals, firsts = marks.cumsum(dtype=np.int32), batch.counts.cumsum() - batch.counts
    counted: Ints = totals - (totals - marks)[firsts].repeat(batch.counts)
    return counted
