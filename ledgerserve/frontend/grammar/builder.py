"""Turns what a request asks of its output into an llguidance grammar that is known to compile."""

import asyncio
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import msgspec
from llguidance import regex_to_lark

from ledgerserve.frontend.body import check_nesting
from ledgerserve.frontend.grammar.checker import find_fault
from ledgerserve.frontend.grammar.gbnf import gbnf_to_lark
from ledgerserve.frontend.grammar.schema import rewrite
from ledgerserve.protocol.errors import RequestError

MAX_GRAMMAR_BYTES = 2**20
# Enough for pretty-printing. Unbounded, a model that likes whitespace would never close the value.
JSON_WHITESPACE = r"\x20|\n[\x20\t]{0,16}"
ANY_TEXT = "/(?s:.*)/"

Schema = dict[str, Any]


@dataclass(frozen=True)
class OutputFormat:
    kind: Literal["json_schema", "regex", "ebnf", "lark"]
    source: Schema | str  # A schema may also be JSON text.
    param: str  # The field to blame.
    strict: bool = True  # False lets a schema lose the keywords that cannot be enforced.

    @classmethod
    def json_object(cls, param: str) -> Self:
        return cls("json_schema", {"type": "object"}, param)


class GrammarBuilder:
    """A Lark grammar being written, rule by rule. Each method returns an expression for use in later rules."""

    def __init__(self, param: str, token_ids: Mapping[str, int] | None = None) -> None:
        """`token_ids` has the markers that are single tokens. `param` is blamed where no narrower field is."""
        self._param, self._token_ids = param, token_ids or {}
        self._rules: list[str] = []
        self._params: list[str] = []  # For each line.
        self._size = 0

    def rule(self, body: str, param: str | None = None) -> str:
        return self._define(f"r{len(self._rules)}", body, param)

    def lexeme(self, body: str, param: str | None = None) -> str:
        return self._define(f"T{len(self._rules)}", body, param)

    def marker(self, marker: str) -> str:
        return f"<[{self._token_ids[marker]}]>" if marker in self._token_ids else literal(marker)

    def text(self, without: Sequence[str]) -> str:
        """Any text that spells none of these markers. Parsers read text, so a spelled marker would count as one."""
        return self.lexeme(f"{ANY_TEXT} & ~({ANY_TEXT} {either([literal(marker) for marker in without])} {ANY_TEXT})")

    def json(self, schema: Schema, param: str, strict: bool = True) -> str:
        """Unless `strict`, what cannot be enforced is left out. Otherwise `compile` refuses it by name."""
        _check_size(len(json.dumps(schema, separators=(",", ":"))), param)  # Before the rewrite, which takes longer.
        # A schema's own options could turn off enforcement, or the bound on whitespace.
        schema = rewrite(schema, param, strict=strict) | {"x-guidance": {"whitespace_pattern": JSON_WHITESPACE}}
        return self.rule(f"%json {json.dumps(schema, separators=(',', ':'))}", param)

    def output(self, format: OutputFormat) -> str:
        source, param = format.source, format.param
        if not isinstance(source, str):
            return self.json(source, param, format.strict)
        _check_size(len(source), param)
        if format.kind == "json_schema":
            return self.json(_load_schema(source, param), param, format.strict)
        if format.kind == "regex":
            return self.lexeme(f"/{regex_to_lark(source, 'dw')}/" if source else '""', param)
        if format.kind == "lark":  # Nested, so that its names are its own.
            return self.rule("%lark {\n" + source.removeprefix("\ufeff") + "\n}", param)
        root, rules = gbnf_to_lark(source, param)
        for name, body in rules.items():
            self._define(name, body, param)
        return root

    async def compile(self, start: str) -> str:
        """The finished grammar, or a `RequestError` that says what in it cannot be enforced."""
        self._define("start", start, None)
        lark = "\n".join(self._rules)
        if not (fault := await find_fault(lark)):
            return lark
        param = self._param
        if place := re.match(r"(?:at )?(?:(\d+)\(\d+\): )+", fault):
            param, fault = self._params[min(int(place[1]), len(self._params)) - 1], fault[place.end() :]
        # What follows the reason is an excerpt of our grammar, or the parser's state.
        reason = re.split(r"\n\s*\d+ \||\n<state>", fault)[0].strip()
        reason = re.sub(r"Enable 'coerce_one_of'.*", "Use anyOf.", reason)  # That option is not the client's to set.
        raise RequestError(f"`{param}` cannot be enforced. Remove or simplify the part at fault: {reason}", param)

    def _define(self, name: str, body: str, param: str | None) -> str:
        self._rules.append(f"{name}: {body}")
        self._params += [param or self._param] * (body.count("\n") + 1)
        self._size += len(self._rules[-1].encode()) + 1
        _check_size(self._size, self._param)  # As it grows: a small schema can make a grammar of any size.
        return name


async def output_grammar(format: OutputFormat) -> str:
    """The grammar of an output that is `format` and nothing else."""
    grammar = GrammarBuilder(format.param)
    return await grammar.compile(await asyncio.to_thread(grammar.output, format))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(options: Sequence[str]) -> str:
    return f"({' | '.join(options)})"


def moved(schema: Any, pointer: str) -> Any:
    """`schema` with its references adjusted for a new place, `pointer`, inside another schema."""
    if isinstance(schema, list):
        return [moved(item, pointer) for item in schema]
    if not isinstance(schema, dict):
        return schema
    at_root_only = [key for key in ("$id", "$schema") if isinstance(schema.get(key), str)]
    result = {key: moved(value, pointer) for key, value in schema.items() if key not in at_root_only}
    if isinstance(target := schema.get("$ref"), str) and (target == "#" or target.startswith("#/")):
        result["$ref"] = pointer + target[1:]
    return result


def _check_size(size: int, param: str) -> None:
    if size > MAX_GRAMMAR_BYTES:
        raise RequestError(f"`{param}` makes a grammar of more than {MAX_GRAMMAR_BYTES} bytes. Make it smaller.", param)


def _load_schema(text: str, param: str) -> Schema:
    check_nesting(text.encode(), param)
    try:
        return msgspec.json.decode(text, type=Schema)
    except msgspec.DecodeError as error:
        raise RequestError(f"`{param}` must be a JSON Schema object: {error}.", param) from None
