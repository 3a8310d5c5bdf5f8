"""The kinds of layer that families are made of, with the whole model's sizes. `model_executor.layers` runs them."""

from typing import Literal

import msgspec

from ledgerserve.architectures.parts import KvShape, Split, StateShape
from ledgerserve.architectures.rope import Rope


class NormSpec(msgspec.Struct, frozen=True):
    eps: float
    offset: float = 0.0  # Added to the stored weight.
    weighted: bool = True  # Otherwise no weight is stored.


class Activation(msgspec.Struct, frozen=True):
    """A function f of each output. A gated matrix gives f(gate) * up.

    silu          x * sigmoid(x)
    gelu          x * P(X < x), for a standard normal X
    gelu_tanh     GELU in its approximation by tanh
    quick_gelu    x * sigmoid(1.702 * x)
    relu2         max(x, 0) ** 2
    capped        limit * tanh(x / limit)
    clamped_silu  gated only: with g = min(gate, limit), g * sigmoid(slope * g) * (clamp(up, -limit, limit) + 1)
    """

    kind: Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu2", "capped", "clamped_silu"] = "silu"
    limit: float = 0.0
    slope: float = 1.0


SILU = Activation()
TANH = Activation("capped", 1.0)


class QueryScaling(msgspec.Struct, frozen=True):
    """The query at position p is multiplied by 1 + strength * log1p((p + offset) // period)."""

    strength: float
    period: int
    offset: int = 0


class Routing(msgspec.Struct, frozen=True, kw_only=True):
    """How a token's scores choose its experts, and weigh them.

    The weights are the softmax of the scores, or the sigmoid of each. The largest are chosen, after adding any bias;
    the lower id wins a tie. With groups, experts are cut into that many runs, and chosen only from the runs whose two
    largest, with the bias, have the largest sums.
    """

    sigmoid: bool = False
    normalize: bool = True  # The weights of the chosen are divided by their sum,
    scale: float = 1.0  # and then multiplied by this.
    groups: int = 1
    chosen_groups: int = 1
    weighs_input: bool = False  # A weight multiplies its expert's input, and not its result.


class AttentionSpec(msgspec.Struct, frozen=True, tag=True):
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    window: int = 0  # How many positions a token sees, its own included. 0 is all of them.
    chunk: int = 0  # Unless 0, a token sees only its own run of this many positions.
    scale: float | None = None  # Unless it is head_dim ** -0.5.
    query_scaling: QueryScaling | None = None
    cap: float = 0.0  # Unless 0, a score s becomes cap * tanh(s / cap).
    sinks: bool = False  # Each head has one more score, which takes a share of the softmax and has no value.
    fused: bool = False  # One tensor holds q, k and v.
    values_from_keys: bool = False  # The keys' projection gives the values too.
    kv_source: int | None = None  # An earlier layer whose KV it reads. It then has none of its own.
    qkv_bias: bool = False
    output_bias: bool = False
    head_norm: NormSpec | None = None  # On each query and key.
    whole_norm: NormSpec | None = None  # On all of a token's queries at once, and on all of its keys.
    value_norm: bool = False  # On each value, with the epsilon of `head_norm` and no weight.
    gated: bool = False  # Each head's query is stored with a gate for its result after it.
    bidirectional: bool = False  # A token sees its whole sequence, and no KV is stored. Only biases go with it.

    @property
    def reach(self) -> int:
        """The most positions that a token sees. 0 is all of them."""
        return self.window or self.chunk

    def own_heads(self, split: Split) -> tuple[range, range]:
        """A rank's query heads and KV heads."""
        return split.part(self.heads, "attention heads"), split.part(self.kv_heads, "KV heads", replicate=True)

    def stored(self, split: Split) -> tuple[KvShape, ...]:
        """The rows that a rank keeps of each token."""
        kv_heads = self.own_heads(split)[1]
        stores = self.kv_source is None and not self.bidirectional
        return (KvShape(len(kv_heads), self.head_dim, first_head=kv_heads.start),) if stores else ()


class IndexerSpec(msgspec.Struct, frozen=True):
    """Chooses the positions that a token attends to. Every rank runs all of it."""

    heads: int
    head_dim: int
    paired: bool = False  # In place of the rope's own.


