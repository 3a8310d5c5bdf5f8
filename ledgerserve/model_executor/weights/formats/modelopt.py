"""NVIDIA ModelOpt's FP8 and NVFP4."""

from ledgerserve.architectures.scheme import Storage
from ledgerserve.model_executor.weights.formats.common import fp8_matrix, nvfp4_matrix
from ledgerserve.model_executor.weights.formats.module import Matrix, Module


def matrix(module: Module, storage: Storage) -> Matrix:
    if storage.number == "fp8":
        return fp8_matrix(module, storage, "weight_scale")
    return nvfp4_matrix(module, storage, "weight", "weight_scale_2", divide=False)
