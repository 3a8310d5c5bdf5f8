"""The body of OpenAI's /v1/responses, and its translation. Nothing is stored, so each request brings its history."""

from dataclasses import replace
from typing import Any, Literal

import msgspec

from ledgerserve.frontend import limits
from ledgerserve.frontend.body import needed, refuse_stored
from ledgerserve.frontend.chat.conversation import Conversation, Message, NamedTool, ToolChoice, check_chosen
from ledgerserve.frontend.chat.translation import join_turns, without_billing_header
from ledgerserve.frontend.fields import TopLevelFields, generation_of
from ledgerserve.frontend.foreign_fields import ResponseFormat
from ledgerserve.frontend.generation import Generation
from ledgerserve.frontend.grammar.builder import OutputFormat
from ledgerserve.protocol.errors import RequestError
from ledgerserve.server.openai.responses_items import Item, ReasoningOptions, TextFormat, TextOptions
from ledgerserve.server.openai.responses_tools import Offered, ResponsesTool, flat_name, offered_tools


class AllowedTool(msgspec.Struct, omit_defaults=True):
    type: Literal["function", "custom", "namespace", "local_shell", "shell", "apply_patch", "tool_search"]
    name: str | None = None
    namespace: str | None = None


class ChosenTools(msgspec.Struct, omit_defaults=True):
    type: Literal["function", "custom", "local_shell", "shell", "apply_patch", "tool_search", "allowed_tools"]
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[AllowedTool] | None = None


class CacheOptions(msgspec.Struct):
    prewarm: bool | None = None


class ResponsesBody(TopLevelFields, kw_only=True):
    input: str | list[Item] | None = None
    instructions: str | None = None
    tools: list[ResponsesTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChosenTools | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    max_output_tokens: limits.Count | None = None
    metadata: dict[str, str] | None = None
    include: list[str] | None = None
    top_logprobs: limits.OpenAITopLogprobs | None = None
    return_tokens_as_token_ids: bool | None = None
    response_format: ResponseFormat | None = None
    truncation: Literal["disabled", "auto"] | None = None
    prompt_cache_options: CacheOptions | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    previous_response_id: limits.Unsupported = None
    conversation: limits.Unsupported = None
    prompt: limits.Unsupported = None
    background: limits.Unsupported = None
    context_management: limits.Unsupported = None
    moderation: limits.Unsupported = None
    multi_agent: limits.Unsupported = None

    def as_conversation(self) -> tuple[Conversation, dict[str, Offered]]:
        """Also each tool as it was offered, by the name that the model knows."""
        refuse_stored(self, "previous_response_id", "conversation", "prompt", "background")
        self.refuse_unsupported(n=(self.n or self.n_cmpl or 1) > 1)
        messages, listed, loaded = self._history()
        offered = {one.tool.name: one for one in (*listed, *loaded)}
        choice, allowed = self._choice(offered)
        if not any(one.type == "tool_search" for one in listed):
            listed = [replace(one, is_deferred=False) for one in listed]
        tools = [
            o.tool for o in listed if o.tool.name in allowed and (not o.is_deferred or choice == NamedTool(o.tool.name))
        ]
        later = ({one.tool.name for one in loaded} & allowed) - {tool.name for tool in tools}
        reasoning, text = self._settings()
        conversation = Conversation(
            messages=without_billing_header(messages),
            tools=tools,
            loaded_tools=[one.tool for name, one in offered.items() if name in later],
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            format=self.one_format(
                _format(text), self.response_format.output_format() if self.response_format else None
            ),
            reasoning_effort=reasoning.effort,
            template_kwargs=self.chat_template_kwargs or {},
            param="input",
        )
        return conversation, offered

    def as_generation(self, response_id: str) -> Generation:
        limit = 0 if self.prompt_cache_options and self.prompt_cache_options.prewarm else self.max_output_tokens
        return replace(
            generation_of(self, limit),
            rid=response_id,
            logprobs=self.wants_logprobs,
            top_logprobs=self.top_logprobs or 0,
            names={"max_tokens": "max_output_tokens"},
        )

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in (self.include or ())

    def echoed(self) -> dict[str, Any]:
        """The settings that a response repeats."""
        return {
            "instructions": self.instructions,
            "tools": [tool.echoed() for tool in self.tools or ()],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "text": {"format": (self.text and self.text.format) or TextFormat("text")},
            "reasoning": self.reasoning,
            "max_output_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "metadata": self.metadata or {},
        }

    def _history(self) -> tuple[list[Message], list[Offered], list[Offered]]:
        """The messages, the tools that come before them, and those that they define."""
        if not self.input:
            raise RequestError("`input` is empty. Give a text or at least one item.", "input")
        items = [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        messages, listed, loaded = list[Message](), offered_tools(self.tools, "tools"), list[Offered]()
        for index, item in enumerate(items):
            added = item.offered(at := f"input[{index}]")
            if item.type == "additional_tools" and not (messages and listed):
                listed += added
            elif item.type != "configuration_update":
                loaded += added
                messages.append(item.message(at, added))
            elif item.tools:
                raise RequestError(f"`{at}.tools` is not supported. Use an additional_tools item.", f"{at}.tools")
        first = [Message("system", self.instructions)] if self.instructions else []
        return first + join_turns(messages), listed, loaded

    def _settings(self) -> tuple[ReasoningOptions, TextOptions]:
        """As the last configuration_update left them."""
        reasoning, text = self.reasoning or ReasoningOptions(), self.text or TextOptions()
        for item in self.input if isinstance(self.input, list) else ():
            if item.type == "configuration_update":
                reasoning = item.reasoning if item.reasoning and item.reasoning.effort else reasoning
                text = item.text if isinstance(item.text, TextOptions) else text
        return reasoning, text

    def _choice(self, offered: dict[str, Offered]) -> tuple[ToolChoice, set[str]]:
        """With the names of the tools that are allowed."""
        choice = self.tool_choice or "auto"
        if isinstance(choice, str):
            return choice, set(offered)
        if choice.type != "allowed_tools":
            return NamedTool(_chosen(choice, offered, "tool_choice")), set(offered)
        allowed: set[str] = set()
        for at, tool in enumerate(needed(choice.tools, "tool_choice.tools")):
            members = (
                {name for name, one in offered.items() if one.namespace == tool.name}
                if tool.type == "namespace"
                else None
            )
            allowed |= members or {_chosen(tool, offered, f"tool_choice.tools[{at}]")}
        check_chosen(allowed, [one.tool for one in offered.values()])
        return choice.mode or "auto", allowed


def _chosen(choice: ChosenTools | AllowedTool, offered: dict[str, Offered], at: str) -> str:
    if choice.type not in ("function", "custom", "namespace"):
        return choice.type
    name = flat_name(choice.namespace, needed(choice.name, f"{at}.name"))
    if name in offered:
        return name
    # The SDK has no field for the namespace here.
    members = [flat for flat, one in offered.items() if one.name == name]
    return members[0] if len(members) == 1 else name


def _format(text: TextOptions) -> OutputFormat | None:
    if text.format is None or text.format.type == "text":
        return None
    if text.format.type == "json_object":
        return OutputFormat.json_object("text.format")
    param = "text.format.schema"
    return OutputFormat("json_schema", needed(text.format.schema, param), param, bool(text.format.strict))
