"""What a parser finds in the text, and the tidying of whitespace that every tool-call format shares."""

import secrets
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ledgerserve.frontend.parsing.scanner import dump, load


class Reasoning(Struct, frozen=True, gc=False):
    text: str


class Content(Struct, frozen=True, gc=False):
    text: str


class CallStart(Struct, frozen=True, gc=False):
    index: int
    id: str
    name: str


class Arguments(Struct, frozen=True, gc=False):
    """More JSON text for the call that started last."""

    index: int
    text: str


Piece = Reasoning | Content | CallStart | Arguments


class ReplyBuilder:
    """Collects pieces. Trailing whitespace is held back, because before a marker it is only layout."""

    def __init__(self, *, one_call: bool) -> None:
        self.calls = 0
        self._whole_calls = 0
        self._one_call = one_call
        self._pieces: list[Piece] = []
        self._held_space: list[str] = []
        self._has_content = False
        self._arguments: list[str] = []

    def drain(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces

    def reasoning(self, text: str) -> None:
        if text := self._hold_space(text):
            append(self._pieces, Reasoning(text))

    def end_reasoning(self) -> None:
        self._held_space = []

    def content(self, text: str) -> None:
        if text := self._hold_space(text):
            self._has_content = True
            append(self._pieces, Content(text))

    def verbatim(self, text: str) -> None:
        """Content that no marker can follow."""
        if self._held_space:
            text, self._held_space = "".join(self._held_space) + text, []
        append(self._pieces, Content(text))

    def start_call(self, name: str) -> None:
        self.calls += 1
        self._arguments = []
        if not self._has_content:
            self._held_space = []
        if self._call_is_wanted:
            append(self._pieces, CallStart(self.calls - 1, f"call_{secrets.token_hex(12)}", name))

    def arguments(self, text: str) -> None:
        if text and self._call_is_wanted:
            self._arguments.append(text)
            append(self._pieces, Arguments(self.calls - 1, text))

    def end_call(self) -> None:
        self._whole_calls += isinstance(load("".join(self._arguments)), dict)

    def whole_call(self, name: str, arguments: dict[str, Any]) -> None:
        self.start_call(name)
        self.arguments(dump(arguments))
        self.end_call()

    def end(self) -> None:
        if (space := "".join(self._held_space)) and not self.calls:
            append(self._pieces, Content(space))

    @property
    def calls_are_whole(self) -> bool:
        return self.calls > 0 and self._whole_calls == (1 if self._one_call else self.calls)

    @property
    def _call_is_wanted(self) -> bool:
        return self.calls == 1 or not self._one_call

    def _hold_space(self, text: str) -> str:
        if not (body := text.rstrip()):
            self._held_space.append(text)
            return ""
        held, self._held_space = self._held_space, [text[len(body) :]]
        return "".join(held) + body


def append(pieces: list[Piece], piece: Piece) -> None:
    """Appends `piece`, joined to the last one if that is of its kind."""
    if pieces and not isinstance(piece, CallStart) and isinstance(last := pieces[-1], type(piece)):
        pieces[-1] = replace(piece, text=last.text + piece.text)
    else:
        pieces.append(piece)
