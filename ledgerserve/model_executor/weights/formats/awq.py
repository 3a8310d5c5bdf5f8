"""AutoAWQ's GEMM layout: a row for each input, with the codes of eight outputs in a word."""

import torch
from msgspec.structs import replace
from torch import Tensor

from ledgerserve.architectures.scheme import Storage
from ledgerserve.model_executor.weights.formats.common import FLOATS, encoding_for, groups_in
from ledgerserve.model_executor.weights.formats.module import Matrix, Module
from ledgerserve.model_executor.weights.weight import Quantized

_FIELD_OF_OUTPUT = 0, 4, 1, 5, 2, 6, 3, 7


def matrix(module: Module, storage: Storage) -> Matrix:
    codes = module.take_matrix("qweight", ["I32"])
    inputs, words = codes.shape
    groups = groups_in(inputs, storage.group)
    scales, zeros = module.take("scales", FLOATS, (groups, 8 * words)), module.take("qzeros", ["I32"], (groups, words))
    encoding = encoding_for(replace(storage, number="int4", symmetric=False, act_order=False), FLOATS[scales.dtype])

    def read() -> Quantized:
        return Quantized(encoding, _unpacked(codes.read()), (scales.read().T, _unpacked(zeros.read())))

    return Matrix((8 * words, inputs), encoding, read)


def _unpacked(words: Tensor) -> Tensor:
    """Transposing the words is five times as fast as transposing the codes."""
    rows = words.T.contiguous()
    return torch.stack([(rows >> 4 * field).byte() for field in _FIELD_OF_OUTPUT], 1).bitwise_and_(15).flatten(0, 1)
