"""The copier on each back end's pools, and the path that it takes on a GPU."""

import contextlib
import queue
import random
import threading

import numpy as np
import pytest
import torch
from support.cuda import CUDA, HAS_GPU, NARROW, assert_passed
from support.workers import load_worker
from torch.utils._python_dispatch import TorchDispatchMode

from ledgerserve.kv_transfer.host_tier import HostTier
from ledgerserve.kv_transfer.records import Block, CopyError, resplit, width_of
from ledgerserve.model_executor.backends.base import Mark
from ledgerserve.model_executor.copies import copier as copier_module
from ledgerserve.model_executor.copies.check import check_copies
from ledgerserve.model_executor.copies.copier import PoolCopier
from ledgerserve.model_executor.copies.ports import CudaPort
from ledgerserve.model_executor.doctor.checks import copies
from ledgerserve.model_executor.doctor.context import HYBRID, DoctorContext, Setup
from ledgerserve.protocol.copies import Copy
from ledgerserve.protocol.groups import PoolSizes


def test_the_doctor_checks_every_back_end(tmp_path):
    on_cpu = CUDA.but(device="cpu", attention_backend="auto")
    setups = [CUDA, *(Setup(name, on_cpu.but(kernel_backend=name).config) for name in ("cpu", "reference"))]
    assert_passed(copies.check(DoctorContext(tmp_path, setups)))


class LateStream(TorchDispatchMode):
    """Stands in for a CUDA stream. What is written under it arrives only when it is synchronized."""

    def __init__(self, device):
        super().__init__()
        self.queued = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation.overloadpacket in (torch.ops.aten.copy_, torch.ops.aten.index_copy_):
            self.queued.append(lambda: operation(*arguments, **options or {}))
            return arguments[0]
        return operation(*arguments, **options or {})

    def synchronize(self):
        with torch._C._DisableTorchDispatch():
            while self.queued:
                self.queued.pop(0)()


class Runtime:
    def __init__(self):
        self.pinned = []

    def cudaHostRegister(self, address, size, flags):
        self.pinned.append(size)
        return 0

    def cudaHostUnregister(self, address):
        pass


@pytest.mark.skipif(HAS_GPU, reason="the doctor's check has run the real thing")
@pytest.mark.parametrize("waits", [True, False])
def test_the_gpu_path_pins_its_memory_and_waits_for_its_stream(tmp_path, monkeypatch, waits):
    runtime, empty, pinned_buffers = Runtime(), torch.empty, []
    adopted = []

    def empty_or_pinned(*shape, pin_memory=False, **options):
        pinned_buffers.append(pin_memory)
        return empty(*shape, **options)

    backend = DoctorContext(tmp_path, []).backend(CUDA, HYBRID | NARROW)
    backend.allocate_kv(30)
    backend.allocate_states(3)
    monkeypatch.setattr(copier_module, "open_port", CudaPort)
    monkeypatch.setattr(torch, "empty", empty_or_pinned)
    monkeypatch.setattr(torch.cuda, "Stream", LateStream)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: stream)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: adopted.append(threading.current_thread().name))
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    if not waits:
        monkeypatch.setattr(LateStream, "synchronize", lambda self: None)
        with pytest.raises(CopyError, match="came back changed"):
            check_copies(backend, 30, 3)
        return
    assert "the same bytes" in check_copies(backend, 30, 3)
    assert len(runtime.pinned) == sum(pinned_buffers) == 2  # For pages and for states.
    assert adopted == ["copy-mover_0"]


def test_a_copy_waits_for_the_steps_before_it_and_a_cancelled_one_for_its_last_write(checkpoint, monkeypatch):
    backend, reports, step_done = load_worker(checkpoint()).backend, queue.SimpleQueue(), threading.Event()
    monkeypatch.setattr(Mark, "wait", lambda mark: step_done.wait())
    copier, pool = PoolCopier(backend, list, reports.put), backend.kv_pools()[0]
    tier = HostTier(copier.pools, PoolSizes(4))
    copier.handlers |= {"backup": tier.backup, "load": tier.load}
    with contextlib.closing(copier):
        for id, (kind, page) in enumerate([("backup", 0), ("load", 1), ("load", 2)]):
            copier.start(Copy(id=id, kind=kind, sequence=0, first_page=0, pages=[page], host_pages=[3]))
        copier.cancel(2)
        with pytest.raises(queue.Empty):
            reports.get(timeout=0.1)
        pool[0] = 7
        step_done.set()
        errors = {done.id: done.error for done in (reports.get(timeout=60) for _ in range(3))}
    assert errors == {0: None, 1: None, 2: "The copy was cancelled."}
    assert pool[1].eq(7).all() and pool[2].eq(0).all()


def test_a_peers_count_of_heads_costs_no_time_or_memory():
    assert resplit([[Block("kv", 0, 10**15, 4)]], [Block("kv", 2, 3, 4)]) == [[(8, 0, 12)]]
    with pytest.raises(CopyError, match="prefill lacks head 4 of kv"):
        resplit([[Block("kv", 0, 4, 4), Block("other", 0, 10**15, 4)]], [Block("kv", 2, 3, 4)])


@pytest.mark.parametrize("seed", range(20))
def test_any_split_of_heads_and_layers_becomes_any_other(seed):
    rng = random.Random(seed)
    heads = {f"layer{at}": (rng.choice([1, 2, 8]), rng.randint(1, 5)) for at in range(4)}
    whole = {name: np.random.default_rng(seed).integers(256, size=shape) for name, shape in heads.items()}

    def ranks():
        tp, stages = rng.choice([1, 2, 4, 8]), np.array_split(list(heads), rng.randint(1, 3))
        return [
            [Block(name, heads[name][0] * rank // tp, max(heads[name][0] // tp, 1), heads[name][1]) for name in names]
            for names in stages
            for rank in range(tp)
        ]

    def record(blocks):
        return np.concatenate([whole[b.name][b.first_head : b.first_head + b.heads].ravel() for b in blocks])

    senders = ranks()
    for blocks in ranks():
        got = np.full(width_of(blocks), -1)
        for sender, spans in zip(senders, resplit(senders, blocks), strict=True):
            for source, target, size in spans:
                assert (got[target : target + size] == -1).all()
                got[target : target + size] = record(sender)[source : source + size]
        assert (got == record(blocks)).all()
