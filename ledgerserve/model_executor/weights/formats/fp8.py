"""FP8 with a scale for each block, as DeepSeek and Qwen publish it, or with one for a whole matrix."""

from ledgerserve.architectures.scheme import Storage
from ledgerserve.model_executor.weights.formats.common import fp8_matrix
from ledgerserve.model_executor.weights.formats.module import Matrix, Module


def matrix(module: Module, storage: Storage) -> Matrix:
    """`weight_scale_inv` multiplies too, despite its name."""
    plain = module.has("weight_scale") or not (storage.group or module.has("weight_scale_inv"))
    return fp8_matrix(module, storage, "weight_scale" if plain else "weight_scale_inv")
