"""A model's files: the values in its JSON, and where its weights are."""

import json
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from ledgerserve.protocol.errors import ConfigError

T = TypeVar("T")
Size = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]

AGAIN = "Download or copy the model again."
OVERRIDE = "--json-model-override-args"


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        # Given bytes, json finds the encoding and drops a byte order mark.
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(
            f"Cannot read {path}: {error.strerror}. A model needs the files that transformers saves."
        ) from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}. Mend it, or download the model again.") from error
    if not isinstance(value, dict):
        raise ConfigError(f"{path} must hold a JSON object. Mend it, or download the model again.")
    return value


def convert(value: object, kind: type[T], where: str = "config.json") -> T:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"The model's {where} cannot be used: {error}. Mend it, or use {OVERRIDE}.") from error


def present(source: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: source[key] for key in keys if source.get(key) is not None}


def weight_files(folder: Path) -> list[Path]:
    """Some folders also hold a second copy of the weights under other names, so the usual names come first."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if index.exists():
        shards = read_json_object(index).get("weight_map")
        if not isinstance(shards, dict):
            raise ConfigError(f"{index} has no weight_map. {AGAIN}")
        return sorted({folder / str(name) for name in shards.values()})
    if files := sorted(folder.glob("[!.]*.safetensors")):
        return files
    raise ConfigError(
        f"{folder} has no .safetensors files, and we read no other format. "
        "Convert the model with transformers' save_pretrained, or use --load-format dummy for random weights."
    )
