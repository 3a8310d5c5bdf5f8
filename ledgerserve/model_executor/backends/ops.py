"""The operations that models are written in, and what each one means on every back end.

Head counts and sizes are those of the worker's shard. Those of what is stored are in `ModelSpec.kv` and `.state`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from types import MappingProxyType
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from ledgerserve.architectures.layers import SILU, Activation, QueryScaling, Routing
from ledgerserve.model_executor.backends.low_rank import LowRank
from ledgerserve.model_executor.weights.weight import Encoding, Weight
from ledgerserve.protocol.groups import WINDOW

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
A = TypeVar("A")  # Activations, one row for each token. Models pass them along and never look inside.
M = TypeVar("M")  # A matrix and its bias, in the back end's own layout.


class Extent(NamedTuple):
    """As much of a batch as decides which graph holds it."""

    tokens: int
    longest_row: int
    outputs: int
    unusual: int  # 1 if no graph does.

    @classmethod
    def of(cls, batch: "Batch") -> "Extent":
        return cls(len(batch.tokens), int(batch.counts.max(initial=0)), len(batch.outputs), batch.last_seen is not None)


class Batch(NamedTuple):
    """Row i holds positions `starts[i]` to `starts[i] + counts[i] - 1` of `slots[i]`. All arrays are contiguous.

    No slot has two rows, and no row reads a page that another row of the batch writes. Positions that were never
    written may hold anything, NaN included, and must not reach a result. Nor must the window group's pages that lie
    wholly before `ModelSpec.window.oldest(start)`: those entries are stale, and may even lie beyond the pool's end.
    Under DP attention, a batch may have no rows: its pass still makes every `exchange`.
    """

    tokens: Ints  # [sum(counts)], row after row.
    slots: Ints
    starts: Ints
    counts: Ints  # Each at least 1.
    outputs: Ints  # Indices into `tokens` whose hidden states are wanted, strictly ascending. May be empty.
    # [groups, slots, pages]. Position p is entry p % page_size of page `page_table[group, slot, p // page_size]`.
    page_table: Ints
    states: Ints | None = None  # Each row's state slot; no two alike. Given if the shard has recurrent layers, as is
    kept: Ints | None = None  # how many of a row's tokens, from 0 to all, advance the state that is stored.
    fed: torch.Tensor | None = None  # For `Ops.fed`: float32 [len(tokens), width], on the back end's device.
    indices: Ints | None = None  # For `Ops.look_up`: [any number, len(tokens)], such as positions and token types.
    # For `Ops.bidirectional_attention`, if a layer asks for them:
    angles: Floats | None = None  # [len(tokens), that layer's `rotary_pairs`]
    spans: Ints | None = None  # Token counts, each at least 1, that cut the rows further. None crosses a row's end.
    # For `Ops.attention`, if the batch has sequences with images:
    places: Ints | None = None  # [len(tokens), 3]: each one's position along each axis of a `Rotary` that has axes.
    last_seen: Ints | None = None  # For each token, in place of its own position. It lies in the row, and never falls.
    adapters: Ints | None = None  # Each row's adapter slot, or BASE. It may be left out if all are BASE.
    common: Extent | None = None  # Under DP attention: the most among the groups that make this pass together.


def whole_rows(tokens: Ints, counts: Ints, outputs: Ints | None = None) -> Batch:
    """For a pass that stores nothing, and so has no slots or pages. By default, every token is an output."""
    zeros, table = np.zeros_like(counts), np.zeros((WINDOW + 1, 1, counts.max(initial=1)), np.int32)
    outputs = np.arange(len(tokens), dtype=np.int32) if outputs is None else outputs
    return Batch(tokens, zeros, zeros, counts, outputs, table)


RunPass = Callable[[Batch], torch.Tensor]  # A compiled forward pass.


@dataclass(frozen=True, eq=False)
class Rotary:
    """With n frequencies, turns elements i and i + n by float32(position) * inverse_frequencies[i], a float32 product.

    With c = scale * cos and s = scale * sin, (a, b) becomes (a * c - b * s, b * c + a * s). Elements from 2 * n on stay
    as they are. Layers share one instance.
    """

    inverse_frequencies: torch.Tensor  # From `Ops.vector`. n is anything from 0 to head_dim / 2.
    scale: float
    axes: torch.Tensor | None = None  # [n], from `Ops.vector`: which of `Batch.places`, if given, a pair turns by.


@dataclass(frozen=True, eq=False)
class Attention:
    """One layer's attention."""

    layer: int  # Which row of `ModelSpec.kv` it writes and reads. That gives its KV heads and their size.
    heads: int = field(kw_only=True)  # Of queries.
    rotary: Rotary
    q_norm: torch.Tensor | None  # [head_dim], from `Ops.vector`: RMS norm of each head, before the rotation.
    k_norm: torch.Tensor | None
    norm_eps: float
    scale: float  # On q . k, before the softmax.
    window: int = 0  # Unless 0, position p sees no position below p - window + 1,
    first_position: int = 0  # nor ever one below this. A token that sees nothing gets zeros.
    gated: bool = False  # The input ends in a gate for each element of the result, which is multiplied by its sigmoid.
    chunk: int = 0  # Unless 0, position p sees no position below p - p % chunk.
    query_scaling: QueryScaling | None = None
    cap: float = 0.0  # Unless 0, a scaled score s becomes cap * tanh(s / cap).
    sinks: torch.Tensor | None = None  # [heads], from `Ops.vector`: a score with no value, not scaled or capped.
    value_norm: bool = False  # RMS norm of each value, with no weight.
    stores: bool = True  # Otherwise the input has no keys or values, and it reads those that an earlier layer stored.


