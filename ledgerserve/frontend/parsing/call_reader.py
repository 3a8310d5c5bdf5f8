"""Reads tool calls in any format, and forgives the slips that leave no doubt about what was meant."""

from ledgerserve.frontend.parsing.formats import CallObject, ToolCallFormat
from ledgerserve.frontend.parsing.literals import load_literal, read_literal, read_value
from ledgerserve.frontend.parsing.pair_reader import PairReader, Tools
from ledgerserve.frontend.parsing.pattern import markers, match, opening, sees, skim, visible
from ledgerserve.frontend.parsing.reply import ReplyBuilder
from ledgerserve.frontend.parsing.scanner import SPACE, Reading, Scanner

_ARGUMENT_KEYS = ("arguments", "parameters")


def read_calls(call_format: ToolCallFormat, scanner: Scanner, tools: Tools, reply: ReplyBuilder) -> Reading[bool]:
    """Reads the calls that come next. If none does, reads nothing and gives False."""
    start, calls = scanner.at, reply.calls
    for one in call_format.readable:
        yield from _CallReader(one, scanner, tools, reply).read()
        if reply.calls > calls:
            yield from skim(scanner, "".join(call_format.turn_end.split()[:1]))
            return True
        scanner.at = start
    return False


class _CallReader:
    def __init__(self, call_format: ToolCallFormat, scanner: Scanner, tools: Tools, reply: ReplyBuilder) -> None:
        self._format, self._scanner, self._tools, self._reply = call_format, scanner, tools, reply

    def read(self) -> Reading[None]:
        call_format, scanner = self._format, self._scanner
        needs_begin = call_format.begin.strip() and not markers(opening(call_format.heads[0]))
        if needs_begin and not (yield from sees(scanner, visible(call_format.begin)[:1])):
            return
        yield from skim(scanner, call_format.begin)
        end = None
        while (yield from self._read_call()):
            end = scanner.at
            yield from skim(scanner, call_format.separator)
        if end is not None:
            scanner.at = end
            yield from skim(scanner, call_format.end)

    def _read_call(self) -> Reading[bool]:
        call_format, scanner, reply = self._format, self._scanner, self._reply
        for head in call_format.heads:
            if (slots := (yield from match(scanner, head, self._tools))) is not None:
                break
        else:
            return False
        if shape := call_format.call_object:
            found = yield from self._read_objects(shape)
            yield from skim(scanner, shape.after if found else "", slots)
            return found
        if call_format.pairs:
            return (yield from PairReader(call_format, scanner, self._tools, reply, slots).read())
        if (yield from sees(scanner, ["{"])):
            yield from self._stream_arguments(slots["$name"])
        elif (yield from sees(scanner, markers(call_format.tail))):
            reply.whole_call(slots["$name"], {})
        else:
            return False
        yield from skim(scanner, call_format.tail, slots)
        return True

    def _read_objects(self, shape: CallObject) -> Reading[bool]:
        """One call or a list of them, perhaps in a code block."""
        scanner, calls = self._scanner, self._reply.calls
        fenced = self._format.opener and (yield from scanner.take_after_space("```"))
        yield from skim(scanner, "json" if fenced else "")
        listed = self._format.opener and (yield from scanner.take_after_space("["))
        while (yield from self._read_object(shape)) and listed:
            yield from scanner.take_after_space(",")
        yield from skim(scanner, ("]" if listed else "") + ("```" if fenced else ""))
        return self._reply.calls > calls

    def _read_object(self, shape: CallObject) -> Reading[bool]:
        """Reads one call, whatever the order of its keys. Reads nothing if the text turns out not to be one."""
        scanner, reply = self._scanner, self._reply
        start, calls = scanner.at, reply.calls
        name = arguments = None
        going = yield from scanner.take_after_space("{")
        while going and (key := (yield from read_value(scanner))) in (*shape.keys, *_ARGUMENT_KEYS, "id", "type"):
            yield from scanner.take_after_space(":")
            is_arguments = key in (shape.arguments_key, *_ARGUMENT_KEYS)
            if is_arguments and name and reply.calls == calls and (yield from sees(scanner, ["{"])):
                yield from self._stream_arguments(name)
            elif is_arguments:
                value = yield from read_value(scanner)
                arguments = load_literal(value or "{}") if isinstance(value, str) else value
            elif key == shape.name_key:
                name = yield from read_value(scanner)
                if not isinstance(name, str) or name not in self._tools:
                    break
            else:
                yield from read_value(scanner)
            going = (yield from scanner.take_after_space(",")) and not (yield from sees(scanner, ["}"]))
        closed = not going and (
            (yield from scanner.take_after_space("}")) or (yield from sees(scanner, markers(shape.after)))
        )
        if arguments is None and self._format.opener:  # With no opener, a bare name may be an answer in JSON.
            arguments = {}
        if reply.calls == calls and closed and name and isinstance(arguments, dict):
            reply.whole_call(name, arguments)
        if reply.calls == calls:
            scanner.at = start
        elif closed and markers(shape.after):
            yield from scanner.take_after_space("}")  # One too many.
        return reply.calls > calls

    def _stream_arguments(self, name: str) -> Reading[None]:
        yield from self._scanner.run(SPACE)
        self._reply.start_call(name)
        if (yield from read_literal(self._scanner, self._reply.arguments)):
            self._reply.end_call()
