"""The tool-call formats whose arguments are a JSON object: Hermes and Qwen, Llama 3, and Mistral's two."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from ledgerserve.frontend.chat.conversation import Tool
from ledgerserve.frontend.grammar.builder import GrammarBuilder, either, literal, moved
from ledgerserve.frontend.parsing.reply import ReplyBuilder
from ledgerserve.frontend.parsing.scanner import SPACE, Reading, Scanner, load
from ledgerserve.frontend.parsing.tool_call_format import ToolCallFormat, Tools, arguments_schema

NAME = re.compile(r"[\w.:/-]*")
CALL_KEYS = ("name", "arguments", "parameters", "id", "type")
MISTRAL_ID = "/[a-zA-Z0-9]{9}/"


class Hermes(ToolCallFormat):
    """<tool_call>{"name": "f", "arguments": {}}</tool_call>"""

    name = "hermes"
    openers = ("<tool_call>",)
    markers = ("<tool_call>", "</tool_call>")

    def read(self, opener: str, scanner: Scanner, tools: Tools, reply: ReplyBuilder) -> Reading[None]:
        yield from _read_objects(scanner, tools, reply)
        yield from scanner.take_after_space("</tool_call>")

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        return "\n".join(f"<tool_call>\n{_dump(name=name, arguments=values)}\n</tool_call>" for name, values in calls)

    def enforce(self, grammar: GrammarBuilder, tools: Sequence[Tool], *, one_call: bool) -> str:
        call = grammar.rule(rf'"\n" {_open_object(grammar, tools)} "}}\n" {grammar.marker("</tool_call>")}')
        return call if one_call else rf'{call} ("\n" {grammar.marker("<tool_call>")} {call})*'


class Llama3(ToolCallFormat):
    """{"name": "f", "parameters": {}}, with or without <|python_tag|> before it."""

    name = "llama3"
    openers = markers = ("<|python_tag|>",)
    opener_is_optional = one_call_per_message = True

    def read(self, opener: str, scanner: Scanner, tools: Tools, reply: ReplyBuilder) -> Reading[None]:
        while (yield from _read_object(scanner, tools, reply, unmarked=not opener)):
            yield from scanner.take_after_space(";")

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        return "; ".join(_dump(name=name, parameters=values) for name, values in calls)

    def enforce(self, grammar: GrammarBuilder, tools: Sequence[Tool], *, one_call: bool) -> str:
        # A schema for the whole call. A literal `{"name"` would win the lexer over from an answer that is JSON too.
        def call(tool: Tool) -> str:
            parameters = moved(arguments_schema(tool), "#/properties/parameters")
            properties = {"name": {"const": tool.name}, "parameters": parameters}
            whole = {"properties": properties, "required": list(properties), "additionalProperties": False}
            return grammar.json({"type": "object"} | whole, tool.param)

        return grammar.rule(either([call(tool) for tool in tools]))


class Mistral(ToolCallFormat):
    """[TOOL_CALLS][{"name": "f", "arguments": {}}], or since 2025 [TOOL_CALLS]f[ARGS]{}. Reads both."""

    name = "mistral"
    openers = ("[TOOL_CALLS]",)
    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")

    def __init__(self, *, listed: bool) -> None:
        self._listed = listed

    def read(self, opener: str, scanner: Scanner, tools: Tools, reply: ReplyBuilder) -> Reading[None]:
        yield from scanner.run(SPACE)
        if not (name := (yield from scanner.run(NAME))):
            yield from _read_objects(scanner, tools, reply)
            return
        if (yield from scanner.take("[CALL_ID]")):
            yield from scanner.run(NAME)
        yield from scanner.take("[ARGS]")
        yield from scanner.run(SPACE)
        if name in tools and (yield from scanner.sees("{")):
            yield from _stream_arguments(name, scanner, reply)

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        if self._listed:
            return f"[TOOL_CALLS][{', '.join(_dump(name=name, arguments=values) for name, values in calls)}]"
        return "".join(f"[TOOL_CALLS]{name}[ARGS]{json.dumps(values, ensure_ascii=False)}" for name, values in calls)

    def enforce(self, grammar: GrammarBuilder, tools: Sequence[Tool], *, one_call: bool) -> str:
        if self._listed:
            call = grammar.rule(rf'{_open_object(grammar, tools)} (", \"id\": \"" {MISTRAL_ID} "\"")? "}}"')
            return f'" "? "[" {call} "]"' if one_call else f'" "? "[" {call} (", " {call})* "]"'
        middle = f"({grammar.marker('[CALL_ID]')} {MISTRAL_ID})? {grammar.marker('[ARGS]')}"
        call = grammar.rule(either([f"{literal(tool.name)} {middle} {_arguments(grammar, tool)}" for tool in tools]))
        return call if one_call else f"{call} ({grammar.marker('[TOOL_CALLS]')} {call})*"

    def history_id(self, id: str) -> str:
        """Mistral's templates insist on nine letters or digits."""
        return id if re.fullmatch(MISTRAL_ID.strip("/"), id) else hashlib.sha256(id.encode()).hexdigest()[:9]


