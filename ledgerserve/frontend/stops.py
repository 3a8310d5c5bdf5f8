"""Stop strings and stop regexes, decided as each token's text arrives."""

import copy
from collections.abc import Sequence

from ledgerserve.frontend.stop_patterns import StopPatterns

_LOOKBEHIND_CHARS = 256


class Stops:
    """What ends the choices of one prompt."""

    def __init__(self, strings: Sequence[str], patterns: Sequence[str], compiled: StopPatterns) -> None:
        self.strings, self.patterns, self._search = strings, patterns, compiled.search

    def __bool__(self) -> bool:
        return bool(self.strings or self.patterns)

    def first_match(self, text: str, start: int) -> tuple[int, int, str] | None:
        """Its start, its end, and the string or pattern as the request gave it."""
        found = [(at, at + len(string), string) for string in self.strings if (at := text.find(string, start)) >= 0]
        for pattern in self.patterns:
            if span := self._search(pattern, text, start, partial=False):
                found.append((*span, pattern))
        return min(found, key=lambda match: match[:2], default=None)

    def first_open(self, text: str, start: int) -> int:
        """Where the earliest match that more text could complete begins; the text's length if there is none."""
        first = len(text)
        for string in self.strings:
            at = text.find(string[0], max(start, len(text) - len(string) + 1), first)
            while at >= 0 and not string.startswith(text[at:]):
                at = text.find(string[0], at + 1, first)
            if at >= 0:
                first = at
        for pattern in self.patterns:
            if span := self._search(pattern, text, start, partial=True):
                first = min(first, span[0])
        return first


class StopScanner:
    """Passes on one choice's text, less what is or may become a stop.

    A stop may match the text that the client sees, or the whole text, which has the skipped special tokens too.
    """

    def __init__(self, stops: Stops, *, keep_match: bool) -> None:
        self.matched: str | None = None
        self.withheld = ""
        self._shown = _Search(stops, keep_match)
        self._whole: _Search | None = None  # Until a token is skipped, the two are the same.
        self._is_shown = b""  # For each character that `_whole` holds.

    def feed(self, piece: str, *, may_stop: bool, skipped: bool = False) -> str:
        if not skipped:
            self.withheld += piece
            self._shown.feed(piece, may_stop)
        elif self._whole is None:
            self._whole, self._is_shown = copy.copy(self._shown), b"\1" * self._shown.held
        held, self.matched = self._shown.held, self._shown.matched
        if whole := self._whole:
            whole.feed(piece, may_stop)
            is_shown = self._is_shown + bytes([not skipped]) * len(piece)
            self._is_shown = is_shown[len(is_shown) - whole.held :]
            verdicts = (held, self.matched), (self._is_shown.count(1), whole.matched)
            held, self.matched = max(verdicts, key=lambda verdict: (verdict[1] is not None, verdict[0]))
        cut = len(self.withheld) - held
        passed, self.withheld = self.withheld[:cut], self.withheld[cut:]
        return passed


class _Search:
    """Looks for stops in a text that grows."""

    def __init__(self, stops: Stops, keep_match: bool) -> None:
        self.matched: str | None = None
        self.held = 0  # Characters at the end of the text that may become a stop, or that a stop has cut off.
        self._stops, self._keep_match = stops, keep_match
        self._text = ""  # Those, after enough of the text before them for lookbehinds and anchors.

    def feed(self, piece: str, may_stop: bool) -> None:
        text, search_from = self._text + piece, len(self._text) - self.held
        while match := self._stops.first_match(text, search_from):
            start, end, stop = match
            if may_stop:
                self.matched, self.held = stop, len(text) - (end if self._keep_match else start)
                return
            # A match that comes too early is plain text, and must not be found again later.
            search_from = start + 1
            if search_from >= len(text):
                break
        end = self._stops.first_open(text, min(search_from, len(text)))
        self._text, self.held = text[max(0, end - _LOOKBEHIND_CHARS) :], len(text) - end
