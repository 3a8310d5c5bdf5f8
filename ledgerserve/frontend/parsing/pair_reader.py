"""Reads arguments that are written one by one, and gives each the type that its schema asks for."""

from collections.abc import Mapping
from typing import Any

import msgspec

from ledgerserve.frontend.chat.conversation import Tool
from ledgerserve.frontend.grammar.builder import Schema
from ledgerserve.frontend.parsing.formats import CDATA, Pairs, ToolCallFormat
from ledgerserve.frontend.parsing.literals import load_literal, read_string, read_value
from ledgerserve.frontend.parsing.pattern import QUOTES, Slots, fill, markers, match, opening, sees, skim, visible
from ledgerserve.frontend.parsing.reply import ReplyBuilder
from ledgerserve.frontend.parsing.scanner import SPACE, Emit, Reading, Scanner, dump, ignore
from ledgerserve.frontend.parsing.schemas import allows, branches, convert, is_bare, member_branches, properties_of

Tools = Mapping[str, Tool]

_MAX_DEPTH = 32  # Of values that are written as nested tags.


class PairReader:
    """Reads the arguments and the tail of one call."""

    def __init__(
        self, call_format: ToolCallFormat, scanner: Scanner, tools: Tools, reply: ReplyBuilder, slots: Slots
    ) -> None:
        assert call_format.pairs
        self._format, self._scanner, self._tools, self._reply, self._slots = call_format, scanner, tools, reply, slots
        self._pairs: Pairs = call_format.pairs
        self._root = tools[slots["$name"]].parameters or {}
        self._unseen = {key for one in branches(self._root, self._root) for key in properties_of(one)}
        tail, head = call_format.tail, call_format.head
        # What shows that the arguments are over.
        self._closings = [tail + call_format.separator + head, tail + call_format.end]
        self._closing_markers = markers(tail + call_format.end)
        # The last search for a tag: a value may hold any number of markers that each ask for it.
        self._searched = range(0)
        self._found: str | None = None

    def read(self) -> Reading[bool]:
        scanner, reply, pairs, tail = self._scanner, self._reply, self._pairs, self._format.tail
        if not ((yield from sees(scanner, [pairs.before, opening(tail)])) or (yield from self._is_over())):
            return False
        reply.start_call(self._slots["$name"])
        reply.arguments("{")
        separator = ""
        while (pair := (yield from match(scanner, pairs.before))) is not None:
            reply.arguments(f"{separator}{dump(pair['$key'])}: ")
            separator = ", "
            self._unseen.discard(pair["$key"])
            options = self._options(pair)
            if not (yield from (self._read_quoted(options) if pairs.quote else self._read_bare(pair, options))):
                return True
            yield from skim(scanner, (pairs.after if pairs.quote else "") + pairs.separator, pair)
        if (yield from skim(scanner, tail, self._slots)) or (yield from self._is_over()):
            reply.arguments("}")
            reply.end_call()
        return True

    def _is_over(self) -> Reading[bool]:
        """Whether the model has gone on to something else, or ended its turn."""
        if (yield from self._scanner.is_at_end()):
            return not self._scanner.is_cut
        return (yield from sees(self._scanner, [*self._closing_markers, *self._format.heads], self._tools))

    def _options(self, pair: Slots) -> list[Schema]:
        """The schema decides. Where it leaves a choice, so does what the model says of the type."""
        options = member_branches(self._root, self._root, pair["$key"]) or [{}]
        if "$type" not in pair:
            return options
        if pair["$type"] == self._pairs.type_words["string"]:
            return [one | {"type": "string"} for one in options if one.get("type", "string") == "string"] or options
        return [one for one in options if one.get("type") != "string"] or options

    def _read_quoted(self, options: list[Schema]) -> Reading[bool]:
        """False if the value is never closed."""
        scanner, pairs, emit = self._scanner, self._pairs, self._reply.arguments
        yield from scanner.run(SPACE)
        if not (quote := (yield from scanner.take_any([pairs.quote, *QUOTES]))):
            return (yield from self._read_unquoted(options))
        pieces: list[str] = []
        is_string = _may_be_string(options)
        write = emit if is_string else pieces.append
        if quote != pairs.quote or quote not in QUOTES or pairs.escapes:
            closed = yield from read_string(scanner, write, quote)
        else:
            closed = yield from self._read_unescaped(write)
        if closed and not is_string:
            emit(dump(convert(str(load_literal("".join(pieces))), options)))
        return closed

    def _read_unquoted(self, options: list[Schema]) -> Reading[bool]:
        """A number, a word, a list or an object; or a string whose quotes were left out."""
        scanner, pairs, start = self._scanner, self._pairs, self._scanner.at
        value = yield from read_value(scanner, "" if pairs.quote in QUOTES else pairs.quote)
        if scanner.text.startswith(("[", "{"), start):
            if value is msgspec.UNSET:
                return False
        elif (value is msgspec.UNSET or not allows(options, value)) and _may_be_string(options):
            ends = [atom for part in (pairs.after + pairs.separator, self._format.tail) for atom in visible(part)[:1]]
            while found := (yield from scanner.until(ends, ignore)):
                scanner.at -= len(found)
                if (yield from self._sees_next()):
                    break
                scanner.at += 1
        if not (text := scanner.text[start : scanner.at].rstrip()) or (
            scanner.is_cut and scanner.at == len(scanner.text)
        ):
            return False
        is_whole = value is not msgspec.UNSET and allows(options, value)
        self._reply.arguments(dump(value if is_whole else convert(text, options)))
        return True

    def _read_unescaped(self, emit: Emit) -> Reading[bool]:
        """A string that may hold its own quote, so that only what follows tells the last one."""
        scanner, pairs = self._scanner, self._pairs
        emit('"')
        while (yield from scanner.until([pairs.quote], _escaping(emit))):
            if (yield from self._sees_next()):
                emit('"')
                return True
            _escaping(emit)(pairs.quote)
        return False

    def _read_bare(self, pair: Slots, options: list[Schema]) -> Reading[bool]:
        """False if the value is never closed."""
        scanner, pairs, emit = self._scanner, self._pairs, self._reply.arguments
        yield from scanner.take(pairs.before[len(pairs.before.rstrip()) :])
        if is_bare(options) and all(one.get("type") == "string" and "enum" not in one for one in options):
            emit('"')
            closed = yield from self._read_text(pair, _escaping(emit))
            emit('"' if closed else "")
            return closed
        if pairs.list_key and not (yield from sees(scanner, ["{", "["])):
            value: Any = yield from self._read_nested(pair, options, 0)
            emit("" if value is msgspec.UNSET else dump(value))
            return value is not msgspec.UNSET
        start = scanner.at
        # JSON goes first, since its strings may hold any marker.
        if (yield from sees(scanner, ["{", "["])) or (yield from scanner.sees('"')):
            value = yield from read_value(scanner)
            text = scanner.text[start : scanner.at]
            if value is not msgspec.UNSET and (yield from self._take_after(pair)):
                emit(dump(convert(text, options)))
                return True
            scanner.at = start
        pieces: list[str] = []
        if closed := (yield from self._read_text(pair, pieces.append)):
            emit(dump(convert("".join(pieces), options)))
        return closed

    def _read_nested(self, pair: Slots, options: list[Schema], depth: int) -> Reading[Any]:
        """A value that may be made of more pairs, and its closing tag. `msgspec.UNSET` if it is never closed."""
        scanner, pairs = self._scanner, self._pairs
        members: list[tuple[str, Any]] = []
        while depth < _MAX_DEPTH and (inner := (yield from match(scanner, pairs.before))) is not None:
            found = [one for option in options for one in member_branches(self._root, option, inner["$key"])]
            members.append((inner["$key"], (yield from self._read_nested(inner, found or [{}], depth + 1))))
            if members[-1][1] is msgspec.UNSET:
                return msgspec.UNSET
        pieces: list[str] = []
        if not (yield from scanner.until([fill(pairs.after, pair).strip()], pieces.append)):
            return msgspec.UNSET
        types, text = {option.get("type") for option in options}, "".join(pieces)
        if not members and (text or not types & {"array", "object"}):
            return convert(text or "null" * ("null" in types), options)
        is_list = "array" in types or (types != {"object"} and all(key == pairs.list_key for key, _ in members))
        return [value for _, value in members] if is_list else dict(members)

    def _read_text(self, pair: Slots, emit: Emit) -> Reading[bool]:
        """Passes on a bare value, up to its closing tag or to where that is missing."""
        scanner, pairs = self._scanner, self._pairs
        if pairs.has_cdata and (yield from scanner.take(CDATA[0])):
            yield from scanner.until([CDATA[1]], emit)
        padding = pairs.after[: len(pairs.after) - len(pairs.after.lstrip())]
        closer = opening(pairs.after + pairs.separator + pairs.before)
        others = [end for end in (opening(pairs.before), *self._closing_markers) if end]
        ends = [padding + closer, closer, *(space + end for end in others for space in ("\n", ""))]
        while found := (yield from scanner.until([*ends, "\n"], emit)):
            start = scanner.at = scanner.at - len(found)
            if found == "\n":
                if ((yield from scanner.is_at_end()) and not scanner.is_cut) or (yield from self._lacks_after()):
                    return True
                # Of blank lines only the last can belong to a tag. Trying each would take quadratic time.
                scanner.at = start + max((yield from scanner.run(SPACE)).rindex("\n"), 1)
            elif (found in ends[:2] and (yield from self._take_after(pair))) or (yield from self._lacks_after()):
                return True
            else:
                scanner.at = start + 1
            emit(scanner.text[start : scanner.at])
        return not scanner.is_cut

    def _take_after(self, pair: Slots) -> Reading[bool]:
        """Reads the value's closing tag, unless what follows shows it to be part of the value."""
        scanner, start = self._scanner, self._scanner.at
        if (yield from match(scanner, self._pairs.after, known=pair)) is not None:
            if (yield from self._sees_next()):
                return True
            if self._pairs.after and not (yield from self._closes_later()):
                return True
        scanner.at = start
        return False

    def _sees_next(self) -> Reading[bool]:
        scanner, pairs = self._scanner, self._pairs
        following = [pairs.separator + pairs.before, *self._closings]
        return (yield from scanner.is_at_end()) or (yield from sees(scanner, following, self._tools))

    def _lacks_after(self) -> Reading[bool]:
        """Whether the next argument, or the end of the call, stands where the closing tag should."""
        scanner, start = self._scanner, self._scanner.at
        pair = yield from match(scanner, self._pairs.before)
        scanner.at = start
        if pair is not None:
            return pair["$key"] in self._unseen
        return (yield from sees(scanner, self._closing_markers)) and not (yield from self._closes_later())

    def _closes_later(self) -> Reading[bool]:
        """Whether a closing tag comes before any other argument does. Reads nothing."""
        scanner, start, closer = self._scanner, self._scanner.at, opening(self._pairs.after)
        if start not in self._searched:
            ends = [end for end in (closer, opening(self._pairs.before)) if end]
            self._found = yield from scanner.until(ends, ignore)
            self._searched, scanner.at = range(start, scanner.at - len(self._found or "") + 1), start
        return self._found == closer


def _may_be_string(options: list[Schema]) -> bool:
    return any(one.get("type", "string") == "string" for one in options)


def _escaping(emit: Emit) -> Emit:
    return lambda text: emit(dump(text)[1:-1])
