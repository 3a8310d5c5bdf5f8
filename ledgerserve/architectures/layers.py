"""The kinds of layer that families are made of, with the whole model's sizes. `model_executor.layers` runs them."""

import msgspec

from ledgerserve.architectures.parts import Split, StateShape
from ledgerserve.architectures.rope import Rope


class NormSpec(msgspec.Struct, frozen=True):
    eps: float
    offset: float = 0.0  # Added to the stored weight.


class AttentionSpec(msgspec.Struct, frozen=True, tag=True):
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    window: int = 0  # How many positions a token sees, its own included. 0 is all of them.
    scale: float | None = None  # Unless it is head_dim ** -0.5.
    qkv_bias: bool = False
    output_bias: bool = False
    head_norm: NormSpec | None = None  # On each query and key.
    gated: bool = False  # Each head's query is stored with a gate for its result after it.

    def own_heads(self, split: Split) -> tuple[range, range]:
        """A rank's query heads and KV heads."""
        return split.part(self.heads, "attention heads"), split.part(self.kv_heads, "KV heads", replicate=True)


class RecurrentSpec(msgspec.Struct, frozen=True, tag=True):
    shape: StateShape
    norm_eps: float
    conv_bias: bool = False


class DeltaNetSpec(RecurrentSpec, frozen=True):
    by_key_head: bool = False  # Whether the projections are stored for one key head after the other.


class Mamba2Spec(RecurrentSpec, frozen=True):
    projection_bias: bool = False


class MlpSpec(msgspec.Struct, frozen=True, tag=True):
    size: int
    bias: bool = False
    module: str = "mlp"
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")  # Or one tensor that holds both.
    down: str = "down_proj"


class ExpertsSpec(msgspec.Struct, frozen=True, tag=True):
    count: int
    chosen: int  # For each token.
    size: int  # The intermediate size of one.
    normalize: bool = True  # The weights of the chosen sum to 1.
    shared: MlpSpec | None = None  # The expert that every token passes.
    shared_gate: bool = False


class Layer(msgspec.Struct, frozen=True):
    mixer_norm: NormSpec
    mixer: AttentionSpec | DeltaNetSpec | Mamba2Spec
    mlp_norm: NormSpec | None = None
    mlp: MlpSpec | ExpertsSpec | None = None

    def widest_row(self, hidden_size: int) -> int:
        """The most floats that one operation takes or gives for a token, at any sharding."""
        mixer, mlp, widths = self.mixer, self.mlp, [hidden_size]
        if isinstance(mixer, AttentionSpec):
            widths.append((mixer.heads * (1 + mixer.gated) + 2 * mixer.kv_heads) * mixer.head_dim)
        else:
            widths.append(mixer.shape.channels + mixer.shape.values + 2 * mixer.shape.value_heads)
        if isinstance(mlp, ExpertsSpec):
            widths.append(mlp.chosen * max(2 * mlp.size, hidden_size))
            mlp = mlp.shared
        return max(*widths, 2 * mlp.size if mlp else 0)
