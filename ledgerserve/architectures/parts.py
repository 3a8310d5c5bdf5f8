"""The parts that a ModelSpec is made of, and the share of them that one worker holds."""

from typing import Annotated, Literal

import msgspec

from ledgerserve.protocol.errors import ConfigError

Size = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    """Rotary embedding parameters, under the names that config.json gives them."""

    rope_type: str = "default"
    rope_theta: Annotated[float, msgspec.Meta(gt=1, le=1e30)] = 10000.0
    original_max_position_embeddings: Size
    partial_rotary_factor: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1.0  # The share of a head that turns.
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    attention_factor: Positive | None = None
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True


class Layer(msgspec.Struct, frozen=True):
    recurrent: bool = False  # Otherwise it attends.
    window: int = 0  # How many positions a token sees, its own included. 0 is all of them.
    mlp: Literal["dense", "experts", "none"] = "dense"


class KvShape(msgspec.Struct, frozen=True):
    layers: int  # Those that attend. There may be none.
    heads: int
    kv_heads: int
    head_dim: int


class Recurrence(msgspec.Struct, frozen=True, kw_only=True):
    """The recurrent layers. Mamba2 calls q, k and v C, B and x; key heads its groups, and key_dim its state size."""

    kind: Literal["delta_net", "mamba2"]
    layers: int
    key_heads: int
    value_heads: int  # Value head h reads key head h // (value_heads / key_heads).
    key_dim: int
    value_dim: int
    conv_width: int
    conv_bias: bool = False
    projection_bias: bool = False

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


class Mixture(msgspec.Struct, frozen=True, kw_only=True):
    """The layers with experts."""

    count: int
    chosen: int  # For each token.
    size: int  # The intermediate size of one.
    normalize: bool  # The weights of the chosen sum to 1.
    shared_size: int = 0  # That of the expert which every token passes, if there is one.
    shared_gate: bool = False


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


class Shard(msgspec.Struct, frozen=True, kw_only=True):
    """What one worker holds. The embedding goes with the first layer and the head with the last, both whole."""

    mlp: Split = Split()  # Its place in the TP group.
    mixer: Split = Split()  # Its place in its attention group: the same, except under DP attention.
    first_layer: int = 0
    end_layer: int | None = None
