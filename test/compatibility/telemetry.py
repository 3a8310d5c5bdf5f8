"""Metrics and KV events. Some come only after work in the background; if they never do, the record names them."""

import contextlib
import re

import msgspec
import zmq
from compatibility.facts import shape
from prometheus_client.parser import text_string_to_metric_families
from support.server import wait_until

PATIENCE_S = 20
POOL_TOKENS = 2048
_FIXED_VALUES = {"le", "pool", "account", "cache_source", "is_streaming", "engine_type"}
_EVENTS = {("BlockStored", "GPU"), ("BlockStored", "CPU_PINNED"), ("BlockRemoved", "GPU"), ("AllBlocksCleared", None)}


def _await(condition):
    with contextlib.suppress(AssertionError):
        wait_until(condition, PATIENCE_S)


def metrics(server, case, *, copies=False):
    if copies:
        _await(lambda: "ledgerserve:copies_total{" in server.http.get("/metrics").text)
    text = server.http.get("/metrics").text
    # The client library adds the _created series, unless the environment says otherwise.
    for name, kind in re.findall(r"^# TYPE (\S+)(?<!_created) (\S+)$", text, re.MULTILINE):
        yield f"metric {name} ({case}) is a {kind}"
    for sample in (sample for family in text_string_to_metric_families(text) for sample in family.samples):
        if not sample.name.endswith(("_created", "_sum", "_count")):
            for label, value in sample.labels.items():
                yield f"metric {sample.name} ({case}) label {label}" + (f"={value}" if label in _FIXED_VALUES else "")


def kv_events(server, port, replay_port):
    """Those of the first DP rank."""
    for salt in ("a", "b"):  # The second prompt evicts the first.
        body = {"input_ids": [5] * (POOL_TOKENS * 3 // 4), "cache_salt": salt, "routed_dp_rank": 0}
        server.http.post("/generate", json=body | {"sampling_params": {"max_new_tokens": 1}})
    context = zmq.Context()
    try:
        yield from _replayed(context.socket(zmq.DEALER), replay_port)
        yield from _live(context.socket(zmq.SUB), port, server)
    finally:
        context.destroy(linger=0)


def _replayed(socket, port):
    socket.connect(f"tcp://127.0.0.1:{port}")
    batches, events, facts = [], [], set()

    def has_every_kind():
        socket.send_multipart([b"", len(batches).to_bytes(8)])
        while socket.poll(1000 * PATIENCE_S) and (frames := socket.recv_multipart())[-1]:
            facts.add(f"kv_event replay has {len(frames)} frames")
            batches.append(msgspec.msgpack.decode(frames[-1]))
            events.extend(batches[-1][1])
        return {(event.get("type"), event.get("medium")) for event in events} >= _EVENTS

    _await(has_every_kind)
    yield from facts
    for batch in batches:
        for place, part in enumerate(batch):
            yield from shape(f"kv_event batch[{place}]", part)


def _live(socket, port, server):
    socket.subscribe(b"")
    socket.connect(f"tcp://127.0.0.1:{port}")
    # What is published before the subscription arrives is lost, and each flush publishes.
    _await(lambda: server.http.post("/flush_cache") and socket.poll(50))
    if socket.poll(0):
        frames = socket.recv_multipart()
        yield f"kv_event stream has {len(frames)} frames"
        yield f"kv_event stream default topic {frames[0].decode()!r}"
        yield f"kv_event stream sequence number has {len(frames[1])} bytes"
