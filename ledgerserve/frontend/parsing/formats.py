"""Descriptions of how a model writes a reply. The reader, the writer and the grammar all work from these."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from ledgerserve.frontend.parsing.pattern import MARKER, QUOTES, SLOT, atoms, fill, markers, opening, squeeze
from ledgerserve.frontend.parsing.scanner import dump, load
from ledgerserve.frontend.parsing.schemas import type_of

# "open" means that the prompt has begun the reasoning.
Thinking = Literal["never", "optional", "open"]
Call = tuple[str, dict[str, Any]]

SHORT_ID = "[a-zA-Z0-9]{9}"
CDATA = ("<![CDATA[", "]]>")

_PROMPT_END = 256  # Characters in which the prompt may open or close the reasoning.


@dataclass(frozen=True)
class Pairs:
    """Arguments that are written one by one: `before`, the value, `after`."""

    before: str
    after: str = ""
    separator: str = ""
    quote: str = ""  # Around a string. With none, strings are bare.
    escapes: bool = True  # Whether a backslash escapes, between `"` or `'`.
    inner_quote: str = '"'  # Around a string inside a list or an object. `"` means that those are JSON.
    type_words: Mapping[str, str] = field(default_factory=dict)  # What `$type` says, by JSON Schema's name.
    list_key: str = ""  # If lists and objects are written as more pairs, the key of a list's items.
    is_sorted: bool = False
    has_cdata: bool = False  # Whether a bare string may stand in a CDATA section.
    empty: str = ""  # Whitespace that stands for no arguments.

    def write(self, arguments: dict[str, Any]) -> str:
        pairs = []
        for key, value in sorted(arguments.items(), key=lambda pair: pair[0].lower() * self.is_sorted):
            slots = {"$key": key, "$type": self.type_words.get(type_of(value), "")}
            is_raw = isinstance(value, str) and not (self.quote in QUOTES and self.escapes)
            text = self.quote + value + self.quote if is_raw else self._literal(value)
            pairs.append(fill(self.before, slots) + text + fill(self.after, slots))
        return self.separator.join(pairs) or self.empty

    def _literal(self, value: Any) -> str:
        if self.list_key and isinstance(value, dict | list):
            members = [value] if isinstance(value, dict) else [{self.list_key: item} for item in value]
            return "".join(map(self.write, members))
        if (quote := self.inner_quote) in QUOTES:
            return dump(value) if quote == '"' else repr(value)
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self._literal(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list):
            return f"[{','.join(map(self._literal, value))}]"
        return quote + value + quote if isinstance(value, str) else dump(value)


@dataclass(frozen=True)
class CallObject:
    """A call that is one JSON object, with the patterns around it."""

    before: str
    after: str
    name_key: str
    arguments_key: str
    keys: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """Calls are `begin`, then `head`, arguments and `tail` for each with `separator` between them, then `end`."""

    name: str = "derived"
    preface: str = ""  # Stands before the text that comes with calls, and is dropped.
    begin: str = ""
    head: str
    pairs: Pairs | None = None  # With none, the arguments are a JSON object.
    tail: str = ""
    separator: str = ""
    end: str = ""
    turn_end: str = ""  # Follows `end`. The model stops in it, so it is dropped if read, and never enforced.
    first_index: int = 0
    one_call_per_message: bool = False
    has_short_ids: bool = False
    spellings: tuple["ToolCallFormat", ...] = ()  # Also read, and allowed by the grammar.
    variants: tuple["ToolCallFormat", ...] = ()  # Also read.

    def write(self, calls: Sequence[Call]) -> str:
        """Calls, each a name and arguments, as the model would write them."""
        written = []
        for index, (name, arguments) in enumerate(calls, self.first_index):
            slots = {"$name": name, "$index": str(index), "$id": f"call{index:05}"}
            body = self.pairs.write(arguments) if self.pairs else dump(arguments)
            written.append(fill(self.head, slots) + body + fill(self.tail, slots))
        return self.begin + self.separator.join(written) + self.end

    @cached_property
    def readable(self) -> tuple["ToolCallFormat", ...]:
        return (self, *self.spellings, *self.variants)

    @cached_property
    def call_object(self) -> CallObject | None:
        before, brace, inside = self.head.rpartition("{")
        rest, closing, after = self.tail.partition("}")
        members = load(f"{brace}{inside}[]{rest}{closing}".replace("$index", "0"))
        if self.pairs or not isinstance(members, dict) or "$name" not in members.values():
            return None
        keys, values = tuple(members), list(members.values())
        return CallObject(before, after, keys[values.index("$name")], keys[values.index([])], keys)

    @cached_property
    def heads(self) -> tuple[str, ...]:
        """What stands before a call's arguments or object, and the same less outer markers, which models leave out."""
        parts = atoms(self.call_object.before if self.call_object else self.head)
        first_slot = next((at for at, atom in enumerate(parts) if SLOT.fullmatch(atom)), len(parts))
        inner = [at for at in range(first_slot) if MARKER.fullmatch(parts[at])][1:]
        return tuple("".join(parts[at:]) for at in (0, *inner))

    @cached_property
    def opener(self) -> str:
        """What calls begin with. Empty if that is a name or a bracket, which ordinary text has too."""
        first = opening(self.begin + self.heads[0])
        return first if len(first) > 1 else ""

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """Where a call may begin in the middle of text."""
        found = []
        for one in self.readable:
            found.append(one.opener if one.call_object else opening(one.begin + one.head))
            found += [opening(head) for head in one.heads if markers(opening(head))]
        return tuple(dict.fromkeys(filter(None, found)))

    @cached_property
    def patterns(self) -> tuple[str, ...]:
        """All the text of the format, in which a tokenizer may find tokens of their own."""
        found = [self.preface]
        for one in self.readable:
            found += [one.begin + one.head, one.tail + one.separator + one.head, one.tail + one.end]
            if pairs := one.pairs:
                found += [pairs.before, pairs.after + pairs.separator, pairs.quote, pairs.inner_quote]
        return tuple(found)


