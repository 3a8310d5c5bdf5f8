"""Tokenizes a long text in overlapping windows, to the ids that the whole would get.

The library takes over a hundred bytes for each byte of its input, and cannot be stopped. Windows bound the memory, let
other requests take turns, and end the work as soon as the text cannot fit.
"""

from array import array
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from ledgerserve.frontend.quota import current_account
from ledgerserve.frontend.tokenizer import Tokenizer

WINDOW_CHARS = 2**15
_OVERLAP_CHARS = 2048
_UNSETTLED_CHARS = 512  # The tokens of a window's end may depend on what follows, so the next window gives them.
_WORK_PER_BYTE = 160


class TooManyTokensError(Exception):
    def __init__(self, at_least: int) -> None:
        self.at_least = at_least


class _Window(NamedTuple):
    start: int
    known: list[int]  # Its first tokens, which only stand in for the text before.


class LongText:
    def __init__(
        self, tokenizer: Tokenizer, text: str, run: Callable[[int, Callable[[], Any]], Awaitable[Any]]
    ) -> None:
        """`run` is `Frontend.run_sized`."""
        self._tokenizer, self._text, self._run = tokenizer, text, run

    async def encode(self, most: float) -> "array[int]":
        """Without added special tokens. Raises TooManyTokensError if it passes `most` before its end."""
        ids, window = array("i"), _Window(0, [])
        while self._tokenizer.is_bpe and (step := await self._run(WINDOW_CHARS, partial(self._advance, window))):
            gained, window = step
            ids.extend(gained)
            if window.start == len(self._text):
                return ids
            if len(ids) > most:
                raise TooManyTokensError(len(ids))
        return await self._encode_whole(most)

    def _advance(self, window: _Window) -> tuple[list[int], _Window] | None:
        """The window's own tokens, and the next window. None where they cannot be joined with certainty."""
        text, (start, known) = self._text, window
        for end in range(start + WINDOW_CHARS, start + 2 * WINDOW_CHARS, _OVERLAP_CHARS):
            if end >= len(text) or not self._tokenizer.split_as_a_whole.fullmatch(
                text[end - _UNSETTLED_CHARS // 2 : end]
            ):
                break
        else:
            return None
        ids = self._encode(start, end)
        if ids[: len(known)] != known:
            return None
        if end >= len(text):
            return ids[len(known) :], _Window(len(text), [])
        unsettled = 1 + len(self._encode(end - _UNSETTLED_CHARS, end))
        # Two encodings by BPE that share a token can be joined there. In a run like "aaaa" only some starts do.
        for next_start in range(end - _OVERLAP_CHARS, end - _OVERLAP_CHARS + min(self._tokenizer.longest_token, 256)):
            overlap = self._encode(next_start, end)
            if overlap[-unsettled - 2 :] == ids[-unsettled - 2 :]:
                return ids[len(known) : -unsettled], _Window(next_start, overlap[:-unsettled])
        return None

    async def _encode_whole(self, most: float) -> "array[int]":
        text, at_least, size = self._text, 0, 0
        for start in range(0, len(text), WINDOW_CHARS):
            count = len(await self._run(WINDOW_CHARS, partial(self._encode, start, start + WINDOW_CHARS)))
            at_least += max(0, count - count // 16 - 16)  # A cut changes only the few tokens around it.
            if at_least > most:
                raise TooManyTokensError(at_least)
            size += len(text[start : start + WINDOW_CHARS].encode())
        with current_account().input.reserved(_WORK_PER_BYTE * size):
            return array("i", await self._run(len(text), partial(self._encode, 0, len(text))))

    def _encode(self, start: int, end: int) -> list[int]:
        return self._tokenizer.encode(self._text[start:end], add_special_tokens=False)
