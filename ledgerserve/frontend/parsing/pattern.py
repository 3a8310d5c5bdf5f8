"""A pattern is text as a template writes it, with slots for what varies: `<function=$name>`.

It is written and enforced to the letter, and read with any whitespace between its atoms.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

from ledgerserve.frontend.parsing.scanner import SPACE, Reading, Scanner

# `$type` is the template's word for a value's type. `$any` is the text up to the next atom, and is only ever read.
SLOT = re.compile(r"(\$(?:name|id|index|key|type|any))")
MARKER = re.compile(r"""<[^<>\s$]+>|</[^<>\n$]+>|\[/?[A-Z][A-Z_ ]*\]|◁[^▷]*▷|</?[^\s<>=$"'/]+""")
QUOTES = ('"', "'")

_ATOM = re.compile(rf"(?s){SLOT.pattern}|{MARKER.pattern}|\w+|.")
_MAX_ANY = 100  # Characters. Unbounded, each mention of a call would be followed to the end of the reply.
_WORD = re.compile(r"[\w.:/-]*")

Slots = dict[str, str]


@lru_cache(1024)
def atoms(pattern: str) -> tuple[str, ...]:
    """Slots, markers, words and single characters."""
    return tuple(atom[0] for atom in _ATOM.finditer(pattern))


@lru_cache(1024)
def visible(pattern: str) -> tuple[str, ...]:
    return tuple(atom for atom in atoms(pattern) if not atom.isspace())


def markers(pattern: str) -> list[str]:
    return [atom for atom in atoms(pattern) if MARKER.fullmatch(atom)]


def opening(pattern: str) -> str:
    """The text to look for: the first marker, or what stands before the first space, marker or slot."""
    first = ""
    for atom in atoms(pattern.lstrip()):
        if atom.isspace() or SLOT.fullmatch(atom):
            break
        if MARKER.fullmatch(atom):
            return first + atom
        first += atom
    return first


def squeeze(text: str) -> str:
    return "".join(text.split())


def fill(pattern: str, slots: Mapping[str, str]) -> str:
    return SLOT.sub(lambda slot: slots[slot[0]], pattern)


def common_prefix(one: str, other: str) -> str:
    return "".join(_common(atoms(one), atoms(other)))


def common_suffix(one: str, other: str) -> str:
    return "".join(_common(atoms(one)[::-1], atoms(other)[::-1])[::-1])


def match(
    scanner: Scanner, pattern: str, names: Collection[str] = (), known: Slots | None = None
) -> Reading[Slots | None]:
    """Reads all of `pattern` and gives its slots, or reads nothing. `$name` must be one of `names`."""
    start, slots, parts = scanner.at, dict(known or {}), visible(pattern)
    for atom, following in zip(parts, (*parts[1:], ""), strict=False):
        yield from scanner.run(SPACE)
        if atom in QUOTES:  # Models change them, or leave them out.
            yield from scanner.take_any(QUOTES)
            continue
        if atom in slots or not SLOT.fullmatch(atom):
            found = yield from scanner.take(slots.get(atom, atom))
            # The next tag shows where a key ends, so its own closing tag may be missing.
            found |= "$key" in slots and atom.startswith("</") and atom.endswith(">") and following.startswith("<")
        else:
            slots[atom] = yield from _read_slot(scanner, atom, following, names)
            found = bool(slots[atom]) or atom not in ("$name", "$key")
        if not found:
            scanner.at = start
            return None
    return slots


def sees(scanner: Scanner, patterns: Sequence[str], names: Collection[str] = ()) -> Reading[bool]:
    """Whether one of `patterns` comes next. Reads nothing."""
    start = scanner.at
    for pattern in patterns:
        if visible(pattern) and (yield from match(scanner, pattern, names)) is not None:
            scanner.at = start
            return True
    return False


def skim(scanner: Scanner, pattern: str, known: Slots | None = None) -> Reading[bool]:
    """Reads those atoms of `pattern` that are there. False if none is."""
    start = scanner.at
    for atom in visible(pattern):
        if atom in QUOTES:
            yield from scanner.take_after_space(atom)
        else:
            yield from match(scanner, atom, known=known)
    return scanner.at > start


def _read_slot(scanner: Scanner, slot: str, following: str, names: Collection[str]) -> Reading[str]:
    if slot == "$any":
        for _ in range(_MAX_ANY):
            if (yield from scanner.sees(following)) or not (yield from scanner.more()):
                break
            scanner.at += 1
        return ""
    if slot == "$key":
        ends = re.escape("'" if following in QUOTES else " " if following.isalnum() else following[:1])
        ends += "," if following == "=" else ""  # As in `f(a=one, two, b=3)`.
        key = yield from scanner.run(re.compile(rf'[^<>\n"(){{}}{ends}]*'))
        return "" if key.startswith("/") else key.strip()  # Where the key names the tag, that is a closing tag.
    start, word = scanner.at, (yield from scanner.run(_WORD))
    if slot == "$name":
        # What follows may look like more of the name, as in `functions.weather:0`.
        fitting = [name for name in names if word == name or (following and word.startswith(name + following))]
        word = max(fitting, key=len, default="")
    elif following:
        word = word.partition(following)[0]
    scanner.at = start + len(word)
    return word


def _common(one: Sequence[str], other: Sequence[str]) -> Sequence[str]:
    different = (at for at, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return one[: next(different, min(len(one), len(other)))]
