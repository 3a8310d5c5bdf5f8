"""A GGUF model as a `WeightSource`."""

import math
import re
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from ledgerserve.architectures.gguf.facts import ROPE_TENSORS
from ledgerserve.architectures.gguf.header import AGAIN, StoredTensor, read_header
from ledgerserve.architectures.gguf.tensors import Origin, tensor_origins
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.model_executor.weights.checkpoint import HEAD, TORCH_DTYPES, TensorShapes
from ledgerserve.model_executor.weights.gguf.blocks import BLOCK_TYPES, decode
from ledgerserve.model_executor.weights.gguf.scratch import Bytes, Scratch
from ledgerserve.model_executor.weights.weight import LEAST_GROUP, Encoding, Weight, sliced, widen
from ledgerserve.protocol.errors import ConfigError

_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
_WIDENED_AT_ONCE = 1 << 20


class GgufWeights:
    def __init__(self, path: Path, spec: ModelSpec) -> None:
        self._header, self._spec = read_header(path), spec
        self._origins = tensor_origins(self._header, spec)
        self._scratch = Scratch()

    def has(self, name: str) -> bool:
        return name in self._origins

    def has_own_head(self) -> bool:
        return self._origins[HEAD].name in self._header.tensors

    def check(self, shapes: TensorShapes) -> list[str]:
        used = {self._origins[name].name for name in shapes}
        self._check_unused(used)
        for name, shape in shapes.items():
            self._check_shape(self._origins[name], shape)
        others = [one for one in map(self._header.tensor, sorted(used)) if one.type not in _FLOATS | BLOCK_TYPES]
        return [self._widening(others)] if others else []

    def encoding(self, name: str) -> Encoding | None:
        origin = self._origins[name]
        stored = self._header.tensors.get(origin.name)
        if stored is None or stored.type not in BLOCK_TYPES or any(len(span) % LEAST_GROUP for span in origin.columns):
            return None
        whole = BLOCK_TYPES[stored.type].encoding
        return whole.for_inputs(name, origin.columns, stored.shape[-1]) if origin.columns else whole

    def read(self, name: str, shape: tuple[int, ...], *, lazily: bool) -> Weight:
        origin = self._origins[name]
        stored = self._header.tensor(origin.name)
        if len(shape) == 1:
            vector = self._vector(stored)
            vector = vector if origin.rows is None else vector[list(origin.rows)]
            return vector.neg().log() if origin.stored_as == "-exp" else vector
        rows = np.asarray(range(stored.rows) if origin.rows is None else origin.rows)
        first, end = int(rows.min()), int(rows.max()) + 1
        data = _read_rows(stored, range(first, end))
        weight = self._decode(stored, data if np.array_equal(rows, np.arange(first, end)) else data[rows - first])
        if stored.type == "NVFP4" and (scale := self._header.tensors.get(_beside(stored.name, "scale"))):
            scales = self._vector(scale)  # One, or one for each expert.
            weight = widen(weight, torch.float32) * scales[rows * len(scales) // stored.rows, None]
        if len(shape) > 2 or (stored.type in BLOCK_TYPES and self.encoding(name) is None):
            weight = widen(weight, torch.float32).view(shape)
        return sliced(name, weight, origin.columns, 1) if origin.columns else weight

    def unmap(self) -> None:
        self._scratch = Scratch()

    def _vector(self, stored: StoredTensor) -> Tensor:
        return widen(self._decode(stored, _read_rows(stored, range(stored.rows))), torch.float32).flatten()

    def _decode(self, stored: StoredTensor, rows: Bytes) -> Weight:
        if stored.type in _FLOATS:
            return torch.from_numpy(rows).view(_FLOATS[stored.type])
        return decode(rows, stored.type, self._scratch) if stored.type in BLOCK_TYPES else self._widened(stored, rows)

    def _widened(self, stored: StoredTensor, rows: Bytes) -> Tensor:
        result = torch.empty(len(rows), stored.shape[-1], dtype=TORCH_DTYPES[self._spec.dtype])
        kind, count = gguf.GGMLQuantizationType[stored.type], max(_WIDENED_AT_ONCE // stored.shape[-1], 1)
        for first in range(0, len(rows), count):
            try:
                result[first : first + count] = torch.from_numpy(gguf.dequantize(rows[first : first + count], kind))
            except NotImplementedError as error:
                raise ConfigError(
                    f"{stored.name} in {stored.path} has the type {stored.type}, which the gguf package cannot widen. "
                    "Upgrade that package, or choose a file of another type."
                ) from error
        return result

    def _widening(self, tensors: list[StoredTensor]) -> str:
        for stored in {one.type: one for one in tensors}.values():  # To refuse a type before the long part of loading.
            self._widened(stored, _read_rows(stored, range(1)))
        packed = sum(one.rows * one.row_bytes for one in tensors)
        wide = sum(math.prod(one.shape) for one in tensors) * TORCH_DTYPES[self._spec.dtype].itemsize
        return (
            f"{len(tensors)} tensors of the types {', '.join(sorted({one.type for one in tensors}))} are widened to "
            f"{self._spec.dtype} at load, and take {wide / 2**20:,.1f} MiB instead of {packed / 2**20:,.1f} MiB. "
            "A file of a type such as Q4_K_M stays packed."
        )

    def _check_unused(self, used: set[str]) -> None:
        """Only whole layers may be left out: those that predict further tokens, or that an override dropped."""
        dropped = range(len(self._spec.layers), self._header.get("{arch}.block_count", int))
        # As in safetensors, NVFP4's scales for activations are not used.
        scaled = (one.name for one in self._header.tensors.values() if one.type == "NVFP4" and one.name in used)
        used = used | {_beside(name, kind) for name in scaled for kind in ("scale", "input_scale")}
        used |= {*ROPE_TENSORS, *(origin.name for origin in self._origins.values() if origin.stored_as == "unused")}
        for name in self._header.tensors:
            layer = re.match(r"blk\.(\d{1,9})\.", name)
            if name not in used and not (layer and int(layer[1]) in dropped):
                raise ConfigError(
                    f"{self._header.path} holds the tensor {name}, which our {self._header.architecture} has no place "
                    "for. Choose another file, or the model's safetensors."
                )

    def _check_shape(self, origin: Origin, shape: tuple[int, ...]) -> None:
        stored = self._header.tensor(origin.name)
        wanted = (origin.total_rows or shape[0], shape[-1])[: len(shape)]
        found = (stored.rows, stored.shape[-1]) if len(shape) > 1 else (math.prod(stored.shape),)
        if found != wanted:
            raise ConfigError(
                f"{stored.name} in {stored.path} has the shape {list(stored.shape)}, but the file's keys call for "
                f"{list(wanted)}. {AGAIN} Check --json-model-override-args too."
            )


def _beside(name: str, kind: str) -> str:
    return name.removesuffix("weight") + kind


def _read_rows(stored: StoredTensor, rows: range) -> Bytes:
    data = np.empty((len(rows), stored.row_bytes), np.uint8)
    stored.read_into(data.data, rows.start)
    return data
