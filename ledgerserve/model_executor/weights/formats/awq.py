"""AutoAWQ's GEMM layout: a row for each input, with the codes of eight outputs in a word."""

from msgspec.structs import replace
from torch import Tensor

from ledgerserve.architectures.scheme import Storage
from ledgerserve.model_executor.weights.formats.common import FLOATS, encoding_for, fields, groups_in
from ledgerserve.model_executor.weights.formats.module import Matrix, Module
from ledgerserve.model_executor.weights.weight import Quantized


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
    """The fields of a word are the outputs 0, 2, 4, 6, 1, 3, 5, 7."""
    return fields(words, 4).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1).T
