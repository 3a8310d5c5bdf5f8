"""gpt-oss's experts: a row is blocks of 32 codes in 16 bytes, and each block has an exponent."""

from ledgerserve.architectures.scheme import Storage
from ledgerserve.model_executor.weights.formats.common import mxfp4_matrix
from ledgerserve.model_executor.weights.formats.module import Matrix, Module


def matrix(module: Module, storage: Storage) -> Matrix:
    return mxfp4_matrix(module, storage, module.take_matrix("blocks", ["U8"], axes=3), "scales")
