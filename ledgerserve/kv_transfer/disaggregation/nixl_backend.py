"""Moves a KV transfer's bytes with NIXL, which takes RDMA where there is any.

Decode reads from prefill, between slots of host memory that are registered once. Nobody ever writes to another process.
"""

import asyncio
import time
import uuid
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from ledgerserve.config.settings import Config
from ledgerserve.kv_transfer.disaggregation.link import Got, Link, Offer, TcpBackend, TransferBackend, Want
from ledgerserve.kv_transfer.records import CopyError, Records, slices
from ledgerserve.protocol.errors import ConfigError

SLOTS, SLOT_BYTES = 16, 4 << 20
MAX_PEERS = 256
POLL_S = 0.0005
READ_TIMEOUT_S = 30.0


class NixlBackend:
    def __init__(self) -> None:
        try:
            import nixl
        except ImportError as error:
            raise ConfigError(
                f"--disaggregation-transfer-backend nixl cannot work: {error}. "
                "Run `pip install '.[pd]'` in a clone, or use tcp."
            ) from error
        self._errors = (RuntimeError, *(kind for name, kind in vars(nixl).items() if name.endswith("Error")))
        self._memory = np.zeros((SLOTS, SLOT_BYTES), np.uint8)
        try:
            self._agent = nixl.nixl_agent(uuid.uuid4().hex, nixl.nixl_agent_config(backends=["UCX"]))
            self._agent.register_memory([(self._memory.ctypes.data, self._memory.size, 0, "")], "DRAM")
            self.card: bytes = self._agent.get_agent_metadata()
        except self._errors as error:
            raise ConfigError(f"NIXL cannot start: {error}. Check UCX_TLS and UCX_NET_DEVICES, or use tcp.") from error
        self._free: asyncio.Queue[Records] = asyncio.Queue()
        for slot in self._memory:
            self._free.put_nowait(slot)
        self._peers: OrderedDict[bytes, str] = OrderedDict()  # By card, the latest last.
        self._reads: set[asyncio.Task[None]] = set()

    async def send(self, link: Link, data: Records) -> None:
        """A slot that is reused under a read spoils it. Then the link is closed too, so the KV transfer fails."""
        for part in slices(data.size, SLOT_BYTES):
            await link.hear(Want)  # Slots that waited for busy receivers could wait for each other.
            slot = await self._free.get()
            try:
                slot[: part.stop - part.start] = data.reshape(-1)[part]
                await link.say(Offer(slot.ctypes.data))
                await link.hear(Got)
            finally:
                self._free.put_nowait(slot)

    async def receive(self, link: Link, card: bytes, into: Records) -> None:
        for part in slices(into.size, SLOT_BYTES):
            await link.say(Want())
            offer = await link.hear(Offer)
            read = asyncio.create_task(self._read(card, offer.address, into.reshape(-1)[part]))
            self._reads.add(read)
            read.add_done_callback(self._reads.discard)
            await asyncio.shield(read)  # A cancelled copy must not free a slot that is being written.
            await link.say(Got())

    async def _read(self, card: bytes, address: int, into: Records) -> None:
        agent, slot, give_up_s = self._agent, await self._free.get(), time.monotonic() + READ_TIMEOUT_S
        try:
            with self._failing_as_a_copy(card):
                ends = (agent.get_xfer_descs([(at, into.size, 0)], "DRAM") for at in (slot.ctypes.data, address))
                handle = agent.initialize_xfer("READ", *ends, self._peer(card))
                try:
                    state = agent.transfer(handle)
                    while state == "PROC" and time.monotonic() < give_up_s:
                        await asyncio.sleep(POLL_S)
                        state = agent.check_xfer_state(handle)
                finally:
                    handle.release()
                if state != "DONE":
                    raise RuntimeError("a read failed" if state == "ERR" else f"a read took {READ_TIMEOUT_S:g} s")
            into[:] = slot[: into.size]
        finally:
            self._free.put_nowait(slot)

    def _peer(self, card: bytes) -> Any:
        if card not in self._peers:
            if len(self._peers) == MAX_PEERS:
                self._forget(next(iter(self._peers)))
            self._peers[card] = self._agent.add_remote_agent(card)
        self._peers.move_to_end(card)
        return self._peers[card]

    def _forget(self, card: bytes) -> None:
        if (name := self._peers.pop(card, None)) is not None:
            with suppress(*self._errors):  # NIXL forgets a peer by itself when it has gone.
                self._agent.remove_remote_agent(name)

    @contextmanager
    def _failing_as_a_copy(self, card: bytes) -> Iterator[None]:
        try:
            yield
        except self._errors as error:
            self._forget(card)  # This disconnects, which also ends a read that is still under way.
            raise CopyError(f"NIXL could not read from the prefill server: {error}. Send the request again.") from error


def open_backend(config: Config) -> TransferBackend:
    return NixlBackend() if config.disaggregation_transfer_backend == "nixl" else TcpBackend()
