"""The `context_management` of /v1/messages: edits that shorten a conversation before the model sees it."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any, Literal

import msgspec

from ledgerserve.frontend import limits
from ledgerserve.frontend.body import convert, unsupported_type
from ledgerserve.frontend.chat.conversation import Conversation, Message, ToolCall
from ledgerserve.server.wire import Json

THINKING, TOOL_USES = "clear_thinking_20251015", "clear_tool_uses_20250919"
CLEARED = "[This result was cleared to save space.]"


class KeptThinking(msgspec.Struct):
    type: Literal["all", "thinking_turns"]
    value: limits.Count = 1


class KeptUses(msgspec.Struct):
    type: Literal["tool_uses"]
    value: limits.Count


class Trigger(msgspec.Struct):
    type: Literal["input_tokens", "tool_uses"]
    value: limits.Count


class Tokens(msgspec.Struct):
    type: Literal["input_tokens"]
    value: limits.Count


class ContextEdit(msgspec.Struct):
    type: str
    keep: Any = None  # What it is depends on the type.
    trigger: Trigger | None = None
    clear_at_least: Tokens | None = None
    clear_tool_inputs: bool | list[str] | None = None
    exclude_tools: list[str] | None = None

    def without_old_uses(self, messages: list[Message], at: str) -> tuple[list[Message], int]:
        """Also how many uses were cleared."""
        keep = convert(self.keep, KeptUses, f"{at}.keep").value if self.keep else 3
        excluded = set(self.exclude_tools or ())
        calls = [call for message in messages for call in message.tool_calls if call.name not in excluded]
        old = {call.id: call.name for call in calls[: max(len(calls) - keep, 0)]}
        inputs = self.clear_tool_inputs
        emptied = set(old.values() if inputs is True else inputs or ())

        def cleared(call: ToolCall) -> ToolCall:
            return replace(call, arguments="{}") if call.id in old and call.name in emptied else call

        return [
            replace(message, content=CLEARED)
            if message.role == "tool" and message.tool_call_id in old
            else replace(message, tool_calls=tuple(map(cleared, message.tool_calls)))
            for message in messages
        ], len(old)


class ContextEdits(msgspec.Struct):
    edits: Annotated[list[ContextEdit], msgspec.Meta(max_length=16)] | None = None

    def clear_thinking(self, messages: list[Message]) -> None:
        for edit, at in self._of_type(THINKING):
            if edit.keep == "all":
                continue
            keep = convert(edit.keep or {"type": "thinking_turns"}, KeptThinking, f"{at}.keep")
            if keep.type == "thinking_turns":
                # A turn runs from one user message to the next, with all its tool calls.
                starts = [0, *(place for place, one in enumerate(messages) if one.role == "user"), len(messages)]
                thought = [a for a, b in pairwise(starts) if any(message.reasoning for message in messages[a:b])]
                end = [*thought, len(messages)][max(len(thought) - keep.value, 0)]
                messages[:end] = [replace(message, reasoning="") for message in messages[:end]]

    async def clear_tool_uses(
        self, conversation: Conversation, tokens_of: Callable[[Conversation], Awaitable[Sequence[int]]]
    ) -> tuple[Conversation, list[Json]]:
        """Also a report of each edit that was applied."""
        applied = []
        for edit, at in self._of_type(TOOL_USES):
            messages, uses = edit.without_old_uses(conversation.messages, at)
            if not uses:
                continue
            trigger, before = edit.trigger or Trigger("input_tokens", 100_000), len(await tokens_of(conversation))
            calls = sum(len(message.tool_calls) for message in messages)
            if (calls if trigger.type == "tool_uses" else before) <= trigger.value:
                continue
            edited = replace(conversation, messages=messages)
            saved = before - len(await tokens_of(edited))
            if saved >= (edit.clear_at_least.value if edit.clear_at_least else 1):
                conversation = edited
                applied.append({"type": TOOL_USES, "cleared_tool_uses": uses, "cleared_input_tokens": saved})
        return conversation, applied

    def _of_type(self, kind: str) -> Iterator[tuple[ContextEdit, str]]:
        for index, edit in enumerate(self.edits or ()):
            at = f"context_management.edits[{index}]"
            if edit.type not in (THINKING, TOOL_USES):
                raise unsupported_type(at, edit.type, f"{THINKING} or {TOOL_USES}")
            if edit.type == kind:
                yield edit, at
