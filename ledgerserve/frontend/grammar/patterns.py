"""A schema's `format` and `pattern`, as regular expressions that llguidance takes."""

import re

NATIVE_FORMATS = frozenset(
    {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
)

_HEX = "[0-9a-fA-F]"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(least: int, most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{{max(least - 1, 0)},{most - 1}}}){'' if least else '?'}" if most else ""


def _base64(digit: str) -> str:
    return f"({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?"


_IPV6 = f"({'|'.join([_groups(8, 8), *(f'{_groups(n, n)}::{_groups(0, 7 - n)}' for n in range(8))])})"
_IPV4_PREFIX = f"{_IPV4}(/(3[0-2]|[12]?[0-9]))?"
_IPV6_PREFIX = f"{_IPV6}(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?"
_URI_TEXT = f"([A-Za-z0-9._~:/?#@!$&'()*+,;=-]|%{_HEX}{{2}})*"
_POINTER = "(/([^/~]|~[01])*)*"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"

# A format that is neither here nor native, such as `path` or `password`, is an annotation.
FORMAT_PATTERNS = {
    name: f"^({pattern})$"
    for name, pattern in {
        **{
            f"uuid{version}": f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
            for version in range(1, 9)
        },
        **dict.fromkeys(("uuid", "guid"), f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"),
        **dict.fromkeys(("base64", "byte"), _base64("[A-Za-z0-9+/]")),
        **dict.fromkeys(("ipv4interface", "ipv4network"), _IPV4_PREFIX),
        **dict.fromkeys(("ipv6interface", "ipv6network"), _IPV6_PREFIX),
        **dict.fromkeys(("ipvanyinterface", "ipvanynetwork"), f"{_IPV4_PREFIX}|{_IPV6_PREFIX}"),
        "ipvanyaddress": f"{_IPV4}|{_IPV6}",
        "ipv4": _IPV4,
        "ipv6": _IPV6,
        "date": f"[0-9]{{4}}-{_DAY}|{_LEAP_YEAR}-02-29",
        "base64url": _base64("[A-Za-z0-9_-]"),
        "fraction": r"-?[0-9]+(/[1-9][0-9]*|\.[0-9]+)?",
        "uri-reference": _URI_TEXT,
        "multi-host-uri": f"[a-z][a-z0-9+.-]*://{_URI_TEXT}",
        "json-pointer": _POINTER,
        "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})",
    }.items()
}

# The negative look-aheads that Zod's email and pydantic's Decimal begin with, each with what it asks of the text.
_NEGATIONS = {r"(?!\.)": r"^([^.]|$)", r"(?!.*\.\.)": r"^\.?([^.]\.?)*$", "(?!^[-+.]*$)": "[^-+.]"}
_ESCAPE = r"\\[pPxu]\{\w[\w=: -]{0,40}\}|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\0(?!\d)|\\."
_TOKEN = re.compile(rf"{_ESCAPE}|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|\{{[\d, ]{{1,40}}\}}|.", re.DOTALL)
# In Rust's syntax, a bracket in a set opens a named class, or the operand of a set operation.
_IN_SET = re.compile(rf"{_ESCAPE}|\[:\^?[a-z]+:\]?|(?:&&|--|~~)\[|(?!\A)\[", re.DOTALL)
_UNSUPPORTED = re.compile(r"\\[bBk1-9]|\(\?<?[=!]")
_RESPELLED = {r"\Z": "$", "[^]": r"[\s\S]", "{": r"\{", "[": r"\[", r"\0": r"\x00", r"\<": "<", r"\>": ">"}
# Zod's, which has look-aheads throughout. It allows all that the format does.
ZOD_DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"


def is_supported(pattern: str) -> bool:
    """False for look-around, word boundaries and backreferences."""
    return not any(map(_UNSUPPORTED.fullmatch, _TOKEN.findall(pattern)))


def split_pattern(pattern: str) -> list[str]:
    """Patterns that a text must all match, with the look-aheads at the start of `pattern` as patterns of their own."""
    tokens = list(map(_respell, _TOKEN.findall(pattern)))
    parts, at = [], 1
    while tokens[:1] == ["^"] and tokens[at : at + 1] in (["(?="], ["(?!"]) and (end := _group_end(tokens, at)):
        if tokens[at] == "(?=":
            parts.append(f"^({''.join(tokens[at + 1 : end])}")
        elif negation := _NEGATIONS.get("".join(tokens[at:end])):
            parts.append(negation)
        else:
            break
        at = end
    return ["".join(tokens[:1] + tokens[at:]), *parts]


def _respell(token: str) -> str:
    """From Python's and JavaScript's syntax to Rust's."""
    if token in _RESPELLED:
        return _RESPELLED[token]
    if token.startswith("["):
        return _IN_SET.sub(lambda found: _respell_member(found[0]), token)
    if token.startswith("{,"):
        return "{0" + token[1:]
    if halves := re.fullmatch(r"\\u([0-9a-fA-F]{4})\\u([0-9a-fA-F]{4})", token):
        return bytes.fromhex(halves[1] + halves[2]).decode("utf-16-be")
    return token if token.isascii() else token.removeprefix("\\")


def _respell_member(member: str) -> str:
    return r"\x08" if member == r"\b" else member if member.startswith("[:") else _respell(member)


def _group_end(tokens: list[str], start: int) -> int | None:
    depth = 0
    for at in range(start, len(tokens)):
        depth += tokens[at].startswith("(") - (tokens[at] == ")")
        if not depth:
            return at + 1
    return None
