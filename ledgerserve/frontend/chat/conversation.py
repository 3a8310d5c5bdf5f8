"""A chat request in no dialect. Every dialect's body is translated into these."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ledgerserve.frontend.grammar.builder import OutputFormat, Schema
from ledgerserve.protocol.errors import RequestError

MAX_TOOLS = 512
TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")

Role = Literal["system", "developer", "user", "assistant", "tool"]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text, unless it was cut off.


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""  # The call that a tool message answers.
    name: str | None = None
    is_null: bool = False  # The content was null rather than empty, which some templates write differently.


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    param: str = "tools"  # The field to blame for its schema.
    enforced: Schema | None = None  # Replaces `parameters` for a call, but is not shown to the model.


@dataclass(frozen=True)
class NamedTool:
    name: str


ToolChoice = Literal["auto", "none", "required"] | NamedTool


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    loaded_tools: list[Tool] = field(default_factory=list)  # Callable too, but defined in a message.
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    format: OutputFormat | None = None  # Of an answer that is not a tool call.
    thinking: bool | None = None  # None leaves it to `reasoning_effort`, and then to the template.
    reasoning_effort: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # They win over the two above.
    continue_final_message: bool = False
    separate_reasoning: bool = True  # False leaves the reasoning, and its markers, in the content.
    param: str = "messages"  # What the dialect calls the messages.

    def __post_init__(self) -> None:
        if not self.messages:
            raise RequestError(f"`{self.param}` is empty. Give at least one message.", self.param)
        if self.continue_final_message and (self.messages[-1].role != "assistant" or self.messages[-1].tool_calls):
            raise RequestError("Only an assistant message without tool calls can be continued.", self.param)
        tools = self.tools + self.loaded_tools
        if len(tools) > MAX_TOOLS:
            raise RequestError(f"There are {len(tools)} tools, but the limit is {MAX_TOOLS}.", "tools")
        names: set[str] = set()
        for tool in tools:
            if not TOOL_NAME.fullmatch(tool.name):
                raise RequestError(
                    f"{tool.name[:200]!r} cannot name a tool. Use 1 to 128 letters, digits and _ - . : /", "tools"
                )
            if tool.name in names:
                raise RequestError(f"Two tools are named {tool.name!r}. Give each a name of its own.", "tools")
            names.add(tool.name)
        if isinstance(self.tool_choice, NamedTool):
            check_chosen({self.tool_choice.name}, tools)
        if self.tool_choice == "required" and not tools:
            raise RequestError("`tool_choice` requires a call, but `tools` is empty.", "tool_choice")

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def callable_tools(self) -> list[Tool]:
        tools = [replace(t, parameters=t.enforced) if t.enforced else t for t in self.tools + self.loaded_tools]
        if isinstance(self.tool_choice, NamedTool):
            return [tool for tool in tools if tool.name == self.tool_choice.name]
        return [] if self.tool_choice == "none" else tools

    @property
    def one_call(self) -> bool:
        return not self.parallel_tool_calls or isinstance(self.tool_choice, NamedTool)


def check_chosen(names: set[str], tools: list[Tool]) -> None:
    if unknown := names - {tool.name for tool in tools}:
        raise RequestError(f"`tool_choice` names {min(unknown)[:200]!r}, which is not in `tools`.", "tool_choice")
