"""Writes messages and tools as the dictionaries that a chat template reads."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Literal

from ledgerserve.frontend.chat.conversation import Message, Role, Tool, ToolCall
from ledgerserve.frontend.images.marks import as_parts
from ledgerserve.frontend.parsing.formats import SHORT_ID
from ledgerserve.frontend.parsing.scanner import load

THINKING_PART = "content"  # As a `reasoning_key`: a part of type `thinking` at the start of the content.


@dataclass(frozen=True)
class InputForm:
    """The defaults are what most templates read."""

    roles_in_parts: frozenset[Role] = frozenset()  # Their content is a list of parts.
    images_in_parts: bool = False  # So is that of a user's message with an image.
    no_content: str | None = ""  # Of a message that has only calls.
    omits_null: bool = False  # As transformers does with a null content, which not every template survives.
    arguments_as_text: bool = False
    # "short" is nine letters or digits, and "long" at least nine characters.
    # "named" is `functions.NAME:N`, for templates that write the id and no name.
    ids: Literal["any", "short", "long", "named"] = "any"
    named_results: bool = False
    complete_tools: bool = False  # Each has a description and properties.
    reasoning_key: str = "reasoning_content"
    needs_reasoning: bool = False  # In each of the assistant's messages, even if empty.

    def messages(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        written, numbers = [], count()
        sent: dict[str, ToolCall] = {}  # By the client's id.
        for message in messages:
            if message.tool_calls:
                calls = tuple(replace(c, id=self._id(c.id, c.name, next(numbers))) for c in message.tool_calls)
                sent.update(zip((call.id for call in message.tool_calls), calls, strict=True))
                message = replace(message, tool_calls=calls)
            if message.role == "tool":
                call = sent.get(message.tool_call_id) or ToolCall(self._id(message.tool_call_id), "", "")
                name = message.name or (call.name if self.named_results else None)
                message = replace(message, tool_call_id=call.id, name=name)
            written.append(self._message(message))
        return written

    def tools(self, tools: Sequence[Tool]) -> list[dict[str, Any]]:
        return [{"type": "function", "function": self.function(tool)} for tool in tools]

    def function(self, tool: Tool) -> dict[str, Any]:
        description, parameters = tool.description, tool.parameters
        if self.complete_tools:
            description, parameters = description or "", parameters or {"type": "object"}
            parameters = parameters | {"properties": parameters.get("properties", {})}
        given = {"name": tool.name, "description": description, "parameters": parameters, "strict": tool.strict}
        return {key: value for key, value in given.items() if value is not None}

    def _message(self, message: Message) -> dict[str, Any]:
        parts = as_parts(message.content)
        shows_images = self.images_in_parts and message.role == "user" and len(parts) > 1
        content: Any = parts if shows_images or message.role in self.roles_in_parts else message.content
        if message.tool_calls and not content:
            content = self.no_content
        optional = {
            "name": message.name,
            "reasoning_content": message.reasoning,
            "tool_calls": [self._call(call) for call in message.tool_calls],
            "tool_call_id": message.tool_call_id,
        }
        if self.reasoning_key != THINKING_PART:
            optional[self.reasoning_key] = message.reasoning
        elif message.reasoning:
            content = [{"type": "thinking", "thinking": message.reasoning}, *parts]
        # Templates test whether a key is there, so those with nothing to say are left out.
        is_omitted = self.omits_null and message.is_null and message.tool_calls and not content
        required = {"role": message.role} | ({} if is_omitted else {"content": content})
        if self.needs_reasoning and message.role == "assistant":
            required["reasoning_content"] = ""
        return required | {key: value for key, value in optional.items() if value}

    def _call(self, call: ToolCall) -> dict[str, Any]:
        arguments: Any = arguments_of(call)
        if self.arguments_as_text:
            arguments = call.arguments if arguments else "{}"
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _id(self, id: str, name: str = "", number: int = 0) -> str:
        if self.ids == "named" and name and not re.fullmatch(rf"functions\.{re.escape(name)}:\d+", id):
            return f"functions.{name}:{number}"
        if (self.ids == "short" and not re.fullmatch(SHORT_ID, id)) or (self.ids == "long" and len(id) < 9):
            return hashlib.sha256(id.encode()).hexdigest()[:9]
        return id


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """A call that was cut off has no arguments, yet the conversation must go on."""
    arguments = load(call.arguments)
    return arguments if isinstance(arguments, dict) else {}
