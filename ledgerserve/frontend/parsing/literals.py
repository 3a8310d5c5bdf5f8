"""Turns a value into JSON as it arrives, whether it is written as JSON, as Python, or with a marker for a quote.

Sound JSON passes unchanged. Trailing commas, raw line breaks in strings and missing closing brackets are mended.
"""

import re
from typing import Any

import msgspec

from ledgerserve.frontend.parsing.pattern import QUOTES
from ledgerserve.frontend.parsing.scanner import SPACE, Emit, Reading, Scanner, dump, load

_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_SCALAR = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"""[^:,{}\[\]<"'\n]*""")
_STRING_BODY = re.compile(r"""[^"'\\\x00-\x1f]*""")
_HEX = re.compile("[0-9a-fA-F]*")
_CLOSERS = {"{": "}", "[": "]"}


def read_literal(scanner: Scanner, emit: Emit, quote: str = "") -> Reading[bool]:
    """Passes on one value. False if it never closes. `quote` is a marker that stands around raw strings."""
    closers: list[str] = []
    last, held = "", ""  # A comma is held until it is known not to trail.
    while True:
        held += yield from scanner.run(SPACE)
        if not (yield from scanner.more()):
            return not scanner.is_cut and _close(closers, last, emit)
        sign = scanner.text[scanner.at]
        if closers and sign == "," and last != ",":
            scanner.at += 1
            last, held = sign, held + sign
            continue
        if closers and sign == closers[-1]:
            scanner.at += 1
            emit(held.replace(",", "") + closers.pop())
        elif sign in _CLOSERS or (closers and sign == ":"):
            scanner.at += 1
            emit(held + sign)
            closers += _CLOSERS.get(sign, "")
        elif opened := (yield from scanner.take_any([quote, *QUOTES] if quote else QUOTES)):
            emit(held)
            if not (yield from read_string(scanner, emit, opened)):
                return False
        elif closers[-1:] == ["}"] and last in ("{", ",") and (key := (yield from scanner.run(_BARE_KEY))):
            emit(held + dump(key.strip()))
        elif word := (yield from scanner.run(_SCALAR)):
            emit(held + _WORDS.get(word.lower(), word))
        else:
            return sign == "<" and _close(closers, last, emit)  # The model went on to its closing marker.
        if not closers:
            return True
        last, held = sign, ""


def read_string(scanner: Scanner, emit: Emit, quote: str) -> Reading[bool]:
    """Passes on the string that `quote` has opened. False if it never closes."""
    emit('"')
    if quote not in QUOTES:
        closed = yield from scanner.until([quote], lambda text: emit(dump(text)[1:-1]))
        emit('"' if closed else "")
        return closed is not None
    while True:
        yield from scanner.stream(_STRING_BODY, emit)
        if not (sign := (yield from _next(scanner))):
            return False
        if sign == quote:
            emit('"')
            return True
        if sign != "\\":
            emit(dump(sign)[1:-1])
        elif (escaped := (yield from _next(scanner))) in ("'", ""):
            emit(escaped)
        elif escaped == "u":
            digits = yield from scanner.run(_HEX)
            emit(("\\u" if len(digits) >= 4 else "\\\\u") + digits)  # As in C:\users.
        elif escaped in '"\\/bfnrt':
            emit(sign + escaped)
        else:
            emit("\\u00" if escaped == "x" and quote == "'" else dump(sign + escaped)[1:-1])


def read_value(scanner: Scanner, quote: str = "") -> Reading[Any]:
    """One whole value, or `msgspec.UNSET`."""
    pieces: list[str] = []
    closed = yield from read_literal(scanner, pieces.append, quote)
    return load("".join(pieces)) if closed else msgspec.UNSET


def load_literal(text: str) -> Any:
    """The value that is all of `text`, or `msgspec.UNSET`."""
    scanner, pieces = Scanner(), list[str]()
    scanner.text, scanner.ended, scanner.is_cut = text.strip(), True, True
    next(read_literal(scanner, pieces.append), None)
    return load("".join(pieces)) if scanner.at == len(scanner.text) else msgspec.UNSET


def _next(scanner: Scanner) -> Reading[str]:
    if not (yield from scanner.more()):
        return ""
    scanner.at += 1
    return scanner.text[scanner.at - 1]


def _close(closers: list[str], last: str, emit: Emit) -> bool:
    """Supplies the missing brackets, if a whole value came last."""
    if not closers or last in ("{", "[", ",", ":"):
        return False
    emit("".join(reversed(closers)))
    return True
