"""What a schema allows of an argument. Where strings are bare, only the schema tells "1" from 1."""

from collections.abc import Sequence
from typing import Any

import msgspec
from llguidance import regex_to_lark

from ledgerserve.frontend.chat.conversation import Tool
from ledgerserve.frontend.grammar.builder import Schema
from ledgerserve.frontend.grammar.patterns import FORMAT_PATTERNS, NATIVE_FORMATS, is_supported, split_pattern
from ledgerserve.frontend.grammar.unions import member, target
from ledgerserve.frontend.parsing.literals import load_literal
from ledgerserve.protocol.errors import RequestError

_ANNOTATIONS = frozenset({"$schema", "$id", "$comment", "$defs", "definitions", "title", "description", "examples"})
PLAIN_OBJECT = _ANNOTATIONS | {"type", "properties", "required", "additionalProperties", "default"}
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_PYTHON_TYPES = {kind.__name__: name for kind, name in TYPES.items()}  # Schemas written by hand have these too.
INEXACT = "inexact"  # Marks a branch that allows more than its schema does.

_MAX_STEPS = 1000  # References may form cycles.
_NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
# The keywords that constrain a value, by the type that they apply to. Any other is an annotation.
_KEYWORDS = {
    None: {"type", "enum", "not", "if", "then", "else", "oneOf", INEXACT},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "integer": _NUMBER_KEYWORDS,
    "number": _NUMBER_KEYWORDS,
    "array": {"items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"}
    | {"contains", "minContains", "maxContains"},
    "object": {"properties", "required", "additionalProperties", "patternProperties", "unevaluatedProperties"}
    | {"propertyNames", "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"},
}
_CONSTRAINTS = frozenset[str]().union(*_KEYWORDS.values())
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_HOST = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?(\.[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?)*"
_URI_PART = r"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"
# With those that llguidance knows only inside JSON, except `duration`. Any other format is an annotation.
_FORMATS = FORMAT_PATTERNS | {
    "time": f"^{_TIME}$",
    "date-time": f"{FORMAT_PATTERNS['date'].removesuffix('$')}T{_TIME}$",
    "hostname": f"^{_HOST}$",
    "email": rf"^[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@{_HOST}$",
    "uri": rf"^[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_PART}(#{_URI_PART})?$",
}


def type_of(value: Any) -> str:
    return TYPES.get(type(value), "null")


def arguments_schema(tool: Tool) -> Schema:
    """What an enforced call's arguments must match."""
    schema: Schema = {"type": "object"} | (tool.parameters or {"properties": {}})
    if schema["type"] != "object":
        raise RequestError(f"`{tool.param}` must describe an object, but its `type` is {schema['type']!r}.", tool.param)
    properties, required = schema.get("properties"), schema.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list) and schema.keys() <= PLAIN_OBJECT:
        # A schema allows unlisted keys unless it says not, but a function would fail on them.
        schema.setdefault("additionalProperties", not all(str(name) in properties for name in required))
    return schema


def branches(root: Schema, schema: Any) -> list[Schema]:
    """`schema` as alternatives without references or combinations. Each has one `type`, or none if any will do."""
    found: list[Schema] = []
    waiting: list[tuple[Schema, list[Any]]] = [({}, [schema])]
    for _ in range(_MAX_STEPS):
        if not waiting:
            return found
        merged, parts = waiting.pop()
        if len(waiting) + len(parts) > _MAX_STEPS:
            break
        if not parts:
            found += _by_type(merged)
            continue
        part = dict(parts[0]) if isinstance(parts[0], dict) else {} if parts[0] in (True, None) else {INEXACT: True}
        rest = parts[1:] + _listed(part.pop("allOf", []))
        if "$ref" in part:
            rest.append(False if (pointed := target(root, part.pop("$ref"))) is None else pointed)
        if part.pop("nullable", None) is True:
            found.append({"type": "null"})
        if "const" in part:
            part["enum"] = [part.pop("const")]
        if "oneOf" in part and not _are_distinct(part["oneOf"]):
            part[INEXACT] = True
        options = _listed(part.pop("anyOf" if "anyOf" in part else "oneOf", [True]))
        merged = _merge(merged, part)
        waiting += [(merged, rest if option is True else [option, *rest]) for option in reversed(options)]
    return [{INEXACT: True}]


def member_branches(root: Schema, parent: Schema, key: str) -> list[Schema]:
    """Of the member `key` of an object, or of any item of a list. Empty if `parent` does not say."""
    objects = branches(root, parent)
    conditional = [case for one in objects for word in ("then", "else") for case in branches(root, one.get(word))]
    listing = [one for one in objects if key in properties_of(one)] or conditional
    schemas = [one["properties"][key] for one in listing if key in properties_of(one)]
    others = [one.get("items", one.get("additionalProperties")) for one in objects]
    # A client's regex could take any time to match, so the key is taken to fit them all.
    others += [schema for one in objects for schema in member(one, "patternProperties", dict).values()]
    schemas = schemas or [other for other in others if isinstance(other, dict)]
    return [branch for schema in schemas for branch in branches(root, schema)]


def properties_of(schema: Schema) -> Schema:
    properties: Schema = member(schema, "properties", dict)
    return properties


