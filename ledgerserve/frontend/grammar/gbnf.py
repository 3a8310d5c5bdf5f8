"""Translates GBNF, the EBNF that SGLang takes, into Lark rules.

llguidance's own converter refuses lines that begin with `|`, garbles `\\u` escapes, and cuts even a regular grammar
into greedy lexemes, after which `[a-z]+ "z"` in two rules can never end.
"""

import contextlib
import json
import re
from graphlib import CycleError, TopologicalSorter

from ledgerserve.protocol.errors import RequestError

TOKEN = re.compile(
    r"""(?P<skip>[\s\ufeff]+|\#.*)
      | (?P<head>[\w-]+)\s*::=
      | (?P<name>[\w-]+)
      | "(?P<string>(?:[^"\\]|\\.)*+)"
      | \[(?P<set>(?:[^\]\\]|\\.)*+)\]
      | (?P<operator>[|()*+?]|\{\s*\d+\s*(?:,\s*\d*\s*)?\})
      | (?P<any>\.)
      | (?P<stray>\S)""",
    re.VERBOSE,
)
CHARACTER = re.compile(r"(?s)\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|\\?.")
ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "b": "\b", "a": "\a", "0": "\0"}


def gbnf_to_lark(source: str, param: str) -> tuple[str, dict[str, str]]:
    """The name of the root rule, and each rule's body by name."""
    try:
        rules = _split_rules(source)
        uses = {name: {token["name"] for token in body if token["name"]} for name, body in rules.items()}
        if missing := {"root"}.union(*uses.values()) - rules.keys():
            raise ValueError(f"it has no rule named `{min(missing)}`")
        regular = _regular_rules(uses)
        # Lark compiles a rule with a capital name into one lexeme, which is far faster to match.
        names = {name: f"{'G' if name in regular else 'g'}{number}" for number, name in enumerate(rules)}
        bodies = {names[name]: " ".join(_translate(token, names) for token in body) for name, body in rules.items()}
    except ValueError as error:
        raise RequestError(f"`{param}` is not valid GBNF: {error}.", param) from None
    return names["root"], {name: body or '""' for name, body in bodies.items()}


def _split_rules(source: str) -> dict[str, list[re.Match[str]]]:
    rules: dict[str, list[re.Match[str]]] = {}
    body = None
    for token in TOKEN.finditer(source):
        if token["skip"]:
            continue
        if token["head"] and token["head"] not in rules:
            body = rules[token["head"]] = []
        elif token["head"] or token["stray"] or body is None:
            line = source.count("\n", 0, token.start()) + 1
            raise ValueError(f"`{token[0][:40]}` on line {line} is out of place. Define each rule once, as name ::= ..")
        else:
            body.append(token)
    return rules


def _regular_rules(uses: dict[str, set[str]]) -> set[str]:
    """Those from which no recursion can be reached."""
    order, regular = TopologicalSorter(uses), set[str]()
    with contextlib.suppress(CycleError):  # The sorter still yields every rule that no cycle blocks.
        order.prepare()
    while ready := order.get_ready():
        regular.update(ready)
        order.done(*ready)
    return regular


def _translate(token: re.Match[str], names: dict[str, str]) -> str:
    match token.lastgroup:
        case "name":
            return names[token["name"]]
        case "string":
            return json.dumps("".join(map(_unescape, CHARACTER.findall(token["string"]))), ensure_ascii=False)
        case "set":
            return f"/[{_translate_set(token['set'])}]/"
        case "any":
            return "/(?s:.)/"
        case _:
            return "".join(token[0].split())


def _translate_set(members: str) -> str:
    negated = members.startswith("^")
    pieces = CHARACTER.findall(members[negated:])
    translated = ["^" * negated]
    for index, piece in enumerate(pieces):
        makes_range = piece == "-" and 0 < index < len(pieces) - 1
        stays = makes_range or piece in (r"\d", r"\w", r"\s")
        translated.append(piece if stays else f"\\x{{{ord(_unescape(piece)):x}}}")
    return "".join(translated)


def _unescape(piece: str) -> str:
    if len(piece) <= 2:
        if piece[1:].isalnum() and piece[1] not in ESCAPES:
            raise ValueError(f"`{piece}` is not an escape")
        return ESCAPES.get(piece[1:], piece[-1])
    if 0xD800 <= (code := int(piece[2:], 16)) < 0xE000:
        raise ValueError(f"`{piece}` is half of a character. Write the whole one as \\U and eight digits")
    return chr(code)
