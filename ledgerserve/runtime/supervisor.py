"""All the ranks of one server, as node 0 sees them."""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import ExitStack, closing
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
from ledgerserve.runtime.rank_process import NodeRanks
from ledgerserve.transport.channel import Downward, Failed, Gathered, Kill, Offer, Ping, Restart, Upward, messages_of
from ledgerserve.transport.node_link import Bye, Down, NodeLink, Up, Welcome

MIN_LOAD_TIMEOUT_S = 300.0
MIN_BUILD_TIMEOUT_S = 1800.0  # A first start on a GPU builds kernels, and says nothing meanwhile.
_SETTLED_BY_NODE_0 = "disaggregation_bootstrap_port", "enable_lora", "max_lora_rank", "lora_target_modules"
GPU_DRIVERS = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # The second is WSL's.

_Notices = asyncio.Queue[tuple[int, Upward]]  # Of ranks that are starting.


@dataclass(eq=False)
class _Replica:
    """Ranks that step together, and so fail together."""

    ranks: range
    notices: _Notices
    state: Literal["loading", "serving", "dead", "restarting"] = "loading"
    epoch: int = 0  # It ends when their processes are killed, and what those have yet to say is then dropped.
    pinged: set[int] = field(default_factory=set)  # And yet to answer.


class RankSupervisor:
    """Make it on a thread that lives as long as it should: Linux ties a child to the thread that started it."""

    def __init__(self, config: Config) -> None:
        self._config, self._topology = config, config.topology
        self._leaders = [rank_info.rank for rank_info in self._topology.rank_infos if rank_info.leads]
        ranks, size = range(self._topology.ranks), self._topology.replica_size
        self._starting = _Notices()
        self._replicas = [_Replica(ranks[first:][:size], self._starting) for first in ranks[::size]]
        self._hosts = [LOOPBACK] * self._topology.nodes
        self._links: list[NodeLink] = []
        self._gathered: list[list[bytes]] = []  # The last value of each rank, in each round of a start.
        self._failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.before_restart: Callable[[int], None] = lambda dp_rank: None
        self._stack = ExitStack()
        self._own = self._stack.enter_context(closing(NodeRanks(self._topology, 0)))
        self._own.listen(self._hear)
        self._senders: list[Callable[[Downward], bool]] = [partial(self._own.send, rank) for rank in ranks]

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
        self._own.launch(replace(launch, host=self._hosts[0]))
        return await self._await_ready(range(self._topology.ranks), self._starting, progress)

    async def restart(self, dp_rank: int) -> Ready:
        replica = self._replica_of(self._leaders[dp_rank])
        assert replica.state == "dead"
        replica.state, replica.notices = "restarting", _Notices()
        self.before_restart(dp_rank)
        for rank in replica.ranks:
            self._senders[rank](Restart(replica.epoch))
        try:
            [ready] = await self._await_ready(replica.ranks, replica.notices, lambda loading: None)
        except LedgerserveError:
            self._kill(replica)
            raise
        replica.state = "serving"
        return ready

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
        if self._failure.done() or replica.state == "loading" or len(self._replicas) == 1:
            self.fail(reason)
        elif replica.state == "serving":
            self._kill(replica)
            self._on_loss(dp_rank, reason, killed)  # Where there are several replicas, each is one DP rank.

    def fail(self, reason: str) -> None:
        if not self._failure.done():
            self._failure.set_result(reason)
            self._starting.put_nowait((0, Failed(reason)))

    def _kill(self, replica: _Replica) -> None:
        replica.state, replica.epoch = "dead", replica.epoch + 1
        replica.pinged.clear()
        for rank in replica.ranks:
            self._senders[rank](Kill())

    async def _await_ready(self, ranks: range, notices: _Notices, progress: Callable[[Loading], None]) -> list[Ready]:
        leaders, rounds = [rank for rank in self._leaders if rank in ranks], itertools.count()
        loading: dict[int, Loading] = {}
        offers: dict[int, Offer] = {}
        ready: dict[int, Ready] = {}
        while len(ready) < len(leaders) or not notices.empty():
            rank, notice = await self._next_notice(notices)
            match notice:
                case Loading():
                    loading[rank] = notice
                    parts = loading.values()
                    progress(Loading(sum(part.done_bytes for part in parts), sum(part.total_bytes for part in parts)))
                case Offer():
                    offers[rank] = notice
                    if len(offers) == len(ranks):
                        self._gather(next(rounds), offers)
                        offers.clear()
                case Ready():
                    ready[rank] = notice
                case Refused():
                    where = f"{self._topology.describe(rank)} cannot start. " * (self._topology.ranks > 1)
                    raise ConfigError(where + notice.message)
                case Failed():
                    raise UnavailableError(notice.message)
        return [ready[rank] for rank in leaders]

    def _gather(self, turn: int, offers: dict[int, Offer]) -> None:
        if turn == len(self._gathered):
            self._gathered.append([offers[rank].value for rank in sorted(offers)])
        values = self._gathered[turn]
        for rank, offer in offers.items():
            if not offer.once:
                values[rank] = offer.value
        for rank in offers:
            self._senders[rank](Gathered(values))

    async def _next_notice(self, notices: _Notices) -> tuple[int, Upward]:
        timeout_s, cause = start_patience(self._config)
        try:
            async with asyncio.timeout(timeout_s):
                return await notices.get()
        except TimeoutError:
            stalled = f"Loading made no progress for {timeout_s:g} s. If {cause} is slow, raise --watchdog-timeout."
            raise UnavailableError(stalled) from None

    def _replica_of(self, rank: int) -> _Replica:
        return self._replicas[rank // self._topology.replica_size]

    def _hear(self, rank: int, epoch: int, notice: Upward) -> None:
        if (replica := self._replica_of(rank)).epoch != epoch:
            return
        if isinstance(notice, Report):
            if replica.state == "serving":  # Before that, a scheduler that was woken has nothing to tell.
                self._receive(notice)
        elif isinstance(notice, Ping):
            replica.pinged.discard(rank)
        elif isinstance(notice, Failed) and replica.state != "restarting":
            self.drop(self._topology.rank_info(rank).dp_rank, notice.message, notice.killed)
        else:
            replica.notices.put_nowait((rank, notice))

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
                self._hear(message.rank, message.epoch, message.notice)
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
