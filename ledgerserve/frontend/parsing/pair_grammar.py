"""The grammar of arguments that are written one by one, with values spelled as the model spells them."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ledgerserve.frontend.chat.conversation import Tool
from ledgerserve.frontend.grammar.builder import Schema, either, literal, moved
from ledgerserve.frontend.parsing.formats import Pairs
from ledgerserve.frontend.parsing.pattern import QUOTES, opening
from ledgerserve.frontend.parsing.scanner import dump
from ledgerserve.frontend.parsing.schemas import (
    INEXACT,
    PLAIN_OBJECT,
    arguments_schema,
    branches,
    is_bare,
    properties_of,
    string_regexes,
    type_of,
)
from ledgerserve.frontend.parsing.speller import Speller
from ledgerserve.protocol.errors import RequestError

_WORDS = {True: ("true", "True"), False: ("false", "False"), None: ("null", "None")}
_ESCAPED = r"""/%s([^%s\\\x00-\x1f]|\\["'\\bfnrt]|\\u[0-9a-cA-C][0-9a-fA-F]{3})*%s/"""
_INNER_KEY = r"""/[^:,{}\[\]<"'\s][^:,{}\[\]<"'\n]*/"""
_MAX_DEPTH = 8  # Of values in a notation other than JSON. Deeper ones are JSON.
_ANY = [{"type": type} for type in ("string", "number", "boolean", "null", "array", "object")]


class PairGrammar:
    """One tool's arguments. A schema that cannot be spelled in the model's notation is enforced as JSON."""

    def __init__(self, spell: Speller, pairs: Pairs, tool: Tool) -> None:
        self._spell, self._grammar, self._pairs, self._tool = spell, spell.grammar, pairs, tool
        self._root = arguments_schema(tool)
        self._literals: dict[tuple[int, int], str] = {}
        self._nested_pairs: dict[tuple[str | None, int, int], str] = {}
        self._texts: dict[tuple[str, ...], str] = {}

    def arguments(self) -> str:
        pairs, objects = self._pairs, branches(self._root, self._root)
        if not self._tool.strict:
            objects = [_loosened(one) for one in objects]
        if fault := next(filter(None, map(_object_fault, objects)), None if objects else "enum"):
            raise RequestError(
                f"`{fault}` in `{self._tool.param}` cannot be enforced in this model's format of tool calls. "
                "List every argument under `properties`.",
                self._tool.param,
            )
        separator = self._spell(pairs.separator) if pairs.separator else ""
        empty = f"{literal(pairs.empty)}?" if pairs.empty else '""'
        return self._grammar.rule(either([self._members(one, self._pair, separator, empty) for one in objects]))

    def _members(self, schema: Schema, member: Callable[[str | None, Any], str], separator: str, empty: str) -> str:
        """Members in the order of `properties`, or of the alphabet. If it lists none, any that the schema allows."""
        rule, properties, required = self._grammar.rule, properties_of(schema), schema.get("required", [])
        if not properties and (extra := schema.get("additionalProperties", True)) is not False:
            free = rule(member(None, extra))
            return either([f"{free} ({separator} {free})*", empty])
        members = {key: rule(member(key, value), self._tool.param) for key, value in properties.items()}
        orders = [list(members), sorted(members, key=str.lower)][: 1 + self._pairs.is_sorted]
        options = [] if required else [empty]
        for order in orders:
            firsts, rest = list[str](), ""
            for key in reversed(order):
                firsts = [f"{members[key]} {rest}", *([] if key in required else firsts)]
                rest = rule(f"({separator} {members[key]}){'' if key in required else '?'} {rest}")
            options += firsts
        return either(options)

    def _pair(self, key: str | None, schema: Any, depth: int = 0) -> str:
        pairs, spell = self._pairs, self._spell
        slots = {} if key is None else {"$key": key}
        if pairs.quote:
            after = spell(pairs.after, slots) if pairs.after else ""
            return f"{spell(pairs.before, slots)} {self._literal(schema, 0)} {after}"
        by_word: dict[str, list[str]] = {}
        for types, value in [*self._bare(schema, slots), *self._nested(schema, slots, depth)]:
            for word in {pairs.type_words.get(type, "") for type in types}:
                by_word.setdefault(word, []).append(value)
        return either([f"{spell(pairs.before, slots | {'$type': w})} {either(by_word[w])}" for w in sorted(by_word)])

    def _bare(self, schema: Any, slots: Mapping[str, str]) -> list[tuple[Sequence[str], str]]:
        """The ways to write a value and its closing tag, each with the types that it may have."""
        pairs, options = self._pairs, branches(self._root, schema)
        after, ends = pairs.after, [end for end in (opening(pairs.after), opening(pairs.before)) if end]
        closing, types = self._spell(after, slots), [one.get("type", "string") for one in options]
        has_ends = any(end in dump(one["enum"]) for one in options if "enum" in one for end in ends)
        if not options or not is_bare(options) or has_ends:
            return [(types or ["string"], f"{self._json(schema)} {closing}")]
        if {} in options:
            return [([*pairs.type_words, "string"], self._spell(after, slots, text=self._text(ends)))]
        if pairs.inner_quote == '"' and not {"string", "boolean", "null"} & set(types):
            return [(types, f"{self._json(schema)} {closing}")]
        ways: list[tuple[Sequence[str], str]] = []
        for type, one in zip(types, options, strict=True):
            if words := (one.get("enum") if type == "string" else _words(one)):
                ways += [([type], self._spell(after, slots, prefix=word)) for word in words]
            elif type == "string":
                # A string that looks like a list or an object would be read as one.
                unlike = [r"~/\s*[\[{](?s:.*)/"] if {"array", "object"} & set(types) else []
                text = self._text(ends, *(string_regexes(one) or ()), *unlike)
                ways.append(([type], self._spell(after, slots, text=text)))
            else:
                ways.append(([type], f"{self._branch(one, 0)} {closing}"))
        return ways

    def _nested(self, schema: Any, slots: Mapping[str, str], depth: int) -> Iterator[tuple[Sequence[str], str]]:
        """As `_bare`, for lists and objects that are written as more pairs. Only listed keys can name a closing tag."""
        pairs, options = self._pairs, branches(self._root, schema)
        if (
            not pairs.list_key
            or not slots
            or depth >= _MAX_DEPTH
            or any(o.get("type") in ("string", None) for o in options)
        ):
            return

        def member(key: str | None, schema: Any) -> str:
            if (found := (key, id(schema), depth)) not in self._nested_pairs:
                self._nested_pairs[found] = self._grammar.rule(self._pair(key, schema, depth + 1), self._tool.param)
            return self._nested_pairs[found]

        closing, separator = self._spell(pairs.after, slots), self._spell(pairs.separator) if pairs.separator else ""
        for one in options:
            if one["type"] == "object" and properties_of(one) and not _object_fault(one):
                members = self._members(one, member, separator, '""')
                yield ["object"], f"{members} {closing}"
            elif one["type"] == "array" and _is_plain_list(one):
                yield ["array"], f"{_items(one, member(pairs.list_key, one.get('items', True)), separator)} {closing}"

    def _literal(self, schema: Any, depth: int) -> str:
        if (key := (id(schema), depth)) not in self._literals:
            options = branches(self._root, schema)
            if not options or not is_bare(options) or depth > _MAX_DEPTH:
                self._literals[key] = self._json(schema)
            else:
                ways = [self._branch(one, depth) for one in (_ANY if {} in options else options)]
                self._literals[key] = self._grammar.rule(either(ways), self._tool.param)
        return self._literals[key]

    def _branch(self, branch: Schema, depth: int) -> str:
        type, pairs = branch.get("type"), self._pairs
        if words := _words(branch):
            return either([literal(word) for word in words])
        if type == "string":
            return self._string(branch, pairs.inner_quote if depth else pairs.quote, depth)
        if pairs.inner_quote == '"':
            return self._json(branch)
        comma = '"," " "?'
        if type == "object" and not _object_fault(branch):
            members = self._members(branch, lambda key, value: self._member(key, value, depth + 1), comma, '""')
            return f'"{{" {members} "}}"'
        if type == "array" and _is_plain_list(branch):
            items = _items(branch, self._literal(branch.get("items", True), depth + 1), comma)
            return f'"[" {items} "]"'
        return self._json(branch)

    def _member(self, key: str | None, schema: Any, depth: int) -> str:
        if self._pairs.inner_quote in QUOTES:
            name = self._string({"type": "string"} | ({} if key is None else {"enum": [key]}), "'", depth)
        else:
            name = _INNER_KEY if key is None else literal(key)
        return f'{name} ":" " "? {self._literal(schema, depth)}'

    def _string(self, branch: Schema, quote: str, depth: int) -> str:
        spell, regexes, choices = self._spell, string_regexes(branch) or [], branch.get("enum", ())
        if quote in QUOTES and (depth or self._pairs.escapes):
            if choices:
                return either([literal(text) for one in choices for text in dict.fromkeys([dump(one), repr(one)])])
            if not regexes:
                return either([_ESCAPED % (one, one, one) for one in QUOTES])
            texts = {one: self._text([one, "\\"], *regexes) for one in QUOTES}
            return either([f"{literal(one)} {spell(one, text=text)}" for one, text in texts.items()])
        if choices:
            return f"{spell(quote)} {either([spell(quote, prefix=one) for one in choices])}"
        return f"{spell(quote)} {spell(quote, text=self._text([quote], *regexes))}"

    def _text(self, without: Sequence[str], *regexes: str) -> str:
        if (key := (*without, *regexes)) not in self._texts:
            text = self._grammar.text(without=without)
            self._texts[key] = self._grammar.lexeme(" & ".join([text, *regexes]), self._tool.param)
        return self._texts[key]

    def _json(self, schema: Any) -> str:
        alone: Schema = {"allOf": [moved(schema, "#/$defs/root")]}
        if '"$ref"' in dump(schema):
            alone |= {"$defs": {"root": moved(self._root, "#/$defs/root")}}
        return self._grammar.json(alone, self._tool.param, bool(self._tool.strict))


def _words(branch: Schema) -> list[str]:
    """Both spellings of a boolean or of null."""
    values = [value for value in _WORDS if type_of(value) == branch.get("type")]
    return [word for value in values if value in branch.get("enum", [value]) for word in _WORDS[value]]


def _is_plain_list(branch: Schema) -> bool:
    low, high = branch.get("minItems", 0), branch.get("maxItems", "")
    is_plain = branch.keys() <= {"type", "items", "minItems", "maxItems"} and isinstance(low, int)
    return is_plain and (high == "" or (isinstance(high, int) and high >= max(low, 2)))


def _items(branch: Schema, item: str, separator: str) -> str:
    low, high = branch.get("minItems", 0), branch.get("maxItems", "")
    return f"({item} ({separator} {item}){{{max(low - 1, 0)},{high and high - 1}}}){'' if low else '?'}"


def _loosened(schema: Schema) -> Schema:
    """Less the keywords that cannot be enforced member by member. A required key that is not listed takes any value."""
    plain, required = {key: value for key, value in schema.items() if key in PLAIN_OBJECT}, schema.get("required")
    listed = properties_of(schema)
    unlisted = {str(key): True for key in required if str(key) not in listed} if isinstance(required, list) else {}
    return plain | {"properties": listed | unlisted}


def _object_fault(schema: Schema) -> str | None:
    """The keyword that keeps an object from being enforced member by member."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if faults := sorted(schema.keys() - PLAIN_OBJECT):
        return "allOf" if faults[0] == INEXACT else faults[0]
    if not isinstance(properties, dict) or any(not key or re.search(r'[<>\n"(){}]', key) for key in properties):
        return "properties"
    if not isinstance(required, list) or not all(str(key) in properties for key in required):
        return "required"
    return None
