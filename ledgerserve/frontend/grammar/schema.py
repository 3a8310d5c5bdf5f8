"""Rewrites a JSON Schema, as pydantic, Zod and their like generate it, into the keywords that llguidance enforces.

Whatever matches the result of a strict rewrite matches the schema. What has no such form is left for llguidance to
refuse by name, as is whatever is malformed; a rewrite that is not strict drops the former.
"""

import copy
from collections.abc import Iterator
from itertools import count, permutations
from typing import Any

from ledgerserve.frontend.grammar.patterns import (
    FORMAT_PATTERNS,
    NATIVE_FORMATS,
    ZOD_DURATION,
    is_supported,
    split_pattern,
)
from ledgerserve.frontend.grammar.unions import Node, Tags, Unions, listed_values, member, steps, target
from ledgerserve.protocol.errors import RequestError

MAX_SET_VALUES = 5  # Every order of every subset is spelled out: 326 arrays.
MAX_ADDED_VALUES = 2**14  # Listed values that the rewrite may copy in, over the whole schema.
MAX_BOUND = 9 * 10**18  # llguidance writes ranges with 64-bit integers, from bounds that it holds as doubles.
MAX_COUNT = 2**32 - 1  # Of characters, items or properties.

_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_SUBSCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_IN_PLACE = frozenset({"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "contains"})
_UNENFORCED = frozenset(
    {"not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems", "propertyNames"}
    | {"dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties", "unevaluatedItems"}
    | {"$dynamicRef", "$dynamicAnchor", "$recursiveRef", "$recursiveAnchor"}
)
_MOVING = _UNENFORCED | {"oneOf", "additionalProperties", "patternProperties"}
_OF_STRINGS = frozenset({"enum", "const", "pattern", "format", "minLength", "maxLength"})
_KEYWORDS = frozenset(
    {*_SUBSCHEMAS, *_NAMED_SUBSCHEMAS, *_UNENFORCED, *_OF_STRINGS, "$ref", "$id", "id", "$anchor", "type", "required"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
    | {*_COUNTS}
)


def rewrite(schema: Node, param: str, *, strict: bool) -> Node:
    root = copy.deepcopy(schema)
    _Rewriter(root, param, strict).run()
    return root


class _Rewriter:
    def __init__(self, root: Node, param: str, strict: bool) -> None:
        self._root, self._param, self._strict = root, param, strict
        self._unions, self._room = Unions(root), MAX_ADDED_VALUES
        self._tags: Tags = []
        self._names = (f"shared{number}" for number in count())

    def run(self) -> None:
        self._move_pointed()
        # Annotations go: llguidance refuses one that it does not know beside a recursive reference.
        kept = _KEYWORDS.union(step for node in self._walk() for step in steps(member(node, "$ref", str)))
        for node in self._walk():
            for key in node.keys() - kept:
                del node[key]
            _respell(node)
        for node in self._walk():
            self._rewrite(node)
        # Only now: a proof must not take for required what the client's schema leaves optional.
        for node, key in self._tags:
            if isinstance(required := node.setdefault("required", []), list) and key not in required:
                required.append(key)

    def _walk(self) -> Iterator[Node]:
        """Every subschema once, each before its parts are looked at."""
        stack: list[Any] = [self._root]
        seen: dict[int, Node] = {}
        while stack:
            if isinstance(node := stack.pop(), dict) and id(node) not in seen:
                seen[id(node)] = node
                yield node
                stack += [target(self._root, node.get("$ref")), *_subschemas(node)]

    def _move_pointed(self) -> None:
        """A pointer through a keyword that is rewritten would lose its target. zod-to-json-schema writes such."""
        pointers = [(node, target(self._root, node["$ref"])) for node in self._walk() if _points_through_rewrite(node)]
        moving = {id(pointed): pointed for _, pointed in pointers if isinstance(pointed, dict)}
        names = {key: self._new_name() for key in moving}
        for node, pointed in pointers:
            if id(pointed) in names:
                node["$ref"] = f"#/$defs/{names[id(pointed)]}"
        for key, pointed in moving.items():
            self._define(names[key], pointed)

    def _new_name(self) -> str:
        return next(name for name in self._names if name not in member(self._root, "$defs", dict))

    def _define(self, name: str, node: Node) -> None:
        """Moves a subschema to `$defs`, and leaves a reference in its place."""
        self._root["$defs"] = definitions = member(self._root, "$defs", dict)
        definitions[name] = node.copy()
        node.clear()
        node["$ref"] = f"#/$defs/{name}"

    def _rewrite(self, node: Node) -> None:
        _drop_idle(node)
        _rewrite_string(node)
        _narrow_range(node)
        self._rewrite_names(node)
        self._rewrite_set(node)
        self._rewrite_choice_of_keys(node)
        self._rewrite_union(node)
        if self._strict:
            _refuse_unenforced(node, self._param)
        else:
            _loosen(node)

    def _rewrite_union(self, node: Node) -> None:
        if not isinstance(options := node.get("oneOf"), list):
            return
        # A tag with a default is optional in the schema, but pydantic cannot read a value that lacks it.
        if (tags := self._unions.tags(options)) is not None or not self._strict:
            self._tags += tags or ()
            if "anyOf" in node:
                _also(node, {"anyOf": node.pop("oneOf")})
            else:
                _rename(node, "oneOf", "anyOf")

    def _rewrite_choice_of_keys(self, node: Node) -> None:
        """Where each option of a `oneOf` only requires a key, it forbids the keys of the others."""
        options = member(node, "oneOf", list)
        if node.get("type") != "object" or not all(isinstance(o, dict) and o.keys() == {"required"} for o in options):
            return
        listed = [member(option, "required", list) for option in options]
        keys = [str(one[0]) for one in listed if len(one) == 1]
        if len(set(keys)) == len(options) and self._has_room(len(keys) * (len(keys) + len(str(keys)) // 64)):
            for option, key in zip(options, keys, strict=True):
                option["properties"] = {other: other == key for other in keys}
            if options:
                _also(node, {"anyOf": node.pop("oneOf")})

    def _rewrite_set(self, node: Node) -> None:
        if node.get("uniqueItems") is not True or "prefixItems" in node:
            return
        items = self._resolved(node.get("items")) or {}
        values = [True, False] if items.get("type") == "boolean" else listed_values(items) or []
        if 0 < len(values) <= MAX_SET_VALUES and all(values.count(value) == 1 for value in values):
            arrays = [list(array) for size in range(len(values) + 1) for array in permutations(values, size)]
            if self._has_room(len(arrays) * (1 + len(str(values)) // 64)):
                del node["uniqueItems"]
                _also(node, {"enum": arrays})

    def _rewrite_names(self, node: Node) -> None:
        """`propertyNames` becomes `properties` or `patternProperties`."""
        if not isinstance(node.get("propertyNames"), dict):
            return
        names = self._resolved(node["propertyNames"])
        if names and names.keys() & _KEYWORDS == {"anyOf"}:  # Zod's union of literals.
            lists = [listed_values(self._resolved(option) or {}) for option in member(names, "anyOf", list)]
            names = {"enum": [key for keys in lists for key in keys or ()]} if all(lists) else names
        if names is None or names.keys() & (_IN_PLACE | _UNENFORCED) or names.get("type", "string") != "string":
            return
        asked = names.keys() & _OF_STRINGS
        if not isinstance(format := names.get("format"), str) or format not in {*NATIVE_FORMATS, *FORMAT_PATTERNS}:
            asked.discard("format")
        properties, others = member(node, "properties", dict), node.get("additionalProperties", True)
        if not asked:
            del node["propertyNames"]
        elif "patternProperties" in node:
            return
        elif asked in ({"enum"}, {"const"}) and (keys := listed_values(names)):
            if self._has_room(len(keys) + len(str(keys)) // 64):
                if isinstance(others, dict):  # Copies of it would multiply with each level of nesting.
                    self._define(self._new_name(), others)
                listed = {key: properties.get(key, others) for key in keys if isinstance(key, str)}
                node.update(properties=listed, additionalProperties=False)
                del node["propertyNames"]
        elif not properties and (pattern := _name_pattern(names, asked)) and self._has_room(len(pattern) // 64):
            node.update(patternProperties={pattern: others}, additionalProperties=False)
            del node["propertyNames"]

    def _resolved(self, node: Any) -> Node | None:
        """Through a `$ref` that has only annotations beside it."""
        if isinstance(node, dict) and node.keys() & _KEYWORDS == {"$ref"}:
            node = target(self._root, node["$ref"])
        return node if isinstance(node, dict) else None

    def _has_room(self, values: int) -> bool:
        self._room -= values
        return self._room >= 0


def _subschemas(node: Node) -> Iterator[Any]:
    for key in _SUBSCHEMAS:
        yield from member(node, key, list) or [node.get(key)]
    for key in _NAMED_SUBSCHEMAS:
        yield from member(node, key, dict).values()


def _points_through_rewrite(node: Node) -> bool:
    return not _MOVING.isdisjoint(steps(member(node, "$ref", str)))


def _also(node: Node, constraint: Any) -> None:
    if isinstance(parts := node.setdefault("allOf", []), list):
        parts.append(constraint)


def _rename(node: Node, old: str, new: str) -> None:
    """In its place, since the order of keywords can decide the order of properties."""
    members = {new if key == old else key: value for key, value in node.items()}
    node.clear()
    node.update(members)


def _respell(node: Node) -> None:
    """What generators write whose language has no absent field, or no integer."""
    for key in [key for key, value in node.items() if value is None and key != "const"]:
        del node[key]
    for key in _COUNTS:
        if isinstance(limit := node.get(key), float) and limit.is_integer():
            node[key] = limit = int(limit)
        if key.startswith("max") and isinstance(limit, int) and limit > MAX_COUNT:
            node[key] = MAX_COUNT
    if isinstance(node.get("type"), str):  # Gemini's are in capitals.
        node["type"] = node["type"].lower()


def _drop_idle(node: Node) -> None:
    """Drops the keywords that ask nothing here, and respells those that have a plainer form."""
    idle: list[str] = []
    for key in ("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"):
        idle += [key] * (node.get(key) in ({}, True))
    if node.get("uniqueItems") is False or node.get("maxItems") in (0, 1):
        idle += ["uniqueItems"]
    if "if" not in node or not node.keys() & {"then", "else"}:
        idle += ["if", "then", "else"]
    if "contains" not in node:
        idle += ["minContains", "maxContains"]
    required = set(map(str, member(node, "required", list)))
    if isinstance(least := node.get("minProperties"), int) and 0 <= least <= len(required):
        idle += ["minProperties"]
    for key in idle:
        node.pop(key, None)
    for key, plain in ("unevaluatedProperties", "additionalProperties"), ("unevaluatedItems", "items"):
        if key in node and not node.keys() & {plain, *_IN_PLACE}:
            _rename(node, key, plain)
    if node.get("not") in ({}, True):  # Zod's `never`, and one option of its `optional`.
        del node["not"]
        _also(node, False)


def _rewrite_string(node: Node) -> None:
    if node.get("pattern") == ZOD_DURATION and node.setdefault("format", "duration") == "duration":
        del node["pattern"]
    if isinstance(pattern := node.get("pattern"), str):
        node["pattern"], *others = split_pattern(pattern)
        for other in others:
            _also(node, {"pattern": other})
    if isinstance(format := node.get("format"), str) and format not in NATIVE_FORMATS:
        del node["format"]
        # A pattern beside a format spells it out, and Zod's `base64url` differs from pydantic's.
        if format in FORMAT_PATTERNS and "pattern" not in node:
            node["pattern"] = FORMAT_PATTERNS[format]


def _name_pattern(names: Node, asked: set[str]) -> str | None:
    """The one pattern that says all that is asked of a name, if there is one."""
    if asked - {"format"} == {"pattern"} and isinstance(names["pattern"], str):
        pattern, *others = split_pattern(names["pattern"])
        return pattern if is_supported(pattern) and not others else None
    if asked == {"format"}:
        return FORMAT_PATTERNS.get(names["format"])
    least, most = names.get("minLength", 0), names.get("maxLength", "")
    return rf"^[\s\S]{{{least},{most}}}$" if asked <= {"minLength", "maxLength"} else None


def _narrow_range(node: Node) -> None:
    """Generators state the whole range of a machine type."""
    for key, sign in ("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1):
        if isinstance(bound := node.get(key), int | float) and sign * bound > MAX_BOUND:
            node[key] = sign * MAX_BOUND


def _inexact(node: Node) -> int | None:
    """llguidance holds numbers as doubles, and would force the nearest one."""
    stack = [node.get("const"), node.get("enum")]
    while stack:
        if isinstance(value := stack.pop(), dict | list):
            stack += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int) and abs(value) > 2**53:
            return value
    return None


def _wants_several(node: Node) -> bool:
    """llguidance counts a repeated key twice."""
    return isinstance(least := node.get("minProperties"), int | float) and least > 1


def _refuse_unenforced(node: Node, param: str) -> None:
    """Refuses what llguidance would accept, and then not hold to."""
    if _wants_several(node):
        raise RequestError(f"`minProperties` above 1 in `{param}` cannot be enforced. Use `required`.", param)
    if (value := _inexact(node)) is not None:
        key = "const" if "const" in node else "enum"
        raise RequestError(f"`{param}` has {value} under `{key}`, but the limit is 2**53. Use a string.", param)


def _loosen(node: Node) -> None:
    dropped = list(_UNENFORCED)
    if not is_supported(member(node, "pattern", str)):
        dropped += ["pattern"]
    if not all(map(is_supported, member(node, "patternProperties", dict))):
        dropped += ["patternProperties", "additionalProperties"]
    if _inexact(node) is not None:
        dropped += ["const", "enum"]
    # llguidance counts properties only where all the named ones are required.
    if member(node, "properties", dict).keys() - set(map(str, member(node, "required", list))):
        dropped += ["minProperties", "maxProperties"]
    elif _wants_several(node):
        node["minProperties"] = 1
    for key in dropped:
        node.pop(key, None)
