"""compressed-tensors, as llm-compressor writes it. Its integers are signed."""

from collections.abc import Callable

import torch
from msgspec.structs import replace
from torch import Tensor

from ledgerserve.architectures.scheme import Storage
from ledgerserve.model_executor.weights.formats import common
from ledgerserve.model_executor.weights.formats.common import FLOATS, fields, groups_in, input_groups
from ledgerserve.model_executor.weights.formats.module import Matrix, Module
from ledgerserve.model_executor.weights.weight import Quantized


def matrix(module: Module, storage: Storage) -> Matrix:
    if storage.number == "fp8":
        return common.fp8_matrix(module, storage, "weight_scale")
    if storage.number == "nvfp4":
        return common.nvfp4_matrix(module, storage, "weight_packed", "weight_global_scale", divide=True)
    if storage.number == "mxfp4":
        return common.mxfp4_matrix(module, storage, module.take_matrix("weight_packed", ["U8"]), "weight_scale")
    if module.has("weight"):
        codes = module.take_matrix("weight", ["I8"])
        shape = codes.shape[0], codes.shape[1]
        return _integers(module, replace(storage, number="int8"), shape, lambda: _unsigned(codes.read(), 8))
    # That of stacked experts has their number too.
    sizes = module.take("weight_shape", ("I32", "I64")).read().flatten().tolist()
    if len(sizes) < 2 or min(sizes) < 1:
        raise module.misfit("weight_shape", f"holds {sizes}, which is no matrix's shape")
    outputs, inputs = sizes[-2:]
    words = module.take("weight_packed", ["I32"], (outputs, groups_in(inputs, 32 // storage.bits)))
    return _integers(module, storage, (outputs, inputs), lambda: fields(words.read(), storage.bits)[:, :inputs])


def _integers(module: Module, storage: Storage, shape: tuple[int, int], codes: Callable[[], Tensor]) -> Matrix:
    scales, zero_points = common.scales_of(module, "weight_scale", shape, storage), _zero_points(module, storage, shape)
    scattered = input_groups(module, "weight_g_idx", shape[1], storage) is not None
    encoding = common.encoding_for(replace(storage, act_order=scattered), FLOATS[scales.dtype])

    def read() -> Quantized:
        parts = (scales.read(), zero_points())[: len(encoding.parts)]
        return Quantized(encoding, codes(), parts, input_groups(module, "weight_g_idx", shape[1], storage))

    return Matrix(shape, encoding, read)


def _zero_points(module: Module, storage: Storage, shape: tuple[int, int]) -> Callable[[], Tensor]:
    outputs, groups, bits = shape[0], groups_in(shape[1], storage.group), storage.bits
    if storage.symmetric:
        return lambda: torch.full((outputs, groups), 2 ** (bits - 1), dtype=torch.uint8)
    if module.take("weight_zero_point", ("I32", "I8")).dtype == "I8":
        plain = common.by_block(module, "weight_zero_point", ["I8"], shape, storage)
        return lambda: _unsigned(plain.read(), bits)
    words = module.take("weight_zero_point", ["I32"], (groups_in(outputs, 32 // bits), groups))
    return lambda: fields(words.read().T, bits)[:, :outputs].T


def _unsigned(signed: Tensor, bits: int) -> Tensor:
    return signed.view(torch.uint8) + (1 << bits - 1)
