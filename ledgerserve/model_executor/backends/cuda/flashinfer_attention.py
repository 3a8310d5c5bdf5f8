"""Paged attention by FlashInfer: one call for a batch's short rows, and one for the others.

Its kernels are named, never left to it: it would choose by the batch, and might start a build in the middle of serving.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import flashinfer
import numpy as np
import torch
from torch import Tensor

from ledgerserve.model_executor.backends.cuda.device import Device
from ledgerserve.model_executor.backends.cuda.path_choice import least_fa3_tokens
from ledgerserve.model_executor.backends.cuda.tables import LEAST_SPLIT_KEYS, DeviceBatch
from ledgerserve.model_executor.backends.ops import Attention, Ints

_LARGEST_TILE = 128  # Of FlashAttention 2, in tokens times the query heads that share a KV head.
_GRAPH_PLAN_BYTES = 2**17  # A wrapper would take 24 MiB, and there is one for each graph.


class _Kind(NamedTuple):
    """What layers must have in common to share a plan."""

    short: bool
    kernels: str
    group: int
    heads: int
    kv_heads: int
    head_dim: int
    window: int
    scale: float
    cap: float


class _Wrapper:
    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self.step: DeviceBatch | None = None  # The one that it has a plan for.


class FlashInferAttention:
    def __init__(
        self,
        device: Device,
        shapes: Iterable[tuple[int, int, int]],
        dtype: torch.dtype,
        kv_dtype: torch.dtype,
        graph_tokens: int,
        *,
        fa3: bool,
    ) -> None:
        """`shapes` are the layers' heads, KV heads and head sizes. `graph_tokens` is the most in a whole graph."""
        self._device, self._graph_tokens, self._fa3 = device, graph_tokens, fa3
        self._kv_dtype = torch.float8_e4m3fn if kv_dtype == torch.uint8 else kv_dtype  # Bytes would mean 4-bit floats.
        self._dtypes = {"q_data_type": dtype, "kv_data_type": self._kv_dtype}
        size = max(self._workspace_bytes(*shape) for shape in shapes)
        self._workspace = torch.zeros(size, dtype=torch.uint8, device=device.torch)
        self._wrappers: dict[int, dict[_Kind, _Wrapper]] = {}  # By a whole graph's tokens, or by 0.

    def plan_replay(self, step: DeviceBatch) -> None:
        """A graph replays only the kernels, so whatever `attend` planned before its capture is planned here."""
        for kind, wrapper in self._wrappers.get(len(step.host.tokens), {}).items():
            self._plan(wrapper, step.of_group(kind.group), kind)

    def attend(self, out: Tensor, queries: Tensor, pool: Tensor, step: DeviceBatch, layer: Attention) -> None:
        short, pool, (kv_heads, head_dim) = step.short_tokens, pool.view(self._kv_dtype), pool.shape[3:]
        sizes = layer.heads, kv_heads, head_dim
        kind = _Kind(True, "fa2", step.paging.group, *sizes, layer.window, layer.scale, layer.cap)
        if short:
            self._planned(step, kind).run(queries[:short], pool, out=out[:short])
        if long := len(queries) - short:
            fa3 = self._fa3 and long >= least_fa3_tokens(self._device, layer.heads)
            kind = kind._replace(short=False, kernels="fa3" if fa3 else "fa2")
            self._planned(step, kind).run(queries[short:], pool, out=out[short:])

    def _splits(self, kv_heads: int) -> int:
        """How many blocks for each KV head fill the device, as FlashInfer reckons."""
        return max(2 * self._device.processors // kv_heads, 1)

    def _workspace_bytes(self, heads: int, kv_heads: int, head_dim: int) -> int:
        """For the partial results of splits. A graph sets room aside for every tile that it might have."""
        splits, group = self._splits(kv_heads), heads // kv_heads
        of_graph = (self._graph_tokens + splits + 1) * (group + _short_tile(group))
        return 4 * max(splits * _LARGEST_TILE, of_graph) * kv_heads * (head_dim + 1) + 2**20

    def _planned(self, step: DeviceBatch, kind: _Kind) -> Any:
        wrappers = self._wrappers.setdefault(len(step.host.tokens) if step.whole else 0, {})
        if kind not in wrappers:
            wrappers[kind] = _Wrapper(self._make(step, kind))
        if wrappers[kind].step is not step:
            self._plan(wrappers[kind], step, kind)
        return wrappers[kind].inner

    def _make(self, step: DeviceBatch, kind: _Kind) -> Any:
        if not step.whole:
            return flashinfer.BatchPrefillWithPagedKVCacheWrapper(self._workspace, "NHD", backend=kind.kernels)
        # With as many rows as tokens, it plans small tiles. Each further empty row makes room for one more split.
        pages, rows = step.tables.pages, step.short_rows + self._splits(kind.kv_heads)
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            self._workspace,
            "NHD",
            use_cuda_graph=True,
            qo_indptr_buf=pages.new_zeros(rows + 1),
            paged_kv_indptr_buf=pages.new_zeros(rows + 1),
            paged_kv_indices_buf=pages,
            paged_kv_last_page_len_buf=pages.new_zeros(rows),
            backend=kind.kernels,
            max_total_num_rows=rows,
        )
        wrapper.reset_workspace_buffer(self._workspace, self._workspace.new_empty(_GRAPH_PLAN_BYTES))
        return wrapper

    def _plan(self, wrapper: _Wrapper, step: DeviceBatch, kind: _Kind) -> None:
        host, page_size, empty = step.host, step.paging.page_size, self._splits(kind.kv_heads) * step.whole
        first, end = (0, step.short_rows) if kind.short else (step.short_rows, len(host.states))
        firsts, page_firsts = host.firsts[first : end + 1], host.page_firsts[first : end + 1]
        last_sizes = host.last_page_sizes[first:end]

        def pinned(values: Ints) -> Tensor:
            """It reads counts on the host, and would wait to fetch them from the device, or to send unpinned ones."""
            return self._device.pinned(np.concatenate([values, values[-1:].repeat(empty)]))

        wrapper.inner.plan(
            pinned(firsts - firsts[0]),
            pinned(page_firsts - page_firsts[0]),
            step.tables.pages[int(page_firsts[0]) : int(page_firsts[-1])],
            pinned(last_sizes),
            kind.heads,
            kind.kv_heads,
            kind.head_dim,
            page_size,
            causal=True,
            sm_scale=kind.scale,
            window_left=kind.window - 1,
            logits_soft_cap=kind.cap,
            seq_lens=pinned((np.diff(page_firsts) - 1).clip(0) * page_size + last_sizes),
            fixed_split_size=self._split_pages(step, kind) if kind.short else None,
            **self._dtypes,
        )
        wrapper.step = step

    def _split_pages(self, step: DeviceBatch, kind: _Kind) -> int | None:
        """FlashInfer splits only while there are few rows. Beyond that, one long sequence would hold up the step."""
        group, splits = kind.heads // kind.kv_heads, self._splits(kind.kv_heads)
        counts, pages = (np.diff(firsts[: step.short_rows + 1]) for firsts in (step.host.firsts, step.host.page_firsts))
        tiles = -(-counts.astype(np.int64) * group // _short_tile(group))
        # Outside a graph it sizes its tiles by the mean row, and larger ones would overflow the workspace.
        fits = step.short_tokens <= self._graph_tokens and step.short_tokens * group <= len(counts) * _short_tile(group)
        if kind.window or not fits or 2 * tiles.sum() <= splits:
            return None
        share = max(-(-int(tiles @ pages) // splits), LEAST_SPLIT_KEYS // step.paging.page_size)
        return share if share < pages.max() else None  # A graph's plans must all split, as its own always do.


def _short_tile(group: int) -> int:
    return next(tile for tile in (16, 64, _LARGEST_TILE) if group <= tile or tile == _LARGEST_TILE)
