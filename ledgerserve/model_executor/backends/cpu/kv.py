"""The KV pools. csrc/kernels/kv.h and key_rows.h say how a stored row is laid out: each head is a line of strips."""

from collections.abc import Sequence

import torch

from ledgerserve.architectures.parts import KvShape
from ledgerserve.model_executor.backends.base import move_rows
from ledgerserve.model_executor.backends.cpu.native import STRIP, Format
from ledgerserve.model_executor.backends.host_kv import HostKv, Lines
from ledgerserve.protocol.errors import ConfigError

# Each type's format, and the bytes of an element.
_TYPES = {"float32": (Format.FLOAT32, 4), "int16": (Format.INT16, 2), "fp8_e4m3": (Format.FLOAT8, 1)}
_SCALE_BYTES = 4


class StripPool(HostKv):
    def __init__(self, shapes: Sequence[KvShape], dtype: str, page_size: int) -> None:
        if dtype not in _TYPES:
            raise ConfigError(
                f"The cpu back end cannot store --kv-cache-dtype {dtype}. Give one of auto, {', '.join(_TYPES)}."
            )
        self._shapes, self._page_size = shapes, page_size
        self.format, self._element_bytes = _TYPES[dtype]
        lines = [Lines(shape.group, shape.kv_heads, self._head_bytes(shape)) for shape in shapes]
        super().__init__(lines, page_size, STRIP)

    def strips(self, row: int) -> int:
        """From one head to the next."""
        return int(self.lines(row).strides[0]) // (STRIP * self._head_bytes(self._shapes[row]))

    def move(self, row: int, moves: dict[int, int]) -> None:
        if self._page_size % STRIP == 0:
            move_rows([self.by_page(row)], moves)
            return
        # Pages share strips, so each place moves by itself.
        places = torch.tensor(list(moves.items())).long().view(-1, 2).T[..., None] * self._page_size
        source, target = (places + torch.arange(self._page_size)).flatten(1)
        shape, word = self._shapes[row], 1 if self.format == Format.FLOAT32 else 2
        dim, half = shape.head_dim, STRIP * shape.head_dim * self._element_bytes
        for head in self.lines(row):
            strips = torch.from_numpy(head).view(-1, STRIP * self._head_bytes(shape))
            keys, values, scales = strips.tensor_split([half, shape.parts * half], dim=1)
            count = len(strips)
            words = dim // word if shape.values else 1  # Without values, a key is in one piece.
            for part in (keys.view(count, words, STRIP, -1), scales.view(count, shape.parts, STRIP, -1)):
                part[target // STRIP, :, target % STRIP] = part[source // STRIP, :, source % STRIP]
            if shape.values:
                values = values.view(count, STRIP // word, dim, word, -1)
                moved = values[source // STRIP, source % STRIP // word, :, source % word]
                values[target // STRIP, target % STRIP // word, :, target % word] = moved

    def check_page_size(self, purpose: str) -> None:
        if self._page_size % STRIP:
            raise ConfigError(
                f"The cpu back end stores KV in strips of {STRIP} tokens, so it cannot copy pages of --page-size "
                f"{self._page_size} {purpose}. Give a multiple of {STRIP}."
            )

    def by_page(self, row: int) -> torch.Tensor:
        self.check_page_size("to another tier or server")
        shape = self._shapes[row]
        page_bytes = self._page_size * self._head_bytes(shape)
        return torch.from_numpy(self.lines(row)).view(shape.kv_heads, -1, page_bytes).transpose(0, 1)

    def _head_bytes(self, shape: KvShape) -> int:
        """For one token."""
        return shape.parts * (shape.head_dim * self._element_bytes + _SCALE_BYTES)
