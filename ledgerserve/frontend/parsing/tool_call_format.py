"""A tool-call format is one family's way to write tool calls: how to read it, write it and enforce it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from ledgerserve.frontend.chat.conversation import Tool
from ledgerserve.frontend.grammar.builder import GrammarBuilder, Schema
from ledgerserve.frontend.parsing.reply import ReplyBuilder
from ledgerserve.frontend.parsing.scanner import Reading, Scanner
from ledgerserve.protocol.errors import RequestError

Tools = Mapping[str, Tool]

ANNOTATIONS = frozenset({"$schema", "$id", "$comment", "$defs", "definitions", "title", "description", "examples"})
PLAIN_OBJECT = ANNOTATIONS | {"type", "properties", "required", "additionalProperties", "default"}


class ToolCallFormat(ABC):
    name: str
    openers: tuple[str, ...]  # A call may begin with any of these; an enforced one begins with the first.
    markers: tuple[str, ...]  # Everything that a tokenizer might hold as one token.
    opener_is_optional = False  # At the start of a reply.
    one_call_per_message = False

    @abstractmethod
    def read(self, opener: str, scanner: Scanner, tools: Tools, reply: ReplyBuilder) -> Reading[None]:
        """Reads what follows `opener`. If it starts no call, the text is read again as content."""

    @abstractmethod
    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        """Calls, each a name and arguments, as the model would write them."""

    @abstractmethod
    def enforce(self, grammar: GrammarBuilder, tools: Sequence[Tool], *, one_call: bool) -> str:
        """The grammar of what follows the first opener, to the end of the last call."""

    def history_id(self, id: str) -> str:
        """A call's id as the format's templates want it."""
        return id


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
