"""Where each slot's images lie, and what follows from that for positions and attention. Every stage has one."""

from typing import NamedTuple

import numpy as np

from ledgerserve.architectures.vision.spec import VisionSpec
from ledgerserve.model_executor.backends.ops import Batch, Ints
from ledgerserve.protocol.inputs import Image
from ledgerserve.protocol.step import NewSequence


class Piece(NamedTuple):
    """Some of an image's tokens."""

    image: Image
    own: slice
    in_batch: slice


class Placement:
    def __init__(self, spec: VisionSpec) -> None:
        self._has_axes, self._both_ways = bool(spec.axes), spec.both_ways
        self._images: dict[int, tuple[Image, ...]] = {}  # By slot, of those that have any.

    def fill(self, new: NewSequence) -> None:
        if new.images:
            self._images[new.slot] = new.images

    def free_slot(self, slot: int) -> None:
        self._images.pop(slot, None)

    def pieces(self, batch: Batch) -> list[Piece]:
        found = []
        for images, start, end, offset in self._rows(batch):
            for image in images:
                if (first := max(start, image.position)) < (stop := min(end, image.end)):
                    own = slice(first - image.position, stop - image.position)
                    found.append(Piece(image, own, slice(first + offset, stop + offset)))
        return found

    def with_places(self, batch: Batch) -> Batch:
        if self._has_axes and (rows := self._rows(batch)):
            places = _positions(batch)[:, None].repeat(3, axis=1)
            for images, start, end, offset in rows:
                _lay_out(places[start + offset : end + offset], images, start)
            return batch._replace(places=places)
        return batch

    def with_last_seen(self, batch: Batch) -> Batch:
        if self._both_ways and (pieces := self.pieces(batch)):
            last_seen = _positions(batch)
            for image, own, in_batch in pieces:
                assert own.stop == image.tokens, "a row ends inside an image"
                last_seen[in_batch] = image.end - 1
            return batch._replace(last_seen=last_seen)
        return batch

    def _rows(self, batch: Batch) -> list[tuple[tuple[Image, ...], int, int, int]]:
        """Those with images: their positions, and what makes a position an index of the batch."""
        rows, first = [], 0
        for slot, start, count in (
            np.stack([batch.slots, batch.starts, batch.counts], 1).tolist() if self._images else ()
        ):
            if slot in self._images:
                rows.append((self._images[slot], start, start + count, first - start))
            first += count
        return rows


def _positions(batch: Batch) -> Ints:
    offsets = batch.starts + batch.counts - batch.counts.cumsum(dtype=np.int32)
    return np.asarray(np.arange(len(batch.tokens)) + offsets.repeat(batch.counts), np.int32)


def _lay_out(places: Ints, images: tuple[Image, ...], start: int) -> None:
    """An image counts rows and columns from where it stands. What follows goes on after the longer of the two."""
    end, skipped = start + len(places), 0
    for image in images:
        if (first := max(start, image.position)) < (stop := min(end, image.end)):
            rows, columns = np.divmod(np.arange(first, stop) - image.position, image.columns)
            places[first - start : stop - start] = np.stack([0 * rows, rows, columns], 1) + image.position - skipped
        lag = image.tokens - max(image.rows, image.columns)
        places[max(image.end - start, 0) :] -= lag
        skipped += lag
