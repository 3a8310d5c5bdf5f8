"""Checks for servers with several ranks."""

import contextlib
import ipaddress
import json
import os
import random
import re
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from support.server import wait_until

from ledgerserve.protocol.kv_events import block_hashes, page_digests

_MANUAL = (Path(__file__).parents[2] / "docs/reference/kv-events.md").read_text()
_MEDIA = {"kv": "GPU", "host": "CPU_PINNED"}
_names = {}
exec(re.search(r"```python\n(.*?)```", _MANUAL, re.DOTALL)[1], _names)
Mirror = _names["Mirror"]

# Loaded by every process of a server. On one rank, a prompt of a marked length meets a fault.
_FAULTS = """
import asyncio, sys

if "ledgerserve.runtime.rank_main" in sys.orig_argv and sys.orig_argv[-1] == "{rank}":
    from ledgerserve.kv_transfer.host_tier import HostTier
    from ledgerserve.model_executor.worker import Worker
    from ledgerserve.kv_transfer.records import CopyError

    def starving(method, marked):
        def starved(self, step, *arguments):
            if any(new.prompt_len == marked for new in step.plan.new_sequences):
                raise MemoryError
            return method(self, step, *arguments)
        return starved

    Worker._forward = starving(Worker._forward, {before})
    Worker._sample = starving(Worker._sample, {after})
    backup, load, loads = HostTier.backup, HostTier.load, []

    async def late_backup(self, copy):
        await asyncio.sleep(0.1)
        return await backup(self, copy)

    async def fail_first_load(self, copy):
        loads.append(copy)
        if len(loads) == 1:
            raise CopyError("no memory")
        return await load(self, copy)

    HostTier.backup, HostTier.load = late_backup, fail_first_load
"""
STARVED_BEFORE_PASS, STARVED_AFTER_PASS = [9] * 11, [9] * 13


def with_faults_on(rank, folder):
    """An environment in which that rank also backs up late, and fails its first load from the host tier."""
    faults = _FAULTS.format(rank=rank, before=len(STARVED_BEFORE_PASS), after=len(STARVED_AFTER_PASS))
    (folder / "sitecustomize.py").write_text(faults)
    return os.environ | {"PYTHONPATH": str(folder)}


def free_ports(count):
    """The first of so many in a row, from below those that the system hands out."""
    for first in random.SystemRandom().sample(range(12000, 29000), 100):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            for port in range(first, first + count):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
    raise AssertionError("no ports are free")


def event_flags(ranks, host="127.0.0.1", **settings):
    port = free_ports(2 * ranks)
    endpoints = {"endpoint": f"tcp://{host}:{port}", "replay_endpoint": f"tcp://{host}:{port + ranks}"}
    return "--kv-events-config", json.dumps({"publisher": "zmq", **endpoints, **settings})


@contextlib.contextmanager
def mirrors_of(server):
    """The manual's subscriber on each stream that /server_info names."""
    found, mirrors = server.http.get("/server_info").json()["kv_events"], []
    try:
        for rank, host in enumerate(found.get("rank_hosts") or [found["endpoint_host"]] * found["dp_size"]):
            ports = found["endpoint_port_base"] + rank, found["replay_endpoint_port_base"] + rank
            mirrors.append(Mirror(*(f"tcp://{host}:{port}" for port in ports)))
        yield mirrors
    finally:
        for mirror in mirrors:
            mirror.context.destroy(linger=0)


def prefixes_in(mirror):
    """The tokens from the root to each leaf. Every block's hash must be that of its tokens."""
    paths = {None: []}
    for (_, block), (parent, tokens) in mirror.blocks.items():
        paths[block] = paths[parent] + tokens
        assert block_hashes(page_digests(b"", paths[block], len(tokens)))[-1] == block
    parents = {parent for parent, _ in mirror.blocks.values()} | {None}
    return [path for block, path in paths.items() if block not in parents]


