"""Where a model's tensors come from: safetensors or PyTorch files, or a random generator."""

import math
import re
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open

from ledgerserve.architectures.files import AGAIN, is_pickled, renamed, weight_files
from ledgerserve.architectures.mtp import OTHER_DRAFTER, SAVED_WITHOUT_HEAD
from ledgerserve.architectures.spec import DType
from ledgerserve.model_executor.weights.pickled import PickledFile
from ledgerserve.model_executor.weights.weight import Encoding, Quantized, Weight
from ledgerserve.protocol.errors import ConfigError

TensorShapes = dict[str, tuple[int, ...]]
Progress = Callable[[int, int], None]

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TORCH_DTYPES: dict[DType, torch.dtype] = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
}
FLOAT_TYPES = "BF16", "F16", "F32", "F64"
_LFS_POINTER = b"version https://git-lfs"
_NOT_OURS = re.compile(
    # Tables that we compute, a trainer's state, and the scales of an 8-bit KV cache.
    r"rotary_emb|\.(masked_bias|_extra_state|(k|v|kv)_scale)$"
    # The encoders of images and sound.
    r"|^(model\.)?(visual|vision_\w+|audio_tower|embed_(vision|audio)|(multi_modal|mm)_projector|connector)\."
    # The layers that predict further tokens, and what a family's `tensor_names` set aside.
    r"|^(model\.)?(mtp|unused)\."
)
_OF_QUANTIZERS = re.compile(r"[._](qweight|qzeros|absmax|SCB|scale_weight|scale_inv|weight_(packed|scale\w*))$")


class WeightSource(Protocol):
    def has(self, name: str) -> bool:
        """For choosing among the layouts that a family is published in."""

    def has_own_head(self) -> bool:
        """A tied matrix may be saved under either name, or both. Two that differ were trained apart."""

    def check(self, shapes: TensorShapes) -> list[str]:
        """Refuses what does not fit the layout before the long part of loading, and gives warnings."""

    def encoding(self, name: str) -> Encoding | None:
        """That of the `Quantized` which `read` will give, if it gives one. It is asked before `check`."""

    def read(self, name: str, shape: tuple[int, ...], *, lazily: bool) -> Weight:
        """In fresh memory; or `lazily`, so that only the parts that are then copied from it are read."""

    def unmap(self) -> None:
        """Ends the lazy reads."""


class StoredTensor(NamedTuple):
    key: str  # Its name in the file.
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]
    map: Callable[[], torch.Tensor]  # Only what is then copied from it is read. The mapping ends with the tensor.


