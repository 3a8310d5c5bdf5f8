"""What the formats share: bit fields, scales, and the layouts that several tools write."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from ledgerserve.architectures.scheme import WHOLE, Storage
from ledgerserve.model_executor.weights.checkpoint import StoredTensor
from ledgerserve.model_executor.weights.formats.module import Matrix, Module
from ledgerserve.model_executor.weights.weight import WHOLE_ROW, Encoding, Part, Quantized

FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}
E8M0 = "U8", "F8_E8M0"


def encoding_for(storage: Storage, scales: torch.dtype) -> Encoding:
    """`scales` is the type of those whose type the format leaves open."""
    group, bits = storage.group, storage.bits
    if storage.number == "nvfp4":
        parts = Part("scales", torch.float8_e4m3fn, group), Part("super_scales", torch.float32, WHOLE_ROW)
        return Encoding(bits, parts, "e2m1")
    if storage.number == "mxfp4":
        return Encoding(bits, (Part("scales", torch.bfloat16, group),), "e2m1")
    if storage.number == "fp8":
        return Encoding(bits, (Part("scales", scales, group),), "e4m3")
    if storage.symmetric and not storage.act_order:
        return Encoding(bits, (Part("scales", scales, group),), zero=2 ** (bits - 1))
    parts = Part("scales", scales, group), Part("zero_points", torch.uint8, group)
    return Encoding(bits, parts, scattered=storage.act_order)


def groups_in(size: int, group: int) -> int:
    return -(-size // (group or size))


def fields(packed: Tensor, bits: int) -> Tensor:
    """The 3, 4 or 8-bit fields of each element, lowest first, along the last axis. Those of 3 go on into the next."""
    codes = packed.flatten().contiguous().view(torch.uint8)
    if bits == 3:
        low, middle, high = codes.view(-1, 3).int().unbind(1)
        eight = low | middle << 8 | high << 16
        codes = torch.stack([(eight >> shift & 7).byte() for shift in range(0, 24, 3)], dim=1)
    if bits == 4:
        pairs = codes.short()
        codes = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    return codes.view(*packed.shape[:-1], -1)


def by_block(
    module: Module, part: str, types: Collection[str], shape: tuple[int, int], storage: Storage
) -> StoredTensor:
    """Numbers that are stored for each block, as a row for each output. The blocks at the edges may be cut short."""
    (outputs, inputs), rows = shape, storage.rows
    if storage.group == WHOLE and math.prod(module.take(part, types).shape) == 1:
        rows = outputs
    stored = module.take(part, types, (groups_in(outputs, rows), groups_in(inputs, storage.group)))
    return stored._replace(read=lambda: stored.read()[torch.arange(outputs) // rows]) if rows > 1 else stored


def scales_of(module: Module, part: str, shape: tuple[int, int], storage: Storage) -> StoredTensor:
    """Its type is one of `FLOATS`."""
    stored = by_block(module, part, (*FLOATS, *E8M0), shape, storage)
    return _powers_of_two(stored) if stored.dtype in E8M0 else stored


def input_groups(module: Module, part: str, inputs: int, storage: Storage) -> Tensor | None:
    """The group of each input, or None where the groups are runs of inputs and the config agrees."""
    in_runs = torch.arange(inputs, dtype=torch.int32) // (storage.group or inputs)
    if not module.has(part) and not storage.act_order:
        return None
    groups = module.take(part, ("I32", "I64"), (inputs,)).read().int()
    if (groups == -1).all():  # compressed-tensors' table before it is filled.
        groups = in_runs
    if not torch.equal(groups.sort().values, in_runs):
        raise module.misfit(part, f"does not put {inputs} inputs in groups of {storage.group or inputs}")
    return groups if storage.act_order or not torch.equal(groups, in_runs) else None


def fp8_matrix(module: Module, storage: Storage, scale: str) -> Matrix:
    codes = module.take_matrix("weight", ["F8_E4M3"])
    shape = codes.shape[0], codes.shape[1]
    scales = scales_of(module, scale, shape, storage)
    encoding = encoding_for(storage, FLOATS[scales.dtype])
    return Matrix(shape, encoding, lambda: Quantized(encoding, codes.read().view(torch.uint8), (scales.read(),)))


def nvfp4_matrix(module: Module, storage: Storage, packed: str, overall: str, *, divide: bool) -> Matrix:
    codes = module.take_matrix(packed, ["U8"])
    shape, encoding = (codes.shape[0], 2 * codes.shape[1]), encoding_for(storage, torch.float32)
    scales = by_block(module, "weight_scale", ["F8_E4M3"], shape, storage)
    factors = by_block(module, overall, FLOATS, shape, Storage("nvfp4"))

    def read() -> Quantized:
        factor = factors.read().float()
        return Quantized(encoding, fields(codes.read(), 4), (scales.read(), 1 / factor if divide else factor))

    return Matrix(shape, encoding, read)


def mxfp4_matrix(module: Module, storage: Storage, codes: StoredTensor, scale: str) -> Matrix:
    shape, encoding = (codes.shape[0], 2 * math.prod(codes.shape[1:])), encoding_for(storage, torch.bfloat16)
    scales = _powers_of_two(by_block(module, scale, E8M0, shape, storage))
    return Matrix(shape, encoding, lambda: Quantized(encoding, fields(codes.read().flatten(1), 4), (scales.read(),)))


def _powers_of_two(exponents: StoredTensor) -> StoredTensor:
    return exponents._replace(dtype="BF16", read=lambda: exponents.read().view(torch.float8_e8m0fnu).bfloat16())
