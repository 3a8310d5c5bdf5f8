"""The body of a chat completion, and its translation into a `Conversation`."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from ledgerserve.frontend import limits
from ledgerserve.frontend.body import needed, refuse_unsupported
from ledgerserve.frontend.chat.conversation import Conversation, Message, NamedTool, Role, Tool, ToolCall, ToolChoice
from ledgerserve.frontend.chat.translation import PART_SEPARATOR, Part, only_allowed, text_of, without_billing_header
from ledgerserve.frontend.generation import Generation
from ledgerserve.protocol.errors import RequestError
from ledgerserve.server.openai.common import OpenAIFields
from ledgerserve.server.openai.custom_tools import InputFormat, custom_call, custom_tool


class CalledFunction(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class OldCall(msgspec.Struct):
    """Clients send it empty for no call."""

    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class CalledCustom(msgspec.Struct):
    name: str
    input: str


class ChatToolCall(msgspec.Struct):
    function: CalledFunction | None = None
    custom: CalledCustom | None = None
    id: str | None = None
    type: Literal["function", "custom"] | None = None

    def call(self, at: str) -> ToolCall:
        if self.custom:
            return custom_call(self.id or "", self.custom.name, self.custom.input)
        function = needed(self.function, f"{at}.function")
        arguments = function.arguments
        text = msgspec.json.encode(arguments).decode() if isinstance(arguments, dict) else arguments
        return ToolCall(self.id or "", function.name, text or "")


class ChatPart(Part):
    thinking: str | list[Part] | None = None  # As Anthropic and Mistral return it.


class ChatMessage(msgspec.Struct):
    role: Literal[Role, "function"]
    content: str | list[ChatPart] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # As text, this and the next are other names of `reasoning_content`.
    thinking: Any = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None
    function_call: OldCall | None = None
    prefix: bool | None = None  # This and the next are other servers' `continue_final_message`.
    partial: bool | None = None
    audio: limits.Unsupported = None


class Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def tool(self, at: str) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict, f"{at}.parameters")


class Custom(msgspec.Struct):
    name: str
    description: str | None = None
    format: InputFormat | None = None


class ChatTool(msgspec.Struct):
    function: Function | None = None
    custom: Custom | None = None
    type: Literal["function", "custom"] | None = None

    def tool(self, at: str) -> Tool:
        if self.custom or self.type == "custom":
            custom = needed(self.custom, f"{at}.custom")
            return custom_tool(custom.name, custom.description, custom.format, f"{at}.custom")
        return needed(self.function, f"{at}.function").tool(f"{at}.function")


class FunctionName(msgspec.Struct):
    name: str


class ToolName(msgspec.Struct):
    function: FunctionName | None = None
    custom: FunctionName | None = None
    type: Literal["function", "custom"] | None = None


class AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[ToolName]


class ChosenTools(msgspec.Struct):
    type: Literal["function", "custom", "allowed_tools"] | None = None
    function: FunctionName | None = None
    custom: FunctionName | None = None
    allowed_tools: AllowedTools | None = None


class ReasoningSwitch(msgspec.Struct):
    """OpenRouter's `reasoning`, and the `thinking` of DeepSeek and Anthropic."""

    effort: limits.Label | None = None
    enabled: bool | None = None
    exclude: bool | None = None
    type: str | None = None


