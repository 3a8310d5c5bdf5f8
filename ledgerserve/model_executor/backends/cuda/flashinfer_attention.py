"""Paged attention by FlashInfer: one call for a batch's leading decodes, and one for its other rows."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import flashinfer
import torch
from torch import Tensor

from ledgerserve.model_executor.backends.base import Mark
from ledgerserve.model_executor.backends.cuda.device import Device
from ledgerserve.model_executor.backends.cuda.tables import DeviceBatch
from ledgerserve.model_executor.backends.ops import Attention

# One module then serves prefill and decode at any group size. Left to choose, FlashInfer picks by batch, and may
# start a build of some minutes in the middle of serving.
_KERNELS = "fa2"


class _Kind(NamedTuple):
    """What layers must have in common to share a plan."""

    decode: bool
    group: int
    sizes: tuple[int, ...]  # Heads, KV heads, their size, and the page size.
    window: int
    scale: float
    cap: float


class FlashInferAttention:
    def __init__(
        self,
        device: Device,
        shapes: Iterable[tuple[int, int, int]],
        dtype: torch.dtype,
        kv_dtype: torch.dtype,
        graph_rows: int,
    ) -> None:
        """`shapes` are the layers' heads, KV heads and head sizes."""
        self._device = device
        self._kv_dtype = torch.float8_e4m3fn if kv_dtype == torch.uint8 else kv_dtype  # Bytes would mean 4-bit floats.
        self._dtypes = {"q_data_type": dtype, "kv_data_type": self._kv_dtype}

        def workspace_bytes(heads: int, kv_heads: int, head_dim: int) -> int:
            # For the partial results of split rows. It splits only into two tiles a processor, of at most 128 queries;
            # a graph sets room aside for every row, in tiles of at least 16.
            queries = max(2 * device.processors // kv_heads * 128, graph_rows * max(16, 4 * heads // kv_heads))
            return 4 * queries * heads * (head_dim + 1) + 2**20

        size = max(workspace_bytes(*shape) for shape in shapes)
        self._workspace = torch.zeros(size, dtype=torch.uint8, device=device.torch)
        self._wrappers: dict[int, dict[_Kind, _Wrapper]] = {}  # By a graph's rows, or by 0 for no graph.

    def plan_replay(self, step: DeviceBatch) -> None:
        """A graph replays only the kernels, so whatever `attend` planned when it was captured is planned here."""
        for kind, wrapper in self._wrappers.get(step.decodes, {}).items():
            self._plan(wrapper, step.of_group(kind.group), kind)

    def attend(self, queries: Tensor, pool: Tensor, step: DeviceBatch, layer: Attention) -> Tensor:
        out, decodes, pool = torch.empty_like(queries), step.decodes, pool.view(self._kv_dtype)
        sizes = layer.heads, *pool.shape[3:], pool.shape[2]
        kind = _Kind(True, step.group, sizes, layer.window, layer.scale, layer.cap)
        if decodes:
            self._planned(step, kind).run(queries[:decodes], pool, out=out[:decodes])
        if decodes < len(queries):
            self._planned(step, kind._replace(decode=False)).run(queries[decodes:], pool, out=out[decodes:])
        return out

    def _planned(self, step: DeviceBatch, kind: _Kind) -> Any:
        wrappers = self._wrappers.setdefault(step.decodes if step.fixed else 0, {})
        if kind not in wrappers:
            wrappers[kind] = _Wrapper(self._make(step, decode=kind.decode))
        elif step.fixed or wrappers[kind].step is step:
            return wrappers[kind].inner
        self._plan(wrappers[kind], step, kind)
        return wrappers[kind].inner

    def _make(self, step: DeviceBatch, *, decode: bool) -> Any:
        if not decode:
            return flashinfer.BatchPrefillWithPagedKVCacheWrapper(self._workspace, "NHD", backend=_KERNELS)
        tables = step.tables
        return flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace,
            "NHD",
            use_cuda_graph=step.fixed,
            use_tensor_cores=True,
            paged_kv_indptr_buffer=tables.page_firsts if step.fixed else None,
            paged_kv_indices_buffer=tables.pages if step.fixed else None,
            paged_kv_last_page_len_buffer=tables.last_page_sizes if step.fixed else None,
            backend=_KERNELS,
        )

    def _plan(self, wrapper: "_Wrapper", step: DeviceBatch, kind: _Kind) -> None:
        host, pinned, decode = step.host, self._device.pinned, kind.decode
        first, end = (0, step.decodes) if decode else (step.decodes, len(host.last_page_sizes))
        page_firsts = host.page_firsts[first : end + 1]
        # It reads the counts on the host, and would fetch them from the device. The pages it would copy synchronously.
        pages = step.tables.pages[int(page_firsts[0]) : int(page_firsts[-1])]
        table = pinned(page_firsts - page_firsts[0]), pages, pinned(host.last_page_sizes[first:end])
        options = {"window_left": kind.window - 1, "sm_scale": kind.scale, "logits_soft_cap": kind.cap, **self._dtypes}
        # A plan is written into the wrapper's one pinned buffer, which the device fetches when it begins that step.
        if wrapper.fetched is not None:
            wrapper.fetched.wait()
        if decode:
            wrapper.inner.plan(*table, *kind.sizes, **options)
        else:
            firsts = pinned(host.firsts[first:] - host.firsts[first])
            wrapper.inner.plan(firsts, *table, *kind.sizes, causal=True, **options)
        wrapper.step, wrapper.fetched = step, self._device.mark()


class _Wrapper:
    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self.step: DeviceBatch | None = None  # The one that it has a plan for.
        self.fetched: Mark | None = None
