"""Publishes one cache's KV events over ZMQ, and replays them to subscribers that have missed some."""

import itertools
import threading
import time
from array import array
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import zmq

from ledgerserve.config.settings import Config, KvEventsConfig
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.kv_events import AllBlocksCleared, BlockRemoved, BlockStored, KvEvent, Medium
from ledgerserve.transport.channel import Bell

_FLAG = "--kv-events-config"
_END_OF_REPLAY = b"", b"\xff" * 8, b""
_BATCH = msgspec.msgpack.Decoder(tuple[float, list[KvEvent], int])


def encode_batch(timestamp: float, events: list[KvEvent], rank: int) -> bytes:
    return msgspec.msgpack.encode((timestamp, events, rank))


def check_endpoints(settings: KvEventsConfig, ranks: int) -> None:
    live = _tcp(_offset(settings.endpoint, ranks - 1))
    replay = _tcp(_offset(settings.replay_endpoint, ranks - 1)) if settings.replay_endpoint else None
    if live and replay and _binds(settings) and abs(live[1] - replay[1]) < ranks:
        raise ConfigError(
            f"In {_FLAG}, `endpoint` and `replay_endpoint` each take a port for every DP rank, and they overlap. "
            f"Put them at least {ranks} apart."
        )


def discovery(config: Config, ranks: int, hosts: list[str]) -> dict[str, Any] | None:
    """`kv_events` in /server_info. `hosts` has each DP rank's node."""
    settings = config.kv_events
    if settings is None or (live := _tcp(settings.endpoint)) is None:
        return None
    found: dict[str, Any] = {
        "publisher": "zmq",
        "endpoint_host": live[0],
        "endpoint_port_base": live[1],
        "topic": settings.topic,
    }
    found |= {"block_size": config.page_size, "dp_size": ranks}
    if config.topology.nodes > 1:
        found["rank_hosts"] = hosts
    replay = _tcp(settings.replay_endpoint or "")
    return found | {"replay_endpoint_port_base": replay[1]} if replay else found


class Publisher:
    """All socket work is on a thread of its own, which never waits for a subscriber."""

    def __init__(self, settings: KvEventsConfig, rank: int) -> None:
        self._topic, self._rank, self._most_queued = settings.topic.encode(), rank, settings.max_queue_size
        self._context = zmq.Context()
        self._live = self._open(zmq.PUB, settings.endpoint, settings.hwm, bind=_binds(settings))
        self._replays = self._history = None
        if settings.replay_endpoint:
            # Room for two whole replays. What a subscriber leaves unread beyond that is dropped.
            self._replays = self._open(zmq.ROUTER, settings.replay_endpoint, 2 * (settings.buffer_steps + 2), bind=True)
            self._history = _History(settings.buffer_steps, rank)
        self._queue: list[list[KvEvent]] = []
        self._lock, self._bell, self._closing = threading.Lock(), Bell(), False
        self._thread = threading.Thread(target=self._run, name="kv-events", daemon=True)
        self._thread.start()

    def publish(self, events: list[KvEvent]) -> None:
        """One batch. When the queue is full, it is merged with the one before."""
        with self._lock:
            if len(self._queue) < self._most_queued:
                self._queue.append(events)
            else:
                self._queue[-1] += events
        self._bell.ring()

    def close(self) -> None:
        self._closing = True
        self._bell.ring()
        self._thread.join()
        self._context.destroy(linger=0)
        self._bell.close()

    def _open(self, kind: int, base: str, high_water: int, *, bind: bool) -> "zmq.Socket[bytes]":
        endpoint = _offset(base, self._rank)
        socket: zmq.Socket[bytes] = self._context.socket(kind)
        socket.setsockopt(zmq.SNDHWM, min(high_water, 2**31 - 1))
        socket.setsockopt(zmq.MAXMSGSIZE, 2**16)  # Of what subscribers send us.
        socket.setsockopt(zmq.IPV6, "[" in endpoint)
        try:
            if bind:
                socket.bind(endpoint.replace("//localhost:", "//127.0.0.1:"))
            else:
                socket.connect(endpoint)
        except zmq.ZMQError as error:
            self._context.destroy(linger=0)
            raise ConfigError(
                f"DP rank {self._rank} cannot use {endpoint} for KV events: {zmq.strerror(error.errno or 0)}. "
                f"Give another address in {_FLAG}."
            ) from error
        return socket

    def _run(self) -> None:
        poller, sequences = zmq.Poller(), itertools.count()
        for source in filter(None, (self._bell.fd, self._replays)):
            poller.register(source, zmq.POLLIN)
        while not self._closing:
            ready = dict(poller.poll())
            self._bell.silence()
            with self._lock:
                batches, self._queue = self._queue, []
            for events in batches:
                sequence, payload = next(sequences), encode_batch(time.time(), events, self._rank)
                self._live.send_multipart([self._topic, sequence.to_bytes(8), payload])
                if self._history:
                    self._history.add(payload)
            if self._replays in ready:
                self._replay()

    def _replay(self) -> None:
        assert self._replays is not None and self._history is not None
        match self._replays.recv_multipart():
            case [asker, b"", wanted] if len(wanted) == 8:
                for sequence, payload in self._history.since(int.from_bytes(wanted)):
                    self._replays.send_multipart([asker, b"", self._topic, sequence.to_bytes(8), payload], copy=False)
                self._replays.send_multipart([asker, b"", *_END_OF_REPLAY])


