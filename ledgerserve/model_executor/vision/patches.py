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
        self._spec, self._rows, self._columns, merge = spec, image.rows, image.columns, spec.merge
        rows, columns = np.divmod(np.arange(image.tokens), image.columns)
        side = spec.window or max(image.rows, image.columns)
        windows = rows // side * image.columns + columns // side
        self.order = windows.argsort(kind="stable")  # Of the image's tokens.
        within = np.stack(np.divmod(np.arange(merge**2), merge), axis=1)
        # Each patch's row and column.
        self._places = (np.stack([rows, columns], axis=1)[self.order, None] * merge + within).reshape(-1, 2)
        spans = (np.unique(windows, return_counts=True)[1] * merge**2).astype(np.int32)
        self.batch = one_row(len(self._places))._replace(spans=spans)
        if spec.rope_theta:
            pairs = spec.width // spec.heads // 2
            frequencies = 1.0 / spec.rope_theta ** (torch.arange(0, pairs, 2, dtype=torch.float32) / pairs)
            angles = self._places[:, :, None].astype(np.float32) * frequencies.numpy()
            self.batch = self.batch._replace(angles=angles.reshape(-1, pairs))

    def values(self, pixels: bytes) -> NDArray[np.float32]:
        """From bytes [3, height, width]."""
        spec, size = self._spec, self._spec.patch_size
        grid = np.frombuffer(pixels, np.uint8).reshape(3, self._rows * spec.merge, size, -1, size)
        patches = grid.transpose(1, 3, 0, 2, 4)[self._places[:, 0], self._places[:, 1]].reshape(-1, 3, 1, size**2)
        scale, shift = np.array([spec.preparation.scale, spec.preparation.shift], np.float32)[:, :, None, None]
        values: NDArray[np.float32] = (patches * scale + shift).repeat(max(spec.frames, 1), axis=2)
        return values.reshape(-1, spec.patch_values)

    def positions(self, table: Tensor) -> Tensor:
        """Each patch's row of the square table, which is stretched over the image from corner to corner."""
        side, size = self._spec.positions_side, (self._rows * self._spec.merge, self._columns * self._spec.merge)
        square = table.view(side, side, -1)
        if size != (side, side):
            planes = square.permute(2, 0, 1)[None]
            square = torch.nn.functional.interpolate(planes, size, mode="bilinear", align_corners=True)[0].permute(
                1, 2, 0
            )
        rows, columns = torch.from_numpy(self._places).to(table.device).T
        return square[rows, columns]


def one_row(count: int) -> Batch:
    return whole_rows(np.zeros(count, np.int32), np.array([count], np.int32))
