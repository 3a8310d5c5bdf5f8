"""--quantization fp8: floats, rounded as they are read. Each row has a scale."""

import torch

from ledgerserve.architectures.scheme import Storage
from ledgerserve.model_executor.weights.checkpoint import FLOAT_TYPES
from ledgerserve.model_executor.weights.formats.common import encoding_for
from ledgerserve.model_executor.weights.formats.module import Matrix, Module
from ledgerserve.model_executor.weights.weight import Quantized

_LARGEST = torch.finfo(torch.float8_e4m3fn).max
_ROUNDED_AT_ONCE = 1 << 20


def matrix(module: Module, storage: Storage) -> Matrix:
    floats, encoding = module.take_matrix("weight", FLOAT_TYPES), encoding_for(storage, torch.float32)
    outputs, inputs = floats.shape

    def read() -> Quantized:
        codes, scales = torch.empty(outputs, inputs, dtype=torch.float8_e4m3fn), torch.empty(outputs, 1)
        weight, count = floats.read(), max(_ROUNDED_AT_ONCE // inputs, 1)
        for rows in (slice(first, first + count) for first in range(0, outputs, count)):
            scales[rows] = (weight[rows].abs().amax(1, keepdim=True).float() / _LARGEST).clamp(min=2**-126)
            codes[rows] = weight[rows] / scales[rows]
        return Quantized(encoding, codes.view(torch.uint8), (scales,))

    return Matrix((outputs, inputs), encoding, read)
