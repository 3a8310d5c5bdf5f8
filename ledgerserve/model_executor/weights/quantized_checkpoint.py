"""A checkpoint with quantized matrices. Each is several tensors, which its format reads as one weight.

The tensors say which modules are quantized. Lists of modules in a config often use other names than the files do.
"""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ledgerserve.architectures.files import renamed
from ledgerserve.architectures.layers import Stacking
from ledgerserve.architectures.scheme import ROUNDED, Scheme, Storage
from ledgerserve.model_executor.weights.checkpoint import (
    EMBEDDING,
    FLOAT_TYPES,
    HEAD,
    Checkpoint,
    StoredTensor,
    TensorShapes,
    check_shape,
    is_skipped,
    layer_of,
)
from ledgerserve.model_executor.weights.formats import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4, rounded
from ledgerserve.model_executor.weights.formats.module import Matrix, Module
from ledgerserve.model_executor.weights.weight import Encoding, Weight
from ledgerserve.protocol.errors import ConfigError

_FORMATS: dict[str, Callable[[Module, Storage], Matrix]] = {
    "awq": awq.matrix,
    "gptq": gptq.matrix,
    "compressed-tensors": compressed_tensors.matrix,
    "fp8": fp8.matrix,
    "modelopt": modelopt.matrix,
    "mxfp4": mxfp4.matrix,
    ROUNDED: rounded.matrix,
}
_STACKED = re.compile(r"(.*\.experts)\.(gate_up|up|down)_proj(?:[._](.+))?")
# The last parts of tensors' names.
_OF_CODES = re.compile(r"qweight|qzeros|scales|g_idx|blocks|weight_\w+")
_OF_ACTIVATIONS = re.compile(r"(input|output|activation|[qkv]|kv|prob)_(global_)?(scale|zero_point)|[kv]_bias")


class _Place(NamedTuple):
    """Where a matrix is stored."""

    module: str
    tensors: dict[str, StoredTensor]
    expert: int | None = None  # Among stacked ones.
    half: int | None = None  # 0 for the gate and 1 for up, where they are one matrix.


