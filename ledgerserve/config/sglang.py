"""What becomes of SGLang's flags that are not settings of ours. `sglang_flags.toml` has the data."""

import dataclasses
import re
import tomllib
from collections.abc import Iterator, Mapping
from importlib.resources import files
from typing import Any, NamedTuple

from ledgerserve.config.settings import Config, flag_of

_WORD = re.compile(r"([\w|-]+)(=|\.\.\.|\?|)(.*)")
_NARGS: dict[str, int | str | None] = {"": 0, "=": None, "...": "+", "?": "?"}


class Flag(NamedTuple):
    names: tuple[str, ...]  # With underscores, as settings are named. The first is the main one.
    nargs: int | str | None  # As argparse has it.
    values: tuple[str, ...]  # Those that fall in the other class.

    @classmethod
    def of(cls, word: str) -> "Flag":
        match = _WORD.fullmatch(word)
        assert match, word
        names, arity, values = match.groups()
        return cls(tuple(names.replace("-", "_").split("|")), _NARGS[arity], tuple(filter(None, values.split(","))))

    def lists(self, value: object) -> bool:
        return _plain(value) in map(_plain, self.values)


class Row(NamedTuple):
    """Flags that have one counterpart here."""

    refused: bool
    flags: list[Flag]
    unlisted: list[Flag]
    values: list[Flag]
    instead: str


class Translation(NamedTuple):
    settings: dict[str, Any]
    notices: list[str]
    refusals: list[str]  # Lines of one message.


def _flags(text: str) -> list[Flag]:
    return list(map(Flag.of, text.split()))


def _rows(kind: str) -> Iterator[Row]:
    for row in _DATA[kind]:
        flags, unlisted, values = (_flags(row.get(key, "")) for key in ("flags", "unlisted", "values"))
        yield Row(kind == "refused", flags, unlisted, values, row["instead"])


_DATA = tomllib.loads(files("ledgerserve.config").joinpath("sglang_flags.toml").read_text(encoding="utf-8"))
HONOURED = _flags(_DATA["honoured"])
SAME = [(Flag.of(word), settings) for word, settings in _DATA["same"].items()]
ROWS = [*_rows("accepted"), *_rows("refused")]

_ROW_OF = {name: (flag, row) for row in ROWS for flag in (*row.flags, *row.unlisted) for name in flag.names}
_OURS = {field.name for field in dataclasses.fields(Config)}
_SWITCHES = [flag for flag, _ in SAME if not flag.values]
# By each of their names. A setting of ours is honoured, whatever a row says.
FOREIGN = {
    name: flag
    for flag in (*_SWITCHES, *(flag for flag, _ in _ROW_OF.values()))
    for name in flag.names
    if flag.names[0] not in _OURS
}
LISTED = [*HONOURED, *_SWITCHES, *(flag for row in ROWS for flag in row.flags)]


def completions(start: str) -> list[str]:
    """SGLang's flags that begin so. It takes a beginning that only one has."""
    found = ([spelling for spelling in map(flag_of, flag.names) if spelling.startswith(start)] for flag in LISTED)
    return [spellings[0] for spellings in found if spellings]


def translate(given: Mapping[str, Any]) -> Translation:
    """Leaves our own settings, and whatever neither of us knows."""
    settings, implied, notices = dict[str, Any](), dict[str, Any](), list[str]()
    refused: dict[str, list[str]] = {}  # By what to do instead.
    for name, value in given.items():
        if name in FOREIGN and (value is None or value is False or value == []):
            continue
        if same := next((same for flag, same in SAME if _is(flag, name, value)), None):
            implied |= same
        elif name in FOREIGN:
            flag, row = _ROW_OF[name]
            # Other values are not shown, since some are secret.
            shown = f"{flag_of(name)} {value}" if flag.values else flag_of(name)
            if row.refused != flag.lists(value):
                refused.setdefault(row.instead, []).append(shown)
            else:
                notices.append(notice(shown, row.instead))
        elif instead := next((row.instead for row in ROWS for flag in row.values if _is(flag, name, value)), None):
            notices.append(notice(f"{flag_of(name)} {value}", instead))
        else:
            settings[name] = value
    refusals = [f"{', '.join(flags)}: not supported. {instead}" for instead, flags in refused.items()]
    for name, value in implied.items():
        own = settings.get(name) or []
        settings[name] = [*(own.split() if isinstance(own, str) else own), *value] if isinstance(value, list) else value
    return Translation(settings, notices, refusals)


def notice(flag: str, instead: str) -> str:
    return f"{flag} is accepted and has no effect here. {instead}"


def _is(flag: Flag, name: str, value: object) -> bool:
    return name in flag.names and (not flag.values or flag.lists(value))


def _plain(value: object) -> float | str:
    """So that 1 is 1.0."""
    try:
        return float(str(value))
    except ValueError:
        return str(value).lower()
