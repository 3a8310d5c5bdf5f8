"""The bodies of Anthropic's /v1/messages and of its count_tokens, and their translation."""

from dataclasses import replace
from typing import Any, Literal

import msgspec

from ledgerserve.frontend import limits
from ledgerserve.frontend.body import needed, refuse_stored
from ledgerserve.frontend.chat.conversation import Conversation, Message, NamedTool, ToolChoice
from ledgerserve.frontend.chat.translation import TextBlock, join_turns, text_of, without_billing_header
from ledgerserve.frontend.fields import TopLevelFields, generation_of
from ledgerserve.frontend.foreign_fields import ResponseFormat
from ledgerserve.frontend.generation import Generation
from ledgerserve.frontend.grammar.builder import OutputFormat, Schema
from ledgerserve.server.anthropic.context_edits import ContextEdits
from ledgerserve.server.anthropic.tools import ClientTool, Toolbox
from ledgerserve.server.anthropic.turns import Turn, messages_of


class ChosenTools(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def choice(self) -> ToolChoice:
        if self.type == "tool":
            return NamedTool(needed(self.name, "tool_choice.name"))
        return "required" if self.type == "any" else self.type


class ThinkingOptions(msgspec.Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class SchemaFormat(msgspec.Struct):
    type: Literal["json_schema"]
    schema: Schema


class OutputOptions(msgspec.Struct):
    format: SchemaFormat | None = None
    effort: limits.Label | None = None


class CountTokensBody(TopLevelFields, kw_only=True):
    messages: list[Turn]
    system: str | list[TextBlock] | None = None
    tools: list[ClientTool] | None = None
    tool_choice: ChosenTools | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions | None = None
    output_format: SchemaFormat | None = None  # The older place of `output_config.format`.
    response_format: ResponseFormat | None = None
    context_management: ContextEdits | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    return_tokens_as_token_ids: limits.Unsupported = None
    thread: limits.Unsupported = None
    container: limits.Unsupported = None
    resumption: limits.Unsupported = None
    mcp_servers: limits.Unsupported = None
    compaction: limits.Unsupported = None

    def as_conversation(self) -> Conversation:
        refuse_stored(self, "thread", "container", "resumption")
        self.refuse_unsupported(n=(self.n or self.n_cmpl or 1) > 1)
        choice = self.tool_choice or ChosenTools("auto")
        tools = Toolbox(self.tools or [], choice.name)
        messages = join_turns(without_billing_header(messages_of(self.messages, tools)))
        if self.context_management:
            self.context_management.clear_thinking(messages)
        if messages and messages[-1] == Message("assistant"):
            messages.pop()
        if messages and self.system:
            messages[:0] = without_billing_header([Message("system", text_of(self.system, "system"))])
        return Conversation(
            messages=messages,
            tools=tools.listed,
            loaded_tools=list(tools.loaded.values()),
            tool_choice=choice.choice(),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            format=self.one_format(
                self._format(), self.response_format.output_format() if self.response_format else None
            ),
            # Off unless asked for: clients that do not ask take the first block to be the text.
            thinking=self.thinking is not None and self.thinking.type != "disabled",
            reasoning_effort=self._effort(),
            template_kwargs=self.chat_template_kwargs or {},
            continue_final_message=bool(messages) and messages[-1].role == "assistant",
        )

    def _format(self) -> OutputFormat | None:
        if self.output_config and self.output_config.format:
            return OutputFormat("json_schema", self.output_config.format.schema, "output_config.format.schema")
        if self.output_format:
            return OutputFormat("json_schema", self.output_format.schema, "output_format.schema")
        return None

    def _effort(self) -> str | None:
        options = (self.output_config, *(turn.output_config for turn in self.messages))
        return next((one.effort for one in reversed(options) if one and one.effort), None)


class MessagesBody(CountTokensBody, kw_only=True):
    max_tokens: limits.Count

    def as_generation(self, message_id: str) -> Generation:
        generation = generation_of(self, self.max_tokens)
        if self.stop_sequences:
            generation = replace(generation, stop=self.stop_sequences, names={"stop": "stop_sequences"})
        return replace(generation, rid=message_id, lowers_max_tokens=True)
