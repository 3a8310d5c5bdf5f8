"""Wires a rank's copier to the other side of a prefill/decode pair."""

import asyncio
import secrets
import time
from collections.abc import Callable

from ledgerserve.config.settings import Config
from ledgerserve.config.topology import Layout, Place
from ledgerserve.kv_transfer.disaggregation.bootstrap import Rank, listen, register
from ledgerserve.kv_transfer.disaggregation.link import Carrier, TcpCarrier
from ledgerserve.kv_transfer.disaggregation.nixl_backend import NixlCarrier
from ledgerserve.kv_transfer.disaggregation.receiver import Receiver, Team
from ledgerserve.kv_transfer.disaggregation.sender import Sender
from ledgerserve.kv_transfer.records import KV_DTYPE, Identity, Share
from ledgerserve.model_executor.copies.copier import PoolCopier
from ledgerserve.runtime.waiting_room import WaitingRoom
from ledgerserve.scheduler.loop import Mailbox


class PrefillSide:
    """The rank with the scheduler takes no ask until it has its waiting room."""

    def __init__(self, config: Config, copier: PoolCopier, place: Place, host: str, share: Share) -> None:
        self._config, self._copier, self._place, self._share = config, copier, place, share
        self._carrier = _open_carrier(config)
        self._host = host if config.node_rank else ""
        self._listener = listen(self._host or config.host, 0)
        self._port = self._listener.getsockname()[1]
        self._sender = Sender(copier.pages, copier.states, self._carrier, config.disaggregation_timeout)
        copier.handlers["send"] = self._sender.send
        if not place.leads:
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
        layout, place = Layout.of(self._config), self._place
        self._sender.generation = secrets.randbits(63)
        rank = Rank(
            system_dp_size=layout.dp_ranks,
            system_dp_rank=place.dp_rank,
            pp_size=layout.stages,
            pp_rank=place.stage,
            attn_tp_size=layout.attention_tp_size,
            attn_tp_rank=place.attention_rank,
            rank_ip=self._host,
            rank_port=self._port,
            page_size=self._config.page_size,
            kv_cache_dtype=identity[KV_DTYPE],
            model=identity,
            generation=self._sender.generation,
            share=self._share,
            card=self._carrier.card,
        )
        self._copier.run(register(self._config, rank))


class DecodeSide:
    def __init__(self, config: Config, copier: PoolCopier, team: Team, on_other_bits: Callable[[], None]) -> None:
        self._receiver = Receiver(config, copier.pages, copier.states, _open_carrier(config), team, on_other_bits)
        copier.handlers["receive"] = self._receiver.receive

    def set_numerics(self, numerics: str) -> None:
        self._receiver.numerics = numerics

    def announce(self, identity: Identity) -> None:
        self._receiver.identity = identity


def _open_carrier(config: Config) -> Carrier:
    return NixlCarrier() if config.disaggregation_transfer_backend == "nixl" else TcpCarrier()
