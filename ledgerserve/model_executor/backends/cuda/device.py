"""Everything that differs between a GPU and what imitates one: copies, marks, graphs and memory."""

import gc
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ledgerserve.model_executor.backends.base import Mark
from ledgerserve.model_executor.backends.cuda.regions import MappedRegion, Region
from ledgerserve.model_executor.host_memory import available_bytes, lazy_zeros
from ledgerserve.protocol.errors import UnavailableError

_NOT_THERE_YET = -(2**30)
_RECENT_TOKENS = 2**20  # Far more than the steps in flight can sample.
_POLL_S = 2e-5


class Captured(Protocol):
    """As `torch.cuda.CUDAGraph`."""

    def capture_end(self) -> None: ...

    def replay(self) -> None: ...


class RecentTokens:
    """A ring of the tokens that were sampled last. Placeholder token ~i means entry i, to any model on the device."""

    def __init__(self, device: torch.device) -> None:
        self.tokens, self.end = torch.zeros(_RECENT_TOKENS, dtype=torch.int32, device=device), 0

    def take(self, count: int) -> int:
        """Gives the first of so many entries."""
        first = self.end if self.end + count <= _RECENT_TOKENS else 0
        self.end = first + count
        return first


class Device:
    """The CPU under Triton's interpreter, or `meta`.

    As on a GPU, a download arrives only when a mark is waited for, so whoever reads it early is wrong here too.
    """

    processors, capability = 4, (0, 0)
    is_unproved = False  # Whether graphs are real, and fast paths must pass a trial. Tests prove them on the others.
    patience_s: float | None = None  # How long a mark is waited for, if other ranks can hold it up.

    def __init__(self, kind: str) -> None:
        self.torch = torch.device(kind)
        self.name, self.recent = "Triton's interpreter", RecentTokens(self.torch)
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

    def capturing(self) -> AbstractContextManager[Callable[[], Captured]]:
        """Gives what begins the capture of a graph. Those graphs share their working memory."""
        raise NotImplementedError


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

    is_unproved = True

    def __init__(self, index: int) -> None:
        torch.cuda.set_device(index)
        properties = torch.cuda.get_device_properties(index)
        self.torch = torch.device("cuda", index)
        self.name, self.processors = properties.name, properties.multi_processor_count
        self._total_bytes: int = torch.cuda.mem_get_info(index)[1]  # This also makes the context that regions need.
        self.capability, self.recent = (properties.major, properties.minor), RecentTokens(self.torch)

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
        return _Event(self.patience_s)

    @contextmanager
    def capturing(self) -> Iterator[Callable[[], Captured]]:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # It cannot give memory back during a capture.
        # Else cuBLAS would reuse a workspace in the pool of older graphs, which torch frees when those are dropped.
        torch._C._cuda_clearCublasWorkspaces()
        # A collection could free some older graph or region, and those calls would spoil the capture.
        collecting = gc.isenabled()
        gc.disable()
        try:
            with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
                yield partial(_begin_capture, torch.cuda.graph_pool_handle())
        finally:
            if collecting:
                gc.enable()


@cache
def open_device(gpu: int | None) -> Device:
    """One for the model and its draft. None is the CPU."""
    return Device("cpu") if gpu is None else Gpu(gpu)


def _begin_capture(pool: Any) -> Captured:
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as NCCL's watchdog, may call CUDA meanwhile.
    graph.capture_begin(pool, capture_error_mode="thread_local")
    return graph


class _Event(Mark):
    def __init__(self, patience_s: float | None) -> None:
        self._event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        self._patience_s = patience_s
        self._event.record()

    def wait(self) -> None:
        """A collective returns once it is queued, and torch's watchdog does not see those in a graph."""
        if self._patience_s is None:
            self._event.synchronize()
            return
        give_up_s = time.monotonic() + self._patience_s
        while not self._event.query():  # type: ignore[no-untyped-call]
            if time.monotonic() > give_up_s:
                limit = f"--dist-timeout {self._patience_s:g}"
                raise UnavailableError(f"Another rank is dead, out of reach, or silent past {limit}: a step hangs.")
            time.sleep(_POLL_S)

    def seconds_since(self, earlier: Self) -> float:
        return float(earlier._event.elapsed_time(self._event)) / 1000
