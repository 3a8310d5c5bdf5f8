"""How the adapters of one module lie in their slots. All back ends read this layout."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

BASE = -1  # In place of an adapter slot.
BLOCK = 16

Reserve = Callable[[tuple[int, ...], torch.dtype], Tensor]


@dataclass(frozen=True, eq=False)
class LowRank:
    """With a slot's factors, `outputs` of a matrix's outputs, from `first` on, gain b @ (scale * (a @ x)).

    The up half of a gated matrix counts on from its gate. A table's x has a 1 for the token, and its outputs are a row.
    """

    first: int
    outputs: int
    inputs: int
    ranks: Tensor  # int32 [slots]. It is 0 where the adapter leaves this module alone.
    scales: Tensor  # float32 [slots]
    a: Tensor  # [slots, the most ranks, inputs], both padded to blocks.
    b: Tensor  # [slots, room]. Each holds [blocks of outputs, its own rank, BLOCK], so a low rank is quick to read.

    @classmethod
    def empty(
        cls, reserve: Reserve, dtype: torch.dtype, first: int, shape: tuple[int, int], slots: int, most_rank: int
    ) -> "LowRank":
        (outputs, inputs), rank = shape, _padded(most_rank)
        ranks, scales = reserve((slots,), torch.int32), reserve((slots,), torch.float32)
        a, b = reserve((slots, rank, _padded(inputs)), dtype), reserve((slots, rank * _padded(outputs)), dtype)
        return cls(first, outputs, inputs, ranks, scales, a, b)

    @staticmethod
    def slot_elements(shape: tuple[int, int], most_rank: int) -> int:
        return _padded(most_rank) * sum(map(_padded, shape))

    def fill(self, slot: int, a: Tensor, b: Tensor, scale: float) -> None:
        """From [rank, inputs] and [outputs, rank], on the host. It takes effect in order with the passes."""
        rank, missing = len(a), _padded(self.outputs) - self.outputs
        b = functional.pad(b, (0, 0, 0, missing)) if missing else b
        self.a[slot, :rank, : self.inputs] = a
        self._blocks(slot, rank).copy_(b.view(-1, BLOCK, rank).mT)
        self.ranks[slot], self.scales[slot] = rank, scale

    def clear(self, slot: int) -> None:
        self.ranks[slot] = 0

    def factors(self, slot: int) -> tuple[Tensor, Tensor]:
        """What `fill` got, in float32 and with the scale in a."""
        rank = int(self.ranks[slot])
        b = self._blocks(slot, rank).mT.flatten(0, 1)[: self.outputs]
        return self.a[slot, :rank, : self.inputs].float() * self.scales[slot], b.float()

    def _blocks(self, slot: int, rank: int) -> Tensor:
        outputs = _padded(self.outputs)
        return self.b[slot, : rank * outputs].view(outputs // BLOCK, rank, BLOCK)


def _padded(count: int) -> int:
    return count + -count % BLOCK
