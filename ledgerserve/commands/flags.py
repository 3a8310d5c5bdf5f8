"""The settings as flags of a command."""

import argparse
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn, get_args, get_origin

from ledgerserve.config.file import ConfigFile, read_config_file
from ledgerserve.config.models import make_configs
from ledgerserve.config.parse import FIELDS, choices_of, convert_settings, suggest
from ledgerserve.config.settings import Config, flag_of
from ledgerserve.config.sglang import FOREIGN, completions
from ledgerserve.protocol.errors import ConfigError

_FLAG = re.compile(r"--?[^\d.]")
_FOREIGN = {flag_of(name): flag for name, flag in FOREIGN.items()}
_MOST_NAMED = 8


class Parser(argparse.ArgumentParser):
    """Its errors are a few lines, without the usage text that would bury them."""

    intermixed = False  # Whether flags may stand between its positional arguments.

    def __init__(self, prog: str, description: str, usage: str | None = None) -> None:
        super().__init__(prog, usage, description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")

    def parse(self, argv: list[str]) -> dict[str, Any]:
        given, unknown = (self.parse_known_intermixed_args if self.intermixed else self.parse_known_args)(argv)
        if flags := [word.partition("=")[0] for word in unknown if _FLAG.match(word)]:
            self._refuse(flags, vars(given))
        if unknown:
            self.error(f"There is no place for {unknown[0]}")
        return vars(given)

    def _refuse(self, flags: list[str], given: Mapping[str, Any]) -> NoReturn:
        self.error(".\n".join(f"There is no flag {one}{suggest(one, self._option_string_actions)}" for one in flags))


class SglangParser(Parser):
    """Also takes SGLang's flags that are not ours, and the beginning of any of its flags. `make_config` judges them."""

    def parse(self, argv: list[str]) -> dict[str, Any]:
        end = argv.index("--") if "--" in argv else len(argv)
        return super().parse([*map(self._spell_out, argv[:end]), *argv[end:]])

    def _spell_out(self, word: str) -> str:
        """A foreign flag is added once it is met, so that the hundreds of others cost nothing."""
        flag, equals, value = word.partition("=")
        if not flag.startswith("--") or flag in self._option_string_actions:
            return word
        if flag not in _FOREIGN and len(found := completions(flag)) == 1:
            [flag] = found
        if (foreign := _FOREIGN.get(flag)) and flag not in self._option_string_actions:
            options: dict[str, Any] = {"nargs": foreign.nargs} if foreign.nargs != 0 else {"action": "store_const"}
            options |= {"const": True} if foreign.nargs in (0, "?") else {}
            self.add_argument(flag, dest=foreign.names[0], default=argparse.SUPPRESS, help=argparse.SUPPRESS, **options)
        return flag + equals + value

    def _refuse(self, flags: list[str], given: Mapping[str, Any]) -> NoReturn:
        """With all else that would be refused, so that one round of edits mends the command."""
        try:
            convert_settings(_settings_among(given))
        except ConfigError as error:
            self.error(".\n".join([str(error).removesuffix("."), *map(self._unknown, flags)]))
        self.error(".\n".join(map(self._unknown, flags)))

    def _unknown(self, flag: str) -> str:
        begun = completions(flag) or [ours for ours in self._option_string_actions if ours.startswith(flag)]
        if len(begun) > 1:
            return f"{flag} could be {', '.join(begun[:_MOST_NAMED])}{' and more' * (len(begun) > _MOST_NAMED)}"
        return (
            f"There is no flag {flag}{suggest(begun[0] if begun else flag, [*self._option_string_actions, *_FOREIGN])}"
        )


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
        if any(get_origin(kind) is list for kind in get_args(field.type)):
            options["nargs"] = "+"
        groups[about["group"]].add_argument(flag_of(field.name), *about["aliases"], **options)


def add_model(parser: Parser, *, several: bool = False) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a hub name, a folder or a GGUF file")
    if several:
        parser.add_argument("others", nargs="*", metavar="MODEL", help="more models, which share --memory-budget")
    parser.add_argument("--config", metavar="FILE", help="YAML, keyed by flag names; the command line wins")


def configs_from_flags(given: Mapping[str, Any]) -> list[Config]:
    """One for each model, from what a parser with `add_model` and `add_settings` parsed."""
    settings = _settings_among(given)
    if given["model"] is not None and settings.setdefault("model_path", given["model"]) != given["model"]:
        raise ConfigError(f"Two models were named: {given['model']} and {settings['model_path']}. Drop --model-path.")
    if given["config"] == "":  # As an unset variable leaves it. The file may have held the keys.
        raise ConfigError("--config cannot be empty. Name a file, or leave it out.")
    file = read_config_file(Path(given["config"])) if given["config"] else ConfigFile({}, [])
    configs = make_configs(settings, given.get("others", ()), file)
    if "others" in given and len(configs) == 1 and configs[0].tenant_dwell != Config.tenant_dwell:
        raise ConfigError("--tenant-dwell is for several models, and only one is named. Drop it.")
    return configs


def _settings_among(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name in FIELDS or name in FOREIGN}


def config_from_flags(given: Mapping[str, Any]) -> Config:
    """For a command that runs one model."""
    first, *others = configs_from_flags(given)
    if others:
        raise ConfigError("--config lists several models. Start them with `ledgerserve serve`, and give its --url.")
    return first
