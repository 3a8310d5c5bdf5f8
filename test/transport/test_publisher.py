"""KV events over real sockets: frames, replay, snapshots, and subscribers that misbehave."""

import contextlib
import random
import socket

import msgspec
import pytest
import zmq
from support.ranks import Mirror, free_ports
from support.server import wait_until

from ledgerserve.config.settings import Config, KvEventsConfig
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.kv_events import AllBlocksCleared, BlockRemoved, BlockStored
from ledgerserve.transport.event_publisher import Publisher, check_endpoints, discovery, encode_batch

RANK = 1
HASHES = [-3488128144981237669, 5674439469042975057]
EVENTS = [
    BlockStored(HASHES, None, [1, 2, 3, 4, 5, 6, 7, 8], 4, None, "GPU"),
    BlockRemoved(HASHES[1:], "GPU"),
    AllBlocksCleared(),
]


class Stream:
    def __init__(self, stack, **settings):
        port = free_ports(4)
        base = {"endpoint": f"tcp://127.0.0.1:{port}", "replay_endpoint": f"tcp://127.0.0.1:{port + 2}"}
        self.endpoints = [f"tcp://127.0.0.1:{port + offset + RANK}" for offset in (0, 2)]
        self.publish = stack.enter_context(
            contextlib.closing(Publisher(KvEventsConfig(**base, **settings), RANK))
        ).publish
        self._stack, self._context = stack, zmq.Context()
        stack.callback(self._context.destroy, linger=0)

    def connect(self, kind, **options):
        one = self._stack.enter_context(self._context.socket(kind))
        for name, value in {"rcvtimeo": 60_000, "linger": 0, **options}.items():
            setattr(one, name, value)
        one.connect(self.endpoints[kind == zmq.DEALER])
        return one

    def mirror(self):
        mirror = Mirror(*self.endpoints)
        self._stack.callback(mirror.context.destroy, linger=0)
        return mirror


@pytest.fixture
def stream():
    with contextlib.ExitStack() as stack:
        yield lambda **settings: Stream(stack, **settings)


def changes(rng, blocks, count):
    """Batches that grow and prune a tree on each medium. `blocks` follows them."""
    for _ in range(count):
        medium = rng.choice(("GPU", "CPU_PINNED"))
        own = {block: parent for (where, block), (parent, _) in blocks.items() if where == medium}
        if rng.random() < 0.01:
            blocks.clear()
            yield [AllBlocksCleared()]
        elif own and rng.random() < 0.5:
            leaf = rng.choice([block for block in own if block not in own.values()])
            del blocks[medium, leaf]
            yield [BlockRemoved([leaf], medium)]
        else:
            parent, hashes, tokens = rng.choice([None, *own]), rng.sample(range(2**62), 2), rng.sample(range(999), 4)
            blocks |= {(medium, hashes[0]): (parent, tokens[:2]), (medium, hashes[1]): (hashes[0], tokens[2:])}
            yield [BlockStored(hashes, parent, tokens, 2, None, medium)]


def catch_up(mirror, blocks):
    wait_until(lambda: mirror.listen(0) or mirror.replay() or mirror.blocks == blocks)


def test_the_frames_of_the_live_stream_and_of_a_replay(stream):
    events = stream(topic="kv")
    live, dealer = events.connect(zmq.SUB, subscribe=b"kv"), events.connect(zmq.DEALER)
    wait_until(lambda: events.publish(EVENTS) or live.poll(50))
    topic, number, payload = live.recv_multipart()
    timestamp = msgspec.msgpack.decode(payload)[0]
    assert (topic, len(number), len(payload), payload) == (b"kv", 8, 208, encode_batch(timestamp, EVENTS, RANK))
    for frames in [b"junk"], [b"", b"short"], [b"", number, b"more"], [b"", b"\xff" * 8], [b"", number]:
        dealer.send_multipart(frames)
    assert dealer.recv_multipart() == [b"", b"", b"\xff" * 8, b""]
    assert dealer.recv_multipart() == [b"", b"kv", number, payload]


@pytest.mark.parametrize("settings", [{"buffer_steps": 1}, {"buffer_steps": 7, "max_queue_size": 2}, {}])
def test_a_subscriber_rebuilds_the_cache_however_far_behind_it_is(stream, settings):
    events, rng, blocks = stream(hwm=1, **settings), random.Random(0), {}
    early = events.mirror()
    for _ in range(8):
        for batch in changes(rng, blocks, 200):
            events.publish(batch)
        catch_up(early, blocks)
        catch_up(events.mirror(), blocks)
    assert blocks and early.dp_rank == RANK


def test_subscribers_that_never_read_hold_up_nobody(stream):
    events = stream(hwm=2, buffer_steps=3)
    events.connect(zmq.SUB, subscribe=b"", rcvhwm=1, rcvbuf=1024)
    deaf, tokens = events.connect(zmq.DEALER, rcvhwm=1, rcvbuf=1024), [70_000] * 20_000
    for block in range(100):
        events.publish([AllBlocksCleared(), BlockStored([block], None, tokens, len(tokens), None, "GPU")])
        deaf.send_multipart([b"", bytes(8)])
    catch_up(events.mirror(), {("GPU", 99): (None, tokens)})


def test_told_not_to_bind_it_connects():
    with zmq.Context() as context, context.socket(zmq.SUB) as collector:
        collector.subscribe(b"")
        settings = KvEventsConfig(
            endpoint=f"tcp://127.0.0.1:{collector.bind_to_random_port('tcp://127.0.0.1')}", bind=False
        )
        with contextlib.closing(Publisher(settings, 0)) as publisher:
            wait_until(lambda: publisher.publish(EVENTS) or collector.poll(50))


def test_discovery_names_what_a_router_dials():
    settings = KvEventsConfig("zmq", replay_endpoint="tcp://*:5657")
    found = discovery(Config(kv_events_config=settings), 2, [])
    assert found == {
        "publisher": "zmq",
        "endpoint_host": "*",
        "endpoint_port_base": 5557,
        "topic": "",
        "block_size": 16,
        "dp_size": 2,
        "replay_endpoint_port_base": 5657,
    }
    assert discovery(Config(kv_events_config=KvEventsConfig()), 1, []) is None


@pytest.mark.parametrize(
    ("endpoints", "said"),
    [
        (("tcp://*:5557", "tcp://*:5558"), "at least 2 apart"),
        (("tcp://*:65535", None), "tcp://HOST:PORT"),
        (("ipc:///tmp/events", None), "with one DP rank"),
        (("tcp://*:5557", "5657"), "tcp://HOST:PORT"),
        (("", None), "tcp://HOST:PORT"),
    ],
)
def test_endpoints_that_cannot_work_for_two_ranks(endpoints, said):
    with pytest.raises(ConfigError, match=said):
        check_endpoints(KvEventsConfig("zmq", *endpoints), 2)


def test_a_busy_port():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ConfigError, match="already in use"):
        Publisher(KvEventsConfig(endpoint=f"tcp://127.0.0.1:{taken.getsockname()[1]}"), 0)
