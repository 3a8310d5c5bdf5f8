"""A model asks for its weights by name and slice. `LoadPlanner` notes the requests, and `WeightLoader` serves them."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import chain, groupby
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from ledgerserve.architectures.grid import Cell
from ledgerserve.model_executor.backends.ops import M, Ops
from ledgerserve.model_executor.weights.checkpoint import Progress, TensorShapes, WeightSource
from ledgerserve.model_executor.weights.weight import Encoding, Weight, can_join, joined, sliced, widen


class TensorSlice(NamedTuple):
    """Some ranges of a stored tensor along one axis, joined in their order. Without any, all of it."""

    name: str
    shape: tuple[int, ...]
    ranges: Sequence[range] = ()
    axis: int = 0
    experts: range | None = None  # Those to take, of a tensor that has them along its first axis.
    transposed: bool = False  # Whether such a tensor has each one's matrix as [inputs, outputs].

    @property
    def kept(self) -> tuple[int, ...]:
        size = sum(map(len, self.ranges)) or self.shape[self.axis]
        kept = (*self.shape[: self.axis], size, *self.shape[self.axis + 1 :])
        return kept if self.experts is None else (len(self.experts), *kept[1:])

    @property
    def is_cut(self) -> bool:
        """Along `axis`."""
        return len(self.ranges) > 1 or any(len(part) != self.shape[self.axis] for part in self.ranges)

    def encoding_in(self, weights: WeightSource) -> Encoding | None:
        whole = weights.encoding(self.name)
        return whole.for_inputs(self.name, self.ranges, self.shape[1]) if whole and self.axis and self.is_cut else whole

    @property
    def bias(self) -> "TensorSlice":
        if self.experts is not None:
            outputs = 1 + self.transposed
            ranges = self.ranges if self.axis == outputs else ()
            return TensorSlice(f"{self.name}_bias", (self.shape[0], self.shape[outputs]), ranges, 1, self.experts)
        return TensorSlice(self.name.removesuffix("weight") + "bias", self.shape[:1], () if self.axis else self.ranges)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """The outputs and inputs that are kept, of each expert if it has several."""
        *_, rows, columns = self.kept
        return (columns, rows) if self.transposed else (rows, columns)


Pieces = Sequence[TensorSlice]
_MOST_PADDING = 512  # Bytes that a back end adds to a tensor, to align it.


def span(units: range, width: int, offset: int = 0) -> range:
    """The elements of these heads, each `width` wide, where head 0 begins at `offset`."""
    return range(offset + units.start * width, offset + units.stop * width)


class Loader(ABC, Generic[M]):
    def __init__(self, weights: WeightSource) -> None:
        self._weights, self.has = weights, weights.has

    def cell(self, cell: Cell) -> AbstractContextManager[None]:
        """Around the calls that load one."""
        return nullcontext()

    @abstractmethod
    def constant(self, values: Tensor) -> Tensor:
        """A vector that is not stored."""

    @abstractmethod
    def vector(self, piece: TensorSlice, change: Callable[[Tensor], Tensor] = Tensor.contiguous) -> Tensor:
        """`change` gets it in float32, with no precision lost to the model's dtype."""

    @abstractmethod
    def matrix(self, *pieces: TensorSlice, bias: bool = False, qkv: bool = False) -> M:
        """Gives the outputs of these weights side by side. With `qkv`, they go to attention."""

    @abstractmethod
    def router_matrix(self, *pieces: TensorSlice, bias: bool = False, float32: bool = False) -> M: ...

    @abstractmethod
    def flat_matrix(self, piece: TensorSlice, *, bias: bool = False) -> M:
        """A `router_matrix` from a convolution's kernels, or from a `transposed` matrix."""

    @abstractmethod
    def gated_matrix(self, gate: TensorSlice, up: TensorSlice, *, bias: bool = False) -> M: ...

    @abstractmethod
    def expert_matrix(self, pieces: Pieces, ups: Pieces = (), biases: Sequence[Pieces] = ()) -> M:
        """Each is a piece for each expert, or a single one that has them all. `biases` go with the other two."""

    @abstractmethod
    def head_matrix(self, piece: TensorSlice, heads: int, *, transposed: bool = False) -> M:
        """An `expert_matrix` from a piece with each head's rows in turn. Only floats can be `transposed`."""


class _Stored(NamedTuple):
    """A matrix as the checkpoint holds it."""

    outputs: int
    inputs: int
    encoding: Encoding | None
    alike: bool = True  # Whether all that is packed with it has the same encoding.

    def encoding_on(self, ops: Ops[Any, Any]) -> Encoding | None:
        """None if it is packed from floats."""
        return self.encoding if self.encoding and self.alike and ops.keeps(self.encoding) else None


def _stored(weights: WeightSource, pieces: Pieces) -> list[_Stored]:
    """For pieces that are packed together."""
    encodings = [piece.encoding_in(weights) for piece in pieces]
    alike = len(set(encodings)) == 1
    return [_Stored(*piece.matrix_shape, one, alike) for piece, one in zip(pieces, encodings, strict=True)]


