"""The KV pool. csrc/kernels/kv.h says how a layer of it is laid out."""

import numpy as np
import torch

from ledgerserve.model_executor.backends.cpu.native import STRIP, Format
from ledgerserve.model_executor.host_memory import lazy_zeros
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.model_parts import KvShape

# Each type's format, and the bytes of an element.
_TYPES = {"float32": (Format.FLOAT32, 4), "int16": (Format.INT16, 2), "fp8_e4m3": (Format.FLOAT8, 1)}
_SCALE_BYTES = 4


class KvPool:
    def __init__(self, shape: KvShape, dtype: str, page_size: int) -> None:
        if dtype not in _TYPES:
            raise ConfigError(
                f"The cpu back end cannot store --kv-cache-dtype {dtype}. Give one of auto, {', '.join(_TYPES)}."
            )
        self.shape, self._page_size = shape, page_size
        self.format, element_bytes = _TYPES[dtype]
        self._head_bytes = 2 * (shape.head_dim * element_bytes + _SCALE_BYTES)  # For one token.
        self.bytes_per_token = shape.layers * shape.kv_heads * self._head_bytes
        self.strips = 0
        self.layers = np.empty((0, 0, 0), np.uint8)

    def allocate(self, pages: int) -> None:
        if self.shape.layers:
            self.strips = -(-pages * self._page_size // STRIP)
            head = self.strips * STRIP * self._head_bytes
            self.layers = lazy_zeros((self.shape.layers, self.shape.kv_heads, head), np.uint8)

    def by_page(self) -> list[torch.Tensor]:
        if self.shape.layers and self._page_size % STRIP:
            raise ConfigError(
                f"The cpu back end stores KV in strips of {STRIP} tokens, so it cannot copy pages of --page-size "
                f"{self._page_size} to another tier or server. Give a multiple of {STRIP}."
            )
        page_bytes = self._page_size * self._head_bytes
        return [torch.from_numpy(layer).view(len(layer), -1, page_bytes).transpose(0, 1) for layer in self.layers]
