"""A model's files: the values in its JSON, and where its weights are. A GGUF file takes the place of a folder."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from ledgerserve.architectures.gguf.header import read_header
from ledgerserve.architectures.gguf.names import is_gguf, part_paths
from ledgerserve.architectures.gguf.vocabulary import Vocabulary
from ledgerserve.architectures.tiktoken_file import TiktokenFolder
from ledgerserve.protocol.errors import ConfigError

T = TypeVar("T")
Size = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]

AGAIN = "Download or copy the model again."
OVERRIDE = "--json-model-override-args"

SAFETENSORS, SAFETENSORS_INDEX = "model.safetensors", "model.safetensors.index.json"
SHARDS = "model*-of-*.safetensors"
PICKLES = "pytorch_model.bin", "pytorch_model.bin.index.json"
# Not the model, or not in transformers' layout.
_LAST_RESORT = "adapter_model", "consolidated", "optimizer", "value_head"
_TAGGED_FLOATS = "Infinity", "-Infinity", "NaN"


def read_json_object(path: Path, hook: Callable[[dict[str, Any]], object] | None = None) -> dict[str, Any]:
    try:
        # Given bytes, json finds the encoding and drops a byte order mark.
        value = json.loads(path.read_bytes(), object_hook=hook)
    except OSError as error:
        raise ConfigError(
            f"Cannot read {path}: {error.strerror}. A model needs the files that transformers saves."
        ) from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}. Mend it, or download the model again.") from error
    if not isinstance(value, dict):
        raise ConfigError(f"{path} must hold a JSON object. Mend it, or download the model again.")
    return value


def read_config(folder: Path) -> dict[str, Any]:
    """Transformers saves a float that JSON lacks as {"__float__": "Infinity"}."""

    def untagged(value: dict[str, Any]) -> object:
        return float(tag) if len(value) == 1 and (tag := value.get("__float__")) in _TAGGED_FLOATS else value

    return read_json_object(folder / "config.json", untagged)


def convert(value: object, kind: type[T], where: str = "config.json") -> T:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"The model's {where} cannot be used: {error}. Mend it, or use {OVERRIDE}.") from error


def present(source: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: source[key] for key in keys if source.get(key) is not None}


def renamed(name: str, tensor_names: dict[str, str]) -> str:
    for stored, asked in tensor_names.items():
        name = re.sub(stored, asked, name)
    return name


def architecture_names(raw: dict[str, Any]) -> list[str]:
    names = raw.get("architectures") or []
    return [names] if isinstance(names, str) else convert(names, list[str], "`architectures`")


def tokenizer_json(folder: Path) -> str:
    """A folder's tokenizer.json, or the one that a GGUF or tiktoken file stands for."""
    if is_gguf(folder):
        return msgspec.json.encode(Vocabulary.of(read_header(folder)).tokenizer_json()).decode()
    if TiktokenFolder.fits(folder):
        return msgspec.json.encode(TiktokenFolder.read(folder).tokenizer_json(folder)).decode()
    return (folder / "tokenizer.json").read_text(encoding="utf-8-sig")


def weight_files(folder: Path) -> list[Path]:
    """In transformers' order, since some folders hold several copies of the weights. Other names come last."""
    if is_gguf(folder):
        return part_paths(folder)
    named = named_weights(folder)
    if named and (folder / named).exists():
        return listed_files(folder, named)
    for name in (SAFETENSORS, SAFETENSORS_INDEX):
        # An index that is left from an earlier save names no file that is there.
        if any(map(Path.exists, files := listed_files(folder, name))):
            return files
    if files and (shards := sorted(folder.glob(SHARDS))):
        return shards
    others = sorted(folder.glob("[!.]*.safetensors"))
    if not all(path.name.startswith(_LAST_RESORT) for path in others):
        return others
    for name in PICKLES:
        if (folder / name).exists():
            return listed_files(folder, name)
    if found := files or others:
        return found
    if named:
        raise ConfigError(f"{folder} lacks {named}, which its config.json names as `transformers_weights`. {AGAIN}")
    raise ConfigError(
        f"{folder} has no .safetensors files and no {PICKLES[0]}. "
        "Save the model with transformers, name a GGUF file, or use --load-format dummy for random weights."
    )


def is_pickled(path: Path) -> bool:
    return path.suffix == ".bin"


def named_weights(folder: Path) -> str | None:
    """The file or index that config.json names."""
    path = folder / "config.json"
    name = read_json_object(path).get("transformers_weights") if path.exists() else None
    if name is not None and (not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts):
        raise ConfigError(f"`transformers_weights` in {path} must name a file inside the model's folder. Mend it.")
    return name


def listed_files(folder: Path, name: str) -> list[Path]:
    """The file itself, or the shards of an index. They may be missing."""
    if not name.endswith(".index.json"):
        return [folder / name]
    if not (index := folder / name).exists():
        return []
    shards = read_json_object(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ConfigError(f"{index} has no weight_map. {AGAIN}")
    return sorted({folder / str(shard) for shard in shards.values()})
