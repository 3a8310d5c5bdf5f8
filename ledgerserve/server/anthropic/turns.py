"""The turns and content blocks of /v1/messages, and their translation into messages."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from ledgerserve.frontend import limits
from ledgerserve.frontend.body import convert, needed, unsupported_type
from ledgerserve.frontend.chat.conversation import Message, ToolCall
from ledgerserve.frontend.chat.translation import PART_SEPARATOR, TextBlock, document, text_of
from ledgerserve.frontend.images.marks import ImageSource
from ledgerserve.server.anthropic.tools import ClientTool, Toolbox


class Source(msgspec.Struct):
    type: str
    data: str | None = None
    url: str | None = None
    content: str | list[TextBlock] | None = None

    def text(self, at: str) -> str:
        if self.type == "text":
            return needed(self.data, f"{at}.data")
        if self.type == "content":
            return text_of(needed(self.content, f"{at}.content"), f"{at}.content")
        raise unsupported_type(at, self.type, "text or content as a document")

    def image(self, at: str) -> ImageSource:
        if self.type == "base64":  # The file itself says what it is, whatever the `media_type`.
            return ImageSource("data:;base64," + needed(self.data, f"{at}.source.data"), at)
        if self.type == "url":
            return ImageSource(needed(self.url, f"{at}.source.url"), at)
        raise unsupported_type(f"{at}.source", self.type, "base64 or url as an image")


class ChangedTool(msgspec.Struct):
    type: Literal["tool_reference", "tool_definition"]
    name: str | None = None
    definition: ClientTool | None = None


class ToolChange(msgspec.Struct):
    type: str
    tool: ChangedTool

    def change(self, at: str, tools: Toolbox) -> str:
        tool, at = self.tool, f"{at}.tool"
        if self.type == "tool_removal":
            return tools.remove(needed(tool.name, f"{at}.name"))
        if tool.type == "tool_reference":
            return tools.load(needed(tool.name, f"{at}.name"))
        return tools.define(needed(tool.definition, f"{at}.definition").tool(f"{at}.definition"))


class ShownBlock(TextBlock):
    """A block that becomes text, in a turn or in a tool's result."""

    source: str | Source | None = None
    title: str | None = None
    context: str | None = None
    content: Any = None
    tool_name: str | None = None

    def shown(self, at: str, tools: Toolbox) -> str:
        match self.type:
            case "text":
                return needed(self.text, f"{at}.text")
            case "document" if isinstance(self.source, Source):
                return document("document", self.source.text(f"{at}.source"), title=self.title, context=self.context)
            case "image" if isinstance(self.source, Source):
                return self.source.image(at).as_text()
            case "document" | "image":
                raise unsupported_type(f"{at}.source", type(self.source).__name__, "an object")
            case "search_result":
                blocks = convert(msgspec.to_builtins(self.content), list[TextBlock], f"{at}.content")
                text = text_of(blocks, f"{at}.content")
                return document(self.type, text, title=self.title, source=convert(self.source, str, f"{at}.source"))
            case "tool_reference":
                return tools.load(needed(self.tool_name, f"{at}.tool_name"))
        raise unsupported_type(
            at, self.type, "text, image, document, search_result, tool_reference or tool_result from the user"
        )


class ContentBlock(ShownBlock):
    """Every kind of block in one, so that a kind we lack is refused by its name."""

    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: str | list[ShownBlock] | dict[str, Any] | None = None  # Hosted tools' results are objects.
    is_error: bool | None = None
    tool: ChangedTool | None = None
    tool_changes: list[ToolChange] | None = None

    @property
    def is_summary(self) -> bool:
        """Of all earlier turns, which it replaces. A compaction that failed has no content."""
        return self.type == "compaction" and bool(self.content)

    def message(self, role: Literal["user", "assistant", "system"], at: str, tools: Toolbox) -> Message:
        match role, self.type:
            case _, "text":
                return Message(role, self.shown(at, tools))
            case _, "compaction":
                changes = [
                    one.change(f"{at}.tool_changes[{n}]", tools) for n, one in enumerate(self.tool_changes or ())
                ]
                summary = PART_SEPARATOR.join([document("summary", self._result(f"{at}.content", tools)), *changes])
                return Message("user", summary) if self.is_summary else Message(role)
            case "user", "tool_result":
                result = ("Error: " if self.is_error else "") + self._result(f"{at}.content", tools)
                return Message("tool", result, tool_call_id=needed(self.tool_use_id, f"{at}.tool_use_id"))
            case "user", _:
                return Message(role, self.shown(at, tools))
            case "assistant", "thinking":
                return Message(role, reasoning=needed(self.thinking, f"{at}.thinking"))
            case (
                "assistant",
                "redacted_thinking" | "fallback",
            ):  # Another server's notes, which say nothing to this model.
                return Message(role)
            case "assistant", "tool_use":
                arguments = msgspec.json.encode(self.input or {}).decode()
                call = ToolCall(needed(self.id, f"{at}.id"), needed(self.name, f"{at}.name"), arguments)
                return Message(role, tool_calls=(call,))
            case "system", "tool_addition" | "tool_removal":
                return Message(role, ToolChange(self.type, needed(self.tool, f"{at}.tool")).change(at, tools))
        kinds = "text, tool_addition or tool_removal" if role == "system" else "text, thinking or tool_use"
        raise unsupported_type(at, self.type, f"{kinds} from the {role}")

    def _result(self, at: str, tools: Toolbox) -> str:
        if isinstance(self.content, list):
            return PART_SEPARATOR.join(block.shown(f"{at}[{index}]", tools) for index, block in enumerate(self.content))
        return "" if self.content is None else convert(self.content, str, at)


class TurnOptions(msgspec.Struct):
    effort: limits.Label | None = None


class Turn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock] | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnOptions | None = None

    def messages(self, at: str, tools: Toolbox) -> list[Message]:
        if self.role == "system" and self.output_config and not self.content:
            return []
        if isinstance(content := needed(self.content, f"{at}.content"), str):
            return [Message(self.role, content)]
        blocks = [block.message(self.role, f"{at}.content[{index}]", tools) for index, block in enumerate(content)]
        if self.role == "system" or not blocks:
            return [Message(self.role, PART_SEPARATOR.join(block.content for block in blocks))]
        return blocks


def messages_of(turns: Sequence[Turn], tools: Toolbox) -> list[Message]:
    last_user = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
    messages: list[Message] = []
    for at, turn in enumerate(turns):
        if turn.clear_at == "next_user_message" and at < last_user:
            continue
        if isinstance(turn.content, list) and any(block.is_summary for block in turn.content):
            messages.clear()
        messages += turn.messages(f"messages[{at}]", tools)
    return messages