def _dump(**members: Any) -> str:
    return json.dumps(members, ensure_ascii=False)


def _arguments(grammar: GrammarBuilder, tool: Tool) -> str:
    return grammar.json(arguments_schema(tool), tool.param)


def _open_object(grammar: GrammarBuilder, tools: Sequence[Tool]) -> str:
    """A call to one of `tools`, up to its closing brace."""
    heads = [literal(f'{{"name": "{tool.name}", "arguments": ') for tool in tools]
    return either([f"{head} {_arguments(grammar, tool)}" for head, tool in zip(heads, tools, strict=True)])


def _read_objects(scanner: Scanner, tools: Tools, reply: ReplyBuilder) -> Reading[None]:
    """One call, or a list of them."""
    listed = yield from scanner.take_after_space("[")
    while (yield from _read_object(scanner, tools, reply)) and listed:
        yield from scanner.take_after_space(",")
    if listed:
        yield from scanner.take_after_space("]")


def _read_object(scanner: Scanner, tools: Tools, reply: ReplyBuilder, *, unmarked: bool = False) -> Reading[bool]:
    """Reads one call, whatever the order of its keys. Reads nothing if the text turns out not to be one."""
    start, calls = scanner.at, reply.calls
    name = arguments = None
    going = yield from scanner.take_after_space("{")
    while going and (key := (yield from _read_value(scanner))) in CALL_KEYS:
        yield from scanner.take_after_space(":")
        yield from scanner.run(SPACE)
        is_arguments = key in ("arguments", "parameters")
        if is_arguments and name and reply.calls == calls and (yield from scanner.sees("{")):
            yield from _stream_arguments(name, scanner, reply)
        elif is_arguments:
            value = yield from _read_value(scanner)
            arguments = load(value) if isinstance(value, str) else value
        elif key == "name":
            name = yield from _read_value(scanner)
            if not isinstance(name, str) or name not in tools:
                break
        else:
            yield from _read_value(scanner)
        going = yield from scanner.take_after_space(",")
    closed = not going and (yield from scanner.take_after_space("}"))
    if arguments is None and not unmarked:  # With no opener, a bare name may be an answer in JSON.
        arguments = {}
    if reply.calls == calls and closed and name and isinstance(arguments, dict):
        reply.start_call(name)
        reply.arguments(json.dumps(arguments, ensure_ascii=False))
        reply.end_call()
    if reply.calls == calls:
        scanner.at = start
    return reply.calls > calls


def _read_value(scanner: Scanner) -> Reading[Any]:
    pieces: list[str] = []
    yield from scanner.run(SPACE)
    yield from scanner.json(pieces.append)
    return load("".join(pieces))


def _stream_arguments(name: str, scanner: Scanner, reply: ReplyBuilder) -> Reading[None]:
    reply.start_call(name)
    if (yield from scanner.json(reply.arguments)):
        reply.end_call()