def string_regexes(branch: Schema) -> list[str] | None:
    """Lark regexes that a string must all match. None if the branch can only be enforced as JSON, in quotes."""
    low, high, pattern = branch.get("minLength", 0), branch.get("maxLength"), branch.get("pattern")
    format = str(branch.get("format"))
    known = {"type", "enum"} if "enum" in branch else {"type", "minLength", "maxLength", "pattern", "format"}
    if branch.keys() - known or format == "duration" or type(low) is not int or type(high or 0) is not int:
        return None
    if not isinstance(pattern, str | None):
        return None
    patterns = [] if pattern is None else split_pattern(pattern)
    if format in _FORMATS and (pattern is None or format in NATIVE_FORMATS):  # As in JSON.
        patterns.append(_FORMATS[format])
    regexes = [whole for one in patterns if is_supported(one) and (whole := _unanchored(one))]
    if len(regexes) < len(patterns):
        return None
    if low or high is not None:
        regexes.append(f"(?s:.{{{low},{'' if high is None else high}}})")
    return [f"/{regex_to_lark(regex, 'dw')}/" for regex in regexes]


def is_bare(options: list[Schema]) -> bool:
    """Whether the grammar writes this value's strings as they are."""
    strings = [one for one in options if one.get("type", "string") == "string"]
    return all(INEXACT not in one for one in options) and all(string_regexes(one) is not None for one in strings)


def allows(options: list[Schema], value: Any) -> bool:
    """Judged by types and `enum` alone."""
    return not options or any(_fits(one.get("type"), value) and value in one.get("enum", [value]) for one in options)


def convert(text: str, options: list[Schema]) -> Any:
    """The value that bare `text` stands for."""
    if any(text in one.get("enum", ()) for one in options) or (value := load_literal(text)) is msgspec.UNSET:
        return text
    has_strings = any(one.get("type") == "string" for one in options)
    if isinstance(value, str):
        if not has_strings and not allows(options, value) and allows(options, inner := load_literal(value)):
            return text if inner is msgspec.UNSET else inner
        is_quoted = not is_bare(options) or (allows(options, value) and not allows(options, text))
        return value if is_quoted else text
    return text if has_strings and not allows(options, value) else value


def _fits(type: Any, value: Any) -> bool:
    return type in (None, type_of(value)) or (type, type_of(value)) == ("number", "integer")


def _by_type(schema: Schema) -> list[Schema]:
    def typed(type: str) -> Schema:
        applying = _KEYWORDS[None] | _KEYWORDS.get(type, set())
        return {key: value for key, value in schema.items() if key in applying} | {"type": type}

    implied = "string" if schema.keys() & _KEYWORDS["string"] and "enum" not in schema else None
    listed = _listed(schema.get("type", implied))
    names = ["null" if type is None else str(type).lower() for type in listed]  # YAML's `[integer, null]`.
    types: Sequence[str | None] = [None] if listed == [None] else [_PYTHON_TYPES.get(name, name) for name in names]
    if "enum" not in schema:
        return [schema if type is None else typed(type) for type in types]
    groups: dict[str, list[Any]] = {}
    for value in _listed(schema["enum"]):
        if any(_fits(type, value) for type in types):
            groups.setdefault(type_of(value), []).append(value)
    return [typed(type) | {"enum": values} for type, values in groups.items()]


def _merge(schema: Schema, part: Schema) -> Schema:
    part = {key: value for key, value in part.items() if key in _CONSTRAINTS}
    merged = schema | part
    if any(schema[key] != part[key] for key in schema.keys() & part.keys()):
        merged[INEXACT] = True
    for key in schema.keys() & part.keys() & {"type", "enum"}:
        merged[key] = [one for one in _listed(schema[key]) if one in _listed(part[key])] or part[key]
    if "properties" in schema and "properties" in part:
        ours, theirs = properties_of(schema), properties_of(part)
        shared = {key: {"allOf": [ours[key], theirs[key]]} for key in ours if key in theirs}
        merged["properties"] = ours | theirs | shared
    return merged


def _are_distinct(options: Any) -> bool:
    """Whether no value can match two of a `oneOf`."""
    if not isinstance(options, list) or not all(isinstance(one, dict) for one in options):
        return False
    key = "const" if all("const" in one for one in options) else "type"
    kinds = [one.get(key) for one in options]
    names = {"number" if kind == "integer" else kind for kind in kinds if isinstance(kind, str)}
    return len(names) == len(options)


def _unanchored(pattern: str) -> str | None:
    """A regex for the whole string. None if the pattern has anchors that do not span all of it."""
    body = pattern.removeprefix("^")
    body = body if body.endswith("\\$") else body.removesuffix("$")
    depth, in_class, escaped = 0, False, False
    for sign in body:
        if escaped or sign == "\\":
            escaped = not escaped
        elif in_class or sign == "[":
            in_class = sign != "]"
        elif sign in "^$" or (sign == "|" and not depth and body != pattern):
            return None
        else:
            depth += (sign == "(") - (sign == ")")
    before = "" if pattern.startswith("^") else "(?s:.*)"
    return f"{before}({body}){'(?s:.*)' if pattern.removeprefix('^') == body else ''}"


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
