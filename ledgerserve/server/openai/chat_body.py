"""The body of a chat completion, and its translation into a `Conversation`."""

from dataclasses import replace
from typing import Any, Literal

import msgspec

from ledgerserve.frontend import limits
from ledgerserve.frontend.body import refuse_unsupported
from ledgerserve.frontend.chat.conversation import Conversation, Message, NamedTool, Role, Tool, ToolCall, ToolChoice
from ledgerserve.frontend.chat.translation import Part, only_allowed, text_of
from ledgerserve.frontend.generation import Generation
from ledgerserve.protocol.errors import RequestError
from ledgerserve.server.openai.common import OpenAIFields


class CalledFunction(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ChatToolCall(msgspec.Struct):
    function: CalledFunction
    id: str | None = None
    type: Literal["function"] | None = None


class ChatMessage(msgspec.Struct):
    role: Role
    content: str | list[Part] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # As text, this and the next are other names of `reasoning_content`.
    thinking: Any = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None
    function_call: limits.Unsupported = None
    audio: limits.Unsupported = None


class Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ChatTool(msgspec.Struct):
    function: Function
    type: Literal["function"] | None = None


class FunctionName(msgspec.Struct):
    name: str


class ToolName(msgspec.Struct):
    function: FunctionName
    type: Literal["function"] | None = None


class AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[ToolName]


class ChosenTools(msgspec.Struct):
    type: Literal["function", "allowed_tools"] | None = None
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None


class ChatRequest(OpenAIFields, kw_only=True):
    messages: list[ChatMessage]
    tools: list[ChatTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChosenTools | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: limits.OpenAITopLogprobs | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    separate_reasoning: bool | None = None
    stream_reasoning: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    return_prompt_token_ids: bool | None = None
    modalities: list[Literal["text"]] | None = None
    verbosity: Literal["medium"] | None = None
    audio: limits.Unsupported = None
    function_call: limits.Unsupported = None
    functions: limits.Unsupported = None
    input_ids: limits.Unsupported = None
    moderation: limits.Unsupported = None
    prediction: limits.Unsupported = None
    return_meta_info: limits.Unsupported = None
    store: limits.Unsupported = None
    web_search_options: limits.Unsupported = None

    def chat_generation(self) -> Generation:
        """All but the prompt and the grammar, which come from the conversation."""
        if self.functions or self.function_call not in (None, "none", "auto"):
            param = "functions" if self.functions else "function_call"
            raise RequestError(f"`{param}` is the old form of tool calls. Use `tools` and `tool_choice`.", param)
        # Even an empty object turns the search on.
        refuse_unsupported(self, function_call=None, web_search_options=self.web_search_options is not None)
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        generation = self.openai_generation("chatcmpl-", "messages")
        return replace(generation, logprobs=bool(self.logprobs), top_logprobs=self.top_logprobs or 0)

    def conversation(self) -> Conversation:
        tools, choice = self._tools()
        return Conversation(
            messages=[_message(message, f"messages[{at}]") for at, message in enumerate(self.messages)],
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            format=self.asked_format(),
            reasoning_effort=self.reasoning_effort,
            template_kwargs=self.chat_template_kwargs or {},
            continue_final_message=bool(self.continue_final_message),
            separate_reasoning=self.separate_reasoning is not False,
        )

    def _tools(self) -> tuple[list[Tool], ToolChoice]:
        tools = [
            Tool(f.name, f.description, f.parameters, f.strict, f"tools[{at}].function.parameters")
            for at, f in enumerate(tool.function for tool in self.tools or ())
        ]
        choice = self.tool_choice or "auto"
        if isinstance(choice, str):
            return tools, choice
        if choice.function is not None:
            return tools, NamedTool(choice.function.name)
        if choice.allowed_tools is None:
            raise RequestError("`tool_choice` needs `function` or `allowed_tools`.", "tool_choice")
        allowed = {tool.function.name for tool in choice.allowed_tools.tools}
        return only_allowed(tools, allowed), choice.allowed_tools.mode


def _message(message: ChatMessage, param: str) -> Message:
    refuse_unsupported(message, f"{param}.")
    if message.role != "assistant":
        if message.content is None:
            raise RequestError(f"`{param}.content` is required in a {message.role} message.", f"{param}.content")
        if message.tool_calls:
            raise RequestError(f"Only an assistant message can have `{param}.tool_calls`.", f"{param}.tool_calls")
    reasonings = (message.reasoning_content, message.reasoning, message.thinking)
    return Message(
        message.role,
        text_of(message.content or "", f"{param}.content") or message.refusal or "",
        reasoning=next((text for text in reasonings if text and isinstance(text, str)), ""),
        tool_calls=tuple(map(_call, message.tool_calls or ())),
        tool_call_id=message.tool_call_id or "",
        is_null=message.content is None,
        name=message.name,
    )


def _call(call: ChatToolCall) -> ToolCall:
    arguments = call.function.arguments
    text = msgspec.json.encode(arguments).decode() if isinstance(arguments, dict) else arguments
    return ToolCall(call.id or "", call.function.name, text or "")
