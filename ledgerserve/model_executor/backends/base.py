"""What a worker needs of a back end, besides the operations that models are written in.

A back end is made as `Backend(config, spec)`, which allocates nothing large. The worker then plans memory, loads the
weights, allocates the pools, and compiles the model's forward pass. Running out of memory raises MemoryError or
torch.OutOfMemoryError, and leaves the back end usable.

Calls take effect in order, but on a device they may return first. So the arrays that a call gives may be read only
after a later `Mark` has been waited for. Those that it is given may be changed as soon as it returns.
"""

import time
from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from ledgerserve.architectures.parts import KvShape
from ledgerserve.config.fast_paths import FastPath
from ledgerserve.model_executor.backends.low_rank import LowRank
from ledgerserve.model_executor.backends.ops import A, Extent, Floats, Ints, M, Ops, RunPass
from ledgerserve.model_executor.host_memory import available_bytes
from ledgerserve.model_executor.layers.collectives import Collectives
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.groups import FULL

FAILED = -1  # What `sample` gives for a row that has no distribution.
_MOVED_AT_ONCE = 4 << 20
MOST_TOKENS = 2**31 - 2**11  # Back ends index the pool with 32 bits, and may add a page of their own.
# For each byte of a mask, what its eight logits get.
_ADDENDS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)

Bits = NDArray[np.uint8]  # One for each token, the lowest first.


class BackendUnavailableError(ConfigError):
    """Raised by the constructor of a back end that this installation lacks."""


def is_out_of_memory(error: Exception) -> bool:
    # Torch's CPU allocator, cuBLAS, the CUDA runtime and Triton raise a plain RuntimeError.
    named = any(sign in str(error) for sign in ("DefaultCPUAllocator", "CUBLAS_STATUS_ALLOC_FAILED", "out of memory"))
    return named or isinstance(error, MemoryError | torch.OutOfMemoryError)


class PlainMatrix(NamedTuple):
    """For the back ends that pack nothing."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    gated: bool = False
    low_ranks: tuple[LowRank, ...] = ()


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


def move_rows(pools: list[torch.Tensor], moves: dict[int, int]) -> None:
    """A few at a time: the rows pass through memory of their own, just when there is little."""
    for pool in pools if moves else ():
        pairs = torch.tensor(list(moves.items())).to(pool.device)
        for part in torch.split(pairs, max(_MOVED_AT_ONCE // pool[0].nbytes, 1)):
            pool[part[:, 1]] = pool[part[:, 0]]


class Scores(NamedTuple):
    """Log-softmax values. A row whose logits hold NaN or +inf, or are all -inf, has NaN throughout `of_ids`."""

    of_ids: Floats  # [rows, ids]
    top_ids: Ints  # [rows, top], by falling logit; the lower id wins a tie.
    top: Floats  # [rows, top]


class Mark:
    """A point in a back end's work. This one is for those whose calls have taken effect when they return."""

    def __init__(self) -> None:
        self._reached_s = time.perf_counter()

    def wait(self) -> None:
        """Returns once everything that was asked for before the mark is done. Any thread may call it."""

    def seconds_since(self, earlier: Self) -> float:
        """By the device's clock. Only after `wait`."""
        return self._reached_s - earlier._reached_s


