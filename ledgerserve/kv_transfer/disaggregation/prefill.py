"""Sets up a prefill rank: its port, its sender, and its entry at the bootstrap server."""

import asyncio
import secrets
from collections.abc import Callable, Sequence

from ledgerserve.config.settings import Config
from ledgerserve.config.topology import RankInfo
from ledgerserve.kv_transfer.disaggregation.backend import TransferBackend
from ledgerserve.kv_transfer.disaggregation.bootstrap import PrefillRank, listen, register
from ledgerserve.kv_transfer.disaggregation.rooms import Rooms
from ledgerserve.kv_transfer.disaggregation.sender import Sender
from ledgerserve.kv_transfer.records import KV_DTYPE, Identity, KvLayout, Pool
from ledgerserve.protocol.messages import Command


class PrefillSide:
    """`post` reaches the rank's mailbox. Only the rank with the scheduler has `rooms`."""

    def __init__(
        self,
        config: Config,
        pools: Sequence[Pool],
        backend: TransferBackend,
        loop: asyncio.AbstractEventLoop,
        rank_info: RankInfo,
        host: str,
        post: Callable[[Command], None],
    ) -> None:
        self._config, self._loop, self._rank_info, self._backend = config, loop, rank_info, backend
        self._host = host if config.node_rank else ""
        listener = listen(self._host or config.host, 0)
        self._port = listener.getsockname()[1]
        self.sender = Sender(pools, self._backend, config.disaggregation_timeout)
        self.rooms = Rooms(config, loop, post, self.sender.fail) if rank_info.leads else None
        if self.rooms:
            self.sender.tell = self.rooms.hear
        self._serving = asyncio.run_coroutine_threadsafe(self.sender.serve(listener, config.cluster_secret), loop)

    def announce(self, identity: Identity, layout: KvLayout) -> None:
        topology, rank_info = self._config.topology, self._rank_info
        self.sender.generation = secrets.randbits(63)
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
            generation=self.sender.generation,
            layout=layout,
            card=self._backend.card,
        )
        asyncio.run_coroutine_threadsafe(register(self._config, rank), self._loop).result()