class _CachedBlock(NamedTuple):
    parent: int | None
    tokens: "array[int]"
    labels: tuple[str | None, str | None]  # Its salt, and its adapter's name.


class _History:
    """The latest batches, and the blocks that the cache held before them."""

    def __init__(self, size: int, rank: int) -> None:
        self._size, self._rank = size, rank
        self._kept: deque[bytes] = deque()
        self._first = 0  # The sequence number of the oldest that is kept.
        self._blocks: dict[tuple[Medium, int], _CachedBlock] = {}  # In the order of storing, so parents come first.
        self._snapshot: bytes | None = None

    def add(self, payload: bytes) -> None:
        self._kept.append(payload)
        if len(self._kept) > self._size:
            for event in _BATCH.decode(self._kept.popleft())[1]:
                self._apply(event)
            self._first, self._snapshot = self._first + 1, None

    def since(self, wanted: int) -> Iterator[tuple[int, bytes]]:
        """One batch stands for all that were dropped, under the number of the last: it clears and stores afresh."""
        if wanted < self._first:
            self._snapshot = self._snapshot or encode_batch(time.time(), self._rebuilding(), self._rank)
            yield self._first - 1, self._snapshot
        yield from ((number, payload) for number, payload in enumerate(self._kept, self._first) if number >= wanted)

    def _apply(self, event: KvEvent) -> None:
        if isinstance(event, BlockStored):
            parent, size, labels = event.parent_block_hash, event.block_size, (event.cache_salt, event.lora_name)
            for index, block in enumerate(event.block_hashes):
                tokens = array("I", event.token_ids[index * size : (index + 1) * size])
                self._blocks[event.medium, block], parent = _CachedBlock(parent, tokens, labels), block
        elif isinstance(event, BlockRemoved):
            for block in event.block_hashes:
                del self._blocks[event.medium, block]
        else:
            self._blocks.clear()

    def _rebuilding(self) -> list[KvEvent]:
        runs: list[BlockStored] = []
        for (medium, block), (parent, tokens, labels) in self._blocks.items():
            if not runs or (runs[-1].medium, runs[-1].block_hashes[-1]) != (medium, parent):
                runs.append(BlockStored([], parent, [], len(tokens), None, medium, *labels))
            runs[-1].block_hashes.append(block)
            runs[-1].token_ids.extend(tokens)
        return [AllBlocksCleared(), *runs]


def _tcp(endpoint: str) -> tuple[str, int] | None:
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    return (host, int(port)) if endpoint.startswith("tcp://") and host and port.isdecimal() and len(port) < 6 else None


def _offset(endpoint: str, rank: int) -> str:
    if (tcp := _tcp(endpoint)) and 0 < tcp[1] < 2**16 - rank:
        return f"tcp://{tcp[0]}:{tcp[1] + rank}"
    if endpoint.startswith("ipc://") and rank == 0:
        return endpoint
    raise ConfigError(
        f"{_FLAG} cannot use {endpoint[:200]!r}. Give tcp://HOST:PORT, and each DP rank takes the next port; "
        "with one DP rank, ipc://PATH will do too."
    )


def _binds(settings: KvEventsConfig) -> bool:
    if settings.bind is not None:
        return settings.bind
    tcp = _tcp(settings.endpoint)
    return tcp is None or tcp[0] in ("*", "0.0.0.0", "localhost") or tcp[0].startswith("127.") or "::" in tcp[0]