class QuantizedCheckpoint:
    def __init__(self, folder: Path, tensor_names: dict[str, str], scheme: Scheme, stacking: Stacking) -> None:
        self._folder, self._scheme, self._plain = folder, scheme, Checkpoint(folder, tensor_names)
        self._stacking = stacking
        self._places: dict[str, _Place] = {}
        self._matrices: dict[str, Matrix] = {}
        self._stacks: dict[str, Tensor] = {}  # Those of the module that was read last, by key.
        modules: dict[str, dict[str, StoredTensor]] = {}
        self._of_activations = []
        for tensor in self._plain.tensors():
            module, part = _module_and_part(tensor.key)
            if _OF_ACTIVATIONS.fullmatch(part):
                self._of_activations.append(tensor)
            elif not part.endswith("bias"):
                modules.setdefault(module, {})[part] = tensor
        taken = list(self._of_activations)
        for module, tensors in modules.items():
            name = renamed(module if _STACKED.fullmatch(module) else f"{module}.weight", tensor_names)
            if self._is_quantized(name, tensors):
                self._places |= _places(name, module, tensors)
                taken += tensors.values()
        self._plain.drop({tensor.key for tensor in taken})

    def has(self, name: str) -> bool:
        return name in self._places or self._plain.has(name)

    def has_own_head(self) -> bool:
        if self._places.keys() & {EMBEDDING, HEAD}:
            return self.has(EMBEDDING) and self.has(HEAD)
        return self._plain.has_own_head()

    def check(self, shapes: TensorShapes) -> list[str]:
        for name in shapes:
            if name in self._places:
                check_shape(self._places[name].module, self._matrix(name).shape, shapes[name])
        floats = {name: shape for name, shape in shapes.items() if name not in self._places}
        self._drop_empty_biases(floats)
        warnings = self._plain.check(floats)
        self._refuse_unused(shapes, self._plain.unused(floats))
        if self._of_activations:
            warnings.append(
                f"The checkpoint's {len(self._of_activations)} scales for activations and KV are not used, such as "
                f"{self._of_activations[0].key}: only the weights are taken as quantized."
            )
        if self._scheme.storages and len(floats) == len(shapes):
            warnings.append(f"The checkpoint is declared as {self._scheme}, but all its weights are floats.")
        return warnings

    def encoding(self, name: str) -> Encoding | None:
        return self._matrix(name).encoding if name in self._places else None

    def read(self, name: str, shape: tuple[int, ...], *, lazily: bool) -> Weight:
        return self._matrix(name).read() if name in self._places else self._plain.read(name, shape, lazily=lazily)

    def unmap(self) -> None:
        self._stacks.clear()
        self._plain.unmap()

    def _is_quantized(self, name: str, tensors: dict[str, StoredTensor]) -> bool:
        weight = tensors.get("weight")
        if self._scheme.method == ROUNDED:
            is_matrix = weight is not None and len(weight.shape) == (3 if _STACKED.fullmatch(name) else 2)
            return is_matrix and self._scheme.storage_of(name.removesuffix(".weight")) is not None
        has_codes = any(map(_OF_CODES.fullmatch, tensors)) or (weight is not None and weight.dtype not in FLOAT_TYPES)
        return has_codes and bool(self._scheme.storages)

    def _matrix(self, name: str) -> Matrix:
        if name not in self._matrices:
            place = self._places[name]
            matrix = self._fitting(place)
            self._matrices[name] = matrix if place.half is None else self._half(matrix, place.half)
        return self._matrices[name]

    def _fitting(self, place: _Place) -> Matrix:
        """By the storage that the config gives the module, or else by another of the scheme that its tensors fit."""
        scheme, tensors, errors = self._scheme, self._own_tensors(place), []
        storages = scheme.storages
        if len(storages) > 1 and (named := scheme.storage_of(place.module)):
            storages.sort(key=named.__ne__)
        for storage in storages:
            module = Module(place.module, tensors, scheme.zero_offset)
            try:
                matrix = _FORMATS[scheme.method](module, storage)
                module.check_all_taken()
            except ConfigError as error:
                errors.append(error)
            else:
                return matrix
        raise errors[0]

    def _own_tensors(self, place: _Place) -> dict[str, StoredTensor]:
        if place.expert is None:
            return place.tensors
        count = _expert_count(place.tensors)
        own = {
            part: tensor._replace(shape=tensor.shape[1:], read=partial(self._read_expert, place, tensor))
            for part, tensor in place.tensors.items()
            if tensor.shape[:1] == (count,) and part != "weight_shape"
        }
        # Codes that take the place of the floats keep their axes, as their scales do. MXFP4's `blocks` do not.
        if self._stacking.transposed and "weight" in own:
            own |= {part: _transposed(tensor) for part, tensor in own.items() if len(tensor.shape) == 2}
        return place.tensors | own

    def _read_expert(self, place: _Place, tensor: StoredTensor) -> Tensor:
        """Safetensors reads all of a tensor to give a slice, and a rank may want only some experts."""
        if tensor.key not in self._stacks:
            if not self._stacks.keys() <= {own.key for own in place.tensors.values()}:
                self._stacks.clear()
            self._stacks[tensor.key] = tensor.map()
        return self._stacks[tensor.key][place.expert].clone()

    def _half(self, both: Matrix, half: int) -> Matrix:
        size = both.shape[0] // 2
        rows = slice(half, None, 2) if self._stacking.interleaved else slice(half * size, (half + 1) * size)
        return Matrix((len(range(both.shape[0])[rows]), both.shape[1]), both.encoding, lambda: both.read().rows(rows))

    def _drop_empty_biases(self, wanted: TensorShapes) -> None:
        """AutoGPTQ saves a bias of zeros for each linear that has none."""
        biases = {name.removesuffix("weight") + "bias" for name in self._places} - wanted.keys()
        stored = [self._plain.tensor(name) for name in biases if self._plain.has(name)]
        self._plain.drop({bias.key for bias in stored if not bias.read().float().any()})

    def _refuse_unused(self, shapes: TensorShapes, plain: list[str]) -> None:
        """In a quantized checkpoint it may be a scale under a name that we do not know, in a layer or not."""
        unused = {name: self._plain.tensor(name).key for name in plain if self._scheme.method != ROUNDED}
        for name, place in self._places.items():
            if name not in shapes and not is_skipped(name):
                unused[name] = next(iter(place.tensors.values())).key
        layers = {None, *map(layer_of, shapes)}
        if keys := sorted(key for name, key in unused.items() if layer_of(name) in layers):
            raise ConfigError(
                f"{self._folder} holds tensors that config.json has no place for, such as {keys[0]}. "
                "Use the config.json that came with these weights, or choose another model."
            )


def _module_and_part(key: str) -> tuple[str, str]:
    """Stacked experts are a parameter and no module, so the names of their other tensors go on from its name."""
    if stacked := _STACKED.fullmatch(key):
        part = stacked[3] or "weight"
        return f"{stacked[1]}.{stacked[2]}_proj", f"weight_{part}" if part in ("scale", "scale_inv") else part
    module, _, part = key.rpartition(".")
    return module, part


def _transposed(tensor: StoredTensor) -> StoredTensor:
    return tensor._replace(shape=tensor.shape[::-1], read=lambda: tensor.read().T.contiguous())


def _expert_count(tensors: dict[str, StoredTensor]) -> int:
    return max((tensor.shape for tensor in tensors.values()), key=len, default=())[0]


def _places(name: str, module: str, tensors: dict[str, StoredTensor]) -> dict[str, _Place]:
    """Stacked experts get the names that they would have if each were stored by itself."""
    if not (stacked := _STACKED.fullmatch(name)) or not any(tensor.shape for tensor in tensors.values()):
        return {name: _Place(module, tensors)}
    halves = {"gate": 0, "up": 1} if stacked[2] == "gate_up" else {stacked[2]: None}
    return {
        f"{stacked[1]}.{expert}.{projection}_proj.weight": _Place(module, tensors, expert, half)
        for expert in range(_expert_count(tensors))
        for projection, half in halves.items()
    }
