"""A vision tower, how pictures are prepared for it, and how its tokens stand in a prompt."""

from typing import Any

import msgspec

from ledgerserve.architectures.layers import MlpSpec
from ledgerserve.protocol.step import TowerShape

_LEAST_CAPACITY = 4096
_ATTENTION_COST = 3  # For a key's element: a multiplication for the score, one for the value, and about one of softmax.


class TowerNorm(msgspec.Struct, frozen=True):
    module: str
    eps: float
    rms: bool = False  # Otherwise it is a layer norm, with a bias.
    offset: float = 0.0  # Added to the stored weight.


class Merger(msgspec.Struct, frozen=True, kw_only=True):
    """Makes a token of each square of patches, which are joined side by side or `averaged`."""

    before: TowerNorm | None = None
    averaged: bool = False
    after: TowerNorm | None = None
    matrices: tuple[str, ...]  # The names of their weights. GELU comes between two.
    bias: bool = False
    transposed: bool = False  # They are stored as [inputs, outputs].


class TowerLayer(msgspec.Struct, frozen=True, kw_only=True):
    """Attention and an MLP, each behind a norm, and all with biases. Names are relative to the layer's."""

    norms: tuple[TowerNorm, TowerNorm]
    qkv: tuple[str, ...]  # One tensor, or three.
    output: str
    mlp: MlpSpec


class Preparation(msgspec.Struct, frozen=True, kw_only=True):
    processor: str  # The module and the class in transformers.
    settings: dict[str, Any]  # What it is made with,
    options: dict[str, Any] = {}  # what it is called with,
    low_detail: dict[str, Any] = {}  # and what else for a client that asks for little detail.
    scale: tuple[float, ...]  # By channel: a byte b becomes b * scale + shift.
    shift: tuple[float, ...]


class Wording(msgspec.Struct, frozen=True):
    """In `whole` and `tile`, {tokens} stands for the run of `token` that the tower fills."""

    placeholder: str  # What a chat template writes for a picture.
    token: str
    whole: str
    tile: str = ""  # With {row} and {column}, from 1.

    def written(self, rows: int, columns: int) -> str:
        """A picture with so many tiles, and one `token` for each run. The whole of it comes last."""
        lines = (
            "".join(self.tile.format(row=row + 1, column=column + 1, tokens=self.token) for column in range(columns))
            for row in range(rows)
        )
        return "\n".join([*lines, *[""] * (rows > 0), self.whole.format(tokens=self.token)])


class VisionSpec(msgspec.Struct, frozen=True, kw_only=True):
    width: int
    heads: int
    depth: int
    patch_size: int
    merge: int  # Patches along a token's side.
    most_tokens: int  # Of one tile.
    patches: str  # This and the next two name modules.
    layers: str
    positions: str | None = None  # A square table, which is interpolated for other grids.
    positions_side: int = 0
    patch_bias: bool = True
    frames: int = 0  # Unless 0, a patch spans so many frames of a video, and a picture fills them all.
    layer: TowerLayer
    rope_theta: float = 0.0  # Unless 0, half of a head's pairs turn by the row, and half by the column.
    window: int = 0  # Unless 0, a patch sees only its own square of so many tokens a side,
    whole_layers: tuple[int, ...] = ()  # but in these layers.
    merger: Merger
    early_mergers: dict[int, Merger] = {}  # By the layer that they follow. The i-th adds to the model's i-th layer.
    axes: tuple[int, ...] = ()  # If given, each of the model's rotary pairs turns by time (0), row (1) or column (2).
    both_ways: bool = False  # In the model, the tokens of an image see each other.
    tensor_names: dict[str, str]  # As a family's.
    preparation: Preparation
    wording: Wording

    @property
    def token_pixels(self) -> int:
        """Along a side."""
        return self.patch_size * self.merge

    @property
    def patch_values(self) -> int:
        return 3 * max(self.frames, 1) * self.patch_size**2

    def is_windowed(self, layer: int) -> bool:
        return self.window > 0 and layer not in self.whole_layers

    def shape(self, hidden_size: int) -> TowerShape:
        """The phases are the patches' embedding, four for each layer, and the mergers. Each has a stage for a head."""
        each, width, mlp = self.merge**2, self.width, self.layer.mlp
        square, pair = each * width**2, each * width * _ATTENTION_COST
        phases = [(each * width * self.patch_values, 0)]
        for layer in range(self.depth):
            attention = (pair * each * self.window**2, 0) if self.is_windowed(layer) else (0, pair * each)
            phases += [(3 * square, 0), attention, (square, 0), (each * width * mlp.size * (2 + mlp.gated), 0)]
            if layer in self.early_mergers:
                phases.append((self._merging(self.early_mergers[layer], hidden_size), 0))
        phases.append((self._merging(self.merger, hidden_size), 0))
        stages = tuple(phase for phase in phases for _ in range(self.heads))
        return TowerShape(max(self.most_tokens, _LEAST_CAPACITY), stages, self.both_ways)

    def merged_width(self, merger: Merger) -> int:
        return self.width * (1 if merger.averaged else self.merge**2)

    def _merging(self, merger: Merger, hidden_size: int) -> int:
        width = self.merged_width(merger)
        return width * (width * (len(merger.matrices) - 1) + hidden_size)
