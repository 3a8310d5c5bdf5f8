"""Moves a KV transfer's bytes with NIXL, which takes RDMA where there is any.

Each side has slots that are registered once, in device memory if it can. Prefill gathers whole records into one, and
decode reads its parts of them into one of its own. Nobody ever writes to another process.

Decode takes a slot only when all prefill ranks are ready, and they take theirs only when it has one. So no slot is
held while it waits for another.
"""

import asyncio
import time
import uuid
from collections import OrderedDict
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ledgerserve.config.fast_paths import FastPath
from ledgerserve.config.settings import Config
from ledgerserve.kv_transfer.disaggregation.backend import Source, TransferBackend, is_whole
from ledgerserve.kv_transfer.disaggregation.link import Got, Link, Offer, Pages, Want
from ledgerserve.kv_transfer.records import CopyError, Pool, Records, Span, Staging
from ledgerserve.protocol.errors import ConfigError

STAGING_BYTES, SLOT_BYTES = 128 << 20, 32 << 20  # There are two slots at least, and each holds any one record.
MAX_PEERS = 256
POLL_S = 0.0002
READ_TIMEOUT_S = 30.0


class NixlBackend(TransferBackend):
    def __init__(self, pools: Sequence[Pool], *, on_device: bool) -> None:
        try:
            import nixl
        except ImportError as error:
            raise ConfigError(
                f"--disaggregation-transfer-backend nixl cannot work: {error}. "
                "Run `pip install '.[pd]'` in a clone, or use tcp."
            ) from error
        self._errors = (RuntimeError, *(kind for name, kind in vars(nixl).items() if name.endswith("Error")))
        self._slot_bytes, self._failure = max(SLOT_BYTES, *(pool.width for pool in pools)), ""
        slots = range(0, max(STAGING_BYTES - self._slot_bytes, self._slot_bytes) + 1, self._slot_bytes)
        size = len(slots) * self._slot_bytes
        try:
            self._agent = nixl.nixl_agent(uuid.uuid4().hex, nixl.nixl_agent_config(backends=["UCX"]))
            proved = self._device_staging(pools[0], size) if on_device else None
            self._on_device, staging = proved is not None, proved or pools[0].staging(size, on_device=False)
            assert staging is not None
            if not self._on_device:
                self._register(staging)
            self._staging, self.card = staging, self._agent.get_agent_metadata()
        except (*self._errors, MemoryError) as error:
            raise ConfigError(f"NIXL cannot start: {error}. Check UCX_TLS and UCX_NET_DEVICES, or use tcp.") from error
        self._free: asyncio.Queue[int] = asyncio.Queue()  # The slots' offsets.
        for slot in slots:
            self._free.put_nowait(slot)
        self._peers: OrderedDict[bytes, str] = OrderedDict()  # By card, the latest last.

    def fast_paths(self) -> tuple[set[FastPath], dict[FastPath, str]]:
        failed: dict[FastPath, str] = {"device_transfer": self._failure} if self._failure else {}
        return {"device_transfer"} if self._on_device else set(), failed

    def at_once(self, pool: Pool, widths: Sequence[int]) -> int:
        return max(SLOT_BYTES // max(pool.width, *widths, 1), 1)

    async def send(self, pool: Pool, ids: Sequence[int], receivers: Sequence[tuple[Link, list[Span]]]) -> None:
        """A slot that is reused under a read spoils it. Then the link is closed too, so the KV transfer fails."""
        for link, spans in receivers:
            await link.say(Pages(len(ids)))
            if not spans:
                continue
            await link.hear(Want)
            slot = await self._free.get()
            try:
                await pool.gather(ids, self._records(slot, ids, pool, link), range(len(ids)))
                await link.say(Offer(self._staging.kind, self._staging.device, self._staging.address + slot))
                await link.hear(Got)
            finally:
                self._free.put_nowait(slot)

    async def receive(self, pool: Pool, ids: Sequence[int], sources: Sequence[Source]) -> None:
        slot, reads = await self._free.get(), list[asyncio.Task[None]]()

        async def take(source: Source) -> None:
            await source.link.say(Want())
            offer = await source.link.hear(Offer)
            reads.append(read := asyncio.create_task(self._read(source, offer, slot, len(ids), pool.width)))
            await asyncio.shield(read)
            await source.link.say(Got())

        takes = list[asyncio.Task[None]]()
        try:
            records = self._records(slot, ids, pool, sources[0].link)
            takes += [asyncio.create_task(take(source)) for source in sources if source.spans]
            await asyncio.gather(*takes)
            await pool.write(ids, records)
        finally:
            for task in takes:
                task.cancel()
            # A copy that is cancelled or fails must not free a slot that is being written.
            ended = asyncio.gather(*takes, *reads, return_exceptions=True)
            ended.add_done_callback(lambda _: self._free.put_nowait(slot))

    def _records(self, slot: int, ids: Sequence[int], pool: Pool, link: Link) -> Records:
        if (size := len(ids) * pool.width) > self._slot_bytes:  # The peer chose how many.
            raise link.broken()
        return cast(Records, self._staging.bytes[slot : slot + size].reshape(len(ids), pool.width))

    async def _read(self, source: Source, offer: Offer, slot: int, count: int, width: int) -> None:
        spans, records = source.spans, np.arange(count, dtype=np.uint64)[:, None]
        if is_whole(spans, width) and source.width == width:
            spans, records = [Span(0, 0, count * width)], records[:1]
        theirs, ours, sizes = np.array(spans, np.uint64).T
        local = _pieces(self._staging.address + slot + records * width + ours, sizes, self._staging.device)
        remote = _pieces(offer.address + records * source.width + theirs, sizes, offer.device)
        with self._failing_as_a_copy(source.card):
            ends = self._agent.get_xfer_descs(local, self._staging.kind), self._agent.get_xfer_descs(remote, offer.kind)
            with closing(self._reading(*ends, self._peer(source.card))) as polls:
                for _ in polls:
                    await asyncio.sleep(POLL_S)

    def _reading(self, local: Any, remote: Any, peer: str) -> Generator[None]:
        """Yields for as long as the read is under way."""
        handle, give_up_s = self._agent.initialize_xfer("READ", local, remote, peer), time.monotonic() + READ_TIMEOUT_S
        try:
            state = self._agent.transfer(handle)
            while state == "PROC" and time.monotonic() < give_up_s:
                yield
                state = self._agent.check_xfer_state(handle)
        finally:
            handle.release()
        if state != "DONE":
            raise RuntimeError("a read failed" if state == "ERR" else f"a read took {READ_TIMEOUT_S:g} s")

    def _register(self, staging: Staging) -> Any:
        return self._agent.register_memory([(staging.address, len(staging.bytes), staging.device, "")], staging.kind)

    def _device_staging(self, pool: Pool, size: int) -> Staging | None:
        """Registered, and only if a read from one of its halves to the other gives the right bytes."""
        half = size // 2
        try:
            if (staging := pool.staging(size, on_device=True)) is None:
                return None
            staging.bytes[:half], staging.bytes[half:] = 0, 0x5A
            with ExitStack() as unless_proved:
                unless_proved.callback(self._agent.deregister_memory, self._register(staging))
                ends = ([(staging.address + at, half, staging.device)] for at in (0, half))
                bool(staging.bytes[-1])  # Waits for the device.
                local, remote = (self._agent.get_xfer_descs(end, staging.kind) for end in ends)
                for _ in self._reading(local, remote, self._agent.name):
                    time.sleep(POLL_S)
                if not (staging.bytes == 0x5A).all():
                    raise RuntimeError("a read gave other bytes")
                unless_proved.pop_all()
        except (*self._errors, MemoryError) as error:
            self._failure = f"NIXL cannot use device memory ({error})"
            return None
        return staging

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


def _pieces(addresses: NDArray[np.uint64], sizes: NDArray[np.uint64], device: int) -> NDArray[np.uint64]:
    """As NIXL lists them."""
    return np.stack(np.broadcast_arrays(addresses, sizes, np.uint64(device)), axis=2).reshape(-1, 3)


def open_backend(config: Config, pools: Sequence[Pool]) -> TransferBackend:
    if config.disaggregation_transfer_backend != "nixl":
        return TransferBackend()
    return NixlBackend(pools, on_device="device_transfer" not in (config.disable_fast_paths or ()))
