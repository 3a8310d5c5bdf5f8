"""The KV pool. csrc/kernels/kv.h says how a layer of it is laid out."""

import torch

from ledgerserve.architectures.parts import KvShape
from ledgerserve.model_executor.backends.base import MOST_TOKENS, move_rows
from ledgerserve.model_executor.backends.cpu.native import STRIP, Format
from ledgerserve.model_executor.backends.host_store import Bytes, HostPool
from ledgerserve.protocol.errors import ConfigError

# Each type's format, and the bytes of an element.
_TYPES = {"float32": (Format.FLOAT32, 4), "int16": (Format.INT16, 2), "fp8_e4m3": (Format.FLOAT8, 1)}
_SCALE_BYTES = 4


class StripPool:
    def __init__(self, shape: KvShape, dtype: str, page_size: int) -> None:
        if dtype not in _TYPES:
            raise ConfigError(
                f"The cpu back end cannot store --kv-cache-dtype {dtype}. Give one of auto, {', '.join(_TYPES)}."
            )
        self.shape, self._page_size = shape, page_size
        self.format, element_bytes = _TYPES[dtype]
        self._head_bytes = 2 * (shape.head_dim * element_bytes + _SCALE_BYTES)  # For one token.
        self.bytes_per_token = shape.layers * shape.kv_heads * self._head_bytes
        strip_bytes = STRIP * self._head_bytes
        self.pool = HostPool(
            shape.layers * shape.kv_heads,
            lambda pages: -(-pages * page_size // STRIP) * strip_bytes,
            MOST_TOKENS // page_size,
        )

    @property
    def strips(self) -> int:
        """From one head to the next."""
        return int(self.pool.reserved.shape[1]) // (STRIP * self._head_bytes)

    @property
    def layers(self) -> Bytes:
        return self.pool.bytes.reshape(self.shape.layers, self.shape.kv_heads, self.pool.bytes.shape[1])

    def move(self, moves: dict[int, int]) -> None:
        if self._page_size % STRIP == 0:
            move_rows(self.by_page(), moves)
            return
        # Pages share strips, so each place moves by itself.
        places = torch.tensor(list(moves.items())).long().view(-1, 2).T[..., None] * self._page_size
        source, target = (places + torch.arange(self._page_size)).flatten(1)
        dim, word = self.shape.head_dim, 1 if self.format == Format.FLOAT32 else 2
        half = STRIP * (self._head_bytes // 2 - _SCALE_BYTES)
        for head in self.pool.bytes:
            strips = torch.from_numpy(head).view(-1, STRIP * self._head_bytes)
            keys, values, scales = strips.tensor_split([half, 2 * half], dim=1)
            for part in (keys.view(len(strips), dim // word, STRIP, -1), scales.view(len(strips), 2, STRIP, -1)):
                part[target // STRIP, :, target % STRIP] = part[source // STRIP, :, source % STRIP]
            values = values.view(len(strips), STRIP // word, dim, word, -1)
            moved = values[source // STRIP, source % STRIP // word, :, source % word]
            values[target // STRIP, target % STRIP // word, :, target % word] = moved

    def by_page(self) -> list[torch.Tensor]:
        if self.shape.layers and self._page_size % STRIP:
            raise ConfigError(
                f"The cpu back end stores KV in strips of {STRIP} tokens, so it cannot copy pages of --page-size "
                f"{self._page_size} to another tier or server. Give a multiple of {STRIP}."
            )
        page_bytes = self._page_size * self._head_bytes
        return [torch.from_numpy(layer).view(len(layer), -1, page_bytes).transpose(0, 1) for layer in self.layers]
