"""Where a model's tensors come from: safetensors files, or a random generator."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.model_spec import DType, read_json_object

Layout = dict[str, tuple[int, ...]]
Progress = Callable[[int, int], None]

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TORCH_DTYPES: dict[DType, torch.dtype] = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
}
_LFS_POINTER = b"version https://git-lfs"
_AGAIN = "Download or copy the model again."


class Weights(ABC):
    """Hands out each tensor of `layout` once, in fresh memory."""

    def __init__(self, layout: Layout, dtype: DType, progress: Progress) -> None:
        self.layout, self._dtype, self._progress = layout, TORCH_DTYPES[dtype], progress
        self.warnings: list[str] = []
        self._done_bytes, self._total_bytes = 0, sum(map(math.prod, layout.values())) * self._dtype.itemsize

    def read(self, name: str) -> torch.Tensor:
        tensor = self._fetch(name).to(self._dtype)
        self._done_bytes += tensor.nbytes
        self._progress(self._done_bytes, self._total_bytes)
        return tensor

    def read_linear(self, modules: list[str]) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The weight and bias of one linear layer that gives these modules' outputs side by side."""

        def stack(kind: str) -> torch.Tensor:
            parts = [self.read(f"{module}.{kind}") for module in modules]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        return stack("weight"), stack("bias") if f"{modules[0]}.bias" in self.layout else None

    @abstractmethod
    def _fetch(self, name: str) -> torch.Tensor: ...


class RandomWeights(Weights):
    """Scaled so that activations stay near 1 through any number of layers."""

    # Drawing billions of numbers takes minutes, so a block repeats. Its length is prime, so that rows still differ.
    _BLOCK = 262139

    def __init__(self, layout: Layout, dtype: DType, progress: Progress, seed: int) -> None:
        super().__init__(layout, dtype, progress)
        self._generator = torch.Generator().manual_seed(seed)

    def _fetch(self, name: str) -> torch.Tensor:
        shape = self.layout[name]
        if name.endswith("norm.weight"):
            return torch.ones(shape)
        size = math.prod(shape)
        block = (torch.randn(min(size, self._BLOCK), generator=self._generator) / math.sqrt(shape[-1])).to(self._dtype)
        whole, rest = divmod(size, len(block))
        return torch.cat([block] * whole + [block[:rest]]).view(shape)


class Checkpoint(Weights):
    """Checks every name, shape and type when it is made, so that a bad file fails before the long part of loading."""

    def __init__(self, layout: Layout, dtype: DType, progress: Progress, folder: Path) -> None:
        self._folder = folder
        self._stored: dict[str, tuple[safe_open, str]] = {}
        for path in _weight_files(folder):
            file = _open(path)
            self._stored |= {name: (file, name) for name in file.keys()}  # noqa: SIM118 (it is not iterable)
        super().__init__(self._settle_head(layout), dtype, progress)
        self._check_needed()
        self._check_unused()

    def _fetch(self, name: str) -> torch.Tensor:
        file, key = self._stored[name]
        try:
            tensor: torch.Tensor = file.get_tensor(key)
        except (SafetensorError, OSError) as error:
            raise ConfigError(f"Cannot read {key} from {self._folder}: {error}. {_AGAIN}") from error
        return tensor

    def _settle_head(self, layout: Layout) -> Layout:
        """A tied matrix may be saved under either name, or both. Two that differ were trained apart: both are used."""
        if HEAD in layout or HEAD not in self._stored:
            return layout
        if EMBEDDING not in self._stored:
            self._stored[EMBEDDING] = self._stored[HEAD]
        elif not torch.equal(self._fetch(EMBEDDING), self._fetch(HEAD)):
            return layout | {HEAD: layout[EMBEDDING]}
        return layout

    def _check_needed(self) -> None:
        if missing := [name for name in self.layout if name not in self._stored]:
            raise ConfigError(
                f"{self._folder} lacks {len(missing)} of the {len(self.layout)} tensors that its config.json calls "
                f"for, such as {missing[0]}. {_AGAIN}"
            )
        for name, shape in self.layout.items():
            file, key = self._stored[name]
            stored = file.get_slice(key)
            if stored.get_dtype() not in ("BF16", "F16", "F32"):
                raise ConfigError(
                    f"{key} is stored as {stored.get_dtype()}, and we read only BF16, F16 and F32. "
                    "Serve the unquantized model, with --quantization int8 if memory is short."
                )
            if tuple(stored.get_shape()) != shape:
                raise ConfigError(
                    f"{key} has the shape {stored.get_shape()}, but config.json calls for {list(shape)}. "
                    "Use the config.json that came with these weights, and check --json-model-override-args."
                )

    def _check_unused(self) -> None:
        """A bias, norm or scale that we skipped would give fluent nonsense."""
        unused = sorted(
            name for name in self._stored if name not in self.layout and name != HEAD and "rotary_emb" not in name
        )
        layers = {_layer_of(name) for name in self.layout} - {None}
        if within := [name for name in unused if _layer_of(name) in layers]:
            raise ConfigError(
                f"The layers in {self._folder} hold {len(within)} tensors that config.json has no place for, such as "
                f"{within[0]}. Use the config.json that came with these weights, or choose another model."
            )
        if unused:
            self.warnings.append(f"{len(unused)} tensors of the checkpoint are not used, such as {unused[0]}.")


def _layer_of(name: str) -> str | None:
    match = re.match(r"model\.layers\.(\d+)\.", name)
    return match[1] if match else None


def _weight_files(folder: Path) -> list[Path]:
    """Some folders also hold a second copy of the weights under other names, so the usual names come first."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if index.exists():
        shards = read_json_object(index).get("weight_map")
        if not isinstance(shards, dict):
            raise ConfigError(f"{index} has no weight_map. {_AGAIN}")
        return sorted({folder / str(name) for name in shards.values()})
    if files := sorted(folder.glob("[!.]*.safetensors")):
        return files
    raise ConfigError(
        f"{folder} has no .safetensors files, and we read no other format. "
        "Convert the model with transformers' save_pretrained, or use --load-format dummy for random weights."
    )


def _open(path: Path) -> safe_open:
    try:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ConfigError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
        # A mapped file would count as resident beside the packed weights, for as long as any tensor of it lives.
        return safe_open(path, "pt", backend="pread")
    except FileNotFoundError as error:
        raise ConfigError(f"The weights file {path} is missing. {_AGAIN}") from error
    except OSError as error:
        raise ConfigError(f"Cannot read the weights file {path}: {error.strerror or error}. Check it.") from error
    except SafetensorError as error:
        raise ConfigError(f"The weights file {path} is cut short or damaged ({error}). {_AGAIN}") from error
