"""A response template is transformers' description of a model's replies, which some tokenizers ship."""

import re
from collections.abc import Mapping
from typing import Any

from ledgerserve.frontend.chat.conversation import Tool
from ledgerserve.frontend.parsing.formats import ReasoningFormat, ToolCallFormat
from ledgerserve.frontend.parsing.pattern import opening
from ledgerserve.frontend.parsing.reply import ReplyBuilder
from ledgerserve.frontend.parsing.scanner import SPACE, Reading, Scanner, dump, ignore, load
from ledgerserve.protocol.errors import ConfigError

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_LITERAL = re.compile(r"(?:\\[^\w]|[^\\.^$*+?()\[\]{}|])*(?![*?{])")


class ResponseTemplate:
    def __init__(self, spec: Mapping[str, Any]) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        try:
            load_response_template(dict(spec))
        except (ValueError, TypeError) as error:
            raise ConfigError(
                f"The tokenizer's `response_template` is not valid: {error}. Mend it in tokenizer_config.json."
            ) from error
        fields = spec["fields"]
        self._calls: dict[str, Any] = fields.get("tool_calls", {})
        self._calls_spec = dict(spec) | {"fields": {"tool_calls": self._calls}}
        self.openers = tuple(filter(None, map(opening, _texts(self._calls, "open"))))
        self._closers = [text for text in _texts(self._calls, "close") if text]
        delimiters = [text for pair in self._calls.get("content_args", {}).get("string_delims", ()) for text in pair]
        regexes = [self._calls.get(key, "").replace("\\", "") for key in ("open_pattern", "close_pattern")]
        self.patterns = (*_texts(self._calls, "open"), *self._closers, *delimiters, *regexes)

        thought: dict[str, Any] = next((fields[key] for key in _REASONING_FIELDS if key in fields), {})
        start, end = (next(iter(_texts(thought, side)), "").strip() for side in ("open", "close"))
        self.reasoning = ReasoningFormat("response_template", start, end) if start and end else None

    @property
    def call_format(self) -> ToolCallFormat | None:
        """If a call is a JSON object between two markers, which can be streamed and enforced."""
        is_object = self._calls.get("transform") == {"type": "function", "function": "{content}"}
        if not (is_object and self._calls.get("content") == "json" and self.openers and self._closers):
            return None
        head = _texts(self._calls, "open")[0] + '{"name": "$name", "arguments": '
        return ToolCallFormat(name="response_template", head=head, tail="}" + self._closers[0])

    def read_call(self, scanner: Scanner, tools: Mapping[str, Tool], reply: ReplyBuilder) -> Reading[bool]:
        """Has transformers parse what follows the opener that comes next. Reads nothing if that is no call."""
        from transformers.utils.chat_parsing import parse_response

        start = scanner.at
        yield from scanner.run(SPACE)
        yield from scanner.take_any(self.openers)
        # A closing regex may go on past its literal start, so the call is then taken to reach the next one.
        is_literal = "close" in self._calls
        found = yield from scanner.until(self._closers if is_literal else self.openers, ignore)
        scanner.at -= len(found) if found and not is_literal else 0
        offered: list[Any] = [
            {"type": "function", "function": {"name": name, "parameters": tool.parameters or {}}}
            for name, tool in tools.items()
        ]
        try:
            parsed = parse_response(scanner.text[start : scanner.at], self._calls_spec, prefix="", tools=offered)
            listed = parsed["tool_calls"] if isinstance(parsed["tool_calls"], list) else [parsed["tool_calls"]]
            calls = [(call["function"]["name"], call["function"]["arguments"]) for call in listed]
            # Python's JSON has NaN and halves of surrogate pairs, which a reply cannot carry.
            is_sound = all(name in tools and isinstance(load(dump(arguments)), dict) for name, arguments in calls)
        except (ValueError, LookupError, TypeError, RecursionError):  # What the model wrote does not fit the template.
            calls, is_sound = [], False
        if not (calls and is_sound) or (found is None and scanner.is_cut):
            scanner.at = start
            return False
        for name, arguments in calls:
            reply.whole_call(name, arguments)
        return True


def _texts(field: Mapping[str, Any], side: str) -> list[str]:
    """A field's literal markers on one side, or the literal start of its regex."""
    if side in field:
        return [field[side]] if isinstance(field[side], str) else list(field[side])
    start = _LITERAL.match(field.get(f"{side}_pattern", "").removeprefix(r"\s*"))
    return [re.sub(r"\\(.)", r"\1", start[0])] if start and start[0] else []
