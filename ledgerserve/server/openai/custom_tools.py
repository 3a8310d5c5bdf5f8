"""OpenAI's custom tools, whose input is free text. A model knows only functions, so it sees one with one string."""

import json
import re
from typing import Literal

import msgspec

from ledgerserve.frontend.body import needed
from ledgerserve.frontend.chat.conversation import Tool, ToolCall
from ledgerserve.frontend.grammar.builder import Schema
from ledgerserve.frontend.grammar.lark import lark_to_regex
from ledgerserve.frontend.parsing.scanner import load

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# Up to the closing quote, or to an escape that may be unfinished. The first half of a pair waits for the second.
_SETTLED = re.compile(
    r'(?s)(?:[^"\\]|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u\w{4}(?!(?:\\(?:u\w{0,3})?)?\Z)|\\u(?=\w{0,3}\W))*+'
)
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]')


class Grammar(msgspec.Struct, omit_defaults=True):
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class InputFormat(Grammar, omit_defaults=True, kw_only=True):
    """Responses has the grammar's fields here, and chat under `grammar`."""

    type: Literal["text", "grammar"]
    grammar: Grammar | None = None


def custom_tool(name: str, description: str | None, format: InputFormat | None, at: str) -> Tool:
    if format is None or format.type == "text":
        return Tool(name, description, _schema(description="The tool's whole input, as plain text."), param=at)
    grammar, at = (format.grammar, f"{at}.format.grammar") if format.grammar else (format, f"{at}.format")
    syntax, definition = needed(grammar.syntax, f"{at}.syntax"), needed(grammar.definition, f"{at}.definition")
    regex = lark_to_regex(definition, f"{at}.definition") if syntax == "lark" else definition
    shown = _schema(description=f"The tool's whole input, as plain text in this {syntax} grammar:\n{definition}")
    return Tool(name, description, shown, True, f"{at}.definition", enforced=_schema(pattern=f"^(?:{regex})$"))


def custom_call(id: str, name: str, input: str) -> ToolCall:
    return ToolCall(id, name, msgspec.json.encode({"input": input}).decode())


def _schema(**input: str) -> Schema:
    return {"type": "object", "properties": {"input": {"type": "string", **input}}, "required": ["input"]}


class InputReader:
    """Reads a call's input out of its arguments as they come, alike however they are cut."""

    def __init__(self) -> None:
        self._unread, self._is_open = "", False

    def feed(self, arguments: str, *, last: bool = False) -> str:
        self._unread += arguments
        if not self._is_open:
            if not (opening := _OPENING.match(self._unread)):
                return _misnamed(self._unread) if last else ""
            self._unread, self._is_open = self._unread[opening.end() :], True
        settled = _SETTLED.match(self._unread)
        assert settled is not None
        self._unread = self._unread[settled.end() :]
        return _ESCAPES.sub(_unescape, settled[0])


def input_of(arguments: str) -> str:
    return InputReader().feed(arguments, last=True)


def _unescape(escapes: re.Match[str]) -> str:
    text: str = json.loads(f'"{escapes[0]}"')
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _misnamed(arguments: str) -> str:
    """A model may give the string a name of its own. Anything else goes to the tool as it was written."""
    if not isinstance(given := load(arguments), dict):
        return arguments
    text = given.get("input", next(iter(given.values())) if len(given) == 1 else None)
    return text if isinstance(text, str) else arguments if given else ""
