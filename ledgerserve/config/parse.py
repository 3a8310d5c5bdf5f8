"""Settings as text or as keyword arguments, turned into a checked `Config`."""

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

from ledgerserve.config.rules import check_config
from ledgerserve.config.secrets import SECRETS, read_secret
from ledgerserve.config.settings import Config, flag_of
from ledgerserve.protocol.errors import ConfigError

FIELDS = {field.name: field for field in dataclasses.fields(Config)}
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)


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


def _convert(name: str, value: Any) -> Any:
    field = FIELDS[name]
    unit, choices, parsed = field.metadata["unit"], choices_of(field.type), value
    try:
        if isinstance(value, Path):
            parsed = str(value)
        elif isinstance(value, str) and unit == "JSON":
            parsed = json.loads(value)
        elif isinstance(value, str) and field.type == list[str] | None:
            parsed = value.split()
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