@dataclass(frozen=True, eq=False, kw_only=True)
class Bidirectional:
    """Attention in which a token sees its whole row."""

    heads: int
    kv_heads: int
    head_dim: int  # Even.
    scale: float
    rotary_pairs: int = 0  # So many pairs of each query and key turn as in `Rotary`, but by `Batch.angles`.
    in_spans: bool = False  # A token sees only its own part of `Batch.spans`.


@dataclass(frozen=True, eq=False, kw_only=True)
class Latent(Generic[M]):
    """Latent attention. A token stores a vector c and a key k, and every head h reads those:

    c        = rms_norm(c, norm)
    q, r     = the head's query, of which r is as long as k. Both r and k are rotated.
    score[j] = ((absorb[h] @ q) . c[j] + r . k[j]) * scale
    result   = expand[h] @ sum(softmax(score)[j] * c[j])
    """

    layer: int  # The row of `ModelSpec.kv` that holds c. The next holds k.
    heads: int
    rotary: Rotary  # For all of k.
    norm: torch.Tensor
    norm_eps: float
    scale: float
    absorb: M  # Both from `Ops.expert_matrix`, with a weight for each head.
    expand: M
    first_position: int = 0  # These two are as in `Attention`.
    query_scaling: QueryScaling | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Indexer:
    """A token stores a key k, and gives each head h a query q and a weight w. Queries and keys are rotated:

    k        = layer_norm(k, norm, norm_bias)
    score[j] = sum(w[h] * max(q[h] . k[j], 0))
    """

    layer: int  # The row of `ModelSpec.kv` that holds k.
    heads: int
    rotary: Rotary
    norm: torch.Tensor
    norm_bias: torch.Tensor
    norm_eps: float
    budget: int
    first_position: int = 0  # None below it is chosen.


@dataclass(frozen=True, eq=False)
class Recurrent:
    """What the two kinds of recurrent layer share. Tensors are from `Ops.vector`; states and arithmetic are float32.

    An input row is q and k [key_heads, key_dim], v and z [value_heads, value_dim], then a [value_heads]. With u the
    channels q, k and v of the input, which are 0 before position 0, the token at position p begins with

        q, k, v = silu(conv_bias + sum(conv[j] * u[p - (conv_width - 1) + j] for j in range(conv_width)))
        dt      = softplus(a + dt_bias)                           softplus(x) = x above 20, else log1p(exp(x))
        S       = S * exp(rate * dt)                              for each value head's S, [key_dim, value_dim]

    The state is S and the last conv_width - 1 values of u.
    """

    layer: int  # Which of the state pool's layers it writes and reads: from 0 to `state.layers` - 1.
    conv: torch.Tensor  # [conv_width, channels]
    conv_bias: torch.Tensor  # [channels]
    dt_bias: torch.Tensor  # [value_heads]
    rate: torch.Tensor  # [value_heads], negative.
    norm_eps: float


@dataclass(frozen=True, eq=False)
class DeltaNet(Recurrent):
    """Gated DeltaNet. An input row ends in one more part, b [value_heads]. Each value head goes on with

    k      = k / sqrt(k . k + 1e-6)
    q      = q / sqrt(q . q + 1e-6) / sqrt(key_dim)
    S      = S + outer(k, (v - k @ S) * sigmoid(b))
    result = rms_norm(q @ S, norm) * silu(z)
    """

    norm: torch.Tensor  # [value_dim]


@dataclass(frozen=True, eq=False)
class Mamba2(Recurrent):
    """Each value head goes on with

    S      = S + outer(k, v * dt)
    y      = (q @ S + skip * v) * silu(z)
    result = rms_norm(y, norm)        with one mean over all the value heads that share a key head
    """

    skip: torch.Tensor  # [value_heads]
    norm: torch.Tensor | None  # [value_heads * value_dim]. Without it, the result is y.


