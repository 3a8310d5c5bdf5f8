"""How an image travels within a message's text, so that whatever joins, moves or drops messages takes it along.

A dialect writes the whole source into the text. Before the chat template runs, a numbered mark takes its place. Both
are made of secrets, so nothing that a user types can be taken for one.
"""

import re
import secrets
from typing import Any, NamedTuple

_AROUND_SOURCE, _MARK = secrets.token_hex(16), secrets.token_hex(16)
_NUMBERED = re.compile(rf"{_MARK}(\d+)_")


class ImageSource(NamedTuple):
    url: str
    param: str
    low_detail: bool = False

    def as_text(self) -> str:
        return f"{_AROUND_SOURCE}{self.low_detail:d} {self.param} {self.url}{_AROUND_SOURCE}"


def mark(number: int) -> str:
    return f"{_MARK}{number}_"


def take_sources(text: str, sources: list[ImageSource], separator: str) -> str:
    """Moves them to `sources`. An image is not set off from its neighbours by the `separator` of parts."""
    pieces = text.split(_AROUND_SOURCE)
    for at in range(1, len(pieces), 2):
        low_detail, param, url = pieces[at].split(" ", 2)
        before, after = pieces[at - 1].removesuffix(separator), pieces[at + 1].removeprefix(separator)
        pieces[at - 1 : at + 2] = before, mark(len(sources)), after
        sources.append(ImageSource(url, param, low_detail == "1"))
    return "".join(pieces)


def split_at_marks(text: str) -> tuple[list[str], list[int]]:
    """The texts around them, and their numbers."""
    pieces = _NUMBERED.split(text)
    return pieces[::2], list(map(int, pieces[1::2]))


def as_parts(text: str) -> list[dict[str, Any]]:
    """For a chat template. Each mark follows its image, and so tells the template's placeholder from a typed one."""
    texts, numbers = split_at_marks(text)
    parts = [{"type": "text", "text": texts[0]}] if texts[0] or not numbers else []
    for number, after in zip(numbers, texts[1:], strict=True):
        parts += [{"type": "image"}, *({"type": "text", "text": one} for one in (mark(number), after) if one)]
    return parts
