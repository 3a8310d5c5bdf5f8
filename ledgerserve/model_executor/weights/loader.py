"""A model asks for its weights once, by name and slice. A `Survey` notes the requests; a `Packer` fulfils them."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from ledgerserve.model_executor.backends.ops import M, Ops
from ledgerserve.model_executor.weights.checkpoint import Layout, Progress, Weights


class Cut(NamedTuple):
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
    def bias(self) -> "Cut":
        return Cut(self.name.removesuffix("weight") + "bias", self.shape[:1], () if self.axis else self.ranges)


def span(units: range, width: int, offset: int = 0) -> range:
    """The elements of these heads, each `width` wide, where head 0 begins at `offset`."""
    return range(offset + units.start * width, offset + units.stop * width)


class Loader(ABC, Generic[M]):
    def __init__(self, weights: Weights) -> None:
        self.has = weights.has

    @abstractmethod
    def constant(self, values: Tensor) -> Tensor:
        """A vector that is not stored."""

    @abstractmethod
    def vector(self, cut: Cut, change: Callable[[Tensor], Tensor] = Tensor.contiguous) -> Tensor:
        """`change` gets it in float32, with no precision lost to the model's dtype."""

    @abstractmethod
    def matrix(self, *cuts: Cut, bias: bool = False) -> M:
        """Gives the outputs of these weights side by side."""

    @abstractmethod
    def router_matrix(self, *cuts: Cut) -> M: ...

    @abstractmethod
    def gated_matrix(self, gate: Cut, up: Cut, *, bias: bool = False) -> M: ...

    @abstractmethod
    def expert_matrix(self, cuts: Sequence[Cut], ups: Sequence[Cut] = ()) -> M:
        """From a cut for each expert, or a single one that has them all along its first axis."""


class Survey(Loader[None]):
    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self.layout: Layout = {}
        self.elements = 0
        self._floats = 0
        self._matrices: Counter[tuple[int, int]] = Counter()
        self._routers: list[tuple[int, int]] = []

    def bytes_on(self, ops: Ops[Any, Any]) -> int:
        matrices = sum(count * ops.matrix_bytes(*shape) for shape, count in self._matrices.items())
        return 4 * self._floats + matrices + sum(ops.router_bytes(*shape) for shape in self._routers)

    def constant(self, values: Tensor) -> Tensor:
        return values

    def vector(self, cut: Cut, change: Callable[[Tensor], Tensor] = Tensor.contiguous) -> Tensor:
        self._floats += self._note(cut)
        return torch.empty(0)

    def matrix(self, *cuts: Cut, bias: bool = False) -> None:
        inputs = cuts[0].kept[1]
        self._matrices[sum(map(self._note, cuts)) // inputs, inputs] += 1
        for cut in cuts if bias else ():
            self.vector(cut.bias)

    def router_matrix(self, *cuts: Cut) -> None:
        inputs = cuts[0].kept[1]
        self._routers.append((sum(map(self._note, cuts)) // inputs, inputs))

    def gated_matrix(self, gate: Cut, up: Cut, *, bias: bool = False) -> None:
        self.matrix(gate, bias=bias)
        self.matrix(up, bias=bias)

    def expert_matrix(self, cuts: Sequence[Cut], ups: Sequence[Cut] = ()) -> None:
        outputs, inputs = cuts[0].kept[-2:]
        count = sum(map(self._note, [*cuts, *ups])) // (outputs * inputs)
        self._matrices[outputs, inputs] += count

    def _note(self, cut: Cut) -> int:
        self.layout[cut.name] = cut.shape
        self.elements += math.prod(cut.kept)
        return math.prod(cut.kept)


class Packer(Loader[M]):
    def __init__(self, weights: Weights, ops: Ops[Any, M], dtype: torch.dtype, progress: Progress, total: int) -> None:
        """`total` is the survey's count of elements."""
        super().__init__(weights)
        self._weights, self._ops, self._dtype = weights, ops, dtype
        self._progress, self._done, self._total = progress, 0, total

    def constant(self, values: Tensor) -> Tensor:
        return self._ops.vector(values)

    def vector(self, cut: Cut, change: Callable[[Tensor], Tensor] = Tensor.contiguous) -> Tensor:
        return self._ops.vector(change(self._read(cut).float()))

    def matrix(self, *cuts: Cut, bias: bool = False) -> M:
        return self._ops.matrix(self._join(cuts), self._join([cut.bias for cut in cuts]) if bias else None)

    def router_matrix(self, *cuts: Cut) -> M:
        return self._ops.router_matrix(self._join(cuts))

    def gated_matrix(self, gate: Cut, up: Cut, *, bias: bool = False) -> M:
        gate_bias, up_bias = (self._join([cut.bias]) if bias else None for cut in (gate, up))
        return self._ops.gated_matrix(self._join([gate]), self._join([up]), gate_bias, up_bias)

    def expert_matrix(self, cuts: Sequence[Cut], ups: Sequence[Cut] = ()) -> M:
        shape = (-1, *cuts[0].kept[-2:])
        return self._ops.expert_matrix(self._join(cuts).view(shape), self._join(ups).view(shape) if ups else None)

    def _join(self, cuts: Sequence[Cut]) -> Tensor:
        parts = [self._read(cut).to(self._dtype) for cut in cuts]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _read(self, cut: Cut) -> Tensor:
        tensor = self._weights.read(cut.name, cut.shape, lazily=cut.kept != cut.shape)
        if cut.kept != cut.shape or len(cut.ranges) > 1:
            tensor = torch.cat([tensor.narrow(cut.axis, part.start, len(part)) for part in cut.ranges], cut.axis)
        self._done += tensor.numel()
        self._progress(self._done * self._dtype.itemsize, self._total * self._dtype.itemsize)
        return tensor
