"""From the tensors that a trainer sends to those that the model asks for, in which each expert is by itself."""

import re

import torch
from torch import Tensor

from ledgerserve.architectures.files import renamed
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.model_executor.weights.checkpoint import EMBEDDING, FLOAT_TYPES, HEAD, TensorShapes, is_skipped
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.updates import DTYPES, TensorSpec

NamedTensors = list[tuple[str, Tensor]]

_STACKED = re.compile(r"(?P<experts>.*\.experts)\.(?P<projection>gate_up|up|down)_proj(?P<bias>_bias)?")


def tensor_of(spec: TensorSpec, data: Tensor) -> Tensor:
    """`data` is its bytes."""
    dtype = getattr(torch, spec.dtype)
    return (data.clone() if data.storage_offset() % dtype.itemsize else data).view(dtype).view(spec.shape)


class TensorNames:
    def __init__(self, spec: ModelSpec, shapes: TensorShapes, *, either_way: bool) -> None:
        """`shapes` are those of the whole model, and `spec` has the stacking of the checkpoint that it started from."""
        self._spec, self._shapes, self._either_way = spec, shapes, either_way

    def check(self, sent: TensorSpec) -> None:
        parts = self.split(sent.name, torch.empty(()).expand(sent.shape))
        if parts and DTYPES[sent.dtype][0] not in FLOAT_TYPES:
            raise ConfigError(f"{sent.name} comes as {sent.dtype}. Send bfloat16, float16 or float32.")

    def split(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        """Gives nothing for one that a checkpoint may hold and we do not use, such as a rotary table."""
        name = renamed(key, self._spec.tensor_names)
        if name == HEAD and HEAD not in self._shapes:
            if not self._spec.tied_head:
                return {}
            name = EMBEDDING
        if name in self._shapes:
            _check_shape(key, tensor, self._shapes[name])
            return {name: tensor}
        if (stacked := _STACKED.fullmatch(name)) and (parts := self._unstack(key, tensor, **stacked.groupdict())):
            return parts
        if is_skipped(name):
            return {}
        raise ConfigError(f"The model has no tensor {key!r}. Use the names of its checkpoint, such as {EMBEDDING}.")

    def _unstack(self, key: str, tensor: Tensor, experts: str, projection: str, bias: str | None) -> dict[str, Tensor]:
        halves, stacking = projection.split("_"), self._spec.stacking
        ends = [f"{half}_proj.{'bias' if bias else 'weight'}" for half in halves]
        count = 0
        while f"{experts}.{count}.{ends[0]}" in self._shapes:
            count += 1
        if not count:
            return {}
        outputs, *inputs = self._shapes[f"{experts}.0.{ends[0]}"]
        upright = (count, len(halves) * outputs, *inputs)
        turned = (count, *upright[:0:-1])
        by_shape = self._either_way and upright != turned and tensor.shape in (upright, turned)
        is_turned = not bias and (tensor.shape == turned if by_shape else stacking.transposed)
        _check_shape(key, tensor, turned if is_turned else upright)
        stack = tensor.mT if is_turned else tensor
        if stacking.interleaved:
            stacks = [stack[:, half :: len(halves)] for half in range(len(halves))]
        else:
            stacks = list(stack.chunk(len(halves), dim=1))
        return {
            f"{experts}.{expert}.{end}": one
            for end, half in zip(ends, stacks, strict=True)
            for expert, one in enumerate(half)
        }


def _check_shape(key: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ConfigError(f"{key} has the shape {list(tensor.shape)}, and the model's {list(shape)}. Send it whole.")