def assert_mirrored(server, mirrors, with_adapters=()):
    """Each holds as many tokens as its rank has cached, and just what a subscriber that starts now gets.

    On the ranks `with_adapters`, the hashes do not follow from the tokens.
    """
    server.assert_balanced()
    with mirrors_of(server) as fresh:
        for rank, (mirror, late, stats) in enumerate(zip(mirrors, fresh, server.ledger(), strict=True)):

            def agree(mirror=mirror, late=late, pools=stats["pools"]):
                mirror.listen(0), late.listen(0)
                held = Counter(medium for (medium, _), (_, tokens) in mirror.blocks.items() for _ in tokens)
                cached = Counter({_MEDIA[name]: pools[name]["cached"] for name in pools.keys() & _MEDIA})
                return held == cached and mirror.blocks == late.blocks

            wait_until(agree, what=f"the events of rank {rank}")
            assert mirror.dp_rank == late.dp_rank == rank
            if rank not in with_adapters:
                prefixes_in(mirror)


def on_rank(server, rank, prompt, new_tokens=1, **fields):
    params = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": params, "routed_dp_rank": rank, "return_logprob": True}
    reply = server.http.post("/generate", json=body | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def assert_near_transformers(server, folder, requests, new_tokens=24):
    """Sends (rank, prompt) pairs at once. Each output token must be the likeliest, with every logprob within 1e-3."""
    import torch
    from support.accuracy import transformers_logprobs
    from support.checkpoints import VOCAB_SIZE

    every = list(range(VOCAB_SIZE))
    with ThreadPoolExecutor(len(requests)) as pool:
        replies = list(pool.map(lambda asked: on_rank(server, *asked, new_tokens, token_ids_logprob=every), requests))
    for (_, prompt), reply in zip(requests, replies, strict=True):
        output, scores = reply["output_ids"], reply["meta_info"]["output_token_ids_logprobs"]
        ours = torch.tensor([[entry[0] for entry in position] for position in scores])
        torch.testing.assert_close(
            ours, transformers_logprobs(folder, prompt + output)[-new_tokens:], atol=1e-3, rtol=0
        )
        assert ours.argmax(-1).tolist() == output
    return replies


def processes_of(*servers):
    parents = [psutil.Process(server.process.pid) for server in servers]
    return parents + [child for parent in parents for child in parent.children()]


def assert_only_loopback(*servers):
    sockets = [one for process in processes_of(*servers) for one in process.net_connections()]
    listening = [one.laddr for one in sockets if one.status == psutil.CONN_LISTEN]
    assert len(listening) > len(processes_of(*servers))
    assert [address for address in listening if not ipaddress.ip_address(address.ip).is_loopback] == []


def assert_asleep(server, seconds):
    """No rank's main thread so much as wakes."""
    ranks = psutil.Process(server.process.pid).children()

    def switches():
        return [re.findall(r"ctxt_switches:\s+(\d+)", Path(f"/proc/{rank.pid}/status").read_text()) for rank in ranks]

    def slept(seconds):
        before = switches()
        time.sleep(seconds)
        return switches() == before and all(rank.status() == psutil.STATUS_SLEEPING for rank in ranks)

    wait_until(lambda: slept(0.3), what="sleep")
    assert slept(seconds)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_all_fail(servers, blow, cause, body=None):
    """Strikes in the middle of a stream. Its client is told the cause, and every process ends."""
    processes = processes_of(*servers)
    params = {"max_new_tokens": None, "n": 4, "ignore_eos": True}
    stream = servers[0].events("/generate", {"input_ids": [5], "sampling_params": params} | (body or {}))
    next(stream)
    blow()
    assert re.search(cause, list(stream)[-1]["error"]["message"])
    for server in servers:
        assert server.process.wait(60) == 1 and "Traceback" not in server.log, server.log
    wait_until(lambda: all(map(is_gone, processes)), what="the end of every rank")