class Backend(Ops[A, M]):
    detail: str  # For people, such as "avx2, 8 threads".
    device: str
    attention_backend: str | None = None
    deterministic: bool  # Whether every operation gives a row the same bits whatever else is in the batch.
    asynchronous = False  # Whether calls return before they have taken effect.
    dedicated_memory = False  # Whether the device's memory is there for us to fill, unlike the host's.
    processor = ""  # The instruction set or the GPU's name. Another one gives other bits.
    is_alone = False  # Whether the other ranks of its group do not call `logits` when it does.
    adapter_dtype: torch.dtype  # Of the factors in a `LowRank`.
    kv_dtype: str
    kv_shapes: tuple[KvShape, ...]  # `ModelSpec.kv`
    kv_row_bytes: list[int]  # What each of them takes for a token, with any padding.

    def fast_paths(self) -> tuple[set[FastPath], dict[FastPath, str]]:
        """Those that it takes, and why it gave others up."""
        return set(), {}

    def work_with(self, collectives: Collectives) -> None:
        """Before it compiles a pass that exchanges. From then on, the stage's ranks make the same calls at start."""

    # Memory.

    def group_bytes(self, group: int) -> int:
        """What a token takes in one group's pool."""
        return sum(size for shape, size in zip(self.kv_shapes, self.kv_row_bytes, strict=True) if shape.group == group)

    @property
    def kv_bytes_per_token(self) -> int:
        """Over all layers. 0 for a model without attention."""
        return sum(self.kv_row_bytes)

    def available_bytes(self) -> int:
        return available_bytes()

    def measure_step(self, forward: Callable[[], A], head: M | None, logit_rows: int) -> int | None:
        """What the largest step needs beside weights and pools, if that can be measured. Before the pools exist."""
        return None

    @abstractmethod
    def store(self, values: torch.Tensor) -> torch.Tensor:
        """A contiguous copy, in the memory that holds the results of `vector` and `matrix` too."""

    @abstractmethod
    def reserve(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Zeros for adapter slots and buffers. They count as constant bytes, and stay when the weights are released."""

    def expect_weights(self, size: int) -> None:
        """A hint, before the first weight is loaded, of the bytes that all will take."""

    @abstractmethod
    def release_weights(self) -> None:
        """Gives that memory back. The same loading calls then fill the same addresses, so passes stay valid."""

    @abstractmethod
    def weight_blocks(self, which: range | None = None) -> list[torch.Tensor]:
        """That memory as uint8 views, one for each allocation. Storing such bytes in turn fills it in the same way."""

    @property
    @abstractmethod
    def weight_block_count(self) -> int: ...

    @abstractmethod
    def writing_over(self, blocks: range) -> AbstractContextManager[None]:
        """Within it, the loading call that took these blocks may be made again, and fills them again."""

    @abstractmethod
    def take_weights(self, size: int) -> torch.Tensor:
        """So many bytes of that memory, as one block with anything in it."""

    @abstractmethod
    def storing_in(self, memory: torch.Tensor) -> AbstractContextManager[None]:
        """Within it, weights go into this part of such a block. They hold no address, so their bytes can be moved."""

    @abstractmethod
    def constant_bytes(self) -> int:
        """The weights as they are stored, and the most that the pools take beyond their pages and slots."""

    @abstractmethod
    def resident_bytes(self) -> int | None:
        """What weights and pools take now, if it can be measured."""

    @abstractmethod
    def most_pages(self, group: int = FULL) -> int:
        """What a group's pool can ever grow to. Known once it is allocated."""

    @abstractmethod
    def allocate_kv(self, pages: int, group: int = FULL) -> None:
        """Makes room for pages 0 to `pages` - 1 of --page-size tokens. On a CPU, only used pages become resident.

        It may be called again, as may `allocate_states`. What stays keeps its content and its address, and the memory
        of the rest is given back.
        """

    @abstractmethod
    def add_page_rows(self, width: int, before: int) -> Callable[[], torch.Tensor]:
        """A float32 table: `before` rows of zeros, then a row for each page of the full group, which moves with it.

        It is added before the pool is planned, and the result gives it once the pool is allocated.
        """

    @abstractmethod
    def move_pages(self, moves: dict[int, int], group: int = FULL) -> None:
        """Copies each page to its target. No page is both."""

    @abstractmethod
    def kv_views(self, row: int) -> list[torch.Tensor]:
        """One row of `kv_shapes`, as uint8 views [pages, kv_heads, ...] with any strides."""

    def kv_pools(self, group: int = FULL) -> list[torch.Tensor]:
        """The views of all of a group's rows, in order."""
        return [view for row, shape in enumerate(self.kv_shapes) if shape.group == group for view in self.kv_views(row)]

    @abstractmethod
    def state_views(self, at: int) -> list[torch.Tensor]:
        """One of the state's layers, as uint8 views [slots, ...]."""

    @abstractmethod
    def state_pools(self) -> list[torch.Tensor]:
        """All stored states, as uint8 views [slots, ...] with any strides, in the order of the layers."""

    # Between the host and the device.

    def upload(self, values: NDArray[Any]) -> torch.Tensor:
        """An operand for logits or hidden states. It may share the array's memory."""
        return torch.from_numpy(values)

    def mark(self) -> Mark:
        return Mark()

    def placeholder_tokens(self, sampled: Ints) -> Ints:
        """Numbers that can be read at once, and mean the tokens that `sample` has just given (0 where it FAILED).

        They may be put in `Batch.tokens` and in the `ids` of `logprobs` until the tokens themselves can be read.
        """
        return np.maximum(sampled, 0)

    @abstractmethod
    def compile(self, forward: Callable[[], A]) -> RunPass:
        """`forward` makes the same calls every time, so it may be traced once and replayed for any batch.

        The callable gives its result, which is valid until the next call. That has a row for each of `batch.outputs`,
        or for each token if the pass never narrows to the outputs. A back end may hold several passes.
        """

    def compile_fed(self, forward: Callable[[], A]) -> RunPass:
        """For a pass that is no decode step. It may use up `Batch.fed`, and put a result of that shape in its place."""
        return self.compile(forward)

    def padded_tokens(self, extent: Extent) -> int | None:
        """If a pass of a model pads such a batch for a graph: to how many."""
        return None

    # From hidden states to tokens. Logits are float32 [rows >= 1, vocab_size]; only their rows need be contiguous.

    @abstractmethod
    def logits(self, hidden: torch.Tensor, head: M, adapters: Ints | None = None) -> torch.Tensor:
        """For some rows of a forward pass's result, contiguous, with the spec's `logits_cap` applied.

        `adapters` has a slot for each of them, as in `Batch`. The caller may edit the logits until the next call.
        """

    def mask(self, logits: torch.Tensor, masks: dict[int, Bits]) -> None:
        """By row. A token without its bit gets -inf added, not assigned, so that a NaN there still fails the row."""
        values = logits.numpy()
        for row, mask in masks.items():  # A row at a time stays in the cache.
            values[row] += _ADDENDS.take(mask, axis=0).ravel()[: values.shape[1]]

    @abstractmethod
    def sample(self, logits: torch.Tensor, draws: Draws) -> Ints:
        """A token for each row, or FAILED where it holds NaN or +inf, or only -inf. Leaves the logits as they are."""

    @abstractmethod
    def logprobs(self, logits: torch.Tensor, ids: Ints, top: int) -> Scores:
        """Scores `ids`, [rows, at least 1], and each row's `top` (0 to vocab_size) likeliest. Leaves the logits too."""
