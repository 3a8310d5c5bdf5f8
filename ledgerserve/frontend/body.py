"""JSON in: every way in which a body can be wrong becomes a RequestError that names the field."""

import codecs
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from operator import attrgetter
from typing import Any, Generic, TypeVar

import msgspec

from ledgerserve.frontend.json_shape import measure
from ledgerserve.frontend.limits import MAX_JSON_DEPTH, MAX_JSON_VALUES, MAX_PROMPTS, SMALL_BODY_BYTES, Unsupported
from ledgerserve.frontend.unread_ids import unread_ids
from ledgerserve.protocol.errors import RequestError

T = TypeVar("T")
Getter = Callable[[object], tuple[Any, ...]]

_LOCATION = re.compile(r"(?P<cause>.*?)(?: - at (?:`key` in )?`\$\.?(?P<path>[^`]*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")
_SURROGATE = re.compile("[\ud800-\udfff]")
_DIAGNOSED_BYTES = 2**20
_DENSE_VALUES = 2**17
_BYTES_PER_VALUE = 48


class Body(Generic[T]):
    """A body that has been measured, so that its `cost` in bytes can be reserved before `decode` allocates it."""

    def __init__(self, data: bytes, kind: type[T]) -> None:
        """No body at all counts as `{}`. In a large one, the fields in `kind.id_fields` may become `UnreadIds`."""
        self._kind: Any = kind
        self._ids: dict[str, object] = {}
        text = memoryview(data)[len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8) :]
        self._text = text if len(text) > SMALL_BODY_BYTES or bytes(text).strip() else memoryview(b"{}")
        if len(text) <= SMALL_BODY_BYTES:
            check_nesting(data)
            self.cost = 8 * len(text)
            return
        values, is_ascii = measure(text)
        if values > _DENSE_VALUES:
            values = self._set_aside()
        # A chat's text is held twice: as it came, and as its template wrote it.
        self.cost = _BYTES_PER_VALUE * values + 2 * len(self._text) * (1 if is_ascii else 4)

    def decode(self) -> T:
        with self._blaming_fields():
            body: T = msgspec.json.decode(self._text, type=self._kind)
        for name, ids in self._ids.items():
            setattr(body, name, ids)
        return body

    def _set_aside(self) -> int:
        """Drops the unknown fields, and takes out the token ids unread. Gives the number of values that remain."""
        with self._blaming_fields():
            found = msgspec.json.decode(self._text, type=_undecoded(self._kind))
        fields = {name: raw for name, raw in msgspec.structs.asdict(found).items() if len(raw)}
        values, id_fields = {}, getattr(self._kind, "id_fields", ())
        most_prompts = getattr(self._kind, "most_prompts", MAX_PROMPTS)
        for name, raw in fields.items():
            if name in id_fields and (ids := unread_ids(memoryview(raw), name, most_prompts)) is not None:
                self._ids[name], fields[name] = ids, msgspec.Raw(b"[]")
            values[name] = measure(memoryview(fields[name])).values
        if (total := sum(values.values())) > MAX_JSON_VALUES:
            param = max(values, key=values.__getitem__)
            message = f"The body holds more than {MAX_JSON_VALUES} values, and most are in `{param}`. Split it."
            raise RequestError(message, param)
        if self._ids:
            self._text = memoryview(msgspec.json.encode(fields))
        return total

    @contextmanager
    def _blaming_fields(self) -> Iterator[None]:
        try:
            yield
        except msgspec.ValidationError as error:
            raise _invalid(error) from error
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise _diagnose(self._text) or RequestError(f"The body is not valid JSON in UTF-8: {error}.") from error


def decode_body(data: bytes, kind: type[T]) -> T:
    return Body(data, kind).decode()


@cache
def _undecoded(kind: Any) -> type[msgspec.Struct]:
    fields = [(field.name, msgspec.Raw, msgspec.Raw()) for field in msgspec.structs.fields(kind)]
    return msgspec.defstruct(kind.__name__, fields)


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
    names, values_of = _unsupported_fields(type(body))
    if not (any(values := values_of(body)) or any(instead.values())):
        return
    for name, value in (dict(zip(names, values, strict=True)) | instead).items():
        if value:
            raise RequestError(f"`{within}{name}` is not supported by this server. Leave it out.", within + name)


def refuse_stored(body: msgspec.Struct, *names: str) -> None:
    for name in names:
        if getattr(body, name):
            remedy = "Leave it out, and send the whole conversation in each request."
            raise RequestError(f"`{name}` needs stored state, and this server keeps none. {remedy}", name)


@cache
def _unsupported_fields(kind: type[msgspec.Struct]) -> tuple[list[str], Getter]:
    names = [field.name for field in msgspec.structs.fields(kind) if field.type == Unsupported]
    return names, getter_of(names)


def getter_of(names: Sequence[str]) -> Getter:
    """Reads these fields in one call. Bodies have some hundred, and a loop over them costs more than decoding does."""
    return attrgetter(*names) if len(names) > 1 else lambda body: tuple(getattr(body, name) for name in names)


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
    if data.count(b"[") + data.count(b"{") > MAX_JSON_DEPTH:
        measure(data, param)


def _diagnose(text: memoryview) -> RequestError | None:
    if len(text) > _DIAGNOSED_BYTES:
        return None
    try:
        return _find_unwritable(json.loads(str(text, "utf-8")), "")
    except (ValueError, RecursionError):
        return None


def _find_unwritable(value: Any, *keys: object) -> RequestError | None:
    """Finds the field that holds what Python's and JavaScript's encoders write although JSON forbids it."""
    if isinstance(value, dict | list):
        items = ((str(key), item) for key, item in value.items()) if isinstance(value, dict) else enumerate(value)
        return next(filter(None, (_find_unwritable(item, *keys, key) for key, item in items)), None)
    if isinstance(value, float) and not math.isfinite(value):
        fault = f"is {value}, but must be a finite number"
    elif isinstance(value, str) and _SURROGATE.search(value):
        fault = "holds half of a surrogate pair, which is not a character"
    else:
        return None
    steps = (f".{ascii(key[:40])[1:-1]}" if isinstance(key, str) else f"[{key}]" for key in keys)
    path = "".join(steps).lstrip(".")
    return RequestError(f"`{path}` {fault}.", path) if path else None
