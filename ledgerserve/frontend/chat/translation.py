"""What the dialects share in translating a body into a `Conversation`."""

from collections.abc import Container, Iterable, Sequence
from itertools import groupby

import msgspec

from ledgerserve.frontend.body import needed, unsupported_type
from ledgerserve.frontend.chat.conversation import Message, Tool, check_chosen

PART_SEPARATOR = "\n"  # Between the text parts of one message.


class TextBlock(msgspec.Struct):
    type: str
    text: str | None = None


class Part(TextBlock):
    refusal: str | None = None  # Only in OpenAI's dialects.


def text_of(content: str | Sequence[TextBlock], at: str, text_types: Container[str] = ("text",)) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for index, part in enumerate(content):
        if isinstance(part, Part) and part.type == "refusal":
            texts.append(needed(part.refusal, f"{at}[{index}].refusal"))
        elif part.type in text_types:
            texts.append(needed(part.text, f"{at}[{index}].text"))
        else:
            raise unsupported_type(f"{at}[{index}]", part.type, "text")
    return PART_SEPARATOR.join(texts)


def join_turns(messages: Iterable[Message]) -> list[Message]:
    """Joins neighbours of the user or of the assistant, for dialects that send one turn in several items."""
    joined = []
    for role, group in groupby(messages, key=lambda message: message.role):
        run = list(group)
        if role in ("user", "assistant"):
            content = PART_SEPARATOR.join(message.content for message in run if message.content)
            reasoning = PART_SEPARATOR.join(message.reasoning for message in run if message.reasoning)
            run = [Message(role, content, reasoning, tuple(call for message in run for call in message.tool_calls))]
        joined += run
    return joined


def only_allowed(tools: list[Tool], names: set[str]) -> list[Tool]:
    check_chosen(names, tools)
    return [tool for tool in tools if tool.name in names]
