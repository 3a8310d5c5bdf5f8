"""The process that is a rank's member in a trainer's group. It receives broadcasts into memory that the rank shares.

A process of its own, because a collective cannot be cancelled, gloo aborts when a message is longer than announced, and
NCCL's watchdog aborts when one is late.
"""

import mmap
import os
import secrets
import select
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from ledgerserve.protocol.updates import Rendezvous

_MARK_BYTES, _RETRY_S = 8, 0.05


class Join(msgspec.Struct):
    """The first order. Each is answered with nothing, as the start is, or with what went wrong."""

    group: Rendezvous
    rank: int
    gpu: int
    timeout_s: float


class Receive(msgspec.Struct):
    buffer: int
    spans: list[tuple[int, int]]  # The start and end of each broadcast.


class SharedBuffer:
    """A file in memory that both processes map. The rank sets its size."""

    def __init__(self, fd: int) -> None:
        self.fd, self._bytes = fd, torch.empty(0, dtype=torch.uint8)

    def first(self, size: int) -> torch.Tensor:
        if size > len(self._bytes):
            self._bytes = torch.frombuffer(mmap.mmap(self.fd, size), dtype=torch.uint8)
        return self._bytes[:size]


class _Member:
    def __init__(self, join: Join) -> None:
        group, timeout = join.group, timedelta(seconds=2 * join.timeout_s)  # The rank's comes first.
        self.trainer = _connect(group.host, group.port)
        store: Any = dist.TCPStore(  # type: ignore[attr-defined]
            self.trainer.getpeername()[0], group.port, group.world_size, timeout=timeout
        )
        self._device = torch.device("cuda", join.gpu) if group.backend == "nccl" else torch.device("cpu")
        # Trainers add the first prefix, as SGLang does, and torch's `_new_process_group_helper` the others.
        for prefix in (group.name, f"{group.name}/", f"{self._device.type}/"):
            store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
        make: Any = dist.ProcessGroupNCCL if group.backend == "nccl" else dist.ProcessGroupGloo
        if group.backend == "nccl":
            torch.cuda.set_device(self._device)
            options = make.Options()
        else:
            options = make._Options()
            options._devices = [make.create_device(hostname=self.trainer.getsockname()[0])]
        options._timeout = timeout
        self._group = make(store, join.rank, group.world_size, options)

    def receive(self, target: torch.Tensor) -> None:
        # Gloo takes a message that is too short without a word, which leaves this mark in place.
        mark = torch.tensor(list(secrets.token_bytes(_MARK_BYTES)), dtype=torch.uint8)
        tail = target[-_MARK_BYTES:]
        tail.copy_(mark[: len(tail)])
        own = target if self._device.type == "cpu" else torch.empty_like(target, device=self._device)
        self._group.broadcast(own, 0).wait()
        if own is not target:
            target.copy_(own)
        if torch.equal(tail, mark):
            raise ValueError(f"it sent fewer than the {len(target)} bytes that `dtypes` and `shapes` announce")


def _connect(host: str, port: int) -> socket.socket:
    """Trainers open their store only after they have called us. The rank has the deadline."""
    while True:
        with suppress(ConnectionError):
            return socket.create_connection(("127.0.0.1" if host == "localhost" else host, port))
        time.sleep(_RETRY_S)


def _end_with_rank() -> None:
    sys.stdin.read()
    os._exit(1)


def main(link: Connection, buffers: list[SharedBuffer]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_rank, daemon=True).start()
    torch.set_num_threads(1)
    try:
        link.send_bytes(b"")
        member = _Member(msgspec.msgpack.decode(link.recv_bytes(), type=Join))
        link.send_bytes(b"")
        # The store sends nothing on that connection, so it becomes readable only when the trainer has gone.
        while link.fileno() in select.select([link.fileno(), member.trainer.fileno()], [], [])[0]:
            order = msgspec.msgpack.decode(link.recv_bytes(), type=Receive)
            shared = buffers[order.buffer].first(order.spans[-1][1])
            for start, end in order.spans:
                member.receive(shared[start:end])
            link.send_bytes(b"")
    except (OSError, RuntimeError, ValueError, EOFError) as error:
        cause = str(error).strip().partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
        with suppress(OSError):
            link.send_bytes((cause or type(error).__name__).encode())
    os._exit(0)  # A group's destructor would wait for its collectives.


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), [SharedBuffer(int(fd)) for fd in sys.argv[2:]])
