"""The grammar of tool calls in any format."""

from collections.abc import Sequence

from ledgerserve.frontend.chat.conversation import Tool
from ledgerserve.frontend.grammar.builder import Schema, either, literal, moved
from ledgerserve.frontend.parsing.formats import SHORT_ID, Pairs, ToolCallFormat
from ledgerserve.frontend.parsing.pair_grammar import PairGrammar
from ledgerserve.frontend.parsing.scanner import dump
from ledgerserve.frontend.parsing.schemas import (
    arguments_schema,
)
from ledgerserve.frontend.parsing.speller import FREE_SLOTS, Speller


class CallGrammar:
    def __init__(self, spell: Speller, tools: Sequence[Tool], *, one_call: bool) -> None:
        self._spell, self._grammar, self._tools, self._one_call = spell, spell.grammar, tools, one_call
        self._arguments: dict[tuple[str, str], str] = {}

    def calls(self, call_format: ToolCallFormat, *, text: str = "") -> str:
        """Calls in any of the format's spellings. After the lexeme `text`, only those that have an opener."""
        one_call = self._one_call or call_format.one_call_per_message
        spellings = [one for one in (call_format, *call_format.spellings) if one.opener or not text]
        options = []
        for one in spellings:
            start = (one.begin + one.head).lstrip()
            first = self._call(one, start.removeprefix(one.opener) if text else start)
            more = "" if one_call else f"{self._call(one, one.separator + one.head)}*"
            opener = self._spell(one.opener, text=text) if text else ""
            options.append(f"{opener} {first} {more} {self._spell(one.end) if one.end else ''}")
        space = call_format.turn_end[: len(call_format.turn_end) - len(call_format.turn_end.lstrip())]
        return self._grammar.rule(f"{either(options)} {literal(space)}?") if options else ""

    def _call(self, call_format: ToolCallFormat, head: str) -> str:
        free = FREE_SLOTS | ({"$id": f"/{SHORT_ID}/"} if call_format.has_short_ids else {})
        options = []
        for tool in self._tools:
            if (shape := call_format.call_object) and not call_format.opener:
                # A schema for the whole call. A literal `{"name"` would win the lexer over from an answer in JSON.
                arguments = moved(arguments_schema(tool), f"#/properties/{shape.arguments_key}")
                members = {shape.name_key: {"const": tool.name}, shape.arguments_key: arguments}
                members = {key: members.get(key, {"type": "string"}) for key in shape.keys}
                required = [shape.name_key, shape.arguments_key]
                whole = {"type": "object", "properties": members, "required": required, "additionalProperties": False}
                before, body, after = head.rpartition("{")[0], self._json(whole, tool), shape.after
            else:
                before, body, after = head, self._arguments_of(tool, call_format.pairs), call_format.tail
            ends = [self._spell(part, {"$name": tool.name}, free=free) if part else "" for part in (before, after)]
            options.append(f"{ends[0]} {body} {ends[1]}")
        return self._grammar.rule(either(options))

    def _arguments_of(self, tool: Tool, pairs: Pairs | None) -> str:
        if (key := (dump([tool.parameters, tool.strict]), repr(pairs))) not in self._arguments:
            if pairs:
                self._arguments[key] = PairGrammar(self._spell, pairs, tool).arguments()
            else:
                self._arguments[key] = self._json(arguments_schema(tool), tool)
        return self._arguments[key]

    def _json(self, schema: Schema, tool: Tool) -> str:
        return self._grammar.json(schema, tool.param, bool(tool.strict))
