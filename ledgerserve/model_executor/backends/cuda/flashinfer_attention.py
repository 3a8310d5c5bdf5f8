"""Paged attention by FlashInfer: one call for a batch's leading decodes, and one for its other rows."""

from typing import Any

import flashinfer
import torch
from torch import Tensor

from ledgerserve.architectures.parts import KvShape
from ledgerserve.model_executor.backends.base import Mark
from ledgerserve.model_executor.backends.cuda.device import Device
from ledgerserve.model_executor.backends.cuda.tables import DeviceBatch
from ledgerserve.model_executor.backends.ops import Attention

# One module then serves prefill and decode at any group size. Left to choose, FlashInfer picks by batch, and may
# start a build of some minutes in the middle of serving.
_KERNELS = "fa2"


class FlashInferAttention:
    def __init__(
        self, device: Device, shape: KvShape, page_size: int, dtype: torch.dtype, kv_dtype: torch.dtype, graph_rows: int
    ) -> None:
        self._device, self._sizes = device, (shape.heads, shape.kv_heads, shape.head_dim, page_size)
        self._kv_dtype = torch.float8_e4m3fn if kv_dtype == torch.uint8 else kv_dtype  # Bytes would mean 4-bit floats.
        self._dtypes = {"q_data_type": dtype, "kv_data_type": self._kv_dtype}
        # For the partial results of split rows. It splits only into two tiles a processor, of at most 128 queries;
        # a graph sets room aside for every row, in tiles of at least 16.
        group = shape.heads // shape.kv_heads
        queries = max(2 * device.processors // shape.kv_heads * 128, graph_rows * max(16, 4 * group))
        size = 4 * queries * shape.heads * (shape.head_dim + 1) + 2**20
        self._workspace = torch.zeros(size, dtype=torch.uint8, device=device.torch)
        # By a graph's rows, or by 0 for no graph. Then by whether it decodes, window and scale.
        self._wrappers: dict[int, dict[tuple[bool, int, float], _Wrapper]] = {}

    def plan_replay(self, step: DeviceBatch) -> None:
        """A graph replays only the kernels, so whatever `attend` planned when it was captured is planned here."""
        for (_, window, scale), wrapper in self._wrappers.get(step.decodes, {}).items():
            self._plan(wrapper, step, window, scale, decode=True)

    def attend(self, queries: Tensor, pool: Tensor, step: DeviceBatch, layer: Attention) -> Tensor:
        out, decodes, pool = torch.empty_like(queries), step.decodes, pool.view(self._kv_dtype)
        if decodes:
            self._planned(step, layer, decode=True).run(queries[:decodes], pool, out=out[:decodes])
        if decodes < len(queries):
            self._planned(step, layer, decode=False).run(queries[decodes:], pool, out=out[decodes:])
        return out

    def _planned(self, step: DeviceBatch, layer: Attention, *, decode: bool) -> Any:
        wrappers = self._wrappers.setdefault(step.decodes if step.fixed else 0, {})
        key = decode, layer.window, layer.scale
        if key not in wrappers:
            wrappers[key] = _Wrapper(self._make(step, decode=decode))
        elif step.fixed or wrappers[key].step is step:
            return wrappers[key].inner
        self._plan(wrappers[key], step, layer.window, layer.scale, decode=decode)
        return wrappers[key].inner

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

    def _plan(self, wrapper: "_Wrapper", step: DeviceBatch, window: int, scale: float, *, decode: bool) -> None:
        host, pinned = step.host, self._device.pinned
        first, end = (0, step.decodes) if decode else (step.decodes, len(host.last_page_sizes))
        page_firsts = host.page_firsts[first : end + 1]
        # It reads the counts on the host, and would fetch them from the device. The pages it would copy synchronously.
        pages = step.tables.pages[int(page_firsts[0]) : int(page_firsts[-1])]
        table = pinned(page_firsts - page_firsts[0]), pages, pinned(host.last_page_sizes[first:end])
        options = {"window_left": window - 1, "sm_scale": scale, **self._dtypes}
        # A plan is written into the wrapper's one pinned buffer, which the device fetches when it begins that step.
        if wrapper.fetched is not None:
            wrapper.fetched.wait()
        if decode:
            wrapper.inner.plan(*table, *self._sizes, **options)
        else:
            firsts = pinned(host.firsts[first:] - host.firsts[first])
            wrapper.inner.plan(firsts, *table, *self._sizes, causal=True, **options)
        wrapper.step, wrapper.fetched = step, self._device.mark()


class _Wrapper:
    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self.step: DeviceBatch | None = None  # The one that it has a plan for.
        self.fetched: Mark | None = None
