"""What JSON would take to decode, found without decoding it. Block by block, so no call holds the GIL for long."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ledgerserve.frontend.limits import MAX_JSON_CONTAINERS, MAX_JSON_DEPTH
from ledgerserve.protocol.errors import RequestError

_BLOCK_BYTES = 2**17
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


class Shape(NamedTuple):
    values: int  # Each string or key counts for two more, as it does in memory.
    is_ascii: bool  # Otherwise Python may keep four bytes for each character.


def blocks(data: bytes | memoryview) -> Iterator[bytes]:
    return (bytes(data[at : at + _BLOCK_BYTES]) for at in range(0, len(data), _BLOCK_BYTES))


def measure(data: bytes | memoryview, param: str | None = None) -> Shape:
    """Refuses too much nesting. `param` names the field, if `data` is JSON text inside the body."""
    what = "The body" if param is None else f"`{param}`"
    values = containers = depth = deepest = 0
    is_ascii, in_string, escape = True, False, b""
    for block in blocks(data):
        block = (escape + block).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" * block.endswith(b"\\")
        is_ascii = is_ascii and block.isascii() and b"\\u" not in block
        marks = np.frombuffer(block.translate(None, _NOT_STRUCTURE), np.uint8)
        quotes = marks == ord('"')
        outside = marks[(np.logical_xor.accumulate(quotes) == in_string) & ~quotes]
        brackets = outside[outside != ord(",")]
        opens = (brackets == ord("[")) | (brackets == ord("{"))
        depths = depth + np.where(opens, 1, -1).cumsum()
        if len(depths):
            depth, deepest = int(depths[-1]), max(deepest, int(depths.max()))
        in_string ^= bool(np.count_nonzero(quotes) % 2)
        values += int(np.count_nonzero(quotes)) + len(outside) - len(brackets)
        if (containers := containers + int(np.count_nonzero(opens))) > MAX_JSON_CONTAINERS:
            raise RequestError(f"{what} holds more than {MAX_JSON_CONTAINERS} arrays and objects. Split it.", param)
    if deepest > MAX_JSON_DEPTH:
        raise RequestError(f"{what} is nested {deepest} levels deep, and the limit is {MAX_JSON_DEPTH}.", param)
    return Shape(values + containers, is_ascii)
