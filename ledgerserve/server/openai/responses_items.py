"""The input items of /v1/responses, and their translation into messages."""

from typing import Any, Literal

import msgspec

from ledgerserve.frontend import limits
from ledgerserve.frontend.body import convert, needed, unsupported_type
from ledgerserve.frontend.chat.conversation import Message, ToolCall
from ledgerserve.frontend.chat.translation import Part, definitions, text_of
from ledgerserve.frontend.grammar.builder import Schema
from ledgerserve.protocol.errors import RequestError
from ledgerserve.server.openai.custom_tools import custom_call
from ledgerserve.server.openai.responses_tools import BUILT_IN, Offered, ResponsesTool, flat_name, offered_tools

TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


class TextFormat(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: Schema | None = None
    strict: bool | None = None


class TextOptions(msgspec.Struct):
    format: TextFormat | None = None


class ReasoningOptions(msgspec.Struct):
    effort: limits.Label | None = None


class Outcome(msgspec.Struct):
    exit_code: int | None = None  # None after a timeout.


class OutputPart(Part):
    """Also the result of one shell command, which has no `type`."""

    type: str = "text"
    stdout: str = ""
    stderr: str = ""
    outcome: Outcome | None = None

    def shell_result(self) -> str:
        code = self.outcome.exit_code if self.outcome else 0
        ending = "Timed out." if code is None else f"Exit code: {code}"
        return "\n".join(filter(None, (self.stdout, self.stderr, ending)))


class Item(msgspec.Struct):
    """Every kind of input item in one, because a message may leave out its `type`."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    action: str | dict[str, Any] | None = None
    operation: dict[str, Any] | None = None
    output: str | list[OutputPart] | None = None
    status: str | None = None
    tools: list[Any] | dict[str, Any] | None = None  # What these are depends on the item's type.
    author: str | None = None
    current_time: str | None = None
    deadline: str | None = None
    reasoning: ReasoningOptions | None = None
    text: str | TextOptions | None = None

    def offered(self, at: str) -> list[Offered]:
        """The tools that it adds."""
        if self.type not in ("additional_tools", "tool_search_output"):
            return []
        return offered_tools(convert(self.tools, list[ResponsesTool], f"{at}.tools"), f"{at}.tools")

    def message(self, at: str, offered: list[Offered]) -> Message:
        match kind := self.type or ("item_reference" if self.id and not self.role else "message"):
            case "message":
                return Message(
                    needed(self.role, f"{at}.role"), _text(self.content, f"{at}.content", images=self.role == "user")
                )
            case "reasoning":
                field = "content" if self.content else "summary"
                return Message("assistant", reasoning=_text(self.content or self.summary or "", f"{at}.{field}"))
            case "agent_message":
                author = needed(self.author, f"{at}.author")
                return Message("user", f"From the agent {author}:\n{_text(self.content, f'{at}.content')}")
            case "current_time_reminder":
                return Message("developer", f"The time is {needed(self.current_time, f'{at}.current_time')}.")
            case "reasoning_deadline":
                return Message("developer", f"Finish by {needed(self.deadline, f'{at}.deadline')}.")
            case "additional_tools":
                return Message("developer", definitions(one.tool for one in offered))
            case (
                "function_call"
                | "custom_tool_call"
                | "tool_search_call"
                | "local_shell_call"
                | "shell_call"
                | "apply_patch_call"
            ):
                return Message("assistant", tool_calls=(self._call(kind.removesuffix("_call"), at),))
            case "function_call_output" | "custom_tool_call_output" | "local_shell_call_output":
                output = _text(self.output, f"{at}.output", images=True)
            case "shell_call_output":
                results = needed(self.output, f"{at}.output")
                output = results if isinstance(results, str) else "\n\n".join(one.shell_result() for one in results)
            case "apply_patch_call_output":
                status = "Failed." if self.status == "failed" else "Done."
                output = f"{status} {_text(self.output or '', f'{at}.output')}".rstrip()
            case "tool_search_output":
                output = definitions(one.tool for one in offered) if offered else "No tools were found."
            case "item_reference":
                raise RequestError(f"`{at}` is an item_reference, but this server stores nothing. Send the item.", at)
            case _:
                raise unsupported_type(at, kind, "messages, reasoning, and the items of tools that the client runs")
        return Message("tool", output, tool_call_id=self._call_id(at))

    def _call_id(self, at: str) -> str:
        if self.type in ("local_shell_call_output", "tool_search_call", "tool_search_output"):
            return self.call_id or self.id or ""
        return needed(self.call_id, f"{at}.call_id")

    def _call(self, kind: str, at: str) -> ToolCall:
        id, name, arguments = self._call_id(at), kind, self.arguments
        if kind in ("function", "custom_tool"):
            name = flat_name(self.namespace, needed(self.name, f"{at}.name"))
        if kind == "custom_tool":
            return custom_call(id, name, needed(self.input, f"{at}.input"))
        if kind in BUILT_IN:
            field = "operation" if kind == "apply_patch" else "action"
            given, known = convert(getattr(self, field), dict[str, Any], f"{at}.{field}"), BUILT_IN[kind][1]
            arguments = {key: given[key] for key in known["properties"] if given.get(key) not in (None, "")}
        return ToolCall(
            id, name, msgspec.json.encode(arguments).decode() if isinstance(arguments, dict) else arguments or ""
        )


def _text(content: str | list[Part] | list[OutputPart] | None, at: str, *, images: bool = False) -> str:
    return text_of(needed(content, at), at, TEXT_PARTS, images=images)
