"""Reads text that arrives in pieces as if it were all there.

Parsers are generators that yield whenever they need more text. None decides anything before the text that decides it
has arrived, so the result cannot depend on where the pieces were cut.
"""

import json
import re
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

import msgspec

from ledgerserve.frontend.body import check_nesting
from ledgerserve.protocol.errors import RequestError

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], None]

SPACE = re.compile(r"\s*")


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0  # A parser may set this back, to read the text again as something else.
        self.ended = False
        self.is_cut = False  # The model did not end the text itself, so nothing that is missing may be supplied.
        self._waiting_until: tuple[re.Pattern[str], Emit] | None = None

    def add(self, piece: str) -> None:
        # CPython grows a string in place only if a local variable alone holds it. Otherwise each piece copies it all.
        text, self.text = self.text, ""
        text += piece
        self.text = text

    def pass_on(self, piece: str) -> bool:
        """Does what `until` would, if that is waiting and the piece cannot begin a marker. Most pieces are so."""
        if not (piece and self._waiting_until and self._waiting_until[0].fullmatch(piece)):
            return False
        self.add(piece)
        self.at += len(piece)
        self._waiting_until[1](piece)
        return True

    def more(self) -> Reading[bool]:
        """Waits for unread text. False if there will be none."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.at < len(self.text)

    def sees(self, word: str) -> Reading[bool]:
        while not self.ended and len(self.text) - self.at < len(word) and word.startswith(self.text[self.at :]):
            yield
        return self.text.startswith(word, self.at)

    def take(self, word: str) -> Reading[bool]:
        if found := (yield from self.sees(word)):
            self.at += len(word)
        return found

    def take_after_space(self, word: str) -> Reading[bool]:
        """Reads nothing, not even the space, unless `word` follows."""
        start = self.at
        yield from self.run(SPACE)
        if not (found := (yield from self.take(word))):
            self.at = start
        return found

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """The longest run that a pattern such as `[a-z]*` matches."""
        start = self.at
        while (yield from self.more()):
            self._skip(characters)
            if self.at < len(self.text):
                break
        return self.text[start : self.at]

    def until(self, markers: Sequence[str], emit: Emit) -> Reading[str | None]:
        """Passes on the text before the first marker, and reads that marker. None if the text ends first."""
        plain = re.compile(f"[^{re.escape(''.join(marker[0] for marker in markers))}]*" if markers else "(?s).*")
        while True:
            self._waiting_until = plain, emit
            has_more, self._waiting_until = (yield from self.more()), None
            if not has_more:
                return None
            start = self.at
            self._skip(plain)
            if self.at == start:
                if marker := (yield from self.take_any(markers)):
                    return marker
                self.at += 1
            emit(self.text[start : self.at])

    def stream(self, characters: re.Pattern[str], emit: Emit) -> Reading[None]:
        """Passes on what `run` would return, as it arrives."""
        while (yield from self.more()):
            start = self.at
            self._skip(characters)
            emit(self.text[start : self.at])
            if self.at < len(self.text):
                break

    def take_any(self, words: Sequence[str]) -> Reading[str | None]:
        for word in words:
            if (yield from self.take(word)):
                return word
        return None

    def is_at_end(self) -> Reading[bool]:
        """Whether only whitespace is left. Reads nothing."""
        start = self.at
        yield from self.run(SPACE)
        is_at_end, self.at = self.at == len(self.text), start
        return is_at_end

    def _skip(self, pattern: re.Pattern[str]) -> None:
        run = pattern.match(self.text, self.at)
        assert run, f"{pattern.pattern} must match the empty string"
        self.at = run.end()


def ignore(text: str) -> None:
    """An `Emit` for text that is not wanted."""


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def load(text: str) -> Any:
    """The JSON value, or `msgspec.UNSET` if the text is not JSON or is nested too deeply to be written again."""
    try:
        check_nesting(text.encode())
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RequestError):
        return msgspec.UNSET