@dataclass(frozen=True, eq=False)
class Experts(Generic[M]):
    count: int
    chosen: int
    routing: Routing
    gate_up: M  # Both from `Ops.expert_matrix`.
    down: M
    activation: Activation = SILU
    choice_bias: torch.Tensor | None = None  # [count], from `Ops.vector`, as is
    scales: torch.Tensor | None = None  # a further factor on each expert's weight.
    own: range | None = None  # The experts that the matrices hold, unless all. The others are chosen, and add nothing.
    index: int = 0  # Of its layer in the model.


class Ops(ABC, Generic[A, M]):
    name: str  # As --kernel-backend spells it.
    # By `Experts.index`, and set before any pass is compiled: int32 [rows, chosen], contiguous and on the device.
    # `experts` writes each row's choices there, ascending. No pass may have more rows.
    expert_choices: Mapping[int, torch.Tensor] = MappingProxyType({})

    # Loading. Tensors arrive contiguous, on the CPU and in the spec's dtype, and the back end may keep them.
    # A weight is `Quantized` only in an encoding that the back end `keeps`, and is then packed with those of the same.

    def keeps(self, encoding: Encoding) -> bool:
        """Whether it has kernels for such weights. Others are widened to floats before it gets them."""
        return False

    @abstractmethod
    def matrix_bytes(self, outputs: int, inputs: int, encoding: Encoding | None = None) -> int:
        """What a matrix of this shape will occupy, without its bias. A gated matrix counts as its two halves."""

    @abstractmethod
    def vector(self, values: torch.Tensor) -> torch.Tensor:
        """Norm weights or frequencies, of any float type, as contiguous float32 on the back end's device."""

    @abstractmethod
    def matrix(self, weight: Weight, bias: torch.Tensor | None) -> M:
        """From [outputs, inputs]. One result serves `linear`, `embed` and `logits`, so a tied head is stored once."""

    def mixed_matrix(self, weights: Sequence[Weight], bias: torch.Tensor | None) -> M:
        """For `linear`: the outputs side by side, of weights whose encodings differ. Needed if it `keeps` any."""
        raise NotImplementedError

    def qkv_matrix(self, weights: Sequence[Weight], bias: torch.Tensor | None) -> M:
        """As `matrix`, or `mixed_matrix` for several. Attention's softmax magnifies the errors in its outputs."""
        return self.matrix(weights[0], bias) if len(weights) == 1 else self.mixed_matrix(weights, bias)

    def router_bytes(self, outputs: int, inputs: int, *, float32: bool = False) -> int:
        return 4 * outputs * inputs if float32 else self.matrix_bytes(outputs, inputs)

    @abstractmethod
    def router_matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None, *, float32: bool = False) -> M:
        """For `linear`. It is never quantized: it is small, and an error in a score sends a token to another expert.

        With `float32` it stays in that type, and so do its results, which are then only for `experts`.
        """

    @abstractmethod
    def gated_matrix(self, gate: Weight, up: Weight, gate_bias: torch.Tensor | None, up_bias: torch.Tensor | None) -> M:
        """For `activate`. Both biases are given, or neither."""

    @abstractmethod
    def expert_matrix(
        self, count: int, weights: Iterable[Weight], ups: Iterable[Weight] | None, biases: torch.Tensor | None = None
    ) -> M:
        """From a weight for each expert, read as it is taken. With `ups`, `weights` are the gates of a gated matrix.

        `biases` has a row for each expert: those of the gate, and then those of the up projection if there is one.
        """

    @abstractmethod
    def adapted(self, matrix: M, low_ranks: Sequence[LowRank]) -> M:
        """The same weights, to whose `linear`, `activate`, `embed` and `logits` each row's adapter adds.

        It does so before any activation. A row without one gets the very bits that `matrix` gives it.
        """

    # Recurrent states. A slot takes 4 * `state.slot_floats` bytes, and may hold anything, NaN included.

    @abstractmethod
    def allocate_states(self, slots: int) -> None:
        """Called before `compile`, if the shard has recurrent layers. On a CPU, only used slots become resident."""

    @abstractmethod
    def copy_state(self, source: int, target: int) -> None:
        """Between passes, and in order with them."""

    # The forward pass. These are called only from within the function given to `compile`.

    @abstractmethod
    def embed(self, table: M, scale: float = 1.0) -> A:
        """The table's row for each token of the batch, times `scale`."""

    @abstractmethod
    def look_up(self, table: M, which: int) -> A:
        """The table's row for each of `Batch.indices[which]`."""

    @abstractmethod
    def fed(self, width: int) -> A:
        """`Batch.fed`, which must stay as it is. At most once in a pass."""

    @abstractmethod
    def rms_norm(self, x: A, weight: torch.Tensor, eps: float) -> A:
        """x / sqrt(mean(x * x) + eps) * weight."""

    @abstractmethod
    def layer_norm(self, x: A, weight: torch.Tensor, bias: torch.Tensor, eps: float) -> A:
        """rms_norm(x - mean(x)) + bias."""

    @abstractmethod
    def linear(self, x: A, matrix: M, residual: A | None = None) -> A:
        """x @ weight.T + bias + residual. The residual is used up: the result may take its place."""

    @abstractmethod
    def activate(self, x: A, matrix: M, activation: Activation = SILU) -> A:
        """`linear` and then the activation. A gated matrix gives as many outputs as one of its halves."""

    @abstractmethod
    def add(self, x: A, y: A, scale: torch.Tensor | None = None) -> A:
        """(x + y) * scale, which is one number from `Ops.vector`. Uses up `x`."""

    def total(self, parts: Sequence[A]) -> A:
        """Added in their order, in float32. Uses them up."""
        return reduce(self.add, parts)

    @abstractmethod
    def multiply(self, x: A, y: A) -> A:
        """Element by element. Uses up `x`."""

    @abstractmethod
    def columns(self, x: A, start: int, stop: int) -> A:
        """A copy of these."""

    @abstractmethod
    def join(self, *parts: A) -> A:
        """Their columns side by side."""

    @abstractmethod
    def attention(self, qkv: A, layer: Attention, *, outputs_only: bool = False) -> A:
        """Norms and rotates q and k, stores k and v, and attends causally to the stored KV.

        A row of `qkv`, which is used up, is all query heads, then all key heads, then all value heads. Query head h
        reads KV head h // (heads / kv_heads). With `outputs_only`, KV is stored for every token, but the result has
        only the rows of `Batch.outputs`.
        """

    @abstractmethod
    def bidirectional_attention(self, qkv: A, layer: Bidirectional) -> A:
        """Stores nothing, so each row is a whole sequence. `qkv` is as for `attention`, and is used up."""

    @abstractmethod
    def latent_attention(
        self, queries: A, keys: A, layer: Latent[M], chosen: A | None = None, *, outputs_only: bool = False
    ) -> A:
        """Stores `keys`, whose rows are c and then k, and attends causally, as `attention` does.

        With `chosen`, which `choose_positions` gave in this pass, a token sees only those positions.
        """

    @abstractmethod
    def choose_positions(self, queries: A, keys: A, layer: Indexer) -> A:
        """Stores the keys. A row of `keys` is k, and then w. The result is only for `latent_attention`.

        Of the positions up to its own, a token gets the `budget` with the largest scores. The lower wins a tie.
        """

    @abstractmethod
    def recurrent(self, x: A, layer: DeltaNet | Mamba2) -> A:
        """Takes each row's tokens one after the other, and gives [value_heads * value_dim] for each. Uses up `x`.

        A row that starts at position 0 starts from zeros, and any other from its slot in `Batch.states`. The slot gets
        the state after `Batch.kept` tokens; the tokens after those go on from there, and leave no trace.
        """

    @abstractmethod
    def experts(self, x: A, scores: A, layer: Experts[M], residual: A | None, shared: A | None) -> A:
        """The weighted sum of linear(activate(x, gate_up[e]), down[e]) over a token's chosen experts, by ascending e.

        They are routed by `scores[:count]`. Then sigmoid(scores[count]) * shared is added, and then the residual,
        which is used up. A token whose scores hold NaN may have any experts, and harms no other token.
        """

    @abstractmethod
    def exchange(self, x: A, function: Callable[[torch.Tensor], torch.Tensor], *, same_rows: bool = True) -> A:
        """Leaves the back end, to reach other ranks or to record `x`. Each pass calls `function` once, with all of `x`.

        `x` has a row for each token, never only the outputs. It is used up: `function` gets it as float32 [rows, width]
        on the device, perhaps with a stride, and gives as wide a tensor, which may be the same one. With `same_rows` it
        does only device work, row by row, so it may be captured in a graph and handed rows of padding at the end.

        Without `same_rows` it may give any number of rows, even none. Only operations that know no positions
        follow, on those rows alone, until another exchange gives the batch's own rows again. Such a function is
        captured too, for groups that all have as many rows.
        """

    def collective(self, x: A, function: Callable[[torch.Tensor], torch.Tensor], *, same_rows: bool = True) -> A:
        """An `exchange` whose function takes any type of float, and keeps nothing of what it gives."""
        return self.exchange(x, function, same_rows=same_rows)

    @abstractmethod
    def outputs(self, x: A) -> A:
        """Only the rows of `Batch.outputs`."""