@dataclass(frozen=True)
class ReasoningFormat:
    """Reasoning stands between `start` and `end`. Some models put the answer between markers too."""

    name: str = "derived"
    start: str = ""
    end: str = ""  # Empty if the model does not reason.
    starts_open: bool = False  # Whether a reply begins inside the reasoning even if the prompt does not end in `start`.
    answer_starts: tuple[str, ...] = ()
    answer_end: str = ""
    turn_end: str = ""

    @property
    def patterns(self) -> tuple[str, ...]:
        return (self.start, self.end, *self.answer_starts, self.answer_end)

    def as_opened(self, prompt: str) -> "ReasoningFormat":
        """Some templates have a tag for each effort, such as `<think_fast>` beside `<think>`."""
        is_tag = self.start.endswith(">") and self.end == f"</{self.start[1:]}"
        found = is_tag and re.search(rf"{re.escape(self.start[:-1])}\w+>(?=\s*$)", prompt[-_PROMPT_END:])
        return replace(self, start=found[0], end=f"</{found[0][1:]}") if found else self

    def after_prompt(self, prompt: str) -> Thinking:
        last = squeeze(prompt[-_PROMPT_END:])
        # Where the answer has a marker too, `end` may be what ends every message.
        if not self.end or (last.endswith(squeeze(self.end)) and not self.answer_starts):
            return "never"
        if last.endswith(squeeze(self.end)):
            return "optional"
        return "open" if self.starts_open or last.endswith(squeeze(self.start)) else "optional"

    def after_text(self, begun: str) -> Thinking:
        """For a message that is continued."""
        return "open" if self.end and self.start and begun.rfind(self.start) > begun.rfind(self.end) else "never"
