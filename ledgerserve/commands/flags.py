"""The settings as flags of a command."""

import argparse
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

from ledgerserve.config.file import ConfigFile, read_config_file
from ledgerserve.config.models import make_configs
from ledgerserve.config.parse import FIELDS, choices_of, suggest
from ledgerserve.config.settings import Config, flag_of
from ledgerserve.protocol.errors import ConfigError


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
            self.error(f"There is no {'flag' if word.startswith('-') else 'place for'} {word}{suggest(word, flags)}")
        return vars(given)


def add_settings(parser: Parser, names: Collection[str] = tuple(FIELDS)) -> None:
    """Adds a flag for each of these fields of `Config`. One that is not given stays out of the parsed result."""
    groups: dict[str, Any] = {}
    for field in (field for field in FIELDS.values() if field.name in names):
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
            options["metavar"] = about["unit"] or "{" + ",".join(choices_of(field.type)) + "}"
            options["help"] += f" (default: {field.default})" if field.default else ""
        if field.type == list[str] | None:
            options["nargs"] = "+"
        groups[about["group"]].add_argument(flag_of(field.name), *about["aliases"], **options)


def add_model(parser: Parser, *, several: bool = False) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a hub name, a folder or a GGUF file")
    if several:
        parser.add_argument("others", nargs="*", metavar="MODEL", help="more models, which share --memory-budget")
    parser.add_argument("--config", metavar="FILE", help="YAML, keyed by flag names; the command line wins")


def configs_from_flags(given: Mapping[str, Any]) -> list[Config]:
    """One for each model, from what a parser with `add_model` and `add_settings` parsed."""
    settings = {name: value for name, value in given.items() if name in FIELDS}
    if given["model"] is not None and settings.setdefault("model_path", given["model"]) != given["model"]:
        raise ConfigError(f"Two models were named: {given['model']} and {settings['model_path']}. Drop --model-path.")
    if given["config"] == "":  # As an unset variable leaves it. The file may have held the keys.
        raise ConfigError("--config cannot be empty. Name a file, or leave it out.")
    file = read_config_file(Path(given["config"])) if given["config"] else ConfigFile({}, [])
    configs = make_configs(settings, given.get("others", ()), file)
    if "others" in given and len(configs) == 1 and configs[0].tenant_dwell != Config.tenant_dwell:
        raise ConfigError("--tenant-dwell is for several models, and only one is named. Drop it.")
    return configs


def config_from_flags(given: Mapping[str, Any]) -> Config:
    """For a command that runs one model."""
    first, *others = configs_from_flags(given)
    if others:
        raise ConfigError("--config lists several models. Start them with `ledgerserve serve`, and give its --url.")
    return first
