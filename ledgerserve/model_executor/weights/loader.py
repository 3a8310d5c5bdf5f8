"""A model asks for its weights by name and slice. `LoadPlanner` notes the requests, and `WeightLoader` serves them."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from ledgerserve.model_executor.backends.ops import M, Ops
from ledgerserve.model_executor.weights.checkpoint import Progress, TensorShapes, WeightSource


class TensorSlice(NamedTuple):
    """Some ranges of a stored tensor along one axis, joined in their order. Without any, all of it."""

    name: str
    shape: tuple[int, ...]
    ranges: Sequence[range] = ()
    axis: int = 0

    @property
    def kept(self) -> tuple[int, ...]:
        size = sum(map(len, self.ranges)) or self.shape[self.axis]
        return (*self.shape[: self.axis], size, *self.shape[self.axis + 1 :])

    @property
    def bias(self) -> "TensorSlice":
        return TensorSlice(self.name.removesuffix("weight") + "bias", self.shape[:1], () if self.axis else self.ranges)


def span(units: range, width: int, offset: int = 0) -> range:
    """The elements of these heads, each `width` wide, where head 0 begins at `offset`."""
    return range(offset + units.start * width, offset + units.stop * width)


class Loader(ABC, Generic[M]):
    def __init__(self, weights: WeightSource) -> None:
        self.has = weights.has

    @abstractmethod
    def constant(self, values: Tensor) -> Tensor:
        """A vector that is not stored."""

    @abstractmethod
    def vector(self, piece: TensorSlice, change: Callable[[Tensor], Tensor] = Tensor.contiguous) -> Tensor:
        """`change` gets it in float32, with no precision lost to the model's dtype."""

    @abstractmethod
    def matrix(self, *pieces: TensorSlice, bias: bool = False) -> M:
        """Gives the outputs of these weights side by side."""

    @abstractmethod
    def router_matrix(self, *pieces: TensorSlice) -> M: ...

    @abstractmethod
    def gated_matrix(self, gate: TensorSlice, up: TensorSlice, *, bias: bool = False) -> M: ...

    @abstractmethod
    def expert_matrix(self, pieces: Sequence[TensorSlice], ups: Sequence[TensorSlice] = ()) -> M:
        """From a piece for each expert, or a single one that has them all along its first axis."""


class LoadPlanner(Loader[None]):
    def __init__(self, weights: WeightSource) -> None:
        super().__init__(weights)
        self.shapes: TensorShapes = {}
        self.elements = 0
        self._floats = 0
        self._matrices: Counter[tuple[int, int]] = Counter()
        self._routers: list[tuple[int, int]] = []

    def bytes_on(self, ops: Ops[Any, Any]) -> int:
        matrices = sum(count * ops.matrix_bytes(*shape) for shape, count in self._matrices.items())
        return 4 * self._floats + matrices + sum(ops.router_bytes(*shape) for shape in self._routers)

    def constant(self, values: Tensor) -> Tensor:
        return values

    def vector(self, piece: TensorSlice, change: Callable[[Tensor], Tensor] = Tensor.contiguous) -> Tensor:
        self._floats += self._note(piece)
        return torch.empty(0)

    def matrix(self, *pieces: TensorSlice, bias: bool = False) -> None:
        inputs = pieces[0].kept[1]
        self._matrices[sum(map(self._note, pieces)) // inputs, inputs] += 1
        for piece in pieces if bias else ():
            self.vector(piece.bias)

    def router_matrix(self, *pieces: TensorSlice) -> None:
        inputs = pieces[0].kept[1]
        self._routers.append((sum(map(self._note, pieces)) // inputs, inputs))

    def gated_matrix(self, gate: TensorSlice, up: TensorSlice, *, bias: bool = False) -> None:
        self.matrix(gate, bias=bias)
        self.matrix(up, bias=bias)

    def expert_matrix(self, pieces: Sequence[TensorSlice], ups: Sequence[TensorSlice] = ()) -> None:
        outputs, inputs = pieces[0].kept[-2:]
        count = sum(map(self._note, [*pieces, *ups])) // (outputs * inputs)
        self._matrices[outputs, inputs] += count

    def _note(self, piece: TensorSlice) -> int:
        self.shapes[piece.name] = piece.shape
        self.elements += math.prod(piece.kept)
        return math.prod(piece.kept)


class WeightLoader(Loader[M]):
    def __init__(
        self, weights: WeightSource, ops: Ops[Any, M], dtype: torch.dtype, progress: Progress, total: int
    ) -> None:
        """`total` is the planner's count of elements."""
        super().__init__(weights)
        self._weights, self._ops, self._dtype = weights, ops, dtype
        self._progress, self._done, self._total = progress, 0, total

    def constant(self, values: Tensor) -> Tensor:
        return self._ops.vector(values)

    def vector(self, piece: TensorSlice, change: Callable[[Tensor], Tensor] = Tensor.contiguous) -> Tensor:
        return self._ops.vector(change(self._read(piece).float()))

    def matrix(self, *pieces: TensorSlice, bias: bool = False) -> M:
        return self._ops.matrix(self._join(pieces), self._join([piece.bias for piece in pieces]) if bias else None)

    def router_matrix(self, *pieces: TensorSlice) -> M:
        return self._ops.router_matrix(self._join(pieces))

    def gated_matrix(self, gate: TensorSlice, up: TensorSlice, *, bias: bool = False) -> M:
        gate_bias, up_bias = (self._join([piece.bias]) if bias else None for piece in (gate, up))
        return self._ops.gated_matrix(self._join([gate]), self._join([up]), gate_bias, up_bias)

    def expert_matrix(self, pieces: Sequence[TensorSlice], ups: Sequence[TensorSlice] = ()) -> M:
        shape = (-1, *pieces[0].kept[-2:])
        return self._ops.expert_matrix(self._join(pieces).view(shape), self._join(ups).view(shape) if ups else None)

    def _join(self, pieces: Sequence[TensorSlice]) -> Tensor:
        parts = [self._read(piece).to(self._dtype) for piece in pieces]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _read(self, piece: TensorSlice) -> Tensor:
        tensor = self._weights.read(piece.name, piece.shape, lazily=piece.kept != piece.shape)
        if piece.kept != piece.shape or len(piece.ranges) > 1:
            tensor = torch.cat([tensor.narrow(piece.axis, part.start, len(part)) for part in piece.ranges], piece.axis)
        self._done += tensor.numel()
        self._progress(self._done * self._dtype.itemsize, self._total * self._dtype.itemsize)
        return tensor
