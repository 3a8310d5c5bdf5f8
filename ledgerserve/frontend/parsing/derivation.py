"""Works out how a model writes, from how its chat template renders assistant turns whose parts are known."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ledgerserve.frontend.chat.conversation import Message, Tool, ToolCall
from ledgerserve.frontend.chat.prober import ANSWER, REASONED_ANSWER, USER, USER_2, Prober
from ledgerserve.frontend.parsing.formats import CDATA, Call, Pairs, ReasoningFormat, ToolCallFormat
from ledgerserve.frontend.parsing.known import REASONING_FORMATS
from ledgerserve.frontend.parsing.pattern import QUOTES, atoms, common_prefix, common_suffix, markers, opening
from ledgerserve.frontend.parsing.scanner import dump
from ledgerserve.frontend.parsing.schemas import type_of

NAMES = ("probed_tool_one", "probed_tool_two")
KEYS = ("probed_key_a", "probed_key_b", "probed_key_c")
_THOUGHT, _ANSWER = REASONED_ANSWER.reasoning, ANSWER.content
_TEXT, _NUMBER = "probedtext", 7319
_ARGUMENTS = dict(zip(KEYS, (_TEXT, _NUMBER, _TEXT), strict=True))
_VALUE = re.compile(f"{_TEXT}|{_NUMBER}")
_JSON = re.compile(r"\{\s*" + r",\s*".join([r"""["']\$key["']:\s*["']?\w+["']?"""] * len(KEYS)) + r"\s*\}")
_INDEX = re.compile(r"(?<![a-zA-Z0-9$])[0-2](?![a-zA-Z0-9])")
_CLOSER = re.compile(r"(?i)/|end|suffix|^<\w.*\|>")
_NAMED_PAIR = re.compile(r"(?i)(<|\[)/([^\s<>\[\]'\"]*(?:think|thought|reason)[^\s<>\[\]'\"]*[>\]])")
_PROPERTIES = {key: {"type": type_of(value), "description": key} for key, value in _ARGUMENTS.items()}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": [KEYS[0]]}


