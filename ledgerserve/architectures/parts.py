"""The shapes of what a model caches, and the share of a model that one worker holds."""

import msgspec

from ledgerserve.architectures.grid import Grid
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.groups import FULL


class Split(msgspec.Struct, frozen=True):
    """One of `size` equal parts."""

    rank: int = 0
    size: int = 1

    def part(self, count: int, what: str, *, replicate: bool = False) -> range:
        """With `replicate`, neighbouring ranks hold the same one when there are fewer than ranks."""
        if count % self.size and not (replicate and self.size % count == 0):
            sizes = ", ".join(str(size) for size in range(1, 17) if count % size == 0)
            raise ConfigError(
                f"The model's {what} ({count}) cannot be split evenly among {self.size} ranks. "
                f"Give a --tp-size that divides it: {sizes}."
            )
        first = count * self.rank // self.size
        return range(first, first + max(count // self.size, 1))


class KvShape(msgspec.Struct, frozen=True):
    """One stored row: what a layer keeps of each token, on one rank."""

    kv_heads: int
    head_dim: int
    values: bool = True  # Without them, only keys are stored.
    first_head: int = 0  # Among the whole model's.
    layer: int = 0  # The decoder layer that writes it,
    shard: int = 0  # and which of its shards.
    group: int = FULL

    @property
    def parts(self) -> int:
        return 1 + self.values


class StateShape(msgspec.Struct, frozen=True):
    """Mamba2 calls q, k and v C, B and x; key heads its groups, and key_dim its state size."""

    key_heads: int
    value_heads: int  # Value head h reads key head h // (value_heads / key_heads).
    key_dim: int
    value_dim: int
    conv_width: int
    layers: int = 1

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """What is convolved: q, k and v."""
        return 2 * self.keys + self.values

    @property
    def slot_floats(self) -> int:
        """One sequence's state: in each layer, the latest inputs of the convolution, and a matrix for each head."""
        return self.layers * ((self.conv_width - 1) * self.channels + self.key_dim * self.values)

    def own_heads(self, split: Split) -> tuple[range, range]:
        """A rank's key heads and value heads."""
        values = split.part(self.value_heads, "recurrent heads")
        return split.part(self.key_heads, "recurrent key heads or groups", replicate=True), values


class Shard(msgspec.Struct, frozen=True, kw_only=True):
    """What one worker holds. The embedding goes with the first layer and the head with the last, both whole."""

    mlp: Split = Split()  # Its first shard's place among all.
    mixer: Split = Split()  # Its place in its attention group: the same, except under DP attention.
    count: int = 1  # Its shards, which are neighbours.
    expert_groups: int = 1  # So many runs of neighbours in the TP group each hold a share of the experts.
    first_layer: int = 0
    end_layer: int | None = None
    grid: Grid | None = None  # With the phase flip, in which the fields above are those of TP,
    grid_rank: int = 0  # and this is its rank.

    @property
    def numbers(self) -> range:
        return range(self.mlp.rank, self.mlp.rank + self.count)

    @property
    def is_whole(self) -> bool:
        """Whether it has every shard of its layers."""
        return self.count == self.mlp.size

    @property
    def piped(self) -> "Shard":
        """What it holds in the flip's other layout."""
        assert self.grid is not None
        layers, first = self.grid.layers(self.grid_rank, "pp"), self.only(0)
        return msgspec.structs.replace(first, count=self.mlp.size, first_layer=layers.start, end_layer=layers.stop)

    def only(self, number: int) -> "Shard":
        mixer = Split(self.mixer.rank + number - self.mlp.rank, self.mixer.size)
        return msgspec.structs.replace(self, mlp=Split(number, self.mlp.size), mixer=mixer, count=1, grid=None)

    @property
    def expert_group(self) -> Split:
        """Which experts it holds. The ranks' results are added in their order, which is then that of the experts."""
        return Split(self.mlp.rank // self.expert.size, self.expert_groups)

    @property
    def expert(self) -> Split:
        """Which part of each."""
        size = self.mlp.size // self.expert_groups
        return Split(self.mlp.rank % size, size)
