"""Settings as text, as keyword arguments or in a `--config` file, turned into a checked `Config`."""

import dataclasses
import difflib
import json
import logging
import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec
import yaml

from ledgerserve.config.rules import check_config
from ledgerserve.config.secrets import SECRETS, read_secret
from ledgerserve.config.settings import Config, flag_of
from ledgerserve.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

FIELDS = {field.name: field for field in dataclasses.fields(Config)}
_ALIASES = {alias[2:].replace("-", "_"): name for name, f in FIELDS.items() for alias in f.metadata["aliases"]}
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)
# Their default is no protection, so a value that went missing must not stand for it.
_PROTECTIVE = {*SECRETS, *(f"{name}_file" for name in SECRETS), "disaggregation_allowed_hosts"}


def make_config(settings: Mapping[str, Any], from_environment: Collection[str] = ()) -> Config:
    """Values may be typed, or text as on the command line. None stands for the default.

    `from_environment` names the secrets that may come from there.
    """
    for name in settings.keys() - FIELDS.keys():
        raise ConfigError(f"There is no setting {name}{suggest(name, FIELDS)}. See `ledgerserve serve --help`.")
    given = {name: value for name, value in settings.items() if value is not None and name not in SECRETS}
    config = Config(**{name: _convert(name, value) for name, value in given.items()})
    if not config.has_peers:
        from_environment = set(from_environment) - {"cluster_secret"}
    secrets: dict[str, Any] = {name: read_secret(name, settings, from_environment) for name in SECRETS}
    return check_config(dataclasses.replace(config, **secrets))


def overridden(settings: Mapping[str, Any], by: Mapping[str, Any]) -> dict[str, Any]:
    """A secret and its file are one setting."""
    replaced = {name.removesuffix("_file") for name in by}
    return {name: value for name, value in settings.items() if name.removesuffix("_file") not in replaced} | dict(by)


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
            if typed is None and name in _PROTECTIVE:
                typed = ""
            elif typed is None and not value.value:
                logger.warning("%s: %s has no value, so its default holds.", where, key.value)
            settings[name] = value.value if type(typed) in (int, float) else typed
    except OSError as error:
        raise ConfigError(f"--config {path} cannot be read: {error.strerror}.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"--config {path} is not valid YAML: {_yaml_problem(error)}.") from None
    return settings


def _yaml_problem(error: Exception) -> str:
    """Without the text of the line, which may hold a key."""
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
        problem = re.sub(r"(alias|tag|handle) '.*", r"\1", error.problem or "")
        return f"{problem}, in line {mark.line + 1}, column {mark.column + 1}"
    return "a date or a number in it is malformed" if isinstance(error, ValueError) else " ".join(str(error).split())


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
