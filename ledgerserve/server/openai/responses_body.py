"""The body of OpenAI's /v1/responses, and its translation. Nothing is stored, so each request brings its history."""

from dataclasses import replace
from typing import Any, Literal

import msgspec

from ledgerserve.frontend import limits
from ledgerserve.frontend.body import needed, refuse_stored, refuse_unsupported, unsupported_type
from ledgerserve.frontend.chat.conversation import Conversation, Message, NamedTool, Tool, ToolCall, ToolChoice
from ledgerserve.frontend.chat.translation import Part, join_turns, only_allowed, text_of
from ledgerserve.frontend.fields import BootstrapFields, generation_of
from ledgerserve.frontend.generation import Generation
from ledgerserve.frontend.grammar.builder import OutputFormat, Schema
from ledgerserve.protocol.errors import RequestError

TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


class Item(msgspec.Struct):
    """Every kind of input item in one, because a message may leave out its `type`."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[Part] | None = None

    def message(self, at: str) -> Message:
        match self.type or ("item_reference" if self.id and not self.role else "message"):
            case "message":
                return Message(needed(self.role, f"{at}.role"), _text(self.content, f"{at}.content"))
            case "reasoning":
                field = "content" if self.content else "summary"
                return Message("assistant", reasoning=_text(self.content or self.summary or "", f"{at}.{field}"))
            case "function_call":
                call_id, name = needed(self.call_id, f"{at}.call_id"), needed(self.name, f"{at}.name")
                return Message("assistant", tool_calls=(ToolCall(call_id, name, self.arguments or ""),))
            case "function_call_output":
                call_id = needed(self.call_id, f"{at}.call_id")
                return Message("tool", _text(self.output, f"{at}.output"), tool_call_id=call_id)
            case "item_reference":
                raise RequestError(f"`{at}` is an item_reference, but this server stores nothing. Send the item.", at)
            case other:
                raise unsupported_type(at, other, "message, reasoning, function_call or function_call_output")


class FunctionTool(msgspec.Struct):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None

    def tool(self, at: str) -> Tool:
        if self.type != "function":
            raise unsupported_type(at, self.type, "function")
        name = needed(self.name, f"{at}.name")
        return Tool(name, self.description, self.parameters, self.strict, f"{at}.parameters")


class AllowedTool(msgspec.Struct):
    type: Literal["function"]
    name: str


class ChosenTools(msgspec.Struct, omit_defaults=True):
    type: Literal["function", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[AllowedTool] | None = None


class TextFormat(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: Schema | None = None
    strict: bool | None = None


class TextOptions(msgspec.Struct):
    format: TextFormat | None = None


class ReasoningOptions(msgspec.Struct):
    effort: limits.Label | None = None


class ResponsesBody(BootstrapFields, kw_only=True):
    model: limits.Label | None = None
    input: str | list[Item] | None = None
    instructions: str | None = None
    tools: list[FunctionTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChosenTools | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    max_output_tokens: limits.Count | None = None
    temperature: limits.Temperature | None = None
    top_p: limits.TopP | None = None
    stream: bool | None = None
    metadata: dict[str, str] | None = None
    include: list[str] | None = None
    truncation: Literal["disabled"] | None = None
    priority: limits.Priority | None = None
    cache_salt: limits.Label | None = None
    previous_response_id: limits.Unsupported = None
    conversation: limits.Unsupported = None
    prompt: limits.Unsupported = None
    background: limits.Unsupported = None
    context_management: limits.Unsupported = None
    moderation: limits.Unsupported = None
    top_logprobs: limits.Unsupported = None

    def as_conversation(self) -> Conversation:
        refuse_stored(self, "previous_response_id", "conversation", "prompt", "background")
        if self.top_logprobs or "message.output_text.logprobs" in (self.include or ()):
            param = "top_logprobs" if self.top_logprobs else "include"
            raise RequestError(f"`{param}` asks for logprobs, which only /v1/chat/completions gives.", param)
        refuse_unsupported(self)
        tools, choice = self._tools()
        return Conversation(
            messages=self._messages(),
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            format=self._format(),
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            param="input",
        )

    def as_generation(self, response_id: str) -> Generation:
        names = {"max_tokens": "max_output_tokens"}
        return replace(generation_of(self), max_tokens=self.max_output_tokens, rid=response_id, names=names)

    def echoed(self) -> dict[str, Any]:
        """The settings that a response repeats."""
        return {
            "instructions": self.instructions,
            "tools": self.tools or [],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "text": {"format": (self.text and self.text.format) or TextFormat("text")},
            "reasoning": self.reasoning,
            "max_output_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "metadata": self.metadata or {},
        }

    def _messages(self) -> list[Message]:
        if not self.input:
            raise RequestError("`input` is empty. Give a text or at least one item.", "input")
        first = [Message("system", self.instructions)] if self.instructions else []
        if isinstance(self.input, str):
            return [*first, Message("user", self.input)]
        return first + join_turns(item.message(f"input[{at}]") for at, item in enumerate(self.input))

    def _tools(self) -> tuple[list[Tool], ToolChoice]:
        tools, choice = [tool.tool(f"tools[{at}]") for at, tool in enumerate(self.tools or ())], self.tool_choice
        if not isinstance(choice, ChosenTools):
            return tools, choice or "auto"
        if choice.type == "function":
            return tools, NamedTool(needed(choice.name, "tool_choice.name"))
        allowed = {tool.name for tool in needed(choice.tools, "tool_choice.tools")}
        return only_allowed(tools, allowed), choice.mode or "auto"

    def _format(self) -> OutputFormat | None:
        asked = self.text.format if self.text else None
        if asked is None or asked.type == "text":
            return None
        if asked.type == "json_object":
            return OutputFormat.json_object("text.format")
        return OutputFormat("json_schema", needed(asked.schema, "text.format.schema"), "text.format.schema")


def _text(content: str | list[Part] | None, at: str) -> str:
    return text_of(needed(content, at), at, TEXT_PARTS)
