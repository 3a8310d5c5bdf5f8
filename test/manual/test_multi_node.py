"""One server on two nodes, with a real network between them.

By default the nodes are two network namespaces joined by a veth pair, which needs root and `ip`. For real hosts, give
their addresses. Both need ssh without a password, and this Python and pytest's --basetemp at the same paths as here:

    LEDGERSERVE_TEST_HOSTS=10.0.0.1,10.0.0.2 pytest test/manual/test_multi_node.py --basetemp /shared/tmp
"""

import contextlib
import ctypes
import os
import shlex
import subprocess
import time

import pytest
from support import ranks
from support.checkpoints import tiny_checkpoint
from support.ranks import assert_mirrored, assert_near_transformers, mirrors_of, on_rank
from support.server import COMMAND, Server
from support.workers import random_tokens

HOSTS = os.environ.get("LEDGERSERVE_TEST_HOSTS")
TIMEOUT_S = 15
_CLONE_NEWNET = 0x40000000
# Ends the server when the connection does, which ssh by itself would not.
_OVER_SSH = 'host=$1; shift; exec ssh -tt -o BatchMode=yes "$host" "exec $(printf "%q " "$@")"'


def ip(line):
    subprocess.run(["ip", *shlex.split(line)], check=True)


class Namespaces:
    """The test itself runs in the first, so nothing outside the two is touched."""

    addresses = "192.0.2.1", "192.0.2.2"

    def __init__(self, stack):
        self._names = first, second = [f"ledgerserve-{os.getpid()}-{node}" for node in range(2)]
        for name in self._names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add wire netns {first} type veth peer name wire netns {second}")
        for name, address in zip(self._names, self.addresses, strict=True):
            for line in f"addr add {address}/24 dev wire", "link set wire up", "link set lo up":
                ip(f"-n {name} {line}")
        stack.callback(self._enter, stack.enter_context(open("/proc/thread-self/ns/net")))  # noqa: SIM115
        with open(f"/run/netns/{first}") as namespace:
            self._enter(namespace)

    def prefix(self, node):
        return "ip", "netns", "exec", self._names[node]

    def cut(self):
        ip(f"-n {self._names[1]} link set wire down")

    @staticmethod
    def _enter(namespace):
        assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0


class Hosts:
    addresses = tuple((HOSTS or "").split(","))

    def prefix(self, node):
        return "bash", "-c", _OVER_SSH, "ssh", self.addresses[node]

    def cut(self):
        pytest.skip("only a link between namespaces is cut")


@pytest.fixture
def network():
    with contextlib.ExitStack() as stack:
        yield Hosts() if HOSTS else Namespaces(stack)


@pytest.fixture
def start(network, tmp_path):
    def start_nodes(model, *flags):
        flags += "--nnodes", 2, "--dist-init-addr", f"{network.addresses[0]}:25000", "--dist-timeout", TIMEOUT_S
        nodes = []
        for node, address in enumerate(network.addresses):
            own, command = ("--node-rank", node, "--host", address, "--cpu-threads", 1), network.prefix(node) + COMMAND
            nodes.append(Server(tmp_path / f"node{node}.log", model, *flags, *own, wait=False, command=command))
            stack.callback(nodes[-1].stop)
        return [node.wait_for_start() for node in nodes]

    with contextlib.ExitStack() as stack:
        yield start_nodes


def test_tensor_parallelism_and_then_a_node_killed(start, tiny_model):
    nodes = start(tiny_model, "--tp", 2)
    assert_near_transformers(nodes[0], tiny_model, [(0, random_tokens(count)) for count in (1, 40, 700)])
    time.sleep(TIMEOUT_S + 1)
    assert [node.http.get("/health").status_code for node in nodes] == [200, 200]
    survivors = ranks.processes_of(nodes[1])
    ranks.assert_all_fail(nodes[:1], nodes[1].process.kill, r"Node 1 \(.*\) has gone")
    assert all(map(ranks.is_gone, survivors))


def test_dp_attention_with_events_from_both_nodes_and_then_a_polite_stop(start, network, tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", "qwen3_moe")
    flags = "--tp", 4, "--dp", 2, "--enable-dp-attention", "--max-total-tokens", 256
    nodes = start(folder, *flags, *ranks.event_flags(2, host="*", buffer_steps=3))
    assert nodes[0].http.get("/server_info").json()["kv_events"]["rank_hosts"] == list(network.addresses)
    with mirrors_of(nodes[0]) as mirrors:
        for turn in range(2):
            requests = [
                (rank, random_tokens(32) + random_tokens(60, seed=turn + own)) for own, rank in enumerate((0, 1) * 3)
            ]
            assert_near_transformers(nodes[0], folder, requests)
            assert_mirrored(nodes[0], mirrors)
        for rank, mirror in enumerate(mirrors):
            prefix = max(ranks.prefixes_in(mirror), key=len)
            assert on_rank(nodes[0], rank, [*prefix, 5])["meta_info"]["cached_tokens"] == len(prefix)
    if not HOSTS:  # A signal to ssh would not reach the server.
        for node in reversed(nodes):
            node.process.terminate()
        assert [node.process.wait(30) for node in nodes] == [0, 0]


def test_a_pipeline_and_then_a_link_cut_under_load(start, network, tiny_model):
    nodes = start(tiny_model, "--pp", 2, "--json-model-override-args", '{"max_position_embeddings": 100000}')
    assert_near_transformers(nodes[0], tiny_model, [(0, random_tokens(count)) for count in (1, 40, 700)])
    began_s = time.monotonic()
    ranks.assert_all_fail(nodes, network.cut, f"silent past --dist-timeout {TIMEOUT_S}")
    assert time.monotonic() - began_s < 2 * TIMEOUT_S


def test_replicas_and_then_a_link_cut_while_idle(start, network, tiny_model):
    nodes = start(tiny_model, "--dp", 2)
    assert_near_transformers(nodes[0], tiny_model, [(0, [5]), (1, [5])])
    network.cut()
    for node, other in zip(nodes, ("Node 1", "Node 0"), strict=True):
        assert node.process.wait(2 * TIMEOUT_S) == 1 and f"{other} (" in node.log and "silent" in node.log
