"""The tensors that the ranks of one replica exchange, on torch.distributed: NCCL on GPUs, and gloo on CPUs."""

import itertools
import os
import socket
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import msgspec
import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from ledgerserve.config.settings import Config
from ledgerserve.config.topology import LOOPBACK, Gather, RankInfo, Topology
from ledgerserve.protocol.errors import ConfigError, UnavailableError

T = TypeVar("T")
Group = Any  # A `ProcessGroupGloo` or `ProcessGroupNCCL`. Torch's stubs lack their collectives.

_TAG = 0


class Network:
    """`layers.collectives.Collectives`, and the hand-over between stages. Every wait ends at --dist-timeout.

    It owns its process groups, and torch's default one is never made, so a process can have several topologies.
    """

    def __init__(
        self, config: Config, topology: Topology, rank_info: RankInfo, host: str, device: torch.device, gather: Gather
    ) -> None:
        self._topology, self._device, self._timeout = topology, device, timedelta(seconds=config.dist_timeout)
        tp, size, on_gpu = topology.tp_size, topology.attention_tp_size, device.type == "cuda"
        self._rank, self._attention_group = rank_info.stage * tp + rank_info.tp_rank, rank_info.tp_rank // size
        self._stage_index = rank_info.stage
        # NCCL's own sum moves less data, but its order depends on the size of the batch.
        self._ordered = not on_gpu or config.enable_deterministic_inference
        self.first_row = 0
        self._rows: list[int] | None = None
        self._rounds = itertools.count()
        self._sending: deque[list[tuple[dist.Work, Tensor]]] = deque()
        self._groups: dict[str, Group] = {}
        replica = range(topology.replica_size)
        stage = replica[rank_info.stage * tp :][:tp]
        across, pipeline = stage[rank_info.attention_rank :: size], replica[rank_info.tp_rank :: tp]
        with self._losing_touch():
            self._connect(rank_info, host, gather)
            self._pipeline = self._group(pipeline, on_gpu=on_gpu)
            # In one group, NCCL would queue what comes back to the first stage behind what that has sent since.
            self._back = self._group(pipeline, on_gpu=on_gpu, use="back") if config.drafts_with_head else None
            self._stage = self._group(stage, on_gpu=on_gpu)
            self._attention = self._group(stage[self._attention_group * size :][:size], on_gpu=on_gpu)
            self._across = self._group(across, on_gpu=on_gpu)
            # Sizes go through the host, where reading them does not wait for the device.
            self._counting = self._group(across, on_gpu=False)
        if on_gpu:
            self._warm_up()

    def all_reduce(self, x: Tensor) -> Tensor:
        x, size = x.contiguous(), self._topology.attention_tp_size
        if len(x) == 0:  # All of an attention group have the same rows.
            return x
        with self._losing_touch():
            if not self._ordered:
                self._attention.allreduce([x]).wait()
                return x
            parts = x.new_empty((size, *x.shape))
            self._attention.allgather([list(parts)], [x]).wait()
        return _sum_in_order(parts)

    def gather(self, x: Tensor) -> Tensor:
        rows = self._rows or [len(x)] * self._topology.attention_groups
        own, parts = x.new_zeros((max(rows), x.shape[1])), x.new_empty((len(rows), max(rows), x.shape[1]))
        own[: len(x)] = x
        with self._losing_touch():
            self._across.allgather([list(parts)], [own]).wait()
        return torch.cat([part[:count] for part, count in zip(parts, rows, strict=True)])

    def reduce_scatter(self, x: Tensor) -> Tensor:
        tp, groups = self._topology.tp_size, self._topology.attention_groups
        rows = self._rows or [len(x) // groups] * groups
        wanted = [part for part in torch.split(x, rows) for _ in range(tp // groups)]  # By each rank.
        parts = x.new_empty((tp, rows[self._attention_group], x.shape[1]))
        with self._losing_touch():
            sizes = [parts.shape[1]] * tp, [len(part) for part in wanted]
            self._stage.alltoall_base(parts.flatten(0, 1), torch.cat(wanted), *sizes).wait()
        return _sum_in_order(parts)

    def tell_rows(self, rows: int) -> list[int]:
        """Gives what each attention group has told, before a pass that they make together."""
        if self._counting is None:
            return [rows]
        counts = torch.zeros((self._topology.attention_groups, 1), dtype=torch.int64)
        with self._losing_touch():
            self._counting.allgather([list(counts)], [torch.tensor([rows])]).wait()
        return counts[:, 0].tolist()

    @contextmanager
    def pass_of(self, rows: list[int]) -> Iterator[None]:
        """By attention group. In the passes that are made at start, all have the same."""
        self._rows, self.first_row = rows, sum(rows[: self._attention_group])
        yield
        self._rows = None

    def receive(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """From the stage before, which for the first is the last."""
        x, stage = torch.empty((rows, width), dtype=dtype, device=self._device), self._stage_index
        if x.numel():
            with self._losing_touch():
                self._group_into(stage).recv([x], (stage - 1) % self._topology.stages, _TAG).wait()
        return x

    def pass_on(self, *tensors: Tensor) -> None:
        """All of one step's, to the next stage, without waiting for it. They may be overwritten at once."""
        stage = (self._stage_index + 1) % self._topology.stages
        copies = [x.to(self._device, copy=True, memory_format=torch.contiguous_format) for x in tensors if x.numel()]
        with self._losing_touch():
            self._sending.append([(self._group_into(stage).send([x], stage, _TAG), x) for x in copies])
            self._end_sends(keep=self._topology.stages)  # No more steps are in flight, so older ones have arrived.

    def gather_values(self, value: T, kind: type[T]) -> list[T]:
        """The value of each rank of the replica. It goes through the store, so it needs no device."""
        prefix = f"values/{next(self._rounds)}"
        with self._losing_touch():
            self._store.set(f"{prefix}/{self._rank}", msgspec.json.encode(value).decode())
            values = [self._store.get(f"{prefix}/{rank}") for rank in range(self._topology.replica_size)]
        return [msgspec.json.decode(encoded, type=kind) for encoded in values]

    def close(self) -> None:
        """Once all ranks of the replica have ended their steps."""
        with self._losing_touch():
            self._end_sends(keep=0)
        while self._groups:
            self._groups.popitem()[1].shutdown()
        del self._pipeline, self._back, self._stage, self._attention, self._across, self._counting, self._store

    def _connect(self, rank_info: RankInfo, host: str, gather: Gather) -> None:
        _choose_interface(host)
        listener = None
        if self._rank == 0:  # Left to itself, the store would listen on every interface.
            listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        address = gather((host, listener.getsockname()[1] if listener else 0), tuple[str, int])[
            rank_info.rank - self._rank
        ]
        self._store = dist.TCPStore(  # type: ignore[attr-defined]
            *address,
            self._topology.replica_size,
            is_master=listener is not None,
            timeout=self._timeout,
            master_listen_fd=listener.detach() if listener else None,
        )
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)

    def _group(self, ranks: range, *, on_gpu: bool, use: str = "") -> Group:
        """None for one rank. It waits for the others, so all make their groups in the same order."""
        name = f"{'nccl' if on_gpu else 'gloo'}{use}/{','.join(map(str, ranks))}"
        if len(ranks) > 1 and name not in self._groups:
            make: Any = dist.ProcessGroupNCCL if on_gpu else dist.ProcessGroupGloo
            store = dist.PrefixStore(name, self._store)  # type: ignore[attr-defined]
            self._groups[name] = make(store, ranks.index(self._rank), len(ranks), self._timeout)
        return self._groups.get(name)

    def _group_into(self, stage: int) -> Group:
        return self._pipeline if stage else self._back

    def _end_sends(self, *, keep: int) -> None:
        while len(self._sending) > keep:
            for work, _ in self._sending.popleft():
                work.wait()

    def _warm_up(self) -> None:
        """NCCL takes its buffers at first use, which must come before memory is measured or a graph is captured."""
        x, stage = torch.zeros((1, 256), device=self._device), self._stage_index
        if self._attention is not None:
            self.all_reduce(x)
        if self._across is not None:
            self.reduce_scatter(self.gather(x))
        if stage > 0:
            self.receive(*x.shape)
        if stage < self._topology.stages - 1 or self._back is not None:
            self.pass_on(x)
        if stage == 0 and self._back is not None:
            self.receive(*x.shape)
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
