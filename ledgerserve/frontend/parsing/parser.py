"""A reply is reasoning, then content and tool calls. The parser reads that structure; the grammar enforces it."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from ledgerserve.frontend.chat.conversation import Conversation
from ledgerserve.frontend.grammar.builder import GrammarBuilder, either, literal
from ledgerserve.frontend.parsing.call_grammar import CallGrammar
from ledgerserve.frontend.parsing.call_reader import read_calls
from ledgerserve.frontend.parsing.formats import ReasoningFormat, Thinking, ToolCallFormat
from ledgerserve.frontend.parsing.pattern import match, opening, sees, skim
from ledgerserve.frontend.parsing.reply import Piece, ReplyBuilder
from ledgerserve.frontend.parsing.response_template import ResponseTemplate
from ledgerserve.frontend.parsing.scanner import SPACE, Emit, Reading, Scanner, ignore
from ledgerserve.frontend.parsing.speller import Speller

_GAP = r"/[ \n]{1,3}/?"  # Templates put a little whitespace before a marker.
_MAX_MISSES = 32  # Openers of a response template that began no call. Each try may read all the rest of the reply.


@dataclass(frozen=True)
class ReplyStructure:
    """What the reply to one conversation may hold."""

    conversation: Conversation
    call_format: ToolCallFormat
    reasoning: ReasoningFormat
    thinking: Thinking
    response_template: ResponseTemplate | None = None  # Reads the calls that `call_format` cannot.

    @property
    def patterns(self) -> tuple[str, ...]:
        """The text that the parser must see, even where it is a special token."""
        reasoning = self.reasoning.patterns if self.thinking != "never" or self.reasoning.answer_starts else ()
        if not self.conversation.callable_tools:
            return reasoning
        shipped = self.response_template.patterns if self.response_template else ()
        return (*reasoning, *self.call_format.patterns, *shipped)

    @property
    def is_enforced(self) -> bool:
        asked = self.conversation
        return bool(asked.format) or asked.must_call or any(tool.strict for tool in asked.callable_tools)

    def enforce(self, grammar: GrammarBuilder, tokens: Collection[str] = ()) -> str:
        """`tokens` has the parts of `patterns` that are single tokens."""
        spell, reasoning = Speller(grammar, tokens), self.reasoning
        answer = self._enforce_answer(spell)
        if self.thinking == "never":
            return answer
        thought = rf"{spell(reasoning.end, text=grammar.text(without=[opening(reasoning.end)]))} /\n\n?/?"
        if self.thinking == "open":
            return f"{thought} {answer}"
        return f"({_GAP} {spell(reasoning.start)} {thought})? {answer}"

    def _enforce_answer(self, spell: Speller) -> str:
        asked, call_format, grammar = self.conversation, self.call_format, spell.grammar
        if asked.format and not asked.callable_tools:
            return self._wrap(spell, grammar.output(asked.format))
        tools = [
            tool if tool.strict or asked.must_call else replace(tool, parameters={"type": "object"})
            for tool in asked.callable_tools
        ]
        calls = CallGrammar(spell, tools, one_call=asked.one_call)
        gap = _GAP if (call_format.begin + call_format.head)[0].isspace() else ""
        only_calls = grammar.rule(f"{gap} {calls.calls(call_format)}")
        between = f"({spell(self.reasoning.end)})?"
        if self.reasoning.answer_starts:
            empty = self._wrap(spell, '""')
            only_calls = grammar.rule(f"({empty} {between})? {only_calls}")
        if asked.must_call:
            return only_calls
        if asked.format:
            return either([only_calls, self._wrap(spell, grammar.output(asked.format))])
        # A bracket opens a call only together with a tool's name.
        ends = [opener for opener in call_format.openers if len(opener) > 1]
        ends += [opener + tool.name for opener in call_format.openers if len(opener) == 1 for tool in tools]
        ends += [opening(self.reasoning.start)] if self.thinking == "optional" else []
        text = grammar.text(without=ends) if ends else grammar.lexeme("/(?s:.*)/")
        if unmarked := next((one for one in (call_format, *call_format.spellings) if not one.opener), None):
            first = unmarked.write([(tools[0].name, {})]).lstrip()[0]
            text = grammar.lexeme(rf"{text} & ~(/\s*/ {literal(first)} /(?s:.*)/)")
        options = [only_calls, self._wrap(spell, text)]
        if self.reasoning.answer_starts:
            options.append(f"{self._wrap(spell, text)} {between} {only_calls}")
        elif after_text := calls.calls(call_format, text=text):
            options.append(after_text)
        return either(options)

    def _wrap(self, spell: Speller, answer: str) -> str:
        """The answer inside its markers, if the model writes any."""
        reasoning = self.reasoning
        if not reasoning.answer_starts or self.conversation.continue_final_message:
            return answer
        start = either([spell(start) for start in reasoning.answer_starts])
        return f"({_GAP} {start} {answer} ({spell(reasoning.answer_end)})?)"


class ReplyParser:
    """Reads one choice."""

    def __init__(self, structure: ReplyStructure) -> None:
        self.has_reasoned = False
        self._structure = structure
        self._tools = {tool.name: tool for tool in structure.conversation.callable_tools}
        shipped = structure.response_template.openers if structure.response_template else ()
        self._openers = (*structure.call_format.openers, *shipped) if self._tools else ()
        self._scanner, self._reply = Scanner(), ReplyBuilder(one_call=structure.conversation.one_call)
        self._misses = 0
        self._reading = self._read()
        next(self._reading)

    @property
    def made_calls(self) -> bool:
        """Whether there were calls, and the arguments of each are a whole JSON object."""
        return self._reply.calls_are_whole

    def feed(self, text: str, *, last: bool = False, cut: bool = False) -> list[Piece]:
        """`cut` says that the model did not itself end the reply with this last text."""
        if last or not self._scanner.pass_on(text):
            self._scanner.add(text)
            self._scanner.ended, self._scanner.is_cut = last, cut
            next(self._reading, None)
        return self._reply.drain()

    def _read(self) -> Reading[None]:
        """Most replies are one part. Where the answer has markers, parts of any kind may follow each other."""
        scanner, reasoning, thinking = self._scanner, self._structure.reasoning, self._structure.thinking
        if thinking != "never":
            yield from self._read_reasoning(is_open=thinking == "open")
        while (yield from self._read_answer()):
            yield from skim(scanner, reasoning.answer_end)
            yield from skim(scanner, reasoning.turn_end if reasoning.answer_end else "")
            if reasoning.end:
                if (yield from match(scanner, reasoning.end)) is None:
                    yield from scanner.take(opening(reasoning.end))
                yield from self._read_reasoning(is_open=False)
        self._reply.end()

    def _read_reasoning(self, *, is_open: bool) -> Reading[None]:
        scanner, reply, reasoning = self._scanner, self._reply, self._structure.reasoning
        start, closer = scanner.at, opening(reasoning.end)
        if not (reasoning.start and (yield from match(scanner, reasoning.start)) is not None) and not is_open:
            # Some models close reasoning that they never opened, to say that they have none.
            if self._structure.conversation.separate_reasoning and (yield from match(scanner, reasoning.end)) == {}:
                yield from self._take_blank_line()
            return
        self.has_reasoned = True
        separate = self._structure.conversation.separate_reasoning
        if separate:
            yield from scanner.run(SPACE)
        else:
            reply.content(scanner.text[start : scanner.at])
        closed = yield from self._read_thought(closer, reply.reasoning if separate else reply.content)
        start = scanner.at
        if closed:
            if (yield from match(scanner, reasoning.end)) is None:
                yield from scanner.take(closer)
            yield from self._take_blank_line()
        if separate:
            reply.end_reasoning()
        else:
            reply.content(scanner.text[start : scanner.at])

    def _read_thought(self, closer: str, emit: Emit) -> Reading[bool]:
        """Reads up to `closer`. A call on the way was only a thought, unless the model ends without closing."""
        scanner = self._scanner
        ends, tried_to = [closer, *self._openers], 0
        while found := (yield from scanner.until(ends, emit)):
            start = scanner.at = scanner.at - len(found)
            if found == closer:
                return True
            trial = ReplyBuilder(one_call=False)
            if start >= tried_to and (yield from self._read_calls(trial)):
                tried_to = scanner.at  # Trying again from each call of a long row would take quadratic time.
            if trial.calls_are_whole:
                scanner.at = start
                is_meant = not (yield from scanner.until([closer], ignore)) and not scanner.is_cut
                scanner.at, ends = start, [closer]
                if is_meant:
                    return False
            scanner.at = start + 1
            emit(found[0])
        return False

    def _take_blank_line(self) -> Reading[None]:
        if (yield from self._scanner.take("\n")):
            yield from self._scanner.take("\n")

    def _read_answer(self) -> Reading[bool]:
        """Reads content and calls. True if a marker comes next that ends this part or begins another."""
        scanner, reply, reasoning = self._scanner, self._reply, self._structure.reasoning
        closers = [opening(end) for end in (reasoning.answer_end, reasoning.end) if end and reasoning.answer_starts]
        if reasoning.answer_starts and (yield from sees(scanner, [reasoning.start])):
            return True
        is_marked = False
        for start in reasoning.answer_starts:
            if is_marked := (yield from match(scanner, start)) is not None:
                yield from scanner.take(start[len(start.rstrip()) :])
                break
        called = not is_marked and (yield from self._read_calls(reply))
        if self._tools and not called:
            yield from match(scanner, self._structure.call_format.preface)
        # A structured answer's own strings may hold a marker, so only one at the very start counts.
        openers = self._openers if called or not self._structure.conversation.format else ()
        emit = reply.content if openers else reply.verbatim
        while found := (yield from scanner.until([*closers, *openers], emit)):
            scanner.at -= len(found)
            if found in closers:
                return True
            if not (yield from self._read_calls(reply)):
                scanner.at += 1
                emit(found[0])
        return False

    def _read_calls(self, reply: ReplyBuilder) -> Reading[bool]:
        scanner, shipped = self._scanner, self._structure.response_template
        if not self._tools:
            return False
        found = yield from read_calls(self._structure.call_format, scanner, self._tools, reply)
        if not found and shipped and self._misses < _MAX_MISSES and (yield from sees(scanner, shipped.openers)):
            found = yield from shipped.read_call(scanner, self._tools, reply)
            self._misses += not found
        if found:
            yield from scanner.run(SPACE)
        return found
