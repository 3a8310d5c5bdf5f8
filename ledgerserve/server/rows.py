"""Long JSON arrays whose items are made only as they are written. As objects, logprobs take many times their text."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

_PLACE = b"\0"  # No JSON text holds it.
_ROWS_AT_ONCE, _IDS_AT_ONCE = 4, 4096


class Rows:
    """Stands for `[make(item) for item in items]`. Not a dataclass, which msgspec would write as an object."""

    def __init__(self, make: Callable[[Any], object], items: Sequence[Any]) -> None:
        self.make, self.items = make, items


def json_pieces(payload: object) -> Iterator[bytes]:
    """Encodes a payload that may hold `Rows` and arrays of token ids. Without them, it is one piece."""
    later: list[Rows | array[int]] = []

    def put_off(value: "Rows | array[int]") -> msgspec.Raw:
        later.append(value)
        return msgspec.Raw(_PLACE)

    text, start = msgspec.json.encode(payload, enc_hook=put_off), 0
    for value in later:
        end = text.index(_PLACE, start)
        yield text[start:end] + b"["
        for number, batch in enumerate(_batches(value)):
            yield b"," * bool(number) + msgspec.json.encode(batch)[1:-1]
        yield b"]"
        start = end + 1
    yield text[start:]


def _batches(value: "Rows | array[int]") -> Iterator[list[Any]]:
    if isinstance(value, array):
        return (value[at : at + _IDS_AT_ONCE].tolist() for at in range(0, len(value), _IDS_AT_ONCE))
    starts = range(0, len(value.items), _ROWS_AT_ONCE)
    return (list(map(value.make, value.items[at : at + _ROWS_AT_ONCE])) for at in starts)
