"""Writes the patterns of a format as Lark."""

import re
from collections.abc import Collection, Mapping

from ledgerserve.frontend.grammar.builder import GrammarBuilder, literal
from ledgerserve.frontend.parsing.pattern import SLOT

FREE_SLOTS = {"$id": "/[a-zA-Z0-9_-]{1,40}/", "$index": "/[0-9]{1,4}/", "$key": "/[a-zA-Z0-9_.$@-]+/"}


class Speller:
    """Turns patterns into expressions, in which a marker that is a token is that token."""

    def __init__(self, grammar: GrammarBuilder, tokens: Collection[str]) -> None:
        self.grammar, self._tokens = grammar, tokens
        longest_first = map(re.escape, sorted(tokens, key=len, reverse=True))
        self._splitter = re.compile(f"({'|'.join([SLOT.pattern[1:-1], *longest_first])})")

    def __call__(
        self,
        pattern: str,
        slots: Mapping[str, str] | None = None,
        *,
        prefix: str = "",
        text: str = "",
        free: Mapping[str, str] = FREE_SLOTS,
    ) -> str:
        """`pattern`, after the literal `prefix` or the lexeme `text`. `free` has the slots that are not given."""
        grammar, slots, parts, run = self.grammar, slots or {}, list[str](), prefix
        for part in [*self._splitter.split(pattern), None]:
            if part is not None and (part in slots or not self._splitter.fullmatch(part)):
                run += slots.get(part, part)
                continue
            # The lexer never backs up, so text alone would swallow the start of what follows.
            if text:
                parts.append(grammar.lexeme(f"{text} {literal(run)}") if run else text)
            elif run:
                parts.append(literal(run))
            if part is not None:
                parts.append(grammar.marker(part) if part in self._tokens else free[part])
            run = text = ""
        return " ".join(parts) or '""'
