"""Settings as text or as keyword arguments, turned into a checked `Config`."""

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

from ledgerserve.config.hub_url import with_hub_names
from ledgerserve.config.lora import lora_entries
from ledgerserve.config.rules import check_config
from ledgerserve.config.secrets import SECRETS, read_secret
from ledgerserve.config.settings import Config, flag_of
from ledgerserve.config.sglang import FOREIGN, translate
from ledgerserve.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

FIELDS = {field.name: field for field in dataclasses.fields(Config)}
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)


def make_config(
    settings: Mapping[str, Any], from_environment: Collection[str] = (), notify: Callable[[str], None] = logger.warning
) -> Config:
    """Values may be typed, or text as on the command line. None stands for the default.

    `from_environment` names the secrets that may come from there. `notify` is told of each flag without effect.
    """
    values, notices = convert_settings(settings)
    config = Config(**values)
    if not config.has_peers:
        from_environment = set(from_environment) - {"cluster_secret"}
    secrets: dict[str, Any] = {name: read_secret(name, settings, from_environment) for name in SECRETS}
    config = check_config(with_hub_names(dataclasses.replace(config, **secrets)), notices.append)
    for notice in notices:
        notify(notice)
    return config


def convert_settings(settings: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The values of our own but the secrets, and notices. One error names all that are refused, a line for each."""
    ours, notices, refusals = translate(settings)
    values = {}
    for name, value in ours.items():
        if name not in FIELDS:
            hint = suggest(name, [*FIELDS, *FOREIGN])
            refusals.append(f"There is no setting {name}{hint}. See `ledgerserve serve --help`.")
        elif value is not None and name not in SECRETS:
            try:
                values[name] = _convert(name, value)
            except ConfigError as error:
                refusals.append(str(error))
    if refusals:
        raise ConfigError("\n".join(refusals))
    return values, notices


def overridden(settings: Mapping[str, Any], by: Mapping[str, Any]) -> dict[str, Any]:
    """A secret and its file are one setting."""
    replaced = {name.removesuffix("_file") for name in by}
    return {name: value for name, value in settings.items() if name.removesuffix("_file") not in replaced} | dict(by)


def _convert(name: str, value: Any) -> Any:
    field = FIELDS[name]
    unit, choices, parsed = field.metadata["unit"], choices_of(field.type), value
    try:
        if unit == "ADAPTER":
            parsed = lora_entries(value)
        elif unit == "N,N" and isinstance(value, int | list | tuple):
            parsed = ",".join(map(str, [value] if isinstance(value, int) else value))
        elif isinstance(value, Path):
            parsed = str(value)
        elif isinstance(value, str) and any(get_origin(kind) is list for kind in get_args(field.type)):
            parsed = value.split()
        elif isinstance(value, str) and choices:  # SGLang takes --log-level INFO, and `eagle` for EAGLE.
            parsed = next((choice for choice in choices if str(choice).lower() == value.lower()), value)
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
