"""All the ranks of one server, as node 0 sees them."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal, Self

from msgspec.structs import replace

from ledgerserve.config.settings import Config
from ledgerserve.config.topology import LOOPBACK
from ledgerserve.controller.client import OnLoss
from ledgerserve.protocol.errors import ConfigError, LedgerserveError, UnavailableError
from ledgerserve.protocol.messages import Command, Loading, Ready, Refused, Report
from ledgerserve.runtime.launch import Launch
from ledgerserve.runtime.nodes.agreement import facts
from ledgerserve.runtime.nodes.meeting import await_nodes
from ledgerserve.runtime.rank_process import start_ranks
from ledgerserve.transport.channel import Downward, Failed, Gathered, Kill, Offer, Ping, Upward, messages_of
from ledgerserve.transport.node_link import Bye, Down, NodeLink, Up, Welcome

MIN_LOAD_TIMEOUT_S = 300.0
MIN_BUILD_TIMEOUT_S = 1800.0  # A first start on a GPU builds kernels, and says nothing meanwhile.
_SETTLED_BY_NODE_0 = "disaggregation_bootstrap_port", "enable_lora", "max_lora_rank", "lora_target_modules"
GPU_DRIVERS = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # The second is WSL's.


@dataclass(eq=False)
class _Replica:
    """Ranks that step together, and so fail together."""

    ranks: range
    state: Literal["loading", "serving", "dead"] = "loading"
    epoch: int = 0  # It ends when their processes are killed, and what those have yet to say is then dropped.
    pinged: set[int] = field(default_factory=set)  # And yet to answer.


class RankSupervisor:
    """Make it on a thread that lives as long as it should: Linux ties a child to the thread that started it."""

    def __init__(self, config: Config) -> None:
        self._config, self._topology = config, config.topology
        self._leaders = [rank_info.rank for rank_info in self._topology.rank_infos if rank_info.leads]
        ranks, size = range(self._topology.ranks), self._topology.replica_size
        self._replicas = [_Replica(ranks[first:][:size]) for first in ranks[::size]]
        self._hosts = [LOOPBACK] * self._topology.nodes
        self._links: list[NodeLink] = []
        self._starting: asyncio.Queue[tuple[int, Upward]] = asyncio.Queue()
        self._failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        with ExitStack() as stack:
            self._processes = start_ranks(self._topology, 0, stack)
            self._stack = stack.pop_all()
        self._senders: dict[int, Callable[[Downward], bool]] = {}
        for rank, process in self._processes.items():
            process.listen(partial(self._hear, self._replica_of(rank).epoch))
            self._senders[rank] = process.send

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        failure = self._failure.result() if self._failure.done() else None
        if isinstance(error, Exception):
            failure = str(error) if isinstance(error, LedgerserveError) else "Node 0 has failed. Its log has the cause."
        for link in self._links:
            link.send(Bye(failure, isinstance(error, ConfigError)))
            link.close()
        self._stack.close()

    @property
    def hosts(self) -> list[str]:
        """Where each DP rank's scheduler is."""
        return [self._hosts[self._topology.rank_info(rank).node] for rank in self._leaders]

    async def load(self, launch: Launch, progress: Callable[[Loading], None]) -> list[Ready]:
        """Gives what each DP rank is ready with."""
        if self._topology.nodes > 1:
            await self._meet(launch)
        for process in self._processes.values():
            process.launch(replace(launch, host=self._hosts[0]))
        loading: dict[int, Loading] = {}
        offers: dict[int, bytes] = {}
        ready: dict[int, Ready] = {}
        while len(ready) < len(self._leaders):
            rank, notice = await self._next_notice()
            match notice:
                case Loading():
                    loading[rank] = notice
                    parts = loading.values()
                    progress(Loading(sum(part.done_bytes for part in parts), sum(part.total_bytes for part in parts)))
                case Offer():
                    offers[rank] = notice.value
                    if len(offers) == self._topology.ranks:
                        gathered = Gathered([offers.pop(rank) for rank in range(self._topology.ranks)])
                        for send in self._senders.values():
                            send(gathered)
                case Ready():
                    ready[rank] = notice
                case Refused():
                    where = f"{self._topology.describe(rank)} cannot start. " * (self._topology.ranks > 1)
                    raise ConfigError(where + notice.message)
                case Failed():
                    raise UnavailableError(notice.message)
        return [ready[rank] for rank in self._leaders]

    def send(self, dp_rank: int, commands: list[Command]) -> bool:
        return all(map(self._senders[self._leaders[dp_rank]], messages_of(commands)))

    def ping(self) -> None:
        for replica in self._replicas:
            if replica.state == "serving" and not replica.pinged:
                replica.pinged.update(replica.ranks)
                for rank in replica.ranks:
                    self._senders[rank](Ping())

    def unanswered(self, dp_rank: int) -> str | None:
        """Attention groups step together, so each needs all the ranks of its replica."""
        pinged = self._replica_of(self._leaders[dp_rank]).pinged
        return self._topology.describe(min(pinged)) if pinged else None

    def listen(self, receive: Callable[[Report], None], on_loss: OnLoss, on_failure: Callable[[str], None]) -> None:
        self._receive, self._on_loss = receive, on_loss
        self._failure.add_done_callback(lambda failure: on_failure(failure.result()))
        for replica in self._replicas:
            replica.state = "serving"

    def drop(self, dp_rank: int, reason: str, killed: bool = False) -> None:
        replica = self._replica_of(self._leaders[dp_rank])
        if self._failure.done() or not any(one.state == "serving" for one in self._replicas if one is not replica):
            self.fail(reason)
            return
        replica.state, replica.epoch = "dead", replica.epoch + 1
        for rank in replica.ranks:
            self._senders[rank](Kill())
        self._on_loss(dp_rank, reason, killed)  # Where there are several replicas, each is one DP rank.

    def fail(self, reason: str) -> None:
        if not self._failure.done():
            self._failure.set_result(reason)
            self._starting.put_nowait((0, Failed(reason)))

    async def _next_notice(self) -> tuple[int, Upward]:
        timeout_s, cause = start_patience(self._config)
        try:
            return await asyncio.wait_for(self._starting.get(), timeout_s)
        except TimeoutError:
            stalled = f"Loading made no progress for {timeout_s:g} s. If {cause} is slow, raise --watchdog-timeout."
            raise UnavailableError(stalled) from None

    def _replica_of(self, rank: int) -> _Replica:
        return self._replicas[rank // self._topology.replica_size]

    def _hear(self, epoch: int, rank: int, notice: Upward) -> None:
        if (replica := self._replica_of(rank)).epoch != epoch:
            return
        if isinstance(notice, Report):
            if replica.state == "serving":  # Before that, a scheduler that was woken has nothing to tell.
                self._receive(notice)
        elif isinstance(notice, Ping):
            replica.pinged.discard(rank)
        elif isinstance(notice, Failed):
            self.drop(self._topology.rank_info(rank).dp_rank, notice.message, notice.killed)
        else:
            self._starting.put_nowait((rank, notice))

    async def _meet(self, launch: Launch) -> None:
        own_facts = await asyncio.to_thread(facts, replace(launch, config=self._config))
        nodes = await await_nodes(self._config, own_facts, self._links)
        self._hosts = [nodes[1].own_host, *(nodes[node].peer_host for node in sorted(nodes))]
        for rank_info in self._topology.rank_infos:
            if rank_info.node:
                self._senders[rank_info.rank] = partial(_send_down, nodes[rank_info.node], rank_info.rank)
        for link in nodes.values():
            link.send(Welcome({name: getattr(launch.config, name) for name in _SETTLED_BY_NODE_0}))
            self._stack.callback(asyncio.create_task(self._hear_node(link)).cancel)

    async def _hear_node(self, link: NodeLink) -> None:
        try:
            while isinstance(message := await link.receive(), Up):
                self._hear(0, message.rank, message.notice)  # A node starts its ranks once.
            self.fail(f"{link.peer} sent a {type(message).__name__} out of turn.")
        except UnavailableError as error:
            self.fail(str(error))


def start_patience(config: Config) -> tuple[float, str]:
    """How long a start may be silent, and what may be slow."""
    if config.device != "cpu" and config.kernel_backend in ("auto", "cuda") and any(map(Path.exists, GPU_DRIVERS)):
        return max(config.watchdog_timeout, MIN_BUILD_TIMEOUT_S), "the disk or the first build of the GPU's kernels"
    return max(config.watchdog_timeout, MIN_LOAD_TIMEOUT_S), "the disk"


def _send_down(link: NodeLink, rank: int, message: Downward) -> bool:
    return link.send(Down(rank, message))
