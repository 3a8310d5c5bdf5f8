"""The entries of --lora-paths, and the rules of LoRA's flags."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from ledgerserve.config.settings import LORA, Config, flag_of
from ledgerserve.protocol.errors import ConfigError


def lora_entries(given: Any) -> Any:
    """Spells out each PATH, NAME=PATH or JSON object. Python and YAML may also give a mapping of names to paths."""
    if isinstance(given, Mapping):
        return [{"lora_name": name, "lora_path": _text(path)} for name, path in given.items()]
    return list(map(_entry, given if isinstance(given, list | tuple) else [given]))


def _entry(given: Any) -> Any:
    if isinstance(given, Mapping):
        return {name: _text(value) for name, value in given.items()}
    if not isinstance(given := _text(given), str):
        return given
    if given.lstrip().startswith("{"):
        return json.loads(given)
    is_named = "=" in given and not os.path.isdir(given)  # Trainers make folders such as lr=1e-4.
    name, path = given.split("=", 1) if is_named else (given, given)
    return {"lora_name": name, "lora_path": path}


def _text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def check_lora_flags(config: Config) -> Config:
    """Gives it with what they imply."""
    if not (config.enable_lora or config.lora_paths):
        for field in fields(config):
            if field.metadata["group"] == LORA and vars(config)[field.name] not in (field.default, []):
                raise ConfigError(f"{flag_of(field.name)} does nothing without --enable-lora. Add that, or drop it.")
        return config
    for name, count in Counter(source.lora_name for source in config.lora_paths or ()).most_common(1):
        if count > 1:
            raise ConfigError(f"--lora-paths names {name} twice. Give each adapter its own name, as NAME=PATH.")
    if config.max_loaded_loras is not None and config.max_loaded_loras < config.max_loras_per_batch:
        raise ConfigError(
            f"--max-loaded-loras {config.max_loaded_loras} is below --max-loras-per-batch "
            f"{config.max_loras_per_batch}. Raise the first or lower the second."
        )
    if config.nnodes > 1 and config.lora_storage_dir is None:
        raise ConfigError(
            "--enable-lora cannot go with --nnodes unless every node can read node 0's copies of the adapters. "
            "Give a --lora-storage-dir that they share."
        )
    return replace(config, enable_lora=True)


def serves_an_adapter(config: Config) -> bool:
    """Whether the served name is an adapter's. That is then the default, and the base goes by --model-path."""
    return any(source.lora_name == config.model_name for source in config.lora_paths or ())
