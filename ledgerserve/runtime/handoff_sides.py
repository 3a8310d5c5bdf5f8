"""Wires a rank's copier to the other side of a prefill/decode pair."""

import asyncio
import secrets
import time
from collections.abc import Callable

from ledgerserve.config.settings import Config
from ledgerserve.config.topology import RankInfo, Topology
from ledgerserve.kv_transfer.disaggregation.bootstrap import PrefillRank, listen, register
from ledgerserve.kv_transfer.disaggregation.link import TcpBackend, TransferBackend
from ledgerserve.kv_transfer.disaggregation.nixl_backend import NixlBackend
from ledgerserve.kv_transfer.disaggregation.receiver import Receiver, Team
from ledgerserve.kv_transfer.disaggregation.sender import Sender
from ledgerserve.kv_transfer.records import KV_DTYPE, Identity, KvLayout
from ledgerserve.model_executor.copies.copier import PoolCopier
from ledgerserve.runtime.waiting_room import WaitingRoom
from ledgerserve.scheduler.loop import Mailbox


class PrefillSide:
    """The rank with the scheduler takes no ask until it has its waiting room."""

    def __init__(self, config: Config, copier: PoolCopier, rank_info: RankInfo, host: str, layout: KvLayout) -> None:
        self._config, self._copier, self._rank_info, self._layout = config, copier, rank_info, layout
        self._backend = _open_backend(config)
        self._host = host if config.node_rank else ""
        self._listener = listen(self._host or config.host, 0)
        self._port = self._listener.getsockname()[1]
        self._sender = Sender(copier.pages, copier.states, self._backend, config.disaggregation_timeout)
        copier.handlers["send"] = self._sender.send
        if not rank_info.leads:
            self._serving = asyncio.run_coroutine_threadsafe(self._sender.serve(self._listener), copier.loop)

    def waiting_room(self, inner: Mailbox, wake: Callable[[], None]) -> WaitingRoom:
        loop = self._copier.loop

        def hang_up(ticket: int, message: str) -> None:
            loop.call_soon_threadsafe(self._sender.fail, ticket, message)

        def wake_in(seconds: float) -> None:
            loop.call_soon_threadsafe(loop.call_later, seconds, wake)

        room = WaitingRoom(self._config, inner, time.monotonic, hang_up, wake_in)
        self._sender.tell = room.tell
        self._serving = asyncio.run_coroutine_threadsafe(self._sender.serve(self._listener), loop)
        return room

    def set_numerics(self, numerics: str) -> None:
        self._sender.numerics = numerics

    def announce(self, identity: Identity) -> None:
        topology, rank_info = Topology.of(self._config), self._rank_info
        self._sender.generation = secrets.randbits(63)
        rank = PrefillRank(
            system_dp_size=topology.dp_ranks,
            system_dp_rank=rank_info.dp_rank,
            pp_size=topology.stages,
            pp_rank=rank_info.stage,
            attn_tp_size=topology.attention_tp_size,
            attn_tp_rank=rank_info.attention_rank,
            rank_ip=self._host,
            rank_port=self._port,
            page_size=self._config.page_size,
            kv_cache_dtype=identity[KV_DTYPE],
            model=identity,
            generation=self._sender.generation,
            layout=self._layout,
            card=self._backend.card,
        )
        self._copier.run(register(self._config, rank))


class DecodeSide:
    def __init__(self, config: Config, copier: PoolCopier, team: Team, on_other_bits: Callable[[], None]) -> None:
        self._receiver = Receiver(config, copier.pages, copier.states, _open_backend(config), team, on_other_bits)
        copier.handlers["receive"] = self._receiver.receive

    def set_numerics(self, numerics: str) -> None:
        self._receiver.numerics = numerics

    def announce(self, identity: Identity) -> None:
        self._receiver.identity = identity


def _open_backend(config: Config) -> TransferBackend:
    return NixlBackend() if config.disaggregation_transfer_backend == "nixl" else TcpBackend()
