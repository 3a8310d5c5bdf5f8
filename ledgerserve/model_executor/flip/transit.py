"""The two buffers through which a flip's bytes pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.model_executor.backends.base import Backend

ALIGNMENT = 16  # Of each tensor's part of one.
_TRANSIT_BYTES, _DEVICE_TRANSIT_BYTES = 4 << 20, 32 << 20


class Transit(NamedTuple):
    outgoing: Tensor
    incoming: Tensor

    @classmethod
    def reserve(cls, backend: Backend[Any, Any], spec: ModelSpec, page_size: int) -> "Transit":
        """Each holds any one page or state. They are part of the budget."""
        page, state = page_size * backend.kv_bytes_per_token, 4 * spec.state.slot_floats if spec.state else 0
        padding = ALIGNMENT * 2 * (len(spec.kv) + len(spec.pool_cells))
        size = max(_DEVICE_TRANSIT_BYTES if backend.dedicated_memory else _TRANSIT_BYTES, page, state) + padding
        return cls(*(backend.reserve((size,), torch.uint8).zero_() for _ in range(2)))
