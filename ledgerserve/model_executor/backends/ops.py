"""The operations that models are written in, and what each one means on every back end."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
A = TypeVar("A")  # Activations, one row for each token. Models pass them along and never look inside.
M = TypeVar("M")  # A matrix and its bias, in the back end's own layout.


class Batch(NamedTuple):
    """Row i holds positions `starts[i]` to `starts[i] + counts[i] - 1` of `slots[i]`. All arrays are contiguous.

    No slot has two rows, and no row reads a page that another row of the batch writes. Positions that were never
    written may hold anything, NaN included, and must not reach a result.
    """

    tokens: Ints  # [sum(counts)], row after row.
    slots: Ints
    starts: Ints
    counts: Ints  # Each at least 1.
    outputs: Ints  # Indices into `tokens` whose hidden states are wanted, strictly ascending. May be empty.
    page_table: Ints  # [slots, pages]. Position p is entry p % page_size of page `page_table[slot, p // page_size]`.


@dataclass(frozen=True, eq=False)
class Rotary:
    """Turns elements i and i + head_dim / 2 by float32(position) * inverse_frequencies[i], a float32 product.

    With c = scale * cos and s = scale * sin, (a, b) becomes (a * c - b * s, b * c + a * s). Layers share one instance.
    """

    inverse_frequencies: torch.Tensor  # [head_dim / 2], from `Backend.vector`.
    scale: float


@dataclass(frozen=True, eq=False)
class Attention:
    """One layer's attention. Its head counts and head size are those of the ModelSpec."""

    layer: int  # Which layer's KV it writes and reads.
    rotary: Rotary
    q_norm: torch.Tensor | None  # [head_dim], from `Backend.vector`: RMS norm of each head, before the rotation.
    k_norm: torch.Tensor | None
    norm_eps: float


class Ops(ABC, Generic[A, M]):
    # Loading. Tensors arrive contiguous, on the CPU and in the spec's dtype, and the back end may keep them.

    @abstractmethod
    def matrix_bytes(self, outputs: int, inputs: int) -> int:
        """What a matrix of this shape will occupy, without its bias. A gated matrix counts as its two halves."""

    @abstractmethod
    def vector(self, values: torch.Tensor) -> torch.Tensor:
        """Norm weights or frequencies, of any float type, as contiguous float32 on the back end's device."""

    @abstractmethod
    def matrix(self, weight: torch.Tensor, bias: torch.Tensor | None) -> M:
        """From [outputs, inputs]. One result serves `linear`, `embed` and `logits`, so a tied head is stored once."""

    @abstractmethod
    def gated_matrix(
        self, gate: torch.Tensor, up: torch.Tensor, gate_bias: torch.Tensor | None, up_bias: torch.Tensor | None
    ) -> M:
        """For `swiglu`. Both biases are given, or neither."""

    # The forward pass. These are called only from within the function given to `compile`.

    @abstractmethod
    def embed(self, table: M) -> A:
        """The table's row for each token of the batch."""

    @abstractmethod
    def rms_norm(self, x: A, weight: torch.Tensor, eps: float) -> A:
        """x / sqrt(mean(x * x) + eps) * weight."""

    @abstractmethod
    def linear(self, x: A, matrix: M, residual: A | None = None) -> A:
        """x @ weight.T + bias + residual. The residual is used up: the result may take its place."""

    @abstractmethod
    def swiglu(self, x: A, gated: M) -> A:
        """silu(linear(x, gate)) * linear(x, up)."""

    @abstractmethod
    def attention(self, qkv: A, layer: Attention, *, outputs_only: bool = False) -> A:
        """Norms and rotates q and k, stores k and v, and attends causally to the stored KV at scale head_dim ** -0.5.

        A row of `qkv`, which is used up, is all query heads, then all key heads, then all value heads. Query head h
        reads KV head h // (heads / kv_heads). With `outputs_only`, KV is stored for every token, but the result has
        only the rows of `Batch.outputs`.
        """

    @abstractmethod
    def outputs(self, x: A) -> A:
        """Only the rows of `Batch.outputs`."""