class Derivation:
    def __init__(self, prober: Prober) -> None:
        """`prober` has learnt its form, and has tools unless the template refuses them."""
        tools = [Tool(name, "probed tool", _SCHEMA) for name in NAMES if prober.tools]
        self._prober, tokenizer = replace(prober, tools=tools), prober.tokenizer
        self.source = (tokenizer.chat_template() or "") + (tokenizer.chat_template(with_tools=True) or "")
        self.prompt = self._prober.render(USER)
        self.shows_tools = NAMES[0] in self.prompt
        self._opening = self.prompt.rpartition(USER.content)[2]
        self._plain = self._written(ANSWER)
        self.reasoning = self._derive_reasoning()

    def _written(self, turn: Message) -> str:
        """All that follows the user's question."""
        return self._prober.transcript(USER, turn).rpartition(USER.content)[2]

    def _derive_reasoning(self) -> ReasoningFormat:
        before, _, after = self._written(REASONED_ANSWER).partition(_THOUGHT)
        between = after.partition(_ANSWER)[0]
        found = (self._delimit(before, between) if _ANSWER in after else None) or self._mentioned()
        if found.answer_starts or _ANSWER not in self._plain:
            return found
        before, _, turn_end = self._plain.partition(_ANSWER)
        start = self._without_reasoning(before, found).lstrip()
        if not start or not (before.startswith(self._opening) or between.endswith(start)):
            return found
        # What the model tells the user before a call may have a marker of its own.
        announced = self._written(_turn([(NAMES[0], _ARGUMENTS)], _ANSWER))
        other = self._without_reasoning(announced.partition(_ANSWER)[0], found).lstrip()
        is_other = _ANSWER in announced and other not in ("", start) and NAMES[0] not in other
        return replace(found, answer_starts=(start, other) if is_other else (start,), turn_end=turn_end)

    def _delimit(self, before: str, between: str) -> ReasoningFormat | None:
        """From what stands before the reasoning, and between it and the answer."""
        for known in REASONING_FORMATS:
            if before.rstrip().endswith(known.start) and between.lstrip().startswith(known.end):
                return known
        if not between.strip():
            return None
        plain = self._plain.partition(_ANSWER)[0]
        header = min(common_prefix(before, plain), common_prefix(before, self._opening), key=len)
        start, end = before[len(header) :].strip(), between.strip()
        if opening(end) in plain[len(header) :]:  # Reasoning that is empty is written too.
            end = opening(end)
        elif plain.startswith(self._opening):
            end = end.removesuffix(plain[len(self._opening) :].strip()).strip() or end
        if not start and (last := markers(before)[-1:]) and _stem(last[0]) == _stem(opening(end)):
            start = last[0]
        return ReasoningFormat(start=start, end=end, starts_open=not start)

    def _mentioned(self) -> ReasoningFormat:
        """For a template that never shows past reasoning."""
        for known in REASONING_FORMATS:
            if known.start in self.source or (known.end in self.source and not known.answer_starts):
                return known
        if pair := _NAMED_PAIR.search(self.source):
            return ReasoningFormat(start=pair[1] + pair[2], end=pair[0])
        return ReasoningFormat("none")

    def _without_reasoning(self, turn: str, reasoning: ReasoningFormat) -> str:
        """What the model writes of `turn` once the prompt and any empty reasoning are behind it."""
        if turn.startswith(self._opening):
            reply = turn[len(self._opening) :]
        else:
            reply = turn[len(common_prefix(turn, self._opening)) :]
            # The prompt may have more than the turn does before the marker that both begin the reply with.
            header = [one for one in markers(self._opening) if one not in reasoning.start + reasoning.end][-1:]
            reply = reply.lstrip().removeprefix(header[0]) if header and reply.lstrip().startswith(header[0]) else reply
        for part in (reasoning.start, reasoning.end):
            if part and reply.lstrip().startswith(part):
                reply = reply.lstrip()[len(part) :]
        return reply

    def _calls_text(self, calls: Sequence[Call], content: str = "") -> str:
        """The turn, with slots for its names, ids and keys."""
        text = self._without_reasoning(self._written(_turn(calls, content)), self.reasoning)
        for slot, words in (("$name", NAMES), ("$id", ["probedid[xy]"]), ("$key", KEYS)):
            text = re.sub("|".join(words), slot, text)
        return text

    def call_format(self) -> ToolCallFormat | None:
        """None if the template writes no calls."""
        text = self._calls_text([(name, _ARGUMENTS) for name in NAMES])
        if one_call := len(_VALUE.findall(text)) != 2 * len(KEYS):
            text = self._calls_text([(NAMES[0], _ARGUMENTS)])
        if len(_VALUE.findall(text)) != (2 - one_call) * len(KEYS) or "$name" not in text:
            return None
        indexes = _INDEX.findall(text)
        if counts := len(set(indexes)) > 1:
            text = _INDEX.sub("$index", text)
        pairs, around = None, _JSON.split(text)
        if len(around) == 1:
            if not (found := self._derive_pairs(_VALUE.split(text))):
                return None
            pairs, around = found
        first, (last, turn_end) = self._without_answer(around[0]), self._split_turn_end(around[-1])
        call_format = ToolCallFormat(head=first, pairs=pairs, tail=last, separator="\n", one_call_per_message=True)
        if not one_call:
            head = common_suffix(first, around[1]).removeprefix(">")
            between = around[1].removesuffix(head)
            tail = common_prefix(between, last)
            begin, separator, end = first.removesuffix(head), between.removeprefix(tail), last.removeprefix(tail)
            call_format = ToolCallFormat(begin=begin, head=head, pairs=pairs, tail=tail, separator=separator, end=end)
        if pairs:
            empty = _INDEX.sub("$index", self._calls_text([(NAMES[0], {})]))
            space = re.search(rf"{re.escape(call_format.head)}(\s*){re.escape(call_format.tail)}", empty)
            call_format = replace(call_format, pairs=replace(pairs, empty=space[1] if space else ""))
        first_index, has_short_ids = int(indexes[0]) if counts else 0, self._prober.form.ids == "short"
        return self._with_preface(
            replace(call_format, turn_end=turn_end, first_index=first_index, has_short_ids=has_short_ids)
        )

    def _with_preface(self, found: ToolCallFormat) -> ToolCallFormat:
        """For a template that puts the text beside calls between two markers, even if there is none."""
        before, is_shown, after = self._calls_text([(NAMES[0], _ARGUMENTS)], _ANSWER).partition(_ANSWER)
        rest = found.begin.removeprefix(before)
        if not (is_shown and markers(before) and rest != found.begin and markers(rest) and after.startswith(rest)):
            return found
        return replace(
            found, preface=before, variants=(replace(found, begin=rest),), spellings=(replace(found, begin=""),)
        )

    def _without_answer(self, text: str) -> str:
        """`text` less the markers of an empty answer."""
        reasoning = self.reasoning
        start = next((start for start in reasoning.answer_starts if text.lstrip().startswith(start)), None)
        if start is None:
            return text
        text = text.lstrip().removeprefix(start)
        if reasoning.end and text.startswith(reasoning.end):
            return text.removeprefix(reasoning.end)
        end = common_prefix(text, reasoning.turn_end)
        end = end[: max(end.rfind(opening(reasoning.turn_end), 1), 0)] or end
        self.reasoning = replace(reasoning, answer_end=reasoning.answer_end or end)
        return text.removeprefix(end)

    def _split_turn_end(self, text: str) -> tuple[str, str]:
        """What follows the last arguments: the part that closes the calls, and the part that ends the turn."""
        plain_end = self._plain.partition(_ANSWER)[2].rstrip()
        turn_end = common_suffix(text.rstrip(), plain_end)
        if not self.reasoning.answer_starts and (first := markers(plain_end)[:1]) and first[0] in text:
            # Some templates add an empty turn, or a prompt, after the token that the model stops at.
            turn_end = max(turn_end, text.rstrip()[text.index(first[0]) :], key=len)
        if self.reasoning.answer_starts and turn_end.strip() and not self.reasoning.answer_end:
            answer_end = plain_end.removesuffix(turn_end).strip()
            self.reasoning = replace(self.reasoning, answer_end=answer_end)
        # A turn with calls may end in a token of its own, or in one that only the last answer lacks.
        last = "".join(markers(text)[-1:])
        ends_turns = plain_end or _ANSWER + last in self._prober.render(USER, ANSWER, USER_2)
        if not turn_end.strip() and last and ends_turns and not _CLOSER.search(last):
            turn_end = text.rstrip()[text.rfind(last) :]
        return text.rstrip().removesuffix(turn_end), turn_end

    def _derive_pairs(self, parts: list[str]) -> tuple[Pairs, list[str]] | None:
        """From the text around a string, a number and a string, for each call. Also gives the text around those."""
        to_number, to_string, quote, is_typed = atoms(parts[1]), atoms(parts[2]), "", False
        if to_number[:1] == to_string[-1:] and to_number[1:] == to_string[:-1]:
            quote, gap = to_number[0], "".join(to_number[1:])
        elif to_number == to_string and to_number[0] == to_number[-1] and to_number[0] in QUOTES:
            quote, gap = to_number[0], parts[1][1:-1]  # The template quotes numbers too, though no model would.
        elif len(to_number) == len(to_string):
            gap = "".join(one if one == other else "$type" for one, other in zip(to_number, to_string, strict=True))
            is_typed = "$type" in gap
        else:
            return None
        around = [part.removeprefix(quote) for part in parts[:: len(KEYS)]]
        before = common_suffix(around[0].removesuffix(quote), parts[2].removesuffix(quote)).removeprefix(">")
        around = [*(part.removesuffix(quote).removesuffix(before) for part in around[:-1]), around[-1]]
        before = "".join(atoms(gap)[-len(atoms(before)) :])
        after = common_prefix(gap.removesuffix(before), around[-1])
        if "$key" not in before:
            return None
        if not quote and not after and not markers(gap):
            quote = '"'  # Nothing would end a string. The template leaves out quotes that its model writes.

        def written(value: Any) -> str:
            return self._calls_text([(NAMES[0], {KEYS[0]: value})])

        words = {}
        word = re.compile(re.escape(before).replace(re.escape("$type"), r"(\w+)"))
        for value in ("text", 7, 7.5, True, None, [7], {"a": 7}) if is_typed else ():
            words[type_of(value)] = found[1] if (found := word.search(written(value))) else ""
        inner = re.search(rf"inner\S*?: ?(\S+){_TEXT}", nested := written([{"inner": _TEXT}]))
        key = re.compile(re.escape(before).replace(re.escape("$key"), r"(\w+)"))
        backwards = self._calls_text([(NAMES[0], {KEYS[1]: _NUMBER, KEYS[0]: _TEXT})])
        pairs = Pairs(
            before,
            after,
            separator=gap.removesuffix(before).removeprefix(after),
            quote=quote,
            escapes=to_number == to_string or "\\\\" in written("a\\z"),
            inner_quote="'" if quote in QUOTES else inner[1] if inner else '"',
            type_words=words,
            is_sorted=backwards.find(_TEXT) < backwards.find(str(_NUMBER)),
            list_key=item[1] if not inner and (item := key.search(nested.partition(before)[2])) else "",
            has_cdata=CDATA[0] in written("<a>\n&"),
        )
        return pairs, [around[0], *(part.removeprefix(after) for part in around[1:])]


def _turn(calls: Sequence[Call], content: str) -> Message:
    made = (ToolCall(f"probedid{'xy'[at]}", name, dump(arguments)) for at, (name, arguments) in enumerate(calls))
    return Message("assistant", content, tool_calls=tuple(made))


def _stem(marker: str) -> str:
    """What the two markers of a pair have in common."""
    return re.sub(r"(?i)start|begin|end|prefix|suffix|[\W_]", "", marker)