class RandomWeights:
    """Scaled so that activations stay near 1 through any number of layers. A tensor depends only on name and seed."""

    # Drawing billions of numbers takes minutes, so a block repeats. Its length is prime, so that rows still differ.
    _BLOCK = 262139

    def __init__(self, dtype: DType, seed: int) -> None:
        self._dtype, self._seed = TORCH_DTYPES[dtype], seed

    def has(self, name: str) -> bool:
        return False

    def has_own_head(self) -> bool:
        return False

    def check(self, shapes: TensorShapes) -> list[str]:
        return []

    def encoding(self, name: str) -> Encoding | None:
        return None

    def read(self, name: str, shape: tuple[int, ...], *, lazily: bool) -> Weight:
        generator = self._generator(name)
        if name.endswith("norm.weight"):
            return torch.ones(shape)
        if name.endswith("A_log"):  # A state that fades slowly, so that a wrong one shows.
            return torch.empty(shape).uniform_(0.005, 0.05, generator=generator).log()
        block = torch.randn(min(math.prod(shape), self._BLOCK), generator=generator) / math.sqrt(shape[-1])
        return self._repeated(block.to(self._dtype), shape)

    def unmap(self) -> None:
        pass

    def _generator(self, name: str) -> torch.Generator:
        return torch.Generator().manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))

    @staticmethod
    def _repeated(block: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        whole, rest = divmod(math.prod(shape), len(block))
        return torch.cat([block] * whole + [block[:rest]]).view(shape)


class Checkpoint:
    def __init__(self, folder: Path, tensor_names: dict[str, str]) -> None:
        self._folder = folder
        # A mapped file counts as resident beside the packed weights, so it is mapped only for reading a part.
        self._files = {path: _open(path, "pread") for path in weight_files(folder)}
        self._mapped: dict[Path, Any] = {}
        keys = [(path, key) for path, file in self._files.items() for key in file.keys()]  # noqa: SIM118
        named = [(renamed(key, tensor_names), path, key) for path, key in keys]
        self._stored = {name: (path, key) for name, path, key in named}
        self._stored |= {name: (path, key) for name, path, key in named if name == key}  # An exact name wins.

    def has(self, name: str) -> bool:
        return name in self._stored

    def names(self) -> list[str]:
        return list(self._stored)

    def tensor(self, name: str) -> StoredTensor:
        path, key = self._stored[name]
        header = self._files[path].get_slice(key)
        read = partial(self._get, self._files[path], key)
        mapped = read if is_pickled(path) else lambda: self._get(_open(path, "mmap"), key)
        return StoredTensor(key, header.get_dtype(), tuple(header.get_shape()), read, mapped)

    def tensors(self) -> list[StoredTensor]:
        return list(map(self.tensor, self._stored))

    def drop(self, keys: set[str]) -> None:
        """Someone else answers for these."""
        self._stored = {name: (path, key) for name, (path, key) in self._stored.items() if key not in keys}

    def unused(self, shapes: TensorShapes) -> list[str]:
        return sorted(name for name in self._stored if name not in shapes and name != HEAD and not is_skipped(name))

    def sign_of_quantization(self) -> str | None:
        """Whatever the config says. Old checkpoints hold masks and positions as integers, but no weights."""
        tensors = [self.tensor(name) for name in self._stored if not is_skipped(name)]
        for tensor in tensors:
            if tensor.dtype not in FLOAT_TYPES and tensor.key.endswith(("weight", "_proj", "_blocks")):
                return f"{tensor.key} is stored as {tensor.dtype}"
        return next((f"it holds {tensor.key}" for tensor in tensors if _OF_QUANTIZERS.search(tensor.key)), None)

    def has_own_head(self) -> bool:
        if HEAD not in self._stored or EMBEDDING not in self._stored:
            return False
        return not torch.equal(self._fetch(EMBEDDING, lazily=False), self._fetch(HEAD, lazily=False))

    def check(self, shapes: TensorShapes) -> list[str]:
        if HEAD not in shapes and HEAD in self._stored:
            self._stored.setdefault(EMBEDDING, self._stored[HEAD])
        self._check_needed(shapes)
        return self._check_unused(shapes)

    def encoding(self, name: str) -> Encoding | None:
        return None

    def read(self, name: str, shape: tuple[int, ...], *, lazily: bool) -> torch.Tensor:
        return self._fetch(name, lazily=lazily)

    def unmap(self) -> None:
        self._mapped.clear()

    def _fetch(self, name: str, *, lazily: bool) -> torch.Tensor:
        path, key = self._stored[name]
        if lazily and path not in self._mapped:
            self._mapped[path] = _open(path, "mmap")
        return self._get((self._mapped if lazily else self._files)[path], key)

    def _get(self, file: Any, key: str) -> torch.Tensor:
        try:
            tensor: torch.Tensor = file.get_tensor(key)
        except (SafetensorError, OSError) as error:
            raise ConfigError(f"Cannot read {key} from {self._folder}: {error}. {AGAIN}") from error
        return tensor

    def _check_needed(self, shapes: TensorShapes) -> None:
        complete = all(name in self._stored and self.tensor(name).dtype in FLOAT_TYPES for name in shapes)
        if not complete and (sign := self.sign_of_quantization()):
            raise ConfigError(
                f"The checkpoint in {self._folder} is quantized ({sign}), and no `quantization_config` says how. "
                "Use the config files that came with these weights."
            )
        if missing := [name for name in shapes if name not in self._stored]:
            raise ConfigError(
                f"{self._folder} lacks {len(missing)} of the {len(shapes)} tensors that its config.json calls "
                f"for, such as {missing[0]}. {_why_missing(missing)}"
            )
        for name, shape in shapes.items():
            stored = self.tensor(name)
            if stored.dtype not in FLOAT_TYPES:
                raise ConfigError(f"{stored.key} is stored as {stored.dtype}, and must hold floats. {AGAIN}")
            check_shape(stored.key, stored.shape, shape)

    def _check_unused(self, shapes: TensorShapes) -> list[str]:
        """A bias, norm or scale that we skipped would give fluent nonsense."""
        unused, layers = self.unused(shapes), {layer_of(name) for name in shapes} - {None}
        if within := [name for name in unused if layer_of(name) in layers]:
            raise ConfigError(
                f"The layers in {self._folder} hold {len(within)} tensors that config.json has no place for, such as "
                f"{within[0]}. Use the config.json that came with these weights, or choose another model."
            )
        return [f"{len(unused)} tensors of the checkpoint are not used, such as {unused[0]}."] if unused else []


def _why_missing(names: list[str]) -> str:
    if names == [HEAD]:
        return (
            "It was saved without its head, as a base model is. Give --is-embedding, or choose a causal language model."
        )
    return f"{SAVED_WITHOUT_HEAD} {OTHER_DRAFTER}" if all(name.startswith("mtp.") for name in names) else AGAIN


def check_shape(name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if found != expected:
        raise ConfigError(
            f"{name} has the shape {list(found)}, but config.json calls for {list(expected)}. "
            "Use the config.json that came with these weights, and check --json-model-override-args."
        )


def check_finite(name: str, weight: Weight, dtype: DType) -> None:
    """Having read it also shows that loading will not fail halfway."""
    tensor = weight.dequantize(TORCH_DTYPES[dtype]) if isinstance(weight, Quantized) else weight
    if tensor.is_floating_point() and tensor.numel():
        extremes = torch.stack(tensor.to(TORCH_DTYPES[dtype]).aminmax())
        if not extremes.isfinite().all():
            raise ConfigError(f"{name} holds a number that is not finite in {dtype}. Check its training.")


def is_skipped(name: str) -> bool:
    return bool(_NOT_OURS.search(name))


def layer_of(name: str) -> int | None:
    match = re.match(r"model\.layers\.(\d+)\.", name)
    return int(match[1]) if match else None


def _open(path: Path, backend: Literal["pread", "mmap"]) -> Any:
    """Gives a `safe_open`, whose methods have no types, or its like."""
    try:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ConfigError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
        return PickledFile(path) if is_pickled(path) else safe_open(path, "pt", backend=backend)
    except FileNotFoundError as error:
        raise ConfigError(f"The weights file {path} is missing. {AGAIN}") from error
    except OSError as error:
        raise ConfigError(f"Cannot read the weights file {path}: {error.strerror or error}. Check it.") from error
    except SafetensorError as error:
        raise ConfigError(f"The weights file {path} is cut short or damaged ({error}). {AGAIN}") from error