@dataclass
class _Sizes:
    floats: int = 0
    matrices: Counter[_Stored] = field(default_factory=Counter)
    routers: list[tuple[int, int, bool]] = field(default_factory=list)
    constants: int = 0
    pieces: int = 0

    def bytes_on(self, ops: Ops[Any, Any]) -> int:
        matrices = sum(
            count * ops.matrix_bytes(one.outputs, one.inputs, one.encoding_on(ops))
            for one, count in self.matrices.items()
        )
        routers = sum(ops.router_bytes(outputs, inputs, float32=wide) for outputs, inputs, wide in self.routers)
        return 4 * self.floats + matrices + routers


class LoadPlanner(Loader[None]):
    def __init__(self, weights: WeightSource) -> None:
        super().__init__(weights)
        self.shapes: TensorShapes = {}
        self.pieces: list[TensorSlice] = []
        self.elements = 0
        self._outside_cells = self._sizes = _Sizes()
        self._cells: dict[Cell, _Sizes] = {}

    @contextmanager
    def cell(self, cell: Cell) -> Iterator[None]:
        self._sizes = self._cells[cell] = _Sizes()
        yield
        self._sizes = self._outside_cells

    def bytes_on(self, ops: Ops[Any, Any], *, cells: bool = True) -> int:
        return sum(one.bytes_on(ops) for one in (self._outside_cells, *(self._cells.values() if cells else ())))

    def cell_bytes(self, ops: Ops[Any, Any]) -> dict[Cell, int]:
        """The most that each takes, with its padding."""
        cells = self._cells.items()
        return {cell: one.bytes_on(ops) + 4 * one.constants + _MOST_PADDING * (one.pieces + 1) for cell, one in cells}

    def warnings_on(self, ops: Ops[Any, Any]) -> list[str]:
        matrices = sum((one.matrices for one in self._cells.values()), self._outside_cells.matrices)
        widened = {one: count for one, count in matrices.items() if one.encoding != one.encoding_on(ops)}
        if not widened:
            return []
        size = sum(count * ops.matrix_bytes(one.outputs, one.inputs) for one, count in widened.items())
        return [
            f"--kernel-backend {ops.name} cannot keep {sum(widened.values())} quantized matrices packed. "
            f"They are widened at load, and take {size / 2**20:,.0f} MiB."
        ]

    def constant(self, values: Tensor) -> Tensor:
        self._sizes.constants += values.numel()
        return values

    def vector(self, piece: TensorSlice, change: Callable[[Tensor], Tensor] = Tensor.contiguous) -> Tensor:
        self._sizes.floats += self._note(piece)
        return torch.empty(0)

    def matrix(self, *pieces: TensorSlice, bias: bool = False, qkv: bool = False) -> None:
        inputs = pieces[0].kept[1]
        for encoding, run in groupby(pieces, lambda piece: piece.encoding_in(self._weights)):
            self._sizes.matrices[_Stored(sum(map(self._note, run)) // inputs, inputs, encoding)] += 1
        for piece in pieces if bias else ():
            self.vector(piece.bias)

    def router_matrix(self, *pieces: TensorSlice, bias: bool = False, float32: bool = False) -> None:
        inputs = pieces[0].kept[1]
        self._sizes.routers.append((sum(map(self._note, pieces)) // inputs, inputs, float32))
        for piece in pieces if bias else ():
            self.vector(piece.bias)

    def flat_matrix(self, piece: TensorSlice, *, bias: bool = False) -> None:
        outputs = piece.shape[piece.transposed]
        self._sizes.routers.append((outputs, self._note(piece) // outputs, False))
        if bias:
            self.vector(piece.bias)

    def gated_matrix(self, gate: TensorSlice, up: TensorSlice, *, bias: bool = False) -> None:
        self.expert_matrix([gate], [up], [[gate.bias], [up.bias]] if bias else ())

    def expert_matrix(self, pieces: Pieces, ups: Pieces = (), biases: Sequence[Pieces] = ()) -> None:
        for piece, stored in zip([*pieces, *ups], _stored(self._weights, [*pieces, *ups]), strict=True):
            self._sizes.matrices[stored] += self._note(piece) // (stored.outputs * stored.inputs)
        for piece in chain(*biases):
            self.vector(piece)

    def head_matrix(self, piece: TensorSlice, heads: int, *, transposed: bool = False) -> None:
        rows, inputs = self._note(piece) // piece.kept[1] // heads, piece.kept[1]
        stored = _Stored(inputs, rows, None) if transposed else _Stored(rows, inputs, piece.encoding_in(self._weights))
        self._sizes.matrices[stored] += heads

    def _note(self, piece: TensorSlice) -> int:
        self.shapes[piece.name] = piece.shape
        self.pieces.append(piece)
        self._sizes.pieces += 1
        self.elements += math.prod(piece.kept)
        return math.prod(piece.kept)


class WeightLoader(Loader[M]):
    def __init__(
        self, weights: WeightSource, ops: Ops[Any, M], dtype: torch.dtype, progress: Progress, total: int
    ) -> None:
        """`total` is the planner's count of elements."""
        super().__init__(weights)
        self._ops, self._dtype = ops, dtype
        self._progress, self._done, self._total = progress, 0, total
        self.placing: Callable[[Cell], AbstractContextManager[None]] = super().cell  # Where cells have their places.

    def cell(self, cell: Cell) -> AbstractContextManager[None]:
        return self.placing(cell)

    def constant(self, values: Tensor) -> Tensor:
        return self._ops.vector(values)

    def vector(self, piece: TensorSlice, change: Callable[[Tensor], Tensor] = Tensor.contiguous) -> Tensor:
        return self._ops.vector(change(widen(self._read(piece), torch.float32)))

    def matrix(self, *pieces: TensorSlice, bias: bool = False, qkv: bool = False) -> M:
        runs: list[list[Weight]] = []
        for piece in pieces:
            weight = self._weight(piece, keep=self._keeps([piece]))
            if not runs or not can_join(runs[-1][0], weight):
                runs.append([])
            runs[-1].append(weight)
        biases = self._floats([piece.bias for piece in pieces]) if bias else None
        if qkv:
            return self._ops.qkv_matrix(list(map(joined, runs)), biases)
        if len(runs) == 1:
            return self._ops.matrix(joined(runs[0]), biases)
        return self._ops.mixed_matrix(list(map(joined, runs)), biases)

    def router_matrix(self, *pieces: TensorSlice, bias: bool = False, float32: bool = False) -> M:
        dtype = torch.float32 if float32 else None
        biases = self._floats([piece.bias for piece in pieces], dtype) if bias else None
        return self._ops.router_matrix(self._floats(pieces, dtype), biases, float32=float32)

    def flat_matrix(self, piece: TensorSlice, *, bias: bool = False) -> M:
        weight, biases = self._floats([piece]).flatten(1), self._floats([piece.bias]) if bias else None
        return self._ops.router_matrix((weight.T if piece.transposed else weight).contiguous(), biases)

    def gated_matrix(self, gate: TensorSlice, up: TensorSlice, *, bias: bool = False) -> M:
        gate_bias, up_bias = (self._floats([piece.bias]) if bias else None for piece in (gate, up))
        keep = self._keeps([gate, up])
        return self._ops.gated_matrix(self._weight(gate, keep=keep), self._weight(up, keep=keep), gate_bias, up_bias)

    def expert_matrix(self, pieces: Pieces, ups: Pieces = (), biases: Sequence[Pieces] = ()) -> M:
        keep = self._keeps([*pieces, *ups])

        def each(pieces: Pieces) -> Iterator[Weight]:
            for piece in pieces:
                if piece.experts is None:
                    yield self._weight(piece, keep=keep)
                else:
                    yield from (one.T.contiguous() if piece.transposed else one for one in self._floats([piece]))

        count = len(pieces[0].experts or pieces)
        rows = torch.cat([self._floats(half).view(count, -1) for half in biases], dim=1) if biases else None
        return self._ops.expert_matrix(count, each(pieces), each(ups) if ups else None, rows)

    def head_matrix(self, piece: TensorSlice, heads: int, *, transposed: bool = False) -> M:
        weight, rows = self._weight(piece, keep=not transposed and self._keeps([piece])), piece.kept[0] // heads
        each = (sliced(piece.name, weight, [span(range(head, head + 1), rows)], 0) for head in range(heads))
        turned = (widen(one, self._dtype).T.contiguous() for one in each)
        return self._ops.expert_matrix(heads, turned if transposed else each, None)

    def _keeps(self, pieces: Pieces) -> bool:
        return _stored(self._weights, pieces)[0].encoding_on(self._ops) is not None

    def _weight(self, piece: TensorSlice, *, keep: bool) -> Weight:
        return self._read(piece) if keep else self._floats([piece])

    def _floats(self, pieces: Pieces, dtype: torch.dtype | None = None) -> Tensor:
        parts = [widen(self._read(piece), dtype or self._dtype) for piece in pieces]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _read(self, piece: TensorSlice) -> Weight:
        weight = self._weights.read(piece.name, piece.shape, lazily=piece.kept != piece.shape)
        if piece.experts is not None:
            assert isinstance(weight, Tensor), "quantized experts are read one by one"
            weight = weight[piece.experts.start : piece.experts.stop]
        if piece.is_cut:
            weight = sliced(piece.name, weight, piece.ranges, piece.axis)
        self._done += math.prod(piece.kept)
        self._progress(min(self._done, self._total) * self._dtype.itemsize, self._total * self._dtype.itemsize)
        return weight