class LatentSpec(AttentionSpec, frozen=True, kw_only=True):
    """All heads make their keys and values from one stored vector. `head_dim` is the part of a key that turns."""

    rank: int  # The size of that vector.
    query_rank: int  # Of the vector that the queries are made from. 0 if there is none.
    plain_dim: int  # The part of a key that does not turn.
    value_dim: int
    norm: NormSpec  # On each of those vectors, and on the indexer's keys.
    budget: int = 0  # Unless 0, a token sees only so many positions: those that the latest indexer chose.
    indexer: IndexerSpec | None = None

    def stored(self, split: Split) -> tuple[KvShape, ...]:
        sizes = self.rank, self.head_dim, *([self.indexer.head_dim] if self.indexer else [])
        return tuple(KvShape(1, size, values=False) for size in sizes)

    @property
    def widest_row(self) -> int:
        indexed = self.indexer.heads * self.indexer.head_dim if self.indexer else 0
        return max(self.heads * (self.rank + max(self.plain_dim, self.value_dim)), indexed, self.budget)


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
    activation: Activation = SILU
    gated: bool = True  # Otherwise `gate_up` names only the up projection.


class Stacking(msgspec.Struct, frozen=True):
    """How one tensor holds a matrix of every expert, in the checkpoints that stack them."""

    transposed: bool = False  # Each is [inputs, outputs].
    either_way: bool = False  # Some checkpoints of the family are not transposed, which only their shapes show.
    interleaved: bool = False  # The outputs are the gate's and up's in turn, and not in halves.


class ExpertsSpec(msgspec.Struct, frozen=True, tag=True):
    count: int
    chosen: int  # For each token.
    size: int  # The intermediate size of one.
    routing: Routing = Routing()
    choice_bias: bool = False  # Stored with the router.
    float32_router: bool = False  # Its weights and scores are not rounded to the model's dtype.
    activation: Activation = SILU
    shared: MlpSpec | None = None  # The expert that every token passes.
    shared_gate: bool = False
    gated: bool = True  # Otherwise an expert has only up and down projections.
    bias: bool = False  # On the router, and on each projection of each expert.
    scales: bool = False  # A further factor on each expert's weight, stored with the router.
    latent_size: int = 0  # Unless 0, the routed experts work in this width, between two projections.
    latent_bias: bool = False
    stacking: Stacking = Stacking()


class PerLayerEmbeddingSpec(msgspec.Struct, frozen=True):
    """A vector for each token and layer. It gates a third part of the layer, which comes after the MLP."""

    size: int
    layers: int
    vocab_size: int
    norm: NormSpec
    activation: Activation

    @property
    def width(self) -> int:
        return self.layers * self.size


class Layer(msgspec.Struct, frozen=True):
    """A mixer, an MLP or both, each with its norm."""

    mixer_norm: NormSpec | None = None
    mixer: AttentionSpec | LatentSpec | DeltaNetSpec | Mamba2Spec | None = None
    mlp_norm: NormSpec | None = None
    mlp: MlpSpec | ExpertsSpec | None = None
    output_norm: NormSpec | None = None  # On the result of each, before it is added to the hidden state.
    # These need an `output_norm`.
    beside: MlpSpec | None = None  # A dense MLP that reads what the experts read. Each result is normed before the sum.
    embedding: PerLayerEmbeddingSpec | None = None
    scaled: bool = False  # A stored number multiplies the hidden state that the layer gives.

    def widest_row(self, hidden_size: int) -> int:
        """The most floats that one operation takes or gives for a token, at any sharding."""
        mixer, mlp, widths = self.mixer, self.mlp, [hidden_size]
        if isinstance(mixer, LatentSpec):
            widths.append(mixer.widest_row)
        elif isinstance(mixer, AttentionSpec):
            widths.append((mixer.heads * (1 + mixer.gated) + 2 * mixer.kv_heads) * mixer.head_dim)
        elif mixer is not None:
            widths.append(mixer.shape.channels + mixer.shape.values + 2 * mixer.shape.value_heads)
        if isinstance(mlp, ExpertsSpec):
            widths.append(mlp.chosen * max(2 * mlp.size, mlp.latent_size or hidden_size))
            mlp = mlp.shared
        if self.beside:
            widths.append(2 * max(self.beside.size, hidden_size))
        # All layers' embeddings are held throughout a pass.
        return max(*widths, 2 * mlp.size if mlp else 0) + (self.embedding.width if self.embedding else 0)
