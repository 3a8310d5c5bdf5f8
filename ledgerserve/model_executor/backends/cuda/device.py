"""Everything that differs between a GPU and what imitates one: copies, marks, graphs and memory."""

import gc
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ledgerserve.model_executor.backends.base import Mark
from ledgerserve.model_executor.backends.cuda.regions import MappedRegion, Region
from ledgerserve.model_executor.host_memory import available_bytes, lazy_zeros

RunGraph = Callable[[], Tensor]
_NOT_THERE_YET = -(2**30)


class Device:
    """The CPU under Triton's interpreter, or `meta`.

    As on a GPU, a download arrives only when a mark is waited for, so whoever reads it early is wrong here too.
    """

    processors = 4

    def __init__(self, kind: str) -> None:
        self.torch = torch.device(kind)
        self.name = "Triton's interpreter"
        self._on_the_way: deque[tuple[NDArray[Any], Tensor]] = deque()
        self._arrived, self._lock = 0, threading.Lock()

    def free_bytes(self) -> int:
        return available_bytes()

    def region(self, share: float = 1.0) -> Region:
        """It can grow to `share` of the device's memory."""
        if self.torch.type == "meta":
            return Region(torch.empty(int(2**40 * share), dtype=torch.uint8, device=self.torch))
        return Region(torch.from_numpy(lazy_zeros((int(available_bytes() * share),), np.uint8)))

    def pinned(self, values: NDArray[Any]) -> Tensor:
        """A copy that the device can fetch without holding up the host."""
        return torch.from_numpy(values.copy())

    def upload(self, values: NDArray[Any]) -> Tensor:
        return self.pinned(values).to(self.torch, non_blocking=True)

    def download(self, tensor: Tensor) -> NDArray[Any]:
        array = torch.full(tensor.shape, _NOT_THERE_YET, dtype=tensor.dtype).numpy()
        self._on_the_way.append((array, tensor.clone()))
        return array

    def mark(self) -> Mark:
        with self._lock:
            return _Delivery(partial(self._deliver, self._arrived + len(self._on_the_way)))

    def _deliver(self, downloads: int) -> None:
        with self._lock:
            while self._arrived < downloads:
                array, tensor = self._on_the_way.popleft()
                array[...] = tensor.numpy()
                self._arrived += 1

    def capture(self, runs: list[RunGraph]) -> list[RunGraph]:
        """Each run has been made once already, and reads only memory that stays where it is."""
        return runs


class _Delivery(Mark):
    def __init__(self, deliver: Callable[[], None]) -> None:
        super().__init__()
        self._deliver = deliver

    def wait(self) -> None:
        self._deliver()


class Gpu(Device):
    """All work goes to the current stream of the thread that made it.

    Torch lends out a pinned buffer again only once every copy that used it has ended, so each copy takes its own.
    """

    def __init__(self, index: int) -> None:
        torch.cuda.set_device(index)
        properties = torch.cuda.get_device_properties(index)
        self.torch = torch.device("cuda", index)
        self.name, self.processors = properties.name, properties.multi_processor_count
        self._total_bytes: int = torch.cuda.mem_get_info(index)[1]  # This also makes the context that regions need.

    def free_bytes(self) -> int:
        return int(torch.cuda.mem_get_info(self.torch)[0])

    def region(self, share: float = 1.0) -> Region:
        return MappedRegion(self.torch, int(self._total_bytes * share))

    def pinned(self, values: NDArray[Any]) -> Tensor:
        target = torch.empty(values.shape, dtype=torch.from_numpy(values).dtype, pin_memory=True)
        target.numpy()[...] = values  # Torch's own copy would wake its threads.
        return target

    def download(self, tensor: Tensor) -> NDArray[Any]:
        target = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        return target.copy_(tensor.contiguous(), non_blocking=True).numpy()

    def mark(self) -> Mark:
        return _Event()

    def capture(self, runs: list[RunGraph]) -> list[RunGraph]:
        """The graphs share their working memory, so the largest should come first."""
        pool = torch.cuda.graph_pool_handle()
        # Else cuBLAS would reuse a workspace in the pool of older graphs, which torch frees when those are dropped.
        torch._C._cuda_clearCublasWorkspaces()
        # A collection could free some older graph or region, and those calls would spoil the capture.
        collecting = gc.isenabled()
        gc.disable()
        try:
            return [_graph(run, pool) for run in runs]
        finally:
            if collecting:
                gc.enable()


def _graph(run: RunGraph, pool: Any) -> RunGraph:
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as NCCL's watchdog, may call CUDA meanwhile.
    with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
        result = run()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


class _Event(Mark):
    def __init__(self) -> None:
        self._event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        self._event.record()

    def wait(self) -> None:
        self._event.synchronize()

    def seconds_since(self, earlier: Self) -> float:
        return float(earlier._event.elapsed_time(self._event)) / 1000
