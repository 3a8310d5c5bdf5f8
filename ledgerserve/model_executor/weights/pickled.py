"""A file that `torch.save` wrote, read as a safetensors file is."""

import pickle
import zipfile
from pathlib import Path
from typing import NamedTuple

import torch

from ledgerserve.architectures.files import AGAIN
from ledgerserve.protocol.errors import ConfigError

_TYPES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32", torch.float64: "F64"}
_TYPES |= {torch.float8_e4m3fn: "F8_E4M3", torch.uint8: "U8", torch.int8: "I8", torch.int32: "I32", torch.int64: "I64"}


class _Slice(NamedTuple):
    tensor: torch.Tensor

    def get_dtype(self) -> str:
        return _TYPES.get(self.tensor.dtype, str(self.tensor.dtype))

    def get_shape(self) -> list[int]:
        return list(self.tensor.shape)


class PickledFile:
    def __init__(self, path: Path) -> None:
        try:
            # With `weights_only`, no code that the pickle names is run. The format before torch 1.6 cannot be mapped.
            stored = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except (EOFError, LookupError, OSError, RuntimeError, ValueError, pickle.UnpicklingError) as error:
            raise _unreadable(path, "is damaged, or holds more than tensors") from error
        entries = stored.items() if isinstance(stored, dict) else ()
        # Trainers leave their own state beside the weights.
        self._tensors = {str(name): value.detach() for name, value in entries if isinstance(value, torch.Tensor)}
        if not self._tensors:
            raise _unreadable(path, "holds something other than named tensors")

    def keys(self) -> list[str]:
        return list(self._tensors)

    def get_slice(self, key: str) -> _Slice:
        return _Slice(self._tensors[key])

    def get_tensor(self, key: str) -> torch.Tensor:
        return self._tensors[key].clone(memory_format=torch.contiguous_format)


def _unreadable(path: Path, reason: str) -> ConfigError:
    return ConfigError(
        f"{path.parent} has no .safetensors weights, and its {path.name} {reason}. "
        f"{AGAIN} For random weights, use --load-format dummy."
    )
