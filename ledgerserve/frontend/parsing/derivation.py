"""Works out how a model writes, from how its chat template renders assistant turns whose parts are known."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from ledgerserve.frontend.parsing.formats import CDATA, Call, Pairs, ReasoningFormat, ToolCallFormat
from ledgerserve.frontend.parsing.known import REASONING_FORMATS
from ledgerserve.frontend.parsing.pattern import QUOTES, atoms, common_prefix, common_suffix, markers, opening
from ledgerserve.frontend.parsing.scanner import dump
from ledgerserve.frontend.parsing.schemas import type_of
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.protocol.errors import RequestError

Turn = dict[str, Any]

NAMES = ("probed_tool_one", "probed_tool_two")
KEYS = ("probed_key_a", "probed_key_b", "probed_key_c")
_QUESTION, _THOUGHT, _ANSWER = "probed question", "probed thought", "probed answer"
_TEXT, _NUMBER = "probedtext", 7319
_ARGUMENTS = dict(zip(KEYS, (_TEXT, _NUMBER, _TEXT), strict=True))
_VALUE = re.compile(f"{_TEXT}|{_NUMBER}")
_JSON = re.compile(r"\{\s*" + r",\s*".join([r"""["']\$key["']:\s*["']?\w+["']?"""] * len(KEYS)) + r"\s*\}")
_INDEX = re.compile(r"(?<![a-zA-Z0-9$])[0-2](?![a-zA-Z0-9])")
_CLOSER = re.compile(r"(?i)/|end|suffix|^<\w.*\|>")
_NAMED_PAIR = re.compile(r"(?i)(<|\[)/([^\s<>\[\]'\"]*(?:think|thought|reason)[^\s<>\[\]'\"]*[>\]])")
_REASONING_ON = {"enable_thinking": True, "thinking": True}
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "probed description",
            "parameters": {
                "type": "object",
                "properties": {key: {"type": type_of(value), "description": key} for key, value in _ARGUMENTS.items()},
                "required": [KEYS[0]],
            },
        },
    }
    for name in NAMES
]


@dataclass(frozen=True)
class _CallStyle:
    """One of the ways in which templates want to be given a turn with calls."""

    ids: str
    arguments_are_text: bool
    content: str | None

    def turn(self, calls: Sequence[Call]) -> Turn:
        listed = []
        for index, (name, arguments) in enumerate(calls):
            id = f"functions.{name}:{index}" if self.ids == "named" else f"probedid{'xy'[index]}"
            function = {"name": name, "arguments": dump(arguments) if self.arguments_are_text else arguments}
            listed.append({"id": id, "type": "function", "function": function})
        return {"role": "assistant", "content": self.content, "tool_calls": listed}


