"""Token ids that stay JSON text until they are known to fit. As Python's integers they take forty bytes each."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import msgspec

from ledgerserve.frontend.json_shape import blocks
from ledgerserve.frontend.limits import MAX_PROMPTS, TokenId, check_prompt_count
from ledgerserve.protocol.errors import RequestError

_BRACKET = re.compile(rb"[\[\]]")
_DECODER = msgspec.json.Decoder(list[TokenId])


class UnreadIds(Sequence[int]):
    """The inside of a valid JSON array of scalars. Iterating raises RequestError at one that is no token id."""

    def __init__(self, text: memoryview, param: str) -> None:
        self._text, self._param = text, param
        self._length = _commas(text) + any(block.strip() for block in blocks(text))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self._pieces())

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def _pieces(self) -> Iterator[list[int]]:
        rest = b""
        for block in chain(blocks(self._text), [b","]):
            whole, _, rest = (rest + block).rpartition(b",")
            # So that a run of blanks or digits is not carried through every block. No id has that many.
            rest = rest.strip()[:64]
            try:
                yield _DECODER.decode(b"[%b]" % whole)
            except msgspec.DecodeError as error:
                cause = str(error).partition(" - at ")[0]
                raise RequestError(f"`{self._param}` is invalid: {cause}.", self._param) from error


def unread_ids(text: memoryview, param: str, most_lists: int = MAX_PROMPTS) -> UnreadIds | list[UnreadIds] | None:
    """None unless the valid JSON `text` is an array of scalars other than strings, or an array of such arrays."""
    brackets: list[int] = []
    start = 0
    for block in blocks(text):
        if b'"' in block or b"{" in block:
            return None
        if b"[" in block or b"]" in block:
            brackets += [start + found.start() for found in _BRACKET.finditer(block)]
        start += len(block)
    opens, closes = brackets[1:-1:2], brackets[2:-1:2]
    if not brackets or any(text[at] != ord("[") for at in opens):
        return None
    if not opens:
        return UnreadIds(text[1:-1], param)
    check_prompt_count(len(opens), param, most_lists)
    gaps = zip([0, *closes], [*opens, len(text)], strict=True)
    if sum(_commas(text[begin:end]) for begin, end in gaps) >= len(opens):  # Scalars stand between the arrays.
        return None
    return [UnreadIds(text[begin + 1 : end], param) for begin, end in zip(opens, closes, strict=True)]


def _commas(text: memoryview) -> int:
    return sum(block.count(b",") for block in blocks(text))
