"""The tensors that the ranks of one replica exchange, on torch.distributed: NCCL on GPUs, and gloo on CPUs."""

import os
import socket
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import count, starmap
from typing import Any, TypeVar

import msgspec
import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from ledgerserve.architectures.parts import Split
from ledgerserve.config.settings import Config
from ledgerserve.config.topology import LOOPBACK, Gather, RankInfo, Topology
from ledgerserve.model_executor.backends.ops import Extent
from ledgerserve.model_executor.layers.collectives import sum_in_order
from ledgerserve.protocol.errors import ConfigError, UnavailableError

T = TypeVar("T")
Group = Any  # A `ProcessGroupGloo` or `ProcessGroupNCCL`. Torch's stubs lack their collectives.

_TAG = 0
_WARM_UP_FLOATS = 2**22  # NCCL connects the paths for large messages only when it first needs them.
# As in SGLang. Each takes memory that no plan counts, and some drivers and containers cannot start with it.
_NCCL_DEFAULTS = {"NCCL_NVLS_ENABLE": "0", "NCCL_CUMEM_ENABLE": "0"}


class Network:
    """`layers.collectives.Collectives`, and the hand-over between stages. Every wait ends at --dist-timeout.

    It owns its process groups, and torch's default one is never made, so a process can have several topologies.
    """

    def __init__(
        self,
        config: Config,
        topology: Topology,
        rank_info: RankInfo,
        host: str,
        device: torch.device,
        gather: Gather,
        *,
        shares: tuple[int, ...],
        ordered: bool,
    ) -> None:
        """`shares` are the TP ranks' shards. With `ordered`, sums are in float32 and in the order of the shards."""
        self._topology, self._device, self._timeout = topology, device, timedelta(seconds=config.dist_timeout)
        tp, size, on_gpu = topology.tp_size, topology.attention_tp_size, device.type == "cuda"
        self._rank, self._attention_group = rank_info.stage * tp + rank_info.tp_rank, rank_info.tp_rank // size
        self._stage_index = rank_info.tp_rank if topology.flips else rank_info.stage
        self._stages, self._shares, self._ordered = topology.pipeline_length, shares, ordered
        self.place = Split(rank_info.attention_rank, size)
        self.first_row = 0
        self._rows: list[int] | None = None
        self._rounds = count()
        self._sending: deque[list[tuple[dist.Work, Tensor]]] = deque()
        self._groups: dict[str, Group] = {}
        replica = range(topology.replica_size)
        stage = replica[rank_info.stage * tp :][:tp]
        across, pipeline = (
            stage[rank_info.attention_rank :: size],
            stage if topology.flips else replica[rank_info.tp_rank :: tp],
        )
        with self._losing_touch():
            self._connect(rank_info, host, gather)
            self._pipeline = self._group(pipeline, on_gpu=on_gpu, use="on")
            # In one group, NCCL would queue what comes back to the first stage behind what that has sent since.
            self._back = self._group(pipeline, on_gpu=on_gpu, use="back") if config.drafts_with_head else None
            self._stage = self._group(stage, on_gpu=on_gpu)
            self._attention = self._group(stage[self._attention_group * size :][:size], on_gpu=on_gpu)
            self._across = self._group(across, on_gpu=on_gpu)
            # Sizes go through the host, where reading them does not wait for the device.
            self._counting = self._group(across, on_gpu=False)
        if on_gpu:
            self._warm_up()

    def all_reduce(self, *parts: Tensor) -> Tensor:
        if len(parts[0]) == 0:  # All of an attention group have the same rows.
            return parts[0]
        if self._ordered:
            return self._sum_by_shard(parts)
        x = sum_in_order(parts).contiguous() if parts[1:] else parts[0].contiguous()
        with self._losing_touch():
            self._attention.allreduce([x]).wait()
        return x

    def _sum_by_shard(self, parts: tuple[Tensor, ...]) -> Tensor:
        """A rank sends a part for each shard. Only the first can add its own up beforehand and keep the order."""
        counts = list(self._shares[: self.place.size])
        if parts[0].dtype == torch.float32:
            parts, counts[0] = (sum_in_order(parts),) if self.place.rank == 0 else parts, 1
        own = torch.stack([*parts, *parts[:1] * (max(counts) - len(parts))]) if max(counts) > 1 else parts[0][None]
        gathered = self._all_gather(self._attention, own)
        return sum_in_order([part for sent, count in zip(gathered, counts, strict=True) for part in sent[:count]])

    def all_to_all(self, incoming: Tensor, outgoing: Tensor, received: list[int], sent: list[int]) -> None:
        """So many elements from and to each rank of the stage, at the start of these buffers."""
        with self._losing_touch():
            self._stage.alltoall_base(incoming[: sum(received)], outgoing[: sum(sent)], received, sent).wait()

    def gather(self, x: Tensor) -> Tensor:
        if self._rows is None or len(set(self._rows)) == 1:
            return self._all_gather(self._across, x).flatten(0, 1)
        parts = self._all_gather(self._across, torch.nn.functional.pad(x, (0, 0, 0, max(self._rows) - len(x))))
        return torch.cat([part[:rows] for part, rows in zip(parts, self._rows, strict=True)])

    def reduce_scatter(self, x: Tensor) -> Tensor:
        tp, groups = self._topology.tp_size, self._topology.attention_groups
        rows = self._rows or [len(x) // groups] * groups
        if not self._ordered and len(set(rows)) == 1:
            own = x.new_empty((rows[0], x.shape[1]))
            with self._losing_touch():
                self._across._reduce_scatter_base(own, x.contiguous()).wait()
            return own if tp == groups else self.all_reduce(own)
        wanted = [part for part in torch.split(x, rows) for _ in range(tp // groups)]  # By each rank.
        parts = x.new_empty((tp, rows[self._attention_group], x.shape[1]))
        with self._losing_touch():
            sizes = [parts.shape[1]] * tp, [len(part) for part in wanted]
            self._stage.alltoall_base(parts.flatten(0, 1), torch.cat(wanted), *sizes).wait()
        return sum_in_order(list(parts))

    def gather_columns(self, x: Tensor) -> Tensor:
        return self._all_gather(self._attention, x).transpose(0, 1).flatten(1)

    def all_agree(self, verdict: bool) -> bool:
        return bool(self._all_gather(self._stage, torch.tensor([int(verdict)], device=self._device)).all())

    def tell(self, extent: Extent) -> list[Extent]:
        """Gives what each attention group has told, before a pass that they make together."""
        if self._counting is None:
            return [extent]
        return list(starmap(Extent, self._all_gather(self._counting, torch.tensor(extent)).tolist()))

    @contextmanager
    def pass_of(self, rows: list[int]) -> Iterator[None]:
        """By attention group. In the passes that are made at start, all have the same."""
        self._rows, self.first_row = rows, sum(rows[: self._attention_group])
        yield
        self._rows = None

    def receive(self, rows: int, width: int, dtype: torch.dtype = torch.float32, *, back: bool = False) -> Tensor:
        """From the stage before, or `back` from the last."""
        x = torch.empty((rows, width), dtype=dtype, device=self._device)
        group: Group
        group, stage = (self._back, self._stages - 1) if back else (self._pipeline, self._stage_index - 1)
        if x.numel():
            with self._losing_touch():
                group.recv([x], stage, _TAG).wait()
        return x

    def pass_on(self, *tensors: Tensor) -> None:
        """All of one step's, without waiting, so they may be overwritten at once.

        They go to the next stage, or from the last back to those that have the drafter.
        """
        group, stages = self._pipeline, [self._stage_index + 1]
        if stages[0] == self._stages:
            group, stages = self._back, list(range(self._stages - 1 if self._topology.flips else 1))
        copies = [x.to(self._device, copy=True, memory_format=torch.contiguous_format) for x in tensors if x.numel()]
        with self._losing_touch():
            self._sending.append([(group.send([x], stage, _TAG), x) for x in copies for stage in stages])
            self._end_sends(keep=self._stages)  # No more steps are in flight, so older ones have arrived.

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
        prepare_libraries(host)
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
            # At its own limit, torch aborts a process that uses NCCL. A step's wait ends first, and says why.
            self._groups[name] = make(store, ranks.index(self._rank), len(ranks), self._timeout * (1 + on_gpu))
        return self._groups.get(name)

    def _all_gather(self, group: Group, x: Tensor) -> Tensor:
        """[ranks, *x.shape]"""
        parts = x.new_empty((group.size(), *x.shape))
        with self._losing_touch():
            group._allgather_base(parts.flatten(0, 1), x.contiguous()).wait()
        return parts

    def _end_sends(self, *, keep: int) -> None:
        while len(self._sending) > keep:
            for work, _ in self._sending.popleft():
                work.wait()

    def _warm_up(self) -> None:
        """NCCL takes its buffers at first use, which must come before memory is measured or a graph is captured."""
        x, stage, last = torch.zeros((1, _WARM_UP_FLOATS), device=self._device), self._stage_index, self._stages - 1
        if self._attention is not None:
            self.all_reduce(*(x.clone() for _ in range(self._shares[self.place.rank])))
        if self._across is not None:
            self.reduce_scatter(self.gather(x))
        if self._topology.flips:
            sizes = [_WARM_UP_FLOATS // self._stages] * self._stages
            self.all_to_all(torch.empty_like(x[0]), x[0], sizes, sizes)
        if stage > 0:
            self.receive(*x.shape)
        if stage < last or self._back is not None:
            self.pass_on(x)
        if self._back is not None and stage < (last if self._topology.flips else 1):
            self.receive(*x.shape, back=True)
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


def prepare_libraries(host: str) -> None:
    """Both libraries listen on the interface that the environment names. Between nodes, the operator's choice holds."""
    for variable, value in _NCCL_DEFAULTS.items():
        os.environ.setdefault(variable, value)
    interfaces = psutil.net_if_addrs().items()
    name = next((name for name, found in interfaces if any(one.address == host for one in found)), None)
    for variable, exactly in ("GLOO_SOCKET_IFNAME", ""), ("NCCL_SOCKET_IFNAME", "="):
        if host == LOOPBACK or variable not in os.environ:
            if name is None:
                raise ConfigError(f"No network interface here has the address {host}. Give another --dist-init-addr.")
            os.environ[variable] = exactly + name
