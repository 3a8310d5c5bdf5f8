"""FlashInfer with no GPU: its real wrappers and planners, and in place of each kernel, torch."""

import ctypes
import subprocess
from collections import Counter, namedtuple
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import flashinfer
import torch
from flashinfer import prefill
from support.recording import launch

from ledgerserve.model_executor.backends.cuda.device import Device

Plan = namedtuple(
    "Plan",
    "blocks rows rows_at tile requests_at tiles_at chunks_at merges_at outputs_at chunk_at v_at s_at valid_at "
    "in_graph splits",
)


def build_planner(folder):
    data, library = Path(flashinfer.__file__).parent / "data", folder / "planner.so"
    includes = [data / "include", *(data / "cccl" / part for part in ("cub", "libcudacxx/include", "thrust"))]
    command = ["nvcc", "-std=c++17", "-arch=sm_90", "-shared", "-Xcompiler", "-fPIC", "-w", "-o", library]
    source = Path(__file__).with_name("flashinfer_planner.cu")
    subprocess.run([*command, *(f"-I{one}" for one in includes), source], check=True)
    planner = ctypes.CDLL(library)
    planner.plan.restype = ctypes.c_char_p
    return planner


class Module:
    """What FlashInfer would build for "fa2" or "fa3"."""

    def __init__(self, host, kernels):
        self._host, self._fa3 = host, kernels == "fa3"

    def build_and_load(self):
        return SimpleNamespace(plan=self.plan, paged_run=self.paged_run, ragged_run=None)

    def plan(self, floats, ints, pinned, queries, pages, lengths, *numbers):
        assert all(one.dtype == torch.int32 and one.is_contiguous() for one in (queries, pages, lengths))
        info, numbers = torch.zeros(len(Plan._fields), dtype=torch.int64), torch.tensor(numbers)
        at, size = (lambda one: ctypes.c_void_p(one.data_ptr())), (lambda one: ctypes.c_size_t(one.nbytes))
        buffers = at(floats), size(floats), at(ints), at(pinned), size(ints)
        if error := self._host.planner.plan(
            at(info), self._fa3, *buffers, *map(at, (queries, pages, lengths, numbers))
        ):
            raise RuntimeError(error.decode())
        return info.tolist()

    def paged_run(
        self, floats, ints, info, q, k, v, queries, firsts, pages, last, out, lse, mask, layout, window, *rest
    ):
        cap, scale = rest[-4:-2] if self._fa3 else rest[-5:-3]
        assert (mask, layout, lse) == (1, 0, None) and out.is_contiguous() and out.shape == q.shape
        assert k.stride() == v.stride() and not (self._fa3 and k.element_size() == 1)
        self._host.calls["fa3" if self._fa3 else "fa2"] += 1
        rows = queries, firsts, pages, last
        launch(partial(self._kernel, ints, list(info), q, k, v, *rows, out, window, cap, scale))

    def _kernel(self, ints, info, q, k, v, queries, firsts, pages, last, out, window, cap, scale):
        """Like the real one, it has the numbers of its launch, and what is in the buffers when it runs."""
        counts, lengths = queries.diff().tolist(), ((firsts.diff() - 1) * k.shape[1] + last).tolist()
        assert sum(counts) == len(q)
        if not self._fa3:
            self._host.blocks = covered(Plan(*info), ints, counts, lengths, q.shape[1] // k.shape[2], window)
        for row, count in enumerate(counts if self._host.computes else ()):
            own, length = slice(queries[row], queries[row + 1]), lengths[row]
            if count:
                mine = pages[firsts[row] : firsts[row + 1]]
                keys, values = (x[mine].flatten(0, 1)[:length].float().transpose(0, 1) for x in (k, v))
                keys, values = (x.repeat_interleave(q.shape[1] // len(x), 0) for x in (keys, values))
                age = torch.arange(length - count, length)[:, None] - torch.arange(length)
                scores = q[own].float().transpose(0, 1) @ keys.mT * scale
                scores = cap * torch.tanh(scores / cap) if cap else scores
                seen = (age >= 0) & ((age <= window) | (window < 0))
                out[own] = (scores.masked_fill(~seen, -torch.inf).softmax(2) @ values).transpose(0, 1)


def covered(plan, ints, counts, lengths, group, window):
    """Checks that the launched blocks are each tile's splits, once each. Gives the keys that each block reads."""

    def table(at, count=plan.blocks):
        return ints[at : at + 4 * count].view(torch.int32)

    valid = ints[plan.valid_at :][: plan.blocks].bool() if plan.in_graph else slice(None)
    blocks = torch.stack([table(at)[valid] for at in (plan.requests_at, plan.tiles_at, plan.chunks_at)], 1).tolist()
    (chunk,), splits = table(plan.chunk_at, 1).tolist(), Counter((row, tile) for row, tile, _ in blocks)
    assert len(set(map(tuple, blocks))) == len(blocks) and (plan.splits or len(blocks) == len(splits))
    assert set(splits) == {(row, tile) for row, n in enumerate(counts) for tile in range(-(-n * group // plan.tile))}
    assert window >= 0 or all(count == -(-lengths[row] // chunk) for (row, _), count in splits.items())
    return [min(lengths[row] - split * chunk, chunk) for row, _, split in blocks]


class Host:
    def __init__(self, planner, monkeypatch):
        self.planner, self.calls, self.computes, self.blocks = planner, Counter(), True, []
        empty, event = torch.empty, SimpleNamespace(query=lambda: True, record=lambda stream: None)
        monkeypatch.setenv("FLASHINFER_CUDA_ARCH_LIST", "9.0a")
        monkeypatch.setattr(torch, "empty", lambda *sizes, pin_memory=False, **options: empty(*sizes, **options))
        monkeypatch.setattr(torch.cuda, "device", nullcontext)
        monkeypatch.setattr(torch.cuda, "Event", lambda **options: event)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
        for name in ("_gen_batch_prefill_primary_module", "gen_batch_prefill_module"):
            monkeypatch.setattr(prefill, name, lambda kernels, *options: Module(self, kernels))
        monkeypatch.setattr(prefill, "_gen_batch_prefill_independent_paged_module", lambda *options: None)
        prefill.get_batch_prefill_module.cache_clear()
        self.hopper(Device("cpu"), Device.processors)

    def hopper(self, device, processors):
        device.processors, device.capability = processors, (9, 0)
        ctypes.c_int.in_dll(self.planner, "processors").value = processors
        return device
