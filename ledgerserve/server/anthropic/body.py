"""The bodies of Anthropic's /v1/messages and of its count_tokens, and their translation."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec

from ledgerserve.frontend import limits
from ledgerserve.frontend.body import needed, refuse_stored, refuse_unsupported, unsupported_type
from ledgerserve.frontend.chat.conversation import Conversation, Message, NamedTool, Tool, ToolCall, ToolChoice
from ledgerserve.frontend.chat.translation import TextBlock, join_turns, text_of
from ledgerserve.frontend.fields import BootstrapFields, generation_of
from ledgerserve.frontend.generation import Generation
from ledgerserve.frontend.grammar.builder import OutputFormat, Schema

# Agents send this with every request. It asks that nothing be changed.
KEEP_EVERYTHING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}


class ContentBlock(TextBlock):
    """Every kind of block in one, so that a kind we lack is refused by its name."""

    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: str | list[TextBlock] | None = None
    is_error: bool | None = None

    def message(self, role: Literal["user", "assistant"], at: str) -> Message:
        match role, self.type:
            case _, "text":
                return Message(role, needed(self.text, f"{at}.text"))
            case "user", "tool_result":
                result = ("Error: " if self.is_error else "") + text_of(self.content or "", f"{at}.content")
                return Message("tool", result, tool_call_id=needed(self.tool_use_id, f"{at}.tool_use_id"))
            case "assistant", "thinking":
                return Message(role, reasoning=needed(self.thinking, f"{at}.thinking"))
            case "assistant", "redacted_thinking":  # Another server's ciphertext, which says nothing to this model.
                return Message(role)
            case "assistant", "tool_use":
                arguments = msgspec.json.encode(self.input or {}).decode()
                call = ToolCall(needed(self.id, f"{at}.id"), needed(self.name, f"{at}.name"), arguments)
                return Message(role, tool_calls=(call,))
        kinds = "text or tool_result" if role == "user" else "text, thinking or tool_use"
        raise unsupported_type(at, self.type, f"{kinds} from the {role}")


class Turn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]

    def messages(self, at: str) -> list[Message]:
        if self.role == "system" or isinstance(self.content, str) or not self.content:
            return [Message(self.role, text_of(self.content, f"{at}.content"))]
        return [block.message(self.role, f"{at}.content[{index}]") for index, block in enumerate(self.content)]


class CustomTool(msgspec.Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: Schema | None = None
    strict: bool | None = None

    def tool(self, at: str) -> Tool:
        if self.type not in (None, "custom"):
            raise unsupported_type(at, self.type or "", "custom tools, which the client runs")
        name = needed(self.name, f"{at}.name")
        return Tool(name, self.description, self.input_schema, self.strict, f"{at}.input_schema")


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


class CountTokensBody(BootstrapFields, kw_only=True):
    model: limits.Label | None = None
    messages: list[Turn]
    system: str | list[TextBlock] | None = None
    tools: list[CustomTool] | None = None
    tool_choice: ChosenTools | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions | None = None
    output_format: SchemaFormat | None = None  # The older place of `output_config.format`.
    thread: limits.Unsupported = None
    container: limits.Unsupported = None
    resumption: limits.Unsupported = None
    mcp_servers: limits.Unsupported = None
    compaction: limits.Unsupported = None
    context_management: limits.Unsupported = None

    def as_conversation(self) -> Conversation:
        refuse_stored(self, "thread", "container", "resumption")
        edits = None if self.context_management == KEEP_EVERYTHING else self.context_management
        refuse_unsupported(self, context_management=edits)
        messages = join_turns(m for at, turn in enumerate(self.messages) for m in turn.messages(f"messages[{at}]"))
        if messages and messages[-1] == Message("assistant"):
            messages.pop()
        if messages and self.system:
            messages.insert(0, Message("system", text_of(self.system, "system")))
        choice = self.tool_choice or ChosenTools("auto")
        return Conversation(
            messages=messages,
            tools=[tool.tool(f"tools[{at}]") for at, tool in enumerate(self.tools or ())],
            tool_choice=choice.choice(),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            format=self._format(),
            # Off unless asked for: clients that do not ask take the first block to be the text.
            thinking=self.thinking is not None and self.thinking.type != "disabled",
            reasoning_effort=(self.output_config and self.output_config.effort) or None,
            continue_final_message=bool(messages) and messages[-1].role == "assistant",
        )

    def _format(self) -> OutputFormat | None:
        if self.output_config and self.output_config.format:
            return OutputFormat("json_schema", self.output_config.format.schema, "output_config.format.schema")
        if self.output_format:
            return OutputFormat("json_schema", self.output_format.schema, "output_format.schema")
        return None


class MessagesBody(CountTokensBody, kw_only=True):
    max_tokens: limits.Count
    stop_sequences: Annotated[list[limits.Stop], msgspec.Meta(max_length=limits.MAX_STOPS)] | None = None
    temperature: limits.Temperature | None = None
    top_p: limits.TopP | None = None
    top_k: limits.TopK | None = None
    stream: bool | None = None
    priority: limits.Priority | None = None
    cache_salt: limits.Label | None = None

    def as_generation(self, message_id: str) -> Generation:
        return replace(generation_of(self), stop=self.stop_sequences, rid=message_id, names={"stop": "stop_sequences"})
