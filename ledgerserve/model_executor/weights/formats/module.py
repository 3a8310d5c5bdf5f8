"""What a format is given, and what it gives back."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from ledgerserve.architectures.files import AGAIN
from ledgerserve.model_executor.weights.checkpoint import StoredTensor
from ledgerserve.model_executor.weights.weight import Encoding, Quantized
from ledgerserve.protocol.errors import ConfigError

_OTHER_CONFIG = "Use the config files that came with these weights."


class Matrix(NamedTuple):
    """Checked, but not yet read."""

    shape: tuple[int, int]
    encoding: Encoding
    read: Callable[[], Quantized]


class Module:
    """The tensors of one matrix, by the last parts of their names. A format must take them all."""

    def __init__(self, name: str, tensors: dict[str, StoredTensor], zero_offset: int) -> None:
        self._name, self._tensors, self._left, self.zero_offset = name, tensors, dict(tensors), zero_offset

    def has(self, part: str) -> bool:
        return part in self._tensors

    def take(self, part: str, types: Collection[str], shape: tuple[int, ...] | None = None) -> StoredTensor:
        """Axes of size 1 do not count, since tools differ in them. `read` gives `shape`."""
        if (tensor := self._tensors.get(part)) is None:
            raise ConfigError(f"The checkpoint lacks {self._name}.{part}. {AGAIN}")
        self._left.pop(part, None)
        if tensor.dtype not in types:
            raise ConfigError(f"{tensor.key} is stored as {tensor.dtype}, not {' or '.join(types)}. {_OTHER_CONFIG}")
        if shape is None:
            return tensor
        if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
            raise self.misfit(part, f"has the shape {list(tensor.shape)}, where {list(shape)} is expected")
        return tensor._replace(shape=shape, read=lambda: tensor.read().reshape(shape))

    def take_matrix(self, part: str, types: Collection[str], axes: int = 2) -> StoredTensor:
        """The tensor whose shape decides those of the others."""
        tensor = self.take(part, types)
        if len(tensor.shape) != axes or 0 in tensor.shape:
            raise self.misfit(part, f"has the shape {list(tensor.shape)}, where {axes} axes are expected")
        return tensor

    def misfit(self, part: str, problem: str) -> ConfigError:
        return ConfigError(f"{self._tensors[part].key} {problem}. {_OTHER_CONFIG}")

    def check_all_taken(self) -> None:
        for part, tensor in self._left.items():
            # Old tools save zero points for symmetric weights too.
            if part != "weight_zero_point" or tensor.read().float().any():
                raise self.misfit(part, "has no place in the checkpoint's quantization scheme")