class ChatRequest(OpenAIFields, kw_only=True):
    messages: list[ChatMessage]
    tools: list[ChatTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChosenTools | None = None
    parallel_tool_calls: bool | None = None
    functions: list[Function] | None = None  # This and the next are the older forms of the two above.
    function_call: Literal["auto", "none"] | OldCall | None = None
    logprobs: bool | None = None
    top_logprobs: limits.OpenAITopLogprobs | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    separate_reasoning: bool | None = None
    stream_reasoning: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    return_prompt_token_ids: bool | None = None
    modalities: list[Literal["text"]] | None = None
    verbosity: Literal["low", "medium", "high"] | None = None  # These three have no effect on the reply.
    store: Any = None
    prediction: Any = None
    reasoning: bool | ReasoningSwitch | None = None
    thinking: bool | ReasoningSwitch | None = None
    enable_thinking: bool | None = None
    think: bool | None = None
    include_reasoning: bool | None = None
    reasoning_format: str | None = None
    add_generation_prompt: bool | None = None
    add_special_tokens: limits.Unsupported = None
    chat_template: limits.Unsupported = None
    documents: limits.Unsupported = None
    echo: limits.Unsupported = None
    return_prompt_text: limits.Unsupported = None
    audio: limits.Unsupported = None
    input_ids: limits.Unsupported = None
    moderation: limits.Unsupported = None
    return_meta_info: limits.Unsupported = None
    web_search_options: limits.Unsupported = None

    def chat_generation(self) -> Generation:
        """All but the prompt and the grammar, which come from the conversation."""
        # Even an empty object turns the search on.
        self.refuse_unsupported(web_search_options=self.web_search_options is not None)
        if self.add_generation_prompt is False and not self._continues:
            raise RequestError("`add_generation_prompt` false needs `continue_final_message`.", "add_generation_prompt")
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        generation = self.openai_generation("chatcmpl-", "messages")
        generation.logprobs, generation.top_logprobs = bool(self.logprobs), self.top_logprobs or 0
        return generation

    def conversation(self) -> Conversation:
        (tools, choice), (thinking, effort) = self._tools(), self._reasoning()
        return Conversation(
            messages=without_billing_header(_messages(self.messages)),
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls is not False and not self.functions,
            format=self.asked_format(),
            thinking=thinking,
            reasoning_effort=effort,
            template_kwargs=self.chat_template_kwargs or {},
            continue_final_message=self._continues,
            separate_reasoning=self.separate_reasoning is not False and self.reasoning_format != "none",
        )

    @property
    def shows_reasoning(self) -> bool:
        is_excluded = isinstance(self.reasoning, ReasoningSwitch) and self.reasoning.exclude
        return self.include_reasoning is not False and not is_excluded

    @property
    def _continues(self) -> bool:
        return bool(self.continue_final_message) or any(last.prefix or last.partial for last in self.messages[-1:])

    def _reasoning(self) -> tuple[bool | None, str | None]:
        """Whether to reason, and how hard, in whichever spelling."""
        thinking: bool | None = None
        effort: str | None = self.reasoning_effort
        for switch in (self.think, self.enable_thinking, self.thinking, self.reasoning):
            if isinstance(switch, ReasoningSwitch):
                effort = effort or switch.effort
                switch = switch.enabled if switch.type is None else switch.type != "disabled"
            thinking = thinking if switch is None else switch
        return thinking, effort

    def _tools(self) -> tuple[list[Tool], ToolChoice]:
        tools = [tool.tool(f"tools[{at}]") for at, tool in enumerate(self.tools or ())]
        if tools and self.functions:
            raise RequestError("`functions` is the old form of `tools`. Give only one of them.", "functions")
        tools += [function.tool(f"functions[{at}]") for at, function in enumerate(self.functions or ())]
        choice = self.tool_choice or self.function_call or "auto"
        if isinstance(choice, OldCall):
            if not choice.name:
                return tools, "auto"
            if choice.name not in (tool.name for tool in tools):
                message = f"`function_call` names {choice.name[:200]!r}, which is not in `functions`."
                raise RequestError(message, "function_call")
            return tools, NamedTool(choice.name)
        if isinstance(choice, str):
            return tools, choice
        if named := choice.function or choice.custom:
            return tools, NamedTool(named.name)
        if choice.allowed_tools is None:
            raise RequestError("`tool_choice` needs `function`, `custom` or `allowed_tools`.", "tool_choice")
        param = "tool_choice.allowed_tools.tools[].function"
        allowed = {needed(tool.function or tool.custom, param).name for tool in choice.allowed_tools.tools}
        return only_allowed(tools, allowed), choice.allowed_tools.mode


def _messages(messages: list[ChatMessage]) -> Iterator[Message]:
    id = ""  # Old calls have none, so each gets one by its place, which later turns repeat.
    for at, message in enumerate(messages):
        if (old := message.function_call) and old != OldCall() and not message.tool_calls:
            id = f"call_{at}"
            function = CalledFunction(needed(old.name, f"messages[{at}].function_call.name"), old.arguments)
            message = msgspec.structs.replace(message, tool_calls=[ChatToolCall(function, id=id)])
        if message.role == "function":
            message = msgspec.structs.replace(message, content=message.content or "", tool_call_id=id)
        yield _message(message, f"messages[{at}]")


def _message(message: ChatMessage, param: str) -> Message:
    refuse_unsupported(message, f"{param}.")
    content, thoughts, may_show = message.content or "", [], message.role in ("user", "tool", "function")
    if message.role != "assistant":
        if message.content is None:
            raise RequestError(f"`{param}.content` is required in a {message.role} message.", f"{param}.content")
        if message.tool_calls:
            raise RequestError(f"Only an assistant message can have `{param}.tool_calls`.", f"{param}.tool_calls")
    elif isinstance(content, list):
        thoughts = [text_of(part.thinking or "", f"{param}.content") for part in content if part.type == "thinking"]
        content = [part for part in content if part.type != "thinking"]
    reasonings = (message.reasoning_content, message.reasoning, message.thinking, PART_SEPARATOR.join(thoughts))
    return Message(
        "tool" if message.role == "function" else message.role,
        text_of(content, f"{param}.content", ("text", "input_text", "output_text"), images=may_show)
        or message.refusal
        or "",
        reasoning=next((text for text in reasonings if text and isinstance(text, str)), ""),
        tool_calls=tuple(call.call(f"{param}.tool_calls[{at}]") for at, call in enumerate(message.tool_calls or ())),
        tool_call_id=message.tool_call_id or "",
        is_null=message.content is None,
        name=message.name,
    )
