"""An image as the tower's rows. The patches of a token lie together, and so do the tokens of a window."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ledgerserve.architectures.vision.spec import VisionSpec
from ledgerserve.model_executor.backends.ops import Batch, whole_rows
from ledgerserve.protocol.inputs import Image


class Patches:
    def __init__(self, spec: VisionSpec, image: Image) -> None:
        self._pixels = image.pixels
        self._spec, self._rows, self._columns, merge = spec, image.rows, image.columns, spec.merge
        rows, columns = np.divmod(np.arange(image.tokens), image.columns)
        side = spec.window or max(image.rows, image.columns)
        windows = rows // side * image.columns + columns // side
        self.order = windows.argsort(kind="stable")  # Of the image's tokens.
        within = np.stack(np.divmod(np.arange(merge**2), merge), axis=1)
        # [tokens, the patches of one, its row and column]
        self._places = np.stack([rows, columns], axis=1)[self.order, None] * merge + within
        spans = (np.unique(windows, return_counts=True)[1] * merge**2).astype(np.int32)
        self.batch = one_row(image.tokens * merge**2)._replace(spans=spans)
        if spec.rope_theta:
            pairs = spec.width // spec.heads // 2
            frequencies = 1.0 / spec.rope_theta ** (torch.arange(0, pairs, 2, dtype=torch.float32) / pairs)
            angles = self._places[..., None].astype(np.float32) * frequencies.numpy()
            self.batch = self.batch._replace(angles=angles.reshape(-1, pairs))

    def values(self, tokens: slice) -> NDArray[np.float32]:
        """[tokens, the patches of one, values], from bytes [3, height, width]."""
        spec, size, places = self._spec, self._spec.patch_size, self._places[tokens]
        grid = np.frombuffer(self._pixels, np.uint8).reshape(3, self._rows * spec.merge, size, -1, size)
        patches = grid.transpose(1, 3, 0, 2, 4)[places[..., 0], places[..., 1]].reshape(-1, 3, 1, size**2)
        scale, shift = np.array([spec.preparation.scale, spec.preparation.shift], np.float32)[:, :, None, None]
        values: NDArray[np.float32] = (patches * scale + shift).repeat(max(spec.frames, 1), axis=2)
        return values.reshape(len(places), -1, spec.patch_values)

    def positions(self, table: Tensor, tokens: slice) -> Tensor:
        """Each patch's row of the square table, which is stretched over the image from corner to corner."""
        side, size = self._spec.positions_side, np.array([self._rows, self._columns]) * self._spec.merge
        square, places = table.view(side, side, -1), self._places[tokens] * (side - 1) / np.maximum(size - 1, 1)
        exact = torch.from_numpy(places).to(table.device).movedim(2, 0)
        (top, left), (bottom, right), (down, across) = (
            exact.long(),
            exact.ceil().long(),
            exact.frac().float()[..., None],
        )
        if (size == side).all():
            return square[top, left]
        upper, lower = (square[row, left] * (1 - across) + square[row, right] * across for row in (top, bottom))
        return torch.add(upper * (1 - down), lower * down)


def one_row(count: int) -> Batch:
    return whole_rows(np.zeros(count, np.int32), np.array([count], np.int32))
