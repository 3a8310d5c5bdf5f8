"""A digest of the KV that the loaded model computes for a fixed prompt. It tells builds that round alike from others.

The prompt and what is hashed are part of the storage key, and never change.
"""

import hashlib
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.backends.ops import Batch
from ledgerserve.model_executor.copies.layout import kv_layout
from ledgerserve.model_executor.layers.rope import rotary_frequencies
from ledgerserve.protocol.errors import ConfigError

PROBE_TOKENS = 160  # Past one block of attention.


def probe(
    config: Config, spec: ModelSpec, backend: Backend[Any, Any], run: Callable[[Batch], object]
) -> dict[str, str]:
    """By block and head, so that the digests of a group's ranks add up to the same however the layers are split."""
    pages, digests = -(-PROBE_TOKENS // config.page_size), {}
    with _scratch(backend, spec, pages) as (kv, states):
        for batch in _batches(spec, pages, min(config.chunk_tokens(spec.context_length), spec.context_length)):
            run(batch)
        backend.mark().wait()
        layout = kv_layout(spec, backend, {})
        for blocks, pools in (layout.page, kv), (layout.state, states):
            heads = [(block, block.first_head + index) for block in blocks for index in range(block.heads)]
            records = torch.cat([pool.flatten(1) for pool in pools], dim=1).cpu() if pools else torch.empty(0, 0)
            parts = torch.split(records, [block.head_bytes for block, _ in heads], dim=1)
            for (block, head), part in zip(heads, parts, strict=True):
                digests[f"{block.name}/{head}"] = hashlib.sha256(part.numpy().tobytes()).hexdigest()
    # So few positions would hide a change in the slowest frequencies.
    for index, layer in spec.attention_layers.items():
        frequencies, scale = rotary_frequencies(layer.rope, layer.head_dim)
        rotary = frequencies.numpy().tobytes() + struct.pack("<f", scale)
        digests[f"rotary.{index}"] = hashlib.sha256(rotary).hexdigest()
    return digests


def _batches(spec: ModelSpec, pages: int, chunk: int) -> Iterator[Batch]:
    tokens = ((7919 * np.arange(PROBE_TOKENS) + 1) % spec.vocab_size).astype(np.int32)
    table = np.tile(np.arange(pages, dtype=np.int32), (len(spec.groups), 1, 1))
    for start in range(0, PROBE_TOKENS, chunk):
        part = tokens[start : start + chunk]
        zero, starts, counts = np.array([[0], [start], [len(part)]], np.int32)
        batch = Batch(part, zero, starts, counts, counts - 1, table)
        yield batch._replace(states=zero, kept=counts) if spec.state else batch


@contextmanager
def _scratch(backend: Backend[Any, Any], spec: ModelSpec, pages: int) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """The first pages, zeroed, and the first state. They get their content back, and a smaller pool its size."""
    sizes = {group: min(map(len, backend.kv_pools(group)), default=pages) for group in spec.groups}
    small = {group: size for group, size in sizes.items() if size < pages}
    if any(pages > backend.most_pages(group) for group in small):
        raise ConfigError(f"Under this `ulimit -v`, stored KV needs --max-total-tokens {PROBE_TOKENS} or more.")
    for group in small:
        backend.allocate_kv(pages, group)
    kv = [view[:pages] for row in range(len(spec.kv)) for view in backend.kv_views(row)]
    states = [pool[:1] for pool in backend.state_pools()]
    saved = [(part, part.to("cpu", copy=True)) for part in kv + states]
    try:
        for part in kv:
            part.zero_()
        yield kv, states
    finally:
        for part, content in saved:
            part.copy_(content)
        backend.mark().wait()
        for group, size in small.items():
            backend.allocate_kv(size, group)
