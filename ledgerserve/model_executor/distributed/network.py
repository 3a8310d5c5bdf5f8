"""The tensors that the ranks of one replica exchange, on torch.distributed: NCCL on GPUs, and gloo on CPUs."""

import itertools
import os
import socket
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import msgspec
import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from ledgerserve.config.settings import Config
from ledgerserve.config.topology import LOOPBACK, Gather, RankInfo, Topology
from ledgerserve.protocol.errors import ConfigError, UnavailableError

T = TypeVar("T")
Group = dist.ProcessGroup


class Network:
    """`layers.collectives.Collectives`, and the hand-over between stages. Every wait ends at --dist-timeout."""

    def __init__(
        self, config: Config, topology: Topology, rank_info: RankInfo, host: str, device: torch.device, gather: Gather
    ) -> None:
        self._topology, self._device, self._timeout = topology, device, timedelta(seconds=config.dist_timeout)
        tp, size, on_gpu = topology.tp_size, topology.attention_tp_size, device.type == "cuda"
        self._rank, self._attention_group = rank_info.stage * tp + rank_info.tp_rank, rank_info.tp_rank // size
        # NCCL's own sum moves less data, but its order depends on the size of the batch.
        self._ordered = not on_gpu or config.enable_deterministic_inference
        self._rows: list[int] | None = None
        self._rounds = itertools.count()
        self._sending: deque[tuple[dist.Work, Tensor]] = deque()
        world = range(topology.stages * tp)
        stages = [world[first : first + tp] for first in world[::tp]]
        across = [stage[first::size] for stage in stages for first in range(size)]
        with self._losing_touch():
            self._connect(rank_info, host, gather)
            self._stage = self._own_group(stages)
            self._attention = self._stage
            self._across = self._counting = None
            if topology.attention_groups > 1:
                self._attention = self._own_group([world[first : first + size] for first in world[::size]])
                self._across = self._own_group(across)
                # Sizes go through the host, where reading them does not wait for the device.
                self._counting = self._own_group(across, "gloo") if on_gpu else self._across
        if on_gpu:
            self._warm_up()

    def all_reduce(self, x: Tensor) -> Tensor:
        x, size = x.contiguous(), self._topology.attention_tp_size
        if len(x) == 0:  # All of an attention group have the same rows.
            return x
        with self._losing_touch():
            if not self._ordered:
                dist.all_reduce(x, group=self._attention)
                return x
            parts = x.new_empty((size, *x.shape))
            dist.all_gather(list(parts), x, group=self._attention)
        return _sum_in_order(parts)

    def gather(self, x: Tensor) -> Tensor:
        rows = self._rows or [len(x)] * self._topology.attention_groups
        own, parts = x.new_zeros((max(rows), x.shape[1])), x.new_empty((len(rows), max(rows), x.shape[1]))
        own[: len(x)] = x
        with self._losing_touch():
            dist.all_gather(list(parts), own, group=self._across)
        return torch.cat([part[:count] for part, count in zip(parts, rows, strict=True)])

    def reduce_scatter(self, x: Tensor) -> Tensor:
        tp, groups = self._topology.tp_size, self._topology.attention_groups
        rows = self._rows or [len(x) // groups] * groups
        wanted = [part for part in torch.split(x, rows) for _ in range(tp // groups)]  # By each rank.
        parts = x.new_empty((tp, rows[self._attention_group], x.shape[1]))
        with self._losing_touch():
            sizes = [parts.shape[1]] * tp, [len(part) for part in wanted]
            dist.all_to_all_single(parts.flatten(0, 1), torch.cat(wanted), *sizes, group=self._stage)
        return _sum_in_order(parts)

    @contextmanager
    def pass_of(self, rows: int) -> Iterator[None]:
        """Attention groups first tell each other their rows. Those of the passes made at start are all alike."""
        if self._counting is not None:
            counts = torch.zeros((self._topology.attention_groups, 1), dtype=torch.int64)
            with self._losing_touch():
                dist.all_gather(list(counts), torch.tensor([rows]), group=self._counting)
            self._rows = counts[:, 0].tolist()
        yield
        self._rows = None

    def receive(self, rows: int, width: int) -> Tensor:
        """From the stage before."""
        x = torch.empty((rows, width), dtype=torch.float32, device=self._device)
        with self._losing_touch():
            dist.recv(x, self._rank - self._topology.tp_size)
        return x

    def pass_on(self, x: Tensor) -> None:
        """To the next stage, without waiting for it. `x` may be overwritten at once."""
        x = x.to(self._device, torch.float32, copy=True, memory_format=torch.contiguous_format)
        with self._losing_touch():
            work = dist.isend(x, self._rank + self._topology.tp_size)
            assert work is not None
            self._sending.append((work, x))
            if len(self._sending) > self._topology.stages:  # No more steps are in flight, so the oldest has arrived.
                self._sending.popleft()[0].wait()

    def gather_values(self, value: T, kind: type[T]) -> list[T]:
        """The value of each rank of the replica. It goes through the store, so it needs no device."""
        prefix = f"values/{next(self._rounds)}"
        with self._losing_touch():
            self._store.set(f"{prefix}/{self._rank}", msgspec.json.encode(value).decode())
            values = [self._store.get(f"{prefix}/{rank}") for rank in range(dist.get_world_size())]
        return [msgspec.json.decode(encoded, type=kind) for encoded in values]

    def _connect(self, rank_info: RankInfo, host: str, gather: Gather) -> None:
        size = self._topology.stages * self._topology.tp_size
        _choose_interface(host)
        listener = None
        if self._rank == 0:  # Left to itself, the store would listen on every interface.
            listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        address = gather((host, listener.getsockname()[1] if listener else 0), tuple[str, int])[
            rank_info.rank - self._rank
        ]
        self._store = store = dist.TCPStore(  # type: ignore[attr-defined]
            *address,
            size,
            is_master=listener is not None,
            timeout=self._timeout,
            master_listen_fd=listener.detach() if listener else None,
        )
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        backend = "nccl" if self._device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=self._rank, world_size=size, timeout=self._timeout)

    def _own_group(self, groups: list[range], backend: str | None = None) -> Group | None:
        """Every rank must make every group, in the same order."""
        if len(groups[0]) == 1:
            return None
        if len(groups) == 1 and backend is None:
            return dist.group.WORLD
        made: list[Group] = [dist.new_group(list(ranks), self._timeout, backend) for ranks in groups]
        return next(itertools.compress(made, (self._rank in ranks for ranks in groups)))

    def _warm_up(self) -> None:
        """NCCL takes its buffers at first use, which must come before memory is measured or a graph is captured."""
        x, stage = torch.zeros((1, 256), device=self._device), self._rank // self._topology.tp_size
        if self._attention is not None:
            self.all_reduce(x)
        if self._across is not None:
            self.reduce_scatter(self.gather(x))
        if stage > 0:
            self.receive(*x.shape)
        if stage < self._topology.stages - 1:
            self.pass_on(x)
        torch.cuda.synchronize(self._device)

    @contextmanager
    def _losing_touch(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # Gloo has no error of its own.
            cause = str(error).strip().partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
            limit = f"--dist-timeout {self._timeout.total_seconds():g}"
            raise UnavailableError(f"Another rank is dead, out of reach, or silent past {limit}: {cause}.") from error


def _sum_in_order(parts: Tensor) -> Tensor:
    total = parts[0]
    for part in parts[1:]:
        total += part
    return total


def _choose_interface(host: str) -> None:
    """Both libraries listen on the interface that the environment names. Between nodes, the operator's choice holds."""
    interfaces = psutil.net_if_addrs().items()
    name = next((name for name, found in interfaces if any(one.address == host for one in found)), None)
    for variable, exactly in ("GLOO_SOCKET_IFNAME", ""), ("NCCL_SOCKET_IFNAME", "="):
        if host == LOOPBACK or variable not in os.environ:
            if name is None:
                raise ConfigError(f"No network interface here has the address {host}. Give another --dist-init-addr.")
            os.environ[variable] = exactly + name
