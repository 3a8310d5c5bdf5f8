"""What the dialects share in translating a body into a `Conversation`."""

import base64
import json
import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Literal

import msgspec

from ledgerserve.frontend.body import needed, unsupported_type
from ledgerserve.frontend.chat.conversation import Message, Tool, check_chosen
from ledgerserve.frontend.grammar.builder import Schema
from ledgerserve.frontend.images.marks import ImageSource
from ledgerserve.protocol.errors import RequestError

PART_SEPARATOR = "\n"  # Between the text parts of one message.
STRING: Schema = {"type": "string"}
STRINGS: Schema = {"type": "array", "items": STRING}

_BILLING_HEADER = re.compile(r"(?im)^[ \t]*x-anthropic-billing-header:.*\n*")
_TEXT_DATA = re.compile(r"data:(?:text/[^,]*|application/(?:json|xml|yaml)[^,]*);base64,")


class TextBlock(msgspec.Struct):
    type: str
    text: str | None = None


class File(msgspec.Struct):
    filename: str | None = None
    file_data: str | None = None

    def text(self, at: str) -> str:
        try:
            if self.file_data and (head := _TEXT_DATA.match(self.file_data)):
                return document("file", base64.b64decode(self.file_data[head.end() :]).decode(), name=self.filename)
        except ValueError as error:
            raise RequestError(f"The file in `{at}` is not base64 of UTF-8 text: {error}.", at) from None
        remedy = "Send `file_data` as data:text/plain;base64,..."
        raise RequestError(f"`{at}` is a file, and this server reads only text in the request. {remedy}", at)


Detail = Literal["auto", "low", "high", "original"]


class ImageUrl(msgspec.Struct):
    url: str | None = None
    detail: Detail | None = None

    def source(self, at: str, field: str = "url") -> ImageSource:
        return ImageSource(needed(self.url, f"{at}.{field}"), at, self.detail == "low")


class Part(TextBlock):
    """In OpenAI's dialects. Chat nests the fields of a file or an image, and Responses does not."""

    refusal: str | None = None
    file: File | None = None
    filename: str | None = None
    file_data: str | None = None
    image_url: str | ImageUrl | None = None
    detail: Detail | None = None

    def image(self, at: str) -> ImageSource:
        if isinstance(self.image_url, ImageUrl):
            return self.image_url.source(at, "image_url.url")
        return ImageUrl(self.image_url, self.detail).source(at, "image_url")


def text_of(
    content: str | Sequence[TextBlock], at: str, text_types: Container[str] = ("text",), *, images: bool = False
) -> str:
    """With `images`, it may hold their sources."""
    if isinstance(content, str):
        return content
    texts = []
    for index, part in enumerate(content):
        if isinstance(part, Part) and part.type == "refusal":
            texts.append(needed(part.refusal, f"{at}[{index}].refusal"))
        elif isinstance(part, Part) and part.type in ("file", "input_file"):
            texts.append((part.file or File(part.filename, part.file_data)).text(f"{at}[{index}]"))
        elif isinstance(part, Part) and part.type in ("image_url", "input_image"):
            if not images:
                message = f"`{at}[{index}]` is an image. Only a user's message or a tool's result can hold one."
                raise RequestError(message, f"{at}[{index}]")
            texts.append(part.image(f"{at}[{index}]").as_text())
        elif part.type in text_types:
            texts.append(needed(part.text, f"{at}[{index}].text"))
        else:
            raise unsupported_type(f"{at}[{index}]", part.type, "text and images" if images else "text")
    return PART_SEPARATOR.join(texts)


def document(tag: str, text: str, **about: str | None) -> str:
    lines = "".join(f"<{name}>{value}</{name}>\n" for name, value in about.items() if value)
    return f"<{tag}>\n{lines}{text}\n</{tag}>"


def definitions(tools: Iterable[Tool]) -> str:
    """For tools that join in mid-conversation. Listed at the prompt's start, they would spoil the cached prefix."""
    listed = ({"name": t.name, "description": t.description or "", "parameters": t.parameters or {}} for t in tools)
    return "\n".join(["You can now also call:", *(json.dumps(tool, ensure_ascii=False) for tool in listed)])


def object_schema(required: Schema, **optional: Schema) -> Schema:
    return {"type": "object", "properties": required | optional, "required": list(required)}


def without_billing_header(messages: Iterable[Message]) -> list[Message]:
    """Claude Code's line for Anthropic's accounts changes with each request. Proxies pass it on in any dialect."""
    kept = []
    for message in messages:
        if message.role in ("system", "developer") and (found := _BILLING_HEADER.subn("", message.content))[1]:
            kept += [replace(message, content=found[0])] if found[0] else []
        else:
            kept.append(message)
    return kept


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
