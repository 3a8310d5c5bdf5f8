"""A reply is reasoning, then content and tool calls. The parser reads that structure; the grammar enforces it."""

from dataclasses import dataclass, replace
from typing import Literal

from ledgerserve.frontend.chat.conversation import Conversation
from ledgerserve.frontend.grammar.builder import GrammarBuilder, either
from ledgerserve.frontend.parsing.reply import Piece, ReplyBuilder
from ledgerserve.frontend.parsing.scanner import SPACE, Reading, Scanner
from ledgerserve.frontend.parsing.tool_call_format import ToolCallFormat

THINK, END_THINK = "<think>", "</think>"

# "open" means that the prompt has begun the reasoning.
Thinking = Literal["never", "optional", "open"]


@dataclass(frozen=True)
class ReplyStructure:
    """What the reply to one conversation may hold."""

    conversation: Conversation
    call_format: ToolCallFormat
    thinking: Thinking

    @property
    def markers(self) -> tuple[str, ...]:
        calls = self.call_format.markers if self.conversation.callable_tools else ()
        return calls if self.thinking == "never" else (*calls, THINK, END_THINK)

    @property
    def is_enforced(self) -> bool:
        asked = self.conversation
        return bool(asked.format) or asked.must_call or any(tool.strict for tool in asked.callable_tools)

    def enforce(self, grammar: GrammarBuilder) -> str:
        answer = self._enforce_answer(grammar)
        if self.thinking == "never":
            return answer
        thought = rf"{grammar.text_then(grammar.text(without=[END_THINK]), END_THINK)} /\n\n?/?"
        return f"{thought} {answer}" if self.thinking == "open" else f"({grammar.marker(THINK)} {thought})? {answer}"

    def _enforce_answer(self, grammar: GrammarBuilder) -> str:
        asked, call_format = self.conversation, self.call_format
        if asked.format and not asked.callable_tools:
            return grammar.output(asked.format)
        tools = [
            tool if tool.strict or asked.must_call else replace(tool, parameters={"type": "object"})
            for tool in asked.callable_tools
        ]
        calls = grammar.rule(call_format.enforce(grammar, tools, one_call=asked.one_call))
        only_calls = f"{grammar.marker(call_format.openers[0])}{'?' * call_format.opener_is_optional} {calls}"
        if asked.must_call:
            return only_calls
        if asked.format:
            return either([only_calls, grammar.output(asked.format)])
        markers = [*call_format.openers, THINK] if self.thinking == "optional" else call_format.openers
        text = grammar.text(without=markers)
        if call_format.opener_is_optional:
            text = grammar.lexeme(rf"{text} & ~/\s*\{{(?s:.*)/")
        return either([only_calls, text, f"{grammar.text_then(text, call_format.openers[0])} {calls}"])


class ReplyParser:
    """Reads one choice."""

    def __init__(self, structure: ReplyStructure) -> None:
        self.has_reasoned = False
        self._structure = structure
        self._tools = {tool.name: tool for tool in structure.conversation.callable_tools}
        self._scanner, self._reply = Scanner(), ReplyBuilder(one_call=structure.conversation.one_call)
        self._reading = self._read()
        next(self._reading)

    @property
    def made_calls(self) -> bool:
        """Whether there were calls, and the arguments of each are a whole JSON object."""
        return self._reply.calls_are_whole

    def feed(self, text: str, *, last: bool = False) -> list[Piece]:
        self._scanner.text += text
        self._scanner.ended = last
        next(self._reading, None)
        return self._reply.drain()

    def _read(self) -> Reading[None]:
        scanner, reply, call_format = self._scanner, self._reply, self._structure.call_format
        yield from self._read_reasoning()
        if self._tools and call_format.opener_is_optional:
            yield from self._read_calls("")
        may_call = bool(self._tools)
        if may_call and self._structure.conversation.format:
            # The answer's own strings may hold a marker, so only one at the very start counts.
            may_call = yield from scanner.sees(call_format.openers[0])
        if not may_call:
            yield from scanner.until((), reply.verbatim)
        while opener := (yield from scanner.until(call_format.openers, reply.content)):
            yield from self._read_calls(opener)
        reply.end()

    def _read_reasoning(self) -> Reading[None]:
        scanner, reply, thinking = self._scanner, self._reply, self._structure.thinking
        if thinking == "never" or not ((yield from scanner.take_after_space(THINK)) or thinking == "open"):
            return
        self.has_reasoned = True
        separate = self._structure.conversation.separate_reasoning
        if separate:
            yield from scanner.run(SPACE)
        else:
            reply.content(scanner.text[: scanner.at])
        closed = yield from scanner.until([END_THINK], reply.reasoning if separate else reply.content)
        start = scanner.at
        if (yield from scanner.take("\n")):
            yield from scanner.take("\n")
        if separate:
            reply.end_reasoning()
        elif closed:
            reply.content(END_THINK + scanner.text[start : scanner.at])

    def _read_calls(self, opener: str) -> Reading[None]:
        scanner, reply = self._scanner, self._reply
        start, calls = scanner.at, reply.calls
        yield from self._structure.call_format.read(opener, scanner, self._tools, reply)
        if reply.calls > calls:
            yield from scanner.run(SPACE)
        else:
            scanner.at = start
            reply.content(opener)
