"""Flags, `--config` files and keyword arguments, turned into a checked `Config`."""

import argparse
import dataclasses
import difflib
import json
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

import msgspec
import yaml

from ledgerserve.protocol.config import Config
from ledgerserve.protocol.errors import ConfigError

_FIELDS = {field.name: field for field in dataclasses.fields(Config)}
_ALIASES = {alias[2:].replace("-", "_"): name for name, f in _FIELDS.items() for alias in f.metadata["aliases"]}
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)
_FOR_ONE_MODEL = (
    *("served_model_name", "tokenizer_path", "revision", "json_model_override_args", "speculative_draft_model_path"),
    *("max_total_tokens", "max_mamba_cache_size", "pp_layer_partition"),
    *("nnodes", "kv_events_config", "disaggregation_mode"),
)


class Parser(argparse.ArgumentParser):
    """Its errors are a few lines, without the usage text that would bury them."""

    def __init__(self, prog: str, description: str, usage: str | None = None) -> None:
        super().__init__(prog, usage, description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")

    def parse(self, argv: list[str]) -> dict[str, Any]:
        given, unknown = self.parse_known_args(argv)
        if unknown:
            word = next((word for word in unknown if word.startswith("-")), unknown[0]).partition("=")[0]
            flags = [flag for action in self._actions for flag in action.option_strings]
            self.error(f"There is no {'flag' if word.startswith('-') else 'place for'} {word}{_suggest(word, flags)}")
        return vars(given)


def add_settings(parser: Parser, names: Collection[str] = tuple(_FIELDS)) -> None:
    """Adds a flag for each of these fields of `Config`. One that is not given stays out of the parsed result."""
    groups: dict[str, Any] = {}
    for field in (field for field in _FIELDS.values() if field.name in names):
        about = field.metadata
        if about["group"] not in groups:
            groups[about["group"]] = parser.add_argument_group(about["group"])
        options: dict[str, Any] = {
            "dest": field.name,
            "default": argparse.SUPPRESS,
            "help": about["help"].replace("%", "%%"),
        }
        if field.type is bool:
            options["action"] = "store_true"
        else:
            options["metavar"] = about["unit"] or "{" + ",".join(_choices(field.type)) + "}"
            options["help"] += f" (default: {field.default})" if field.default else ""
        groups[about["group"]].add_argument(_flag(field.name), *about["aliases"], **options)


def add_model(parser: Parser, *, several: bool = False) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a Hugging Face model name or a folder")
    if several:
        parser.add_argument("others", nargs="*", metavar="MODEL", help="more models, which share --memory-budget")
    parser.add_argument("--config", metavar="FILE", help="YAML, keyed by flag names; the command line wins")


def config_from_flags(given: Mapping[str, Any]) -> Config:
    """From what a parser with `add_model` and `add_settings` parsed."""
    settings = {name: value for name, value in given.items() if name in _FIELDS}
    if given["model"] is not None and settings.setdefault("model_path", given["model"]) != given["model"]:
        raise ConfigError(f"Two models were named: {given['model']} and {settings['model_path']}. Drop --model-path.")
    config = make_config((read_config_file(Path(given["config"])) if given["config"] else {}) | settings)
    if not config.model_path:
        raise ConfigError("Name a model, such as: ledgerserve serve HuggingFaceTB/SmolLM2-135M-Instruct")
    return config


def configs_from_flags(given: Mapping[str, Any]) -> list[Config]:
    """One for each model. They differ in nothing else."""
    first, usual = config_from_flags(given), Config()
    models = [first.model_path, *given["others"]]
    if len(models) == 1:
        if first.tenant_dwell != usual.tenant_dwell:
            raise ConfigError("--tenant-dwell is for several models, and only one is named. Drop it.")
        return [first]
    if first.memory_budget is None:
        raise ConfigError(f"{len(models)} models were named, and need a budget to share. Give --memory-budget.")
    for model in (model for model in models if models.count(model) > 1):
        raise ConfigError(f"{model} is named twice. For replicas of one model, use --dp-size.")
    settings, defaults = vars(first), vars(usual)
    for name in (name for name in _FOR_ONE_MODEL if settings[name] != defaults[name]):
        raise ConfigError(f"{_flag(name)} is for one model, and cannot go with {len(models)}. Drop it, or serve one.")
    return [dataclasses.replace(first, model_path=model) for model in models]


def make_config(settings: Mapping[str, Any]) -> Config:
    """Values may be typed, or text as on the command line. None stands for the default."""
    for name in settings.keys() - _FIELDS.keys():
        raise ConfigError(f"There is no setting {name}{_suggest(name, _FIELDS)}. See `ledgerserve serve --help`.")
    return Config(**{name: _convert(name, value) for name, value in settings.items() if value is not None})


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
            if name not in _FIELDS:
                hint = _suggest(str(key.value), [_flag(field)[2:] for field in _FIELDS])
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
    field = _FIELDS[name]
    unit, choices, parsed = field.metadata["unit"], _choices(field.type), value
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
        raise ConfigError(f"{_flag(name)} cannot be {value!r}. {remedy}") from error
    if field.default is True and not converted:
        raise ConfigError(f"{_flag(name)} is always on, and cannot be switched off. Leave it out.")
    return converted


def _choices(kind: Any) -> list[str]:
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [choice for part in get_args(kind) for choice in _choices(part)]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _suggest(word: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1, cutoff=0.8)
    return f" (did you mean {close[0]}?)" if close else ""
