"""Translates a Lark grammar into one regular expression.

A custom tool's input is written inside a call, perhaps with JSON's escapes. A schema's `pattern` holds there in every
tool-call format, and a grammar would not.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ledgerserve.protocol.errors import RequestError

MAX_LARK_CHARS = 2**16  # Of the grammar, and of each rule once it is written out.
MAX_LARK_RULES = 256
MAX_NESTING = 8  # A recursive rule is written out this many times, or as often as fits.

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_TOKEN = re.compile(
    rf"""^[ \t]*[?!]?(?P<head>\w+)(?:\.-?\d+)?[ \t]*:
      | (?P<skip>\s|//.*|\#.*|->[ \t]*\w+)
      | %import[ \t]+common[ \t]*(?:\.(?P<one>\w+)(?:[ \t]*->[ \t]*(?P<alias>\w+))?|\((?P<many>[\w, \t]+)\))
      | (?P<ignore>%ignore)
      | (?P<low>{_STRING})[ \t]*\.\.[ \t]*(?P<high>{_STRING})
      | (?P<string>{_STRING})(?P<any_case>i\b)?
      | /(?P<regex>(?:[^/\\\n]|\\.)++)/(?P<flags>[imsux]*)
      | ~[ \t]*(?P<least>\d+)(?:[ \t]*\.\.[ \t]*(?P<most>\d+))?
      | (?P<operator>[|()\[\]*+?]|\{{\d+(?:,\d*)?\}})
      | (?P<name>\w+)
      | %?\w*\S""",
    re.VERBOSE | re.MULTILINE,
)
_OPERATORS = {"(": "(?:", "[": "(?:", "]": ")?"}
_NOTHING, _IGNORED = r"[^\s\S]", "%ignore"
_DECIMAL, _EXPONENT = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)", "(?:[eE][+-]?[0-9]+)"
_FLOAT, _NUMBER = f"(?:[0-9]+{_EXPONENT}|{_DECIMAL}{_EXPONENT}?)", f"(?:[0-9]+|{_DECIMAL}){_EXPONENT}?"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": _NUMBER,
    "SIGNED_NUMBER": f"[+-]?{_NUMBER}",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[_a-zA-Z][_a-zA-Z0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}


@dataclass(frozen=True)
class _Use:
    name: str


_Rules = dict[str, list[str | _Use]]


def escape(text: str) -> str:
    """As `re.escape`, but with no escape that Rust's syntax lacks."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text).replace("\n", r"\n").replace("\r", r"\r")


def lark_to_regex(source: str, param: str) -> str:
    """All that it matches is in the grammar. The reverse holds too, but for recursion beyond `MAX_NESTING`."""
    try:
        if len(source) > MAX_LARK_CHARS:
            raise ValueError(f"it has more than {MAX_LARK_CHARS} characters")
        rules, written = _read_rules(source), dict[str, str]()
        order = list(_used_first("start", rules, set()))
        for depth in range(MAX_NESTING):
            for name in order:
                parts = [written.get(one.name, _NOTHING) if isinstance(one, _Use) else one for one in rules[name]]
                if sum(map(len, parts)) > MAX_LARK_CHARS:
                    if depth:
                        return written["start"]
                    raise ValueError(f"written out, `{name}` has more than {MAX_LARK_CHARS} characters")
                written[name] = f"(?:{''.join(parts)})"
    except ValueError as error:
        raise RequestError(f"`{param}` is not a Lark grammar that can be enforced: {error}.", param) from None
    return written["start"]


def _read_rules(source: str) -> _Rules:
    rules: _Rules = {}
    body, tokens = None, [token for token in _TOKEN.finditer(source) if not token["skip"]]
    ignores, is_terminal = any(token["ignore"] for token in tokens), False
    for token in tokens:
        if token["head"] and token["head"] not in rules:
            body, is_terminal = rules.setdefault(token["head"], []), token["head"].isupper()
        elif token["ignore"]:
            body, is_terminal = rules.setdefault(_IGNORED, [_NOTHING]), True
            body.append("|")
        elif imported := token["one"] or token["many"]:
            for name in re.findall(r"\w+", imported):
                if name not in _COMMON:
                    raise ValueError(f"`common.{name[:40]}` is not known. Define it in the grammar")
                rules[token["alias"] or name] = [_COMMON[name]]
        elif body is None or (piece := _translate(token)) is None:
            raise ValueError(f"`{token[0][:40]}` on line {source.count(chr(10), 0, token.start()) + 1} is out of place")
        elif (
            ignores and not is_terminal and not (token["operator"] or token["least"] or (token["name"] or "").islower())
        ):
            body += ["(?:", piece, _Use(_IGNORED), "*)"]
        else:
            body.append(piece)
    if len(rules) > MAX_LARK_RULES:
        raise ValueError(f"it has more than {MAX_LARK_RULES} rules")
    return rules


def _translate(token: re.Match[str]) -> str | _Use | None:
    if token["name"]:
        return _Use(token["name"])
    if token["string"]:
        return f"(?{token['any_case'] or ''}:{escape(_text(token['string']))})"
    if token["regex"]:
        return f"(?{token['flags']}:{token['regex']})"
    if token["low"]:
        return f"[{escape(_text(token['low']))}-{escape(_text(token['high']))}]"
    if token["least"]:
        return f"{{{token['least']},{token['most'] or token['least']}}}"
    return _OPERATORS.get(token["operator"], token["operator"])


def _text(literal: str) -> str:
    text: str = json.loads(literal, strict=False)
    text.encode()  # Raises on half of a surrogate pair.
    return text


def _used_first(name: str, rules: _Rules, seen: set[str]) -> Iterator[str]:
    """Each rule after those that it uses, as far as recursion allows."""
    if name not in rules:
        raise ValueError(f"it has no rule named `{name[:40]}`")
    seen.add(name)
    for piece in rules[name]:
        if isinstance(piece, _Use) and piece.name not in seen:
            yield from _used_first(piece.name, rules, seen)
    yield name
