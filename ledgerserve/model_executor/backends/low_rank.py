"""How the adapters of one module lie in their slots. All back ends read this layout."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

BASE = -1  # In place of an adapter slot.
BLOCK = 16
_PIECE, _GROUP = 32, 256  # Inputs are padded to pieces, and in fixed point they are summed in groups.
_SKEW = 17 * 32  # Elements. Without them, the same place in every slot could compete for one set of the cache.

Shape = tuple[int, int]  # Outputs and inputs.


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
    # These two have the same stride from slot to slot.
    a: Tensor  # [slots, the highest rank, inputs], both padded.
    # [slots, room]. Each holds [blocks of outputs, its own rank, BLOCK], so a low rank is quick to read. In int16,
    # which is fixed point, two ranks share a word: [blocks, pairs of ranks, BLOCK, 2].
    b: Tensor

    def fill(self, slot: int, a: Tensor, b: Tensor, scale: float) -> None:
        """From float32 [rank, inputs] and [outputs, rank] on the host. It takes effect in order with the passes."""
        rank, per_word = len(a), 1
        if self.a.dtype == torch.int16:
            (a, of_a), (b, of_b) = _fixed_point(a, _GROUP), _fixed_point(b, rank)
            scale, per_word = scale * of_a * of_b, 2
        b = _pad(b, -self.outputs % BLOCK, -rank % per_word).to(self.b.dtype)
        words = b.view(torch.int32) if per_word == 2 else b
        self.a[slot, :rank, : self.inputs] = a
        self._blocks(slot, words.shape[1], words.dtype).copy_(words.view(-1, BLOCK, words.shape[1]).mT)
        self.ranks[slot], self.scales[slot] = rank, scale

    def clear(self, slot: int) -> None:
        self.ranks[slot] = 0

    def factors(self, slot: int) -> tuple[Tensor, Tensor]:
        """What `fill` stored as floats, in float32 and with the scale in a."""
        rank = int(self.ranks[slot])
        b = self._blocks(slot, rank, self.b.dtype).mT.flatten(0, 1)[: self.outputs]
        return self.a[slot, :rank, : self.inputs].float() * self.scales[slot], b.float()

    def _blocks(self, slot: int, words: int, dtype: torch.dtype) -> Tensor:
        outputs = _padded(self.outputs)
        return self.b[slot].view(dtype)[: words * outputs].view(outputs // BLOCK, words, BLOCK)


class SlotMemory:
    """Room for the `LowRank`s of these shapes. Each slot is one piece, so on a CPU only those in use are resident."""

    def __init__(self, shapes: Iterable[Shape], slots: int, most_rank: int, dtype: torch.dtype) -> None:
        shapes, self._rank, self._dtype = list(shapes), _padded(most_rank), dtype
        self._size = slots, self._rank * sum(map(sum, map(_widths, shapes))) + _SKEW
        self._tables = len(shapes), slots + -slots % 4  # Triton would compile again for a row that was not aligned.
        self.nbytes = self._size[0] * self._size[1] * dtype.itemsize
        self._modules = self._elements = 0  # That have been taken.

    def allocate(self, reserve: Callable[[tuple[int, ...], torch.dtype], Tensor]) -> None:
        self._ranks, self._scales = reserve(self._tables, torch.int32), reserve(self._tables, torch.float32)
        self._factors = reserve(self._size, self._dtype)

    def take(self, first: int, shape: Shape) -> LowRank:
        (outputs, inputs), index = shape, self._modules
        a, b = (self._columns(self._rank * width) for width in _widths(shape))
        self._modules += 1
        return LowRank(
            first, outputs, inputs, self._ranks[index], self._scales[index], a.view(len(a), self._rank, -1), b
        )

    def _columns(self, count: int) -> Tensor:
        self._elements += count
        return self._factors.narrow(1, self._elements - count, count)


def _padded(count: int, unit: int = BLOCK) -> int:
    return count + -count % unit


def _widths(shape: Shape) -> tuple[int, int]:
    return _padded(shape[1], _PIECE), _padded(shape[0])


def _pad(x: Tensor, rows: int, columns: int) -> Tensor:
    return functional.pad(x, (0, columns, 0, rows)) if rows or columns else x


def _fixed_point(x: Tensor, group: int) -> tuple[Tensor, float]:
    """Whole numbers, and their unit. Each run of `group` in a row is short enough that no sum can overflow 32 bits."""
    runs, (low, high) = _pad(x, 0, -x.shape[1] % group).view(-1, group), x.aminmax()
    unit = max(float(torch.linalg.vector_norm(runs, dim=1).max()) / 46300, float(max(-low, high)) / 32767, 1e-30)
    return (x * (1 / unit)).round_(), unit
