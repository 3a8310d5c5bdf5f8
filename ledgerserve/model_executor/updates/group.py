"""A rank's place in a trainer's process group. Nothing here waits for longer than it is told to."""

import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing import Pipe
from typing import NamedTuple

import msgspec

from ledgerserve.model_executor.updates import receiver
from ledgerserve.model_executor.updates.names import NamedTensors, tensor_of
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.updates import TensorSpec

AGAIN = "Call /init_weights_update_group again."
_BATCH_BYTES, _ALIGNMENT = 8 << 20, 64
_START_S = 300.0  # For the process to import torch, which is no fault of the trainer's.


class _Batch(NamedTuple):
    """What is received into one buffer, while the tensors in the other are being packed."""

    tensors: list[tuple[TensorSpec, int]]  # Each with its offset.
    spans: list[tuple[int, int]]


class TrainerGroup:
    """After a ConfigError it is closed."""

    def __init__(self, join: receiver.Join, environment: dict[str, str]) -> None:
        self._join, self._started, self._joined, self._closed = join, False, False, False
        self._buffers = [receiver.SharedBuffer(os.memfd_create("weights")) for _ in range(2)]
        self._link, its_link = Pipe()
        with its_link:
            fds = [its_link.fileno(), *(buffer.fd for buffer in self._buffers)]
            command = [sys.executable, "-m", receiver.__name__, *map(str, fds)]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, pass_fds=fds, env=environment
            )
        self._waiting: deque[_Batch] = deque()
        self._ordered: deque[tuple[int, _Batch]] = deque()  # Each with its buffer.
        self._patience_s, self._heard_s = _START_S, time.monotonic()
        self._send(join)

    @property
    def is_open(self) -> bool:
        return not self._closed and self._process.poll() is None

    @property
    def busy(self) -> bool:
        return not self._closed and (not self._joined or bool(self._ordered))

    def expect(self, tensors: list[TensorSpec], *, flattened: bool, patience_s: float) -> None:
        self._waiting = deque(_flattened(tensors) if flattened else _batches(tensors))
        self._patience_s, self._heard_s = patience_s, time.monotonic()
        for buffer in range(len(self._buffers)):
            self._order(buffer)

    def advance(self, take: Callable[[NamedTensors], None], wait_s: float) -> None:
        """`take` may use the tensors only until it returns."""
        until_s = time.monotonic() + wait_s
        while self.busy and self._hear(until_s):
            if self._joined:
                buffer, batch = self._ordered.popleft()
                shared = self._buffers[buffer].first(batch.spans[-1][1])
                take([(spec.name, tensor_of(spec, shared[at : at + spec.nbytes])) for spec, at in batch.tensors])
                self._order(buffer)
            elif self._started:
                self._joined = True
            else:
                self._started, self._patience_s = True, self._join.timeout_s
            self._heard_s = time.monotonic()
            if self._heard_s > until_s:
                return

    def free_buffers(self) -> None:
        for buffer in () if self.busy or self._closed else self._buffers:
            os.ftruncate(buffer.fd, 0)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            with self._process, self._link:
                self._process.kill()
            while self._buffers:
                os.close(self._buffers.pop().fd)

    def _order(self, buffer: int) -> None:
        if self._waiting:
            batch, fd = self._waiting.popleft(), self._buffers[buffer].fd
            os.ftruncate(fd, max(batch.spans[-1][1], os.fstat(fd).st_size))
            self._ordered.append((buffer, batch))
            self._send(receiver.Receive(buffer, batch.spans))

    def _send(self, order: receiver.Join | receiver.Receive) -> None:
        with suppress(ConnectionError):  # `_hear` will tell why it has ended.
            self._link.send_bytes(msgspec.msgpack.encode(order))

    def _hear(self, until_s: float) -> bool:
        """Whether the oldest order is done."""
        deadline_s = self._heard_s + self._patience_s
        if self._link.poll(max(min(until_s, deadline_s) - time.monotonic(), 0)):
            try:
                fault = self._link.recv_bytes().decode()
            except (EOFError, ConnectionError):
                fault = self._why_ended()
            if not fault:
                return True
        elif time.monotonic() < deadline_s:
            return False
        else:
            fault = f"it has been silent for {self._patience_s:g} s (--dist-timeout)"
        self.close()
        group = self._join.group
        doing = "receive from" if self._joined else "join"
        raise ConfigError(
            f"Rank {self._join.rank} cannot {doing} the trainer at {group.host}:{group.port}: {fault}. {AGAIN}"
        )

    def _why_ended(self) -> str:
        if self._process.wait() == -signal.SIGABRT:
            return f"{self._join.group.backend} gave up, as it does on more bytes than `dtypes` and `shapes` announce"
        return "the connection has ended"


def _flattened(tensors: list[TensorSpec]) -> Iterator[_Batch]:
    placed, end = [], 0
    for spec in tensors:
        placed.append((spec, end))
        end += spec.nbytes
    if placed:
        yield _Batch(placed, [(0, end)])


def _batches(tensors: list[TensorSpec]) -> Iterator[_Batch]:
    batch, start = _Batch([], []), 0
    for spec in tensors:
        if batch.spans and start + spec.nbytes > _BATCH_BYTES:
            yield batch
            batch, start = _Batch([], []), 0
        batch.tensors.append((spec, start))
        batch.spans.append((start, start + spec.nbytes))
        start += spec.nbytes + -spec.nbytes % _ALIGNMENT
    if batch.spans:
        yield batch
