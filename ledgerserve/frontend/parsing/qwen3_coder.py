"""The tool-call format of Qwen3-Coder and Qwen3.5. Strings are bare, so only the schema tells "1" from 1."""

import json
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from ledgerserve.frontend.chat.conversation import Tool
from ledgerserve.frontend.grammar.builder import GrammarBuilder, Schema, either, literal, moved
from ledgerserve.frontend.parsing.reply import ReplyBuilder
from ledgerserve.frontend.parsing.scanner import Reading, Scanner, load
from ledgerserve.frontend.parsing.tool_call_format import (
    ANNOTATIONS,
    PLAIN_OBJECT,
    ToolCallFormat,
    Tools,
    arguments_schema,
)
from ledgerserve.protocol.errors import RequestError

NAME = re.compile(r"[^<>\n]*")
BARE_STRING = ANNOTATIONS | {"type", "enum", "default"}
PYTHON_WORDS = {"True": True, "False": False, "None": None}  # The template prints values as Python does.
JSON_TYPES = {
    dict: {"object"},
    list: {"array"},
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    type(None): {"null"},
}


class Qwen3Coder(ToolCallFormat):
    """<tool_call><function=f><parameter=city>Oslo</parameter></function></tool_call>"""

    name = "qwen3_coder"
    openers = ("<tool_call>", "<function=")  # The models often leave out the first.
    markers = ("<tool_call>", "</tool_call>")

    def read(self, opener: str, scanner: Scanner, tools: Tools, reply: ReplyBuilder) -> Reading[None]:
        if opener == "<tool_call>" and not (yield from scanner.take_after_space("<function=")):
            return
        name = yield from scanner.run(NAME)
        if name not in tools or not (yield from scanner.take(">")):
            return
        reply.start_call(name)
        reply.arguments("{")
        root, separator = tools[name].parameters or {}, ""
        while (yield from scanner.take_after_space("<parameter=")):
            key = yield from scanner.run(NAME)
            reply.arguments(f"{separator}{_dump(key)}: ")
            separator = ", "
            if not (yield from scanner.take(">")) or not (yield from _read_value(scanner, root, key, reply)):
                return
        closed = yield from scanner.take_after_space("</function>")
        if (yield from scanner.take_after_space("</tool_call>")) or closed:
            reply.arguments("}")
            reply.end_call()

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        lines = []
        for name, values in calls:
            lines += ["<tool_call>", f"<function={name}>"]
            for key, value in values.items():
                lines += [f"<parameter={key}>", value if isinstance(value, str) else _dump(value), "</parameter>"]
            lines += ["</function>", "</tool_call>"]
        return "\n".join(lines)

    def enforce(self, grammar: GrammarBuilder, tools: Sequence[Tool], *, one_call: bool) -> str:
        text = grammar.text_then(grammar.text(without=["</parameter>"]), "\n</parameter>\n")
        functions = [f"{literal(f'<function={tool.name}>')} {_parameters(grammar, tool, text)}" for tool in tools]
        call = grammar.rule(rf'"\n" {either(functions)} "</function>\n" {grammar.marker("</tool_call>")}')
        return call if one_call else rf'{call} ("\n" {grammar.marker("<tool_call>")} {call})*'


def _parameters(grammar: GrammarBuilder, tool: Tool, text: str) -> str:
    root = arguments_schema(tool)
    properties, required = root.get("properties"), root.get("required", [])
    names_none = root.keys() <= PLAIN_OBJECT and not properties and not required
    if names_none and root.get("additionalProperties", True) is True:
        return rf'"\n" ("<parameter=" /[^<>\n]+/ ">\n" {text})*'
    properties = properties or {}
    faults = sorted(root.keys() - PLAIN_OBJECT)
    if not isinstance(properties, dict) or not all(NAME.fullmatch(key) for key in properties):
        faults.append("properties")
    elif not isinstance(required, list) or not all(str(key) in properties for key in required):
        faults.append("required")
    if faults:
        raise RequestError(
            f"`{faults[0]}` in `{tool.param}` cannot be enforced in this model's form of tool calls. "
            "List every argument under `properties`.",
            tool.param,
        )
    parts = [r'"\n"']
    for key, schema in properties.items():
        if _is_bare_string(schema := _resolve(root, schema)) and "enum" in schema:
            value = either([literal(f"{choice}\n</parameter>\n") for choice in schema["enum"]])
        elif _is_bare_string(schema):
            value = text
        else:
            alone: Schema = {"allOf": [moved(schema, "#/$defs/root")]}
            if '"$ref"' in _dump(schema):
                alone |= {"$defs": {"root": moved(root, "#/$defs/root")}}
            value = rf'{grammar.json(alone, tool.param)} "\n</parameter>\n"'
        head = literal(f"<parameter={key}>\n")
        parts.append(f"({head} {value}){'' if key in required else '?'}")
    return " ".join(parts)


def _read_value(scanner: Scanner, root: Schema, key: str, reply: ReplyBuilder) -> Reading[bool]:
    """False if the value is never closed."""
    properties = root.get("properties")
    schema = _resolve(root, properties.get(key)) if isinstance(properties, dict) else None
    # A newline beside the marker tells it from the same characters inside a JSON string.
    ends = ("\n</parameter>", "</parameter>\n") if (yield from scanner.take("\n")) else ("</parameter>",)
    if _is_bare_string(schema):
        reply.arguments('"')
        closed = yield from scanner.until(ends, lambda text: reply.arguments(_dump(text)[1:-1]))
        reply.arguments('"' if closed else "")
        return closed is not None
    pieces: list[str] = []
    if closed := (yield from scanner.until(ends, pieces.append)):
        reply.arguments(_dump(_convert("".join(pieces), _types(root, schema))))
    return closed is not None


def _convert(text: str, types: set[str]) -> Any:
    value = PYTHON_WORDS.get(text.strip(), load(text))
    if value is msgspec.UNSET or ("string" in types and not JSON_TYPES[type(value)] & types):
        return text
    return value


def _is_bare_string(schema: Any) -> bool:
    """A string with other constraints is enforced as JSON, in quotes."""
    if not isinstance(schema, dict) or schema.get("type") != "string" or not schema.keys() <= BARE_STRING:
        return False
    choices = schema.get("enum", [""])
    return isinstance(choices, list) and bool(choices) and all(isinstance(c, str) and "</" not in c for c in choices)


def _resolve(root: Schema, schema: Any) -> Any:
    """The definition, if `schema` is no more than a reference to one."""
    if isinstance(schema, dict) and schema.keys() - ANNOTATIONS - {"default"} == {"$ref"}:
        match str(schema["$ref"]).split("/"):
            case ["#", section, name] if isinstance(root.get(section), dict):
                return root[section].get(name, schema)
    return schema


def _types(root: Schema, schema: Any) -> set[str]:
    """The types that a value may have. Empty if the schema does not plainly say."""
    if not isinstance(schema, dict):
        return set()
    options = schema.get("anyOf") or schema.get("oneOf")
    types: set[str] = set()
    for option in options if isinstance(options, list) else [schema]:
        match _resolve(root, option):
            case {"type": str(name)}:
                types.add(name)
            case {"type": list(names)}:
                types.update(map(str, names))
            case _:
                return set()
    return types


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
