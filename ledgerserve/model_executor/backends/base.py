"""What a worker needs of a back end, besides the operations that models are written in.

A back end is made as `Backend(config, spec)`, which allocates nothing large. The worker then plans memory from
`matrix_bytes` and `kv_bytes_per_token`, loads the weights, calls `allocate_kv`, and compiles the model's forward pass.
Running out of memory raises MemoryError, and leaves the back end usable.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ledgerserve.model_executor.backends.ops import A, Attention, Batch, Floats, Ints, M, Ops, Rotary  # noqa: F401
from ledgerserve.protocol.errors import ConfigError

FAILED = -1  # What `sample` gives for a row that has no distribution.


class BackendUnavailableError(ConfigError):
    """Raised by the constructor of a back end that this installation lacks."""


class Draws(NamedTuple):
    """How to sample each row of logits. All arrays are contiguous.

    A row with temperature 0 takes its largest logit. Otherwise the temperature is at least 1e-5, and with
    z = (logit - largest logit) / temperature and p = softmax(z), a token is kept when it passes all three filters:

        top_k    fewer than top_k tokens have a strictly larger logit              (0 is off)
        top_p    the tokens with a strictly larger logit hold less than top_p of p (1 is off; never 0)
        min_p    exp(z) >= min_p                                                   (0 is off)

    The filters all look at the same p, as SGLang's do. Equal logits are kept or dropped together, and the largest is
    always kept. The result is the kept token with the largest z + gumbel(key, token); the lower id wins any tie.

    This needs no sort. Take the best token that passes min_p, and check it against top_k and top_p in one pass. If it
    fails, so does every token that is no likelier: drop those, and repeat.

    The noise, in wrapping unsigned 32-bit arithmetic and then float32:

        h = key + token * 0x9E3779B9
        h = (h ^ h >> 16) * 0x7FEB352D
        h = (h ^ h >> 15) * 0x846CA68B
        h = h ^ h >> 16
        v = clamp(float32(h >> 1) * 2**-31, 2**-32, 1 - 2**-24)
        gumbel = -log(-log1p(-v))

    Large noise comes from small v, where floats are dense, so rare tokens keep their odds. Back ends may differ in the
    rounding of exp, log and sums, and in nothing else.
    """

    temperature: Floats
    top_k: Ints
    top_p: Floats
    min_p: Floats
    keys: NDArray[np.uint32]  # From `noise_keys`. Meaningless where the temperature is 0.


def noise_stream(seed: int, choice: int) -> int:
    """64 bits that stand for one sequence's noise."""
    return int(_mix(_mix(np.array([seed], np.uint64)) + np.array([choice], np.uint64))[0])


def noise_keys(streams: NDArray[np.uint64], positions: Ints) -> NDArray[np.uint32]:
    """`positions` are those of the tokens being drawn, counted from the start of the prompt."""
    return _mix(streams + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)).astype(np.uint32)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The output function of SplitMix64."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


class Scores(NamedTuple):
    """Log-softmax values. A row whose logits hold NaN or +inf, or are all -inf, has NaN throughout `of_ids`."""

    of_ids: Floats  # [rows, ids]
    top_ids: Ints  # [rows, top], by falling logit; the lower id wins a tie.
    top: Floats  # [rows, top]


class Backend(Ops[A, M]):
    name: str  # As --kernel-backend spells it.
    detail: str  # For people, such as "avx2, 8 threads".
    device: str
    deterministic: bool  # Whether every operation gives a row the same bits whatever else is in the batch.
    kv_dtype: str
    kv_bytes_per_token: int  # Over all layers, with any padding.

    @abstractmethod
    def allocate_kv(self, pages: int) -> None:
        """Makes room for pages 0 to `pages` - 1 of --page-size tokens. On a CPU, only used pages become resident."""

    @abstractmethod
    def compile(self, forward: Callable[[], A]) -> Callable[[Batch], torch.Tensor]:
        """`forward` makes the same calls every time, so it may be traced once and replayed for any batch.

        The callable gives its result, [len(batch.outputs), hidden_size], which is valid until the next call.
        """

    # From hidden states to tokens. Logits are float32 [rows >= 1, vocab_size]; only their rows need be contiguous.

    @abstractmethod
    def logits(self, hidden: torch.Tensor, head: M) -> torch.Tensor:
        """For some rows of a forward pass's result, contiguous. The caller may edit them until the next call."""

    @abstractmethod
    def sample(self, logits: torch.Tensor, draws: Draws) -> Ints:
        """A token for each row, or FAILED where it holds NaN or +inf, or only -inf. Leaves the logits as they are."""

    @abstractmethod
    def logprobs(self, logits: torch.Tensor, ids: Ints, top: int) -> Scores:
        """Scores `ids`, [rows, at least 1], and each row's `top` (0 to vocab_size) likeliest. Leaves the logits too."""
