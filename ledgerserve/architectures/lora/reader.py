"""Reads an adapter's folder for a model. Every tensor is used, or changes nothing, or is refused."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

import numpy as np

from ledgerserve.architectures.files import renamed, weight_files
from ledgerserve.architectures.lora.adapter import CheckedAdapter, Factors
from ledgerserve.architectures.lora.modules import EMBEDDING, FUSED, HEAD, Shape, adaptable_modules, check_adaptable
from ledgerserve.architectures.lora.options import CONFIG, MERGE, Options, read_options
from ledgerserve.architectures.lora.tensors import Floats, Stored, open_tensors
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.protocol.errors import ConfigError

WEIGHTS = "adapter_model.safetensors"

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:(?P<linear>[AB])\.weight|embedding_(?P<table>[AB]))")
_WHOLE = re.compile(r"(?P<module>.+?)(\.base_layer)?\.weight")
_OTHER_BASE = "Serve the model that it was trained on."
_COMPARED_AT_ONCE = 2**22
_LARGEST_CHANGE = 1e30


def read_adapter(folder: Path, spec: ModelSpec, model_folder: Path | None = None) -> CheckedAdapter:
    """Raises ConfigError for one that we would run wrongly. `model_folder` has the weights in use, if any files do."""
    check_adaptable(spec)
    reader = _Reader(folder, read_options(folder), spec)
    with open_tensors(_weights_file(folder)) as tensors:
        pairs: dict[str, dict[str, Stored]] = defaultdict(dict)
        warnings = []
        for tensor in tensors:
            if not tensor.holds_floats:
                raise ConfigError(f"{tensor.key} in {folder} is stored as {tensor.dtype}, and must hold floats.")
            if factor := _FACTOR.fullmatch(tensor.key.removeprefix(_PREFIX)):
                pairs[factor["module"]][factor["linear"] or factor["table"]] = tensor
            else:
                warnings += reader.check_whole(tensor, model_folder)
        modules = dict(found for module, pair in pairs.items() for found in reader.read_pair(module, pair))
    if not modules:
        raise ConfigError(f"{folder / WEIGHTS} has no LoRA tensors for {spec.architecture}. Save the adapter again.")
    return CheckedAdapter.of(modules, warnings)


def _weights_file(folder: Path) -> Path:
    if not (folder / WEIGHTS).is_file():
        pickled = (folder / "adapter_model.bin").exists()
        remedy = (
            "Its adapter_model.bin is a pickle: save it with safe_serialization=True." if pickled else "Save it again."
        )
        raise ConfigError(f"The adapter in {folder} has no {WEIGHTS}. {remedy}")
    return folder / WEIGHTS


class _Reader:
    def __init__(self, folder: Path, options: Options, spec: ModelSpec) -> None:
        self._folder, self._options, self._spec, self._shapes = folder, options, spec, adaptable_modules(spec)

    def read_pair(self, module: str, pair: dict[str, Stored]) -> Iterator[tuple[str, Factors]]:
        """Gives the modules of ours that one of the file's changes."""
        if len(pair) < 2:
            (lone,) = pair.values()
            raise ConfigError(f"{lone.key} in {self._folder} lacks its other factor. Save the adapter again.")
        name, rank = self._our_name(module), self._options.rank(module)
        if not (parts := self._parts(name)):
            self._check_idle(name, pair)
            return
        tied = name == HEAD and self._options.ensure_weight_tying
        if not tied and (option := self._options.excluding(module)):
            raise ConfigError(
                f"The adapter in {self._folder} has tensors for {module}, which `{option}` in its {CONFIG} leaves "
                "out. Use the files of one save."
            )
        ends = list(accumulate(shape.outputs for shape in parts.values()))
        a = self._read(pair["A"], (rank, next(iter(parts.values())).inputs), rank_axis=0)
        b = self._read(pair["B"], (ends[-1], rank), rank_axis=1)
        for part, rows in zip(parts, np.split(b, ends[:-1]), strict=True):
            factors = _normalized(a, rows, self._options.scale(module))
            if abs(factors.scale) > _LARGEST_CHANGE:
                raise ConfigError(
                    f"The adapter in {self._folder} would overflow {module}. Check its training and alpha."
                )
            yield part, factors

    def check_whole(self, tensor: Stored, model_folder: Path | None) -> list[str]:
        """PEFT saves the base's embedding and head with an adapter that changes either. Gives warnings."""
        whole, where = _WHOLE.fullmatch(tensor.key.removeprefix(_PREFIX)), f"{tensor.key} in {self._folder}"
        if not whole or (name := self._our_name(whole["module"])) not in (EMBEDDING, HEAD):
            raise ConfigError(f"{where} is not supported: it is neither of LoRA's two factors. {MERGE}")
        if tensor.shape != (table := (self._spec.vocab_size, self._spec.hidden_size)):
            raise ConfigError(
                f"{where} has the shape {list(tensor.shape)}, and the model's has {list(table)}. Added tokens are not "
                f"supported. {MERGE}"
            )
        same = self._is_the_models(tensor, name, model_folder) if model_folder else None
        if same is False:
            raise ConfigError(f"{where} differs from the model's own. {_OTHER_BASE} Or merge it, if that was trained.")
        return [] if same else [f"{where} cannot be compared with the model's own, and is taken to be a copy of it."]

    def _our_name(self, module: str) -> str:
        return renamed(f"{module}.weight", self._spec.tensor_names).removesuffix(".weight")

    def _parts(self, name: str) -> dict[str, Shape]:
        """A GGUF file's model has the parts of what its checkpoint held as one matrix."""
        prefix, _, last = name.rpartition(".")
        names = [name] if name in self._shapes else [f"{prefix}.{part}" for part in FUSED.get(last, ())]
        return {one: self._shapes[one] for one in names} if self._shapes.keys() >= set(names) else {}

    def _check_idle(self, name: str, pair: dict[str, Stored]) -> None:
        """`target_modules` often names a vision tower's layers too, which training on text leaves at zero."""
        where = f"{pair['A'].key} in {self._folder}"
        layer = re.match(r"model\.layers\.(\d{1,9})\.", name)
        if layer and int(layer[1]) >= (count := len(self._spec.layers)):
            raise ConfigError(f"{where} is for a layer that the model, with its {count}, lacks. {_OTHER_BASE}")
        if not name.startswith("unused.") and all(not one.shape or one.read().any() for one in pair.values()):
            raise ConfigError(
                f"{where} is for a module that takes no adapter in {self._spec.architecture}. Vision towers, routers, "
                f"routed experts, indexers and kv_b_proj take none. {MERGE}"
            )

    def _read(self, tensor: Stored, shape: tuple[int, int], rank_axis: int) -> Floats:
        where = f"{tensor.key} in {self._folder}"
        if len(tensor.shape) == 2 and (rank := tensor.shape[rank_axis]) != shape[rank_axis]:
            raise ConfigError(
                f"{where} has the rank {rank}, and `r` and `rank_pattern` in its {CONFIG} give {shape[rank_axis]}. "
                "Use the files of one save."
            )
        if tensor.shape != shape:
            raise ConfigError(
                f"{where} has the shape {list(tensor.shape)}, and the model calls for {list(shape)}. {_OTHER_BASE}"
            )
        if not np.isfinite(values := tensor.read()).all():
            raise ConfigError(f"{where} holds a number that is not finite. Check its training.")
        return values

    def _is_the_models(self, tensor: Stored, name: str, model_folder: Path) -> bool | None:
        """None unless the model's safetensors hold it as floats. A tied one may be there under either name."""
        try:
            paths = [path for path in weight_files(model_folder) if path.suffix == ".safetensors"]
            for wanted in (name, EMBEDDING, HEAD) if self._spec.tied_head else (name,):
                for path in paths:
                    with open_tensors(path) as tensors:
                        for own in tensors:
                            if renamed(own.key, self._spec.tensor_names) == f"{wanted}.weight":
                                return (
                                    _are_close(tensor, own) if own.holds_floats and own.shape == tensor.shape else None
                                )
        except ConfigError:  # Trainers delete the folders that they have updated us from, and dummy weights have none.
            pass
        return None


def _are_close(copy: Stored, own: Stored) -> bool:
    """Either may have been rounded to 16 bits."""
    rows = max(_COMPARED_AT_ONCE // own.shape[1], 1)
    blocks = ((copy.read(first, rows), own.read(first, rows)) for first in range(0, own.shape[0], rows))
    return all(np.allclose(*pair, rtol=2**-7, atol=2**-24) for pair in blocks)


def _normalized(a: Floats, b: Floats, scale: float) -> Factors:
    """By powers of two, which round nothing."""
    shifts = [math.frexp(np.abs(one).max())[1] for one in (a, b)]
    a_bytes, b_bytes = (np.ldexp(one, -shift).data.cast("B") for one, shift in zip((a, b), shifts, strict=True))
    return Factors(len(a), math.ldexp(scale, sum(shifts)), a_bytes, b_bytes)
