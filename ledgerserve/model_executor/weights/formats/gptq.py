"""GPTQ: a column for each output, with the codes of several inputs in a word."""

import torch
from msgspec.structs import replace
from torch import Tensor

from ledgerserve.architectures.scheme import Storage
from ledgerserve.model_executor.weights.formats.common import FLOATS, encoding_for, fields, groups_in, input_groups
from ledgerserve.model_executor.weights.formats.module import Matrix, Module
from ledgerserve.model_executor.weights.weight import Quantized

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


def matrix(module: Module, storage: Storage) -> Matrix:
    codes, bits = module.take_matrix("qweight", ["I32"]), storage.bits
    inputs, outputs, middle = codes.shape[0] * 32 // bits, codes.shape[1], 2 ** (bits - 1)
    groups = groups_in(inputs, storage.group)
    scales = module.take("scales", FLOATS, (groups, outputs))
    zeros = module.take("qzeros", ["I32"], (groups, groups_in(outputs * bits, 32)))
    if bits == 3 and (codes.shape[0] % 3 or outputs % 32):
        raise module.misfit("qweight", "has 3-bit codes, and sizes that are not multiples of 32")

    def zero_points(offset: int) -> Tensor:
        """The offset was taken from whole words, so a zero point of 0 borrowed from its neighbour."""
        if bits == 3:  # Whose fields cross words, so each is by itself.
            return (fields(zeros.read(), bits) + offset).T & 7
        return fields(zeros.read() + offset * _ONE_IN_EACH_FIELD[bits], bits)[:, :outputs].T

    # Some symmetric files have the zero points of the other version than they declare.
    symmetric = storage.symmetric and any(bool((zero_points(offset) == middle).all()) for offset in (1, 0))
    scattered = input_groups(module, "g_idx", inputs, storage) is not None
    encoding = encoding_for(replace(storage, symmetric=symmetric, act_order=scattered), FLOATS[scales.dtype])

    def read() -> Quantized:
        points = zero_points(module.zero_offset)
        parts = scales.read().T, torch.full_like(points, middle) if symmetric else points
        table = input_groups(module, "g_idx", inputs, storage)
        return Quantized(encoding, fields(codes.read().T, bits), parts[: len(encoding.parts)], table)

    return Matrix((outputs, inputs), encoding, read)
