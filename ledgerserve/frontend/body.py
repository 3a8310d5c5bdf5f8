"""JSON in: every way in which a body can be wrong becomes a RequestError that names the field."""

import codecs
import json
import math
import re
from functools import cache
from typing import Any, TypeVar

import msgspec
import numpy as np

from ledgerserve.frontend.limits import MAX_JSON_CONTAINERS, MAX_JSON_DEPTH, Unsupported
from ledgerserve.protocol.errors import RequestError

T = TypeVar("T")

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_LOCATION = re.compile(r"(?P<cause>.*?)(?: - at (?:`key` in )?`\$\.?(?P<path>[^`]*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")
_SURROGATE = re.compile("[\ud800-\udfff]")
_DIAGNOSED_BYTES = 2**20


def decode_body(data: bytes, kind: type[T]) -> T:
    """No body at all counts as `{}`."""
    data = data.removeprefix(codecs.BOM_UTF8).strip() or b"{}"
    check_nesting(data)
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError as error:
        raise _invalid(error) from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _diagnose(data) or RequestError(f"The body is not valid JSON in UTF-8: {error}.") from error


def convert(value: Any, kind: type[T], param: str = "") -> T:
    """Validates Python values as `decode_body` does bytes. `param` says where in the request they stand."""
    try:
        converted = msgspec.convert(value, kind)
        msgspec.json.encode(converted)  # Python's strings can hold what neither JSON nor a tokenizer can.
    except msgspec.ValidationError as error:
        raise _invalid(error, param) from error
    except (UnicodeEncodeError, TypeError) as error:
        raise _find_unwritable(value, param) or RequestError(f"The request is not JSON data: {error}.") from error
    return converted


def needed(value: T | None, param: str) -> T:
    """For a field that only some kinds of item need."""
    if value is None:
        raise RequestError(f"`{param}` is required.", param)
    return value


def unsupported_type(param: str, kind: str, supported: str) -> RequestError:
    return RequestError(f"`{param}` has the type {kind[:100]!r}, but this server takes only {supported}.", param)


def refuse_unsupported(body: msgspec.Struct, within: str = "", /, **instead: object) -> None:
    """Refuses the body's `Unsupported` fields, unless they ask for nothing. `instead` overrules a field's value."""
    for name, value in ({name: getattr(body, name) for name in _unsupported_fields(type(body))} | instead).items():
        if value:
            raise RequestError(f"`{within}{name}` is not supported by this server. Leave it out.", within + name)


def refuse_stored(body: msgspec.Struct, *names: str) -> None:
    for name in names:
        if getattr(body, name):
            remedy = "Leave it out, and send the whole conversation in each request."
            raise RequestError(f"`{name}` needs stored state, and this server keeps none. {remedy}", name)


@cache
def _unsupported_fields(kind: type[msgspec.Struct]) -> list[str]:
    return [field.name for field in msgspec.structs.fields(kind) if field.type == Unsupported]


def _invalid(error: msgspec.ValidationError, within: str = "") -> RequestError:
    found = _LOCATION.fullmatch(str(error))
    assert found is not None
    cause, path = found["cause"][:300], (found["path"] or "").replace("[...]", "")
    path = f"{within}.{path}".replace(".[", "[").strip(".")
    if missing := _MISSING.fullmatch(cause):
        path = f"{path}.{missing[1]}".lstrip(".")
        return RequestError(f"`{path}` is required.", path)
    return RequestError(f"`{path}` is invalid: {cause}." if path else f"The body is invalid: {cause}.", path or None)


def check_nesting(data: bytes, param: str | None = None) -> None:
    """`param` names the field, if `data` is JSON text inside the body."""
    if data.count(b"[") + data.count(b"{") <= MAX_JSON_DEPTH:
        return
    marks = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    what = "The body" if param is None else f"`{param}`"
    if len(brackets) > 2 * MAX_JSON_CONTAINERS:
        raise RequestError(f"{what} holds more than {MAX_JSON_CONTAINERS} arrays and objects. Split it.", param)
    depth = np.where((brackets == ord("[")) | (brackets == ord("{")), 1, -1).cumsum().max(initial=0)
    if depth > MAX_JSON_DEPTH:
        raise RequestError(f"{what} is nested {depth} levels deep, and the limit is {MAX_JSON_DEPTH}.", param)


def _diagnose(data: bytes) -> RequestError | None:
    if len(data) > _DIAGNOSED_BYTES:
        return None
    try:
        return _find_unwritable(json.loads(data.decode()), "")
    except (ValueError, RecursionError):
        return None


def _find_unwritable(document: Any, within: str) -> RequestError | None:
    """Finds the field that holds what Python's and JavaScript's encoders write although JSON forbids it."""
    pending = [(within, document)]
    while pending:
        path, value = pending.pop()
        if isinstance(value, dict):
            pending += [(f"{path}.{ascii(str(key)[:40])[1:-1]}".lstrip("."), item) for key, item in value.items()]
        elif isinstance(value, list):
            pending += [(f"{path}[{at}]", item) for at, item in enumerate(value)]
        elif path and isinstance(value, float) and not math.isfinite(value):
            return RequestError(f"`{path}` is {value}, but must be a finite number.", path)
        elif path and isinstance(value, str) and _SURROGATE.search(value):
            return RequestError(f"`{path}` holds half of a surrogate pair, which is not a character.", path)
    return None
