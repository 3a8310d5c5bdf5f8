"""The CPU as a device with real graphs: a capture runs no kernel, and a replay runs no Python of ours.

It also counts what the host asks of it.
"""

from collections import Counter
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from ledgerserve.model_executor.backends.cuda.device import Device

aten = torch.ops.aten
_ALLOCATING = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided}
_OF_THE_HOST = {aten._local_scalar_dense, aten.lift_fresh}
_run_kernel = InterpretedFunction.run
_watchers = []


def launch(call):
    """A kernel that torch does not dispatch."""
    if _watchers:
        _watchers[-1].launch(call)
    else:
        call()


def _is_view(op):
    return op.is_view or op.overloadpacket in (aten._unsafe_view, aten.set_)


def _recompute(op, args, kwargs, results):
    again = op(*args, **kwargs)
    for result, new in zip(tree_leaves(results), tree_leaves(again), strict=True):
        if isinstance(result, torch.Tensor) and result is not new:
            result.copy_(new)


class _Watcher(TorchDispatchMode):
    def begin(self):
        def run(kernel, *args, **options):
            launch(partial(_run_kernel, kernel, *args, **options))

        self._patch = mock.patch.object(InterpretedFunction, "run", run)
        self._patch.start()
        _watchers.append(self.__enter__())
        return self

    def end(self):
        _watchers.pop().__exit__(None, None, None)
        self._patch.stop()


class _Graph(_Watcher):
    def __init__(self, device):
        super().__init__()
        self._device, self.calls = device, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.overloadpacket not in _OF_THE_HOST, f"{op} during a capture"
        results = op(*args, **kwargs or {})
        if op.overloadpacket in _ALLOCATING:
            self.calls.append(partial(results.view(-1).view(torch.uint8).fill_, 255))  # Others use the pool too.
        elif not _is_view(op):
            self.calls.append(partial(_recompute, op, args, kwargs or {}, results))
        return results

    def launch(self, call):
        self.calls.append(call)

    capture_end = _Watcher.end

    def replay(self):
        self._device.counts["replays"] += 1
        with _unwatched():
            for call in self.calls:
                call()


class _Census(_Watcher):
    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **kwargs or {})
        if not (_is_view(op) or op.overloadpacket in _OF_THE_HOST):
            self._counts["launches"] += op.overloadpacket not in _ALLOCATING
            self._counts["allocations"] += not op._schema.is_mutable
        return results

    def launch(self, call):
        self._counts["launches"] += 1
        with _unwatched():
            call()


@contextmanager
def _unwatched():
    watchers, _watchers[:] = _watchers[:], []
    try:
        with _disable_current_modes():
            yield
    finally:
        _watchers[:] = watchers


class RecordingDevice(Device):
    is_unproved = True

    def __init__(self):
        super().__init__("cpu")
        self.counts = Counter()

    @contextmanager
    def capturing(self):
        yield lambda: _Graph(self).begin()

    @contextmanager
    def counting(self):
        """Copies to and from the device count as launches."""
        self.counts = Counter()
        census = _Census(self.counts).begin()
        try:
            yield self.counts
        finally:
            census.end()

    def upload(self, values):
        return super().upload(values).clone()

    def download(self, tensor):
        self.counts["launches"] += 1
        with _unwatched():
            return super().download(tensor)

    def _deliver(self, downloads):
        self.counts["waits"] += 1
        with _unwatched():
            super()._deliver(downloads)