class Derivation:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.source = (tokenizer.chat_template() or "") + (tokenizer.chat_template(with_tools=True) or "")
        self.prompt = self._render([], _TOOLS, is_prompt=True)
        self.shows_tools = NAMES[0] in self.prompt
        self._tools = _TOOLS if self.prompt else None
        self._opening = self._after_question([], is_prompt=True)
        self._plain = self._after_question([{"role": "assistant", "content": _ANSWER}])
        self.reasoning = self._derive_reasoning()

    def call_format(self, is_sound: Callable[[ToolCallFormat], bool]) -> ToolCallFormat | None:
        """None if the template writes no calls, or none that `is_sound` can read back."""
        for ids, as_text, content in product(("any", "named"), (False, True), ("", None)):
            found = self._derive_calls(_CallStyle(ids, as_text, content))
            if found and is_sound(found):
                return found
        return None

    def _render(self, turns: Sequence[Turn], tools: Sequence[Turn] | None, *, is_prompt: bool = False) -> str:
        """Empty if the template refuses."""
        variables = _REASONING_ON | {"add_generation_prompt": is_prompt}
        for as_parts, needed in product((False, True), ({}, {"reasoning_content": ""})):
            messages = [{"role": "user", "content": _QUESTION}, *(needed | turn for turn in turns)]
            if as_parts:
                messages = [_with_parts(message) for message in messages]
            try:
                text = self._tokenizer.render_chat(messages, tools=tools, variables=variables)
            except RequestError:
                continue
            if _QUESTION in text:
                return text
        return ""

    def _after_question(self, turns: Sequence[Turn], *, is_prompt: bool = False) -> str:
        return self._render(turns, self._tools, is_prompt=is_prompt).rpartition(_QUESTION)[2]

    def _derive_reasoning(self) -> ReasoningFormat:
        keys = dict.fromkeys(("reasoning_content", "reasoning", "thinking", "thought"), _THOUGHT)
        parts = [{"type": "thinking", "thinking": _THOUGHT}, {"type": "text", "text": _ANSWER}]
        answer = {"role": "assistant", "content": _ANSWER}
        found, between = None, ""
        for turn in (answer | keys, answer | {"content": parts}):
            before, _, after = self._after_question([turn]).partition(_THOUGHT)
            # A template that knows no parts prints the list as it is.
            if _ANSWER in after and "'type'" not in after and '"type"' not in after:
                found = self._delimit(before, between := after.partition(_ANSWER)[0])
                break
        found = found or self._mentioned()
        if found.answer_starts or _ANSWER not in self._plain:
            return found
        before, _, turn_end = self._plain.partition(_ANSWER)
        start = self._without_reasoning(before, found).lstrip()
        if not start or not (before.startswith(self._opening) or between.endswith(start)):
            return found
        # What the model tells the user before a call may have a marker of its own.
        announced = self._after_question([_CallStyle("any", False, _ANSWER).turn([(NAMES[0], _ARGUMENTS)])])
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

    def _calls_text(self, style: _CallStyle, calls: Sequence[Call]) -> str:
        """The turn, with slots for its names, ids and keys."""
        text = self._without_reasoning(self._after_question([style.turn(calls)]), self.reasoning)
        for slot, words in (("$name", NAMES), ("$id", ["probedid[xy]"]), ("$key", KEYS)):
            text = re.sub("|".join(words), slot, text)
        return text

    def _derive_calls(self, style: _CallStyle) -> ToolCallFormat | None:
        text = self._calls_text(style, [(name, _ARGUMENTS) for name in NAMES])
        if one_call := len(_VALUE.findall(text)) != 2 * len(KEYS):
            text = self._calls_text(style, [(NAMES[0], _ARGUMENTS)])
        if len(_VALUE.findall(text)) != (2 - one_call) * len(KEYS) or "$name" not in text:
            return None
        indexes = _INDEX.findall(text)
        if counts := len(set(indexes)) > 1:
            text = _INDEX.sub("$index", text)
        pairs, around = None, _JSON.split(text)
        if len(around) == 1:
            if not (found := self._derive_pairs(style, _VALUE.split(text))):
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
            empty = _INDEX.sub("$index", self._calls_text(style, [(NAMES[0], {})]))
            space = re.search(rf"{re.escape(call_format.head)}(\s*){re.escape(call_format.tail)}", empty)
            call_format = replace(call_format, pairs=replace(pairs, empty=space[1] if space else ""))
        long_id = style.turn([(NAMES[0], _ARGUMENTS)])
        long_id["tool_calls"][0]["id"] = "call_" + "a" * 24
        return replace(
            call_format,
            turn_end=turn_end,
            first_index=int(indexes[0]) if counts else 0,
            ids="named" if style.ids == "named" else "any" if self._after_question([long_id]) else "short",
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
        if not turn_end.strip() and (last := markers(text)[-1:]) and plain_end and not _CLOSER.search(last[0]):
            turn_end = text.rstrip()[text.rfind(last[0]) :]  # A turn with calls ends in a token of its own.
        return text.rstrip().removesuffix(turn_end), turn_end

    def _derive_pairs(self, style: _CallStyle, parts: list[str]) -> tuple[Pairs, list[str]] | None:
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

        def written(value: Any) -> str:
            return self._calls_text(style, [(NAMES[0], {KEYS[0]: value})])

        words = {}
        word = re.compile(re.escape(before).replace(re.escape("$type"), r"(\w+)"))
        for value in ("text", 7, 7.5, True, None, [7], {"a": 7}) if is_typed else ():
            words[type_of(value)] = found[1] if (found := word.search(written(value))) else ""
        inner = re.search(rf"inner\S*?: ?(\S+){_TEXT}", nested := written([{"inner": _TEXT}]))
        key = re.compile(re.escape(before).replace(re.escape("$key"), r"(\w+)"))
        backwards = self._calls_text(style, [(NAMES[0], {KEYS[1]: _NUMBER, KEYS[0]: _TEXT})])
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


def _with_parts(message: Mapping[str, Any]) -> Turn:
    content = message["content"]
    return {**message, "content": [{"type": "text", "text": content}] if isinstance(content, str) else content}


def _stem(marker: str) -> str:
    """What the two markers of a pair have in common."""
    return re.sub(r"(?i)start|begin|end|prefix|suffix|[\W_]", "", marker)
