"""--quantization fp8: floats, rounded as they are read. Each row has a scale."""

import torch

from ledgerserve.architectures.scheme import Storage
from ledgerserve.model_executor.weights.checkpoint import FLOAT_TYPES
from ledgerserve.model_executor.weights.formats.common import encoding_for
from ledgerserve.model_executor.weights.formats.module import Matrix, Module
from ledgerserve.model_executor.weights.weight import Encoding, Quantized

_LARGEST = torch.finfo(torch.float8_e4m3fn).max
_ROUNDED_AT_ONCE = 1 << 20


def matrix(module: Module, storage: Storage) -> Matrix:
    floats, encoding = module.take_matrix("weight", FLOAT_TYPES), encoding_for(storage, torch.float32)
    outputs, inputs = floats.shape
    return Matrix((outputs, inputs), encoding, lambda: round_rows(floats.read(), encoding))


def round_rows(weight: torch.Tensor, encoding: Encoding) -> Quantized:
    (outputs, inputs), count = weight.shape, max(_ROUNDED_AT_ONCE // weight.shape[1], 1)
    codes, scales = torch.empty(outputs, inputs, dtype=torch.float8_e4m3fn), torch.empty(outputs, 1)
    for rows in (slice(first, first + count) for first in range(0, outputs, count)):
        scales[rows] = (weight[rows].abs().amax(1, keepdim=True).float() / _LARGEST).clamp(min=2**-126)
        codes[rows] = weight[rows] / scales[rows]
    return Quantized(encoding, codes.view(torch.uint8), (scales,))
