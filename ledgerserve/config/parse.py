"""Settings as text, as keyword arguments or in a `--config` file, turned into a checked `Config`."""

import dataclasses
import difflib
import json
import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec
import yaml

from ledgerserve.config.rules import check_config
from ledgerserve.config.settings import Config, flag_of
from ledgerserve.protocol.errors import ConfigError

FIELDS = {field.name: field for field in dataclasses.fields(Config)}
_ALIASES = {alias[2:].replace("-", "_"): name for name, f in FIELDS.items() for alias in f.metadata["aliases"]}
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)


def make_config(settings: Mapping[str, Any]) -> Config:
    """Values may be typed, or text as on the command line. None stands for the default."""
    for name in settings.keys() - FIELDS.keys():
        raise ConfigError(f"There is no setting {name}{suggest(name, FIELDS)}. See `ledgerserve serve --help`.")
    given = {name: _convert(name, value) for name, value in settings.items() if value is not None}
    return check_config(Config(**given))


def read_config_file(path: Path) -> dict[str, Any]:
    try:
        # Given bytes, the parser finds the encoding. Scalars stay text, so that a key such as 007 is not a number.
        document = yaml.compose(path.expanduser().read_bytes(), yaml.SafeLoader)
        if document is None:
            return {}
        if not isinstance(document, yaml.MappingNode):
            raise ConfigError(f"--config {path} must hold lines of `flag-name: value`, such as `port: 30000`.")
        settings: dict[str, Any] = {}
        for key, value in document.value:
            name = str(key.value).lstrip("-").replace("-", "_")
            name, where = _ALIASES.get(name, name), f"--config {path}, line {key.start_mark.line + 1}"
            if name not in FIELDS:
                hint = suggest(str(key.value), [flag_of(field)[2:] for field in FIELDS])
                raise ConfigError(f"{where}: there is no setting {key.value}{hint}. See `ledgerserve serve --help`.")
            if name in settings:
                raise ConfigError(f"{where}: {key.value} is set twice. Keep one.")
            typed = yaml.constructor.SafeConstructor().construct_document(value)
            settings[name] = value.value if type(typed) in (int, float) else typed
    except OSError as error:
        raise ConfigError(f"--config {path} cannot be read: {error.strerror}.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"--config {path} is not valid YAML: {' '.join(str(error).split())}") from error
    return settings


def _convert(name: str, value: Any) -> Any:
    field = FIELDS[name]
    unit, choices, parsed = field.metadata["unit"], choices_of(field.type), value
    try:
        if isinstance(value, Path):
            parsed = str(value)
        elif isinstance(value, str) and unit == "JSON":
            parsed = json.loads(value)
        elif isinstance(value, str) and unit in ("TOKENS", "BYTES") and (size := _SIZE.fullmatch(value)):
            power = "kmgt".index(size[2].lower()) + 1 if size[2] else 0
            parsed = math.floor(float(size[1]) * (1024 if size[3] else 1000) ** power)
        converted = msgspec.convert(parsed, field.type, strict=False)
    except (ValueError, OverflowError, RecursionError) as error:
        example = {"TOKENS": " Write it like 4096 or 32k.", "BYTES": " Write it like 4GiB or 512MB."}.get(unit, "")
        remedy = f"Choose from {', '.join(choices)}." if choices else f"{str(error).replace(' | null', '')}.{example}"
        raise ConfigError(f"{flag_of(name)} cannot be {value!r}. {remedy}") from error
    if field.default is True and not converted:
        raise ConfigError(f"{flag_of(name)} is always on, and cannot be switched off. Leave it out.")
    return converted


def number_flag(kind: Callable[[str], float], low: float, high: float, expected: str) -> Callable[[str], float]:
    """An argparse `type` that takes only numbers from `low` to `high`."""

    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            raise ArgumentTypeError(f"{text!r} is not {expected}")
        return value

    return parse


def choices_of(kind: Any) -> list[str]:
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [choice for part in get_args(kind) for choice in choices_of(part)]


def suggest(word: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1, cutoff=0.8)
    return f" (did you mean {close[0]}?)" if close else ""
