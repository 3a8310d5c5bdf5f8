"""Proves that no value can match two options of a `oneOf`, which makes it an `anyOf`."""

from itertools import combinations, product
from typing import Any
from urllib.parse import unquote

_MOST_STEPS = 200_000  # For all the unions of a schema, since each compares its options pair by pair.
_MOST_DEPTH = 16
_TYPES = frozenset({"null", "boolean", "number", "string", "array", "object"})

Node = dict[str, Any]
Tags = list[tuple[Node, str]]  # Object schemas, each with a property that tells it from another.


def steps(reference: str) -> list[str]:
    return [step.replace("~1", "/").replace("~0", "~") for step in unquote(reference).partition("#")[2].split("/")[1:]]


def target(root: Node, reference: Any) -> Any:
    """What a `$ref` points to. None unless it is a JSON pointer into `root`."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    node: Any = root
    for step in steps(reference):
        if isinstance(node, list):
            node = node[int(step)] if step.isdecimal() and len(step) < 9 and int(step) < len(node) else None
        else:
            node = node.get(step) if isinstance(node, dict) else None
    return node


def member(node: Node, key: str, kind: type) -> Any:
    """Empty if it is missing or malformed. llguidance reports the latter."""
    return node[key] if isinstance(node.get(key), kind) else kind()


def listed_values(node: Node) -> list[Any] | None:
    return [node["const"]] if "const" in node else member(node, "enum", list) or None


class Unions:
    def __init__(self, root: Node) -> None:
        self._root, self._steps = root, 0

    def tags(self, options: list[Any]) -> Tags | None:
        """The properties that must be written to keep the options apart. None if they might overlap even then."""
        tags: Tags = []
        for first, second in combinations([self._cases(option) for option in options], 2):
            for one, other in product(first, second):
                if (needed := self._apart(one, other)) is None:
                    return None
                tags += needed
        return tags

    def _cases(self, node: Any, depth: int = 0) -> list[Node]:
        """Plain schemas that together match all that `node` does, and perhaps more."""
        self._steps += 1
        if not isinstance(node, dict) or depth > _MOST_DEPTH or self._steps > _MOST_STEPS:
            return [{}]
        if "$ref" in node:
            options = [target(self._root, node["$ref"])]
        else:
            options = member(node, "oneOf", list) or member(node, "anyOf", list) or member(node, "allOf", list)[:1]
        if not options or "properties" in node or listed_values(node):
            return [node]
        return [case for option in options for case in self._cases(option, depth + 1)]

    def _apart(self, one: Node, other: Node) -> Tags | None:
        if self._differ(one, other):
            return []
        if self._steps > _MOST_STEPS or _types(one) & _types(other) != {"object"}:
            return None
        ours, theirs = member(one, "properties", dict), member(other, "properties", dict)
        required = member(one, "required", list) + member(other, "required", list)
        self._steps += (len(ours) + len(required)) // 8
        if _forbids_required(one, other) or _forbids_required(other, one):
            return []
        optional_tag = None
        for key in (key for key in ours if key in theirs):
            pairs = product(self._cases(ours[key]), self._cases(theirs[key]))
            if all(self._differ(*pair) for pair in pairs):
                if key in required:
                    return []
                if all(map(listed_values, self._cases(ours[key]) + self._cases(theirs[key]))):
                    optional_tag = optional_tag or [(one, key), (other, key)]
        return optional_tag

    def _differ(self, one: Node, other: Node) -> bool:
        """In type, or in the values that they list."""
        ours, theirs = listed_values(one) or [], listed_values(other) or []
        self._steps += 1 + len(ours) * len(theirs) // 64
        if self._steps > _MOST_STEPS:
            return False
        return bool(ours and theirs and not any(value in theirs for value in ours)) or not _types(one) & _types(other)


def _types(node: Node) -> frozenset[str]:
    named = [node["type"]] if isinstance(node.get("type"), str) else member(node, "type", list)
    return frozenset("number" if name == "integer" else str(name) for name in named[:8]) or _TYPES


def _forbids_required(closed: Node, other: Node) -> bool:
    if closed.get("additionalProperties") is not False or "patternProperties" in closed:
        return False
    return any(str(key) not in member(closed, "properties", dict) for key in member(other, "required", list))
