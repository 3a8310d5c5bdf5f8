"""What a sequence's KV depends on besides the model. Every key of a cached prefix is made from it."""

import struct
import sys
from collections.abc import Sequence
from itertools import zip_longest

import msgspec

from ledgerserve.protocol.adapters import AdapterRef


class Image(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A run of tokens that the vision tower makes at once: a picture, or one tile of it."""

    position: int
    rows: int
    columns: int
    digest: bytes  # SHA-256 of all that the tower's result depends on.
    pixels: bytes = b""  # Only on the way to the scheduler, and there.

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.position + self.rows * self.columns

    @property
    def key(self) -> bytes:
        return struct.pack("<3I", self.position, self.rows, self.columns) + self.digest


def without_pixels(images: Sequence[Image]) -> tuple[Image, ...]:
    return tuple(msgspec.structs.replace(image, pixels=b"") for image in images)


class Inputs(msgspec.Struct, frozen=True, gc=False):
    """Each page's key leads to the next. So it has only what begins in that page: images, and first the adapter."""

    tokens: Sequence[int]
    salt: str = ""
    images: tuple[Image, ...] = ()  # By position.
    adapter: AdapterRef | None = None

    @property
    def adapter_digest(self) -> bytes:
        return self.adapter.digest if self.adapter else b""

    def prefix(self, length: int) -> "Inputs":
        images = without_pixels([image for image in self.images if image.position < length])
        return Inputs(self.tokens[:length], self.salt, images, self.adapter)

    def extra_keys(self, page_size: int) -> dict[int, bytes]:
        """By page, in order: what follows the tokens in its key. No number of images is as long as an adapter's."""
        keys = {0: self.adapter.digest} if self.adapter else {}
        for image in self.images:
            page = image.position // page_size
            keys[page] = keys.get(page, b"") + image.key
        return keys

    def alike_until(self, other: "Inputs") -> int:
        """The position up to which the two have the same KV if they have the same tokens."""
        if self.salt != other.salt or self.adapter_digest != other.adapter_digest:
            return 0
        for pair in zip_longest(self.images, other.images):
            if None in pair or pair[0].key != pair[1].key:
                return min(image.position for image in pair if image)
        return sys.maxsize
