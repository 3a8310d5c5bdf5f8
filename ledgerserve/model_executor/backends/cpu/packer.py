"""Packs matrices into the arena. All that depends on their values lies there, so traced passes outlast a reload."""

from collections.abc import Iterable, Sequence
from ctypes import addressof, c_size_t
from itertools import zip_longest

import torch
from torch import Tensor

from ledgerserve.model_executor.backends.cpu import native
from ledgerserve.model_executor.backends.cpu.codes import FORMATS, CodedSource, layout_of
from ledgerserve.model_executor.backends.cpu.native import Format, Matrix, check
from ledgerserve.model_executor.backends.host_store import Arena
from ledgerserve.model_executor.backends.low_rank import LowRank
from ledgerserve.model_executor.weights.weight import Encoding, Weight, encoding_of


class Packer:
    """`floats` is the format in which a weight that is not quantized is stored."""

    def __init__(self, engine: native.KernelEngine, arena: Arena, *, precise: bool) -> None:
        """With `precise`, quantized weights meet activations of 16 bits and not 8, at twice the cost."""
        self._engine, self._arena, self._precise = engine, arena, precise

    def bytes(self, floats: Format, outputs: int, inputs: int, encoding: Encoding | None = None) -> int:
        return self._size(_shaped(floats, outputs, inputs, encoding))

    def pack(
        self,
        floats: Format,
        count: int,
        weights: Iterable[Weight],
        ups: Iterable[Weight] | None,
        bias: Tensor | None = None,
        up_bias: Tensor | None = None,
    ) -> Matrix:
        """Packs a stack of matrices one after the other, and gives the first."""
        biases = self._bias(bias), self._bias(up_bias)
        for index, (weight, up) in enumerate(zip_longest(weights, () if ups is None else ups)):
            if index == 0:
                matrix = _shaped(floats, weight.shape[0], weight.shape[1], encoding_of(weight))
                matrix.bias, matrix.up_bias = biases
                matrix.gated, matrix.layout.precise = ups is not None, self._precise
                size = self._size(matrix)
                start = self._arena.take(count * size).ctypes.data
            matrix.data = start + index * size
            self._fill(matrix, [weight] if up is None else [weight, up])
        matrix.data = start
        return matrix

    def pack_mixed(self, floats: Format, weights: Sequence[Weight], bias: Tensor | None) -> Matrix:
        if len(weights) == 1:
            return self.pack(floats, 1, weights, None, bias)
        outputs = weights[0].shape[0]
        first = self.pack(floats, 1, weights[:1], None, None if bias is None else bias[:outputs])
        rest = self.pack_mixed(floats, weights[1:], None if bias is None else bias[outputs:])
        first.rest = addressof(self._engine.later_pieces.setdefault(bytes(rest), rest))
        return first

    def _size(self, matrix: Matrix) -> int:
        size = c_size_t()
        check(self._engine.library.ls_matrix_bytes(self._engine.handle, matrix, size))
        return size.value

    def _fill(self, matrix: Matrix, halves: list[Weight]) -> None:
        coded = [CodedSource(half, matrix.layout) for half in halves if not isinstance(half, Tensor)]
        tensors = [half for half in halves if isinstance(half, Tensor)]
        assert len(halves) == len(coded if matrix.format == Format.CODES else tensors), "a stack has one encoding"
        pointers = [addressof(one.pointers) for one in coded] or [tensor.data_ptr() for tensor in tensors]
        source = native.Source(*pointers, format=Format.CODES if coded else FORMATS[tensors[0].dtype])
        check(self._engine.library.ls_pack(self._engine.handle, source, matrix))

    def _bias(self, bias: Tensor | None) -> int | None:
        if bias is None:
            return None
        stored = self._arena.take(4 * (len(bias) + native.PADDING))
        torch.from_numpy(stored).view(torch.float32)[: len(bias)] = bias
        return stored.ctypes.data


def described(own: LowRank) -> native.LowRank:
    pointers = (tensor.data_ptr() for tensor in (own.ranks, own.scales, own.a, own.b))
    sizes = own.a.stride(0) * own.a.itemsize, own.first, own.outputs, *own.a.shape[1:]
    return native.LowRank(*pointers, *sizes, Format.INT16 if own.a.dtype == torch.int16 else Format.FLOAT32)


def all_outputs(matrix: Matrix) -> int:
    """Of a mixed matrix too."""
    outputs: int = matrix.outputs
    return outputs + (all_outputs(Matrix.from_address(matrix.rest)) if matrix.rest else 0)


def _shaped(floats: Format, outputs: int, inputs: int, encoding: Encoding | None) -> Matrix:
    if encoding is None:
        return Matrix(outputs=outputs, inputs=inputs, format=floats)
    return Matrix(outputs=outputs, inputs=inputs, format=Format.CODES, layout=layout_of(encoding, inputs))
