"""TP 2 as two nodes on loopback. test/manual/test_multi_node.py has a real network between them."""

import re
import socket

import pytest
from support import ranks
from support.checkpoints import tiny_checkpoint
from support.elastic import set_budget
from support.operations import ISAS
from support.ranks import assert_near_transformers, on_rank
from support.replicas import replicas
from support.server import wait_until
from support.workers import random_tokens

TIMEOUT_S = 10


def node_flags(port, axis="--tp"):
    return axis, 2, "--nnodes", 2, "--dist-init-addr", f"127.0.0.1:{port}", "--cpu-threads", 1


@pytest.fixture(scope="module")
def nodes(launch_for_module, tiny_model):
    flags = *node_flags(ranks.free_ports(1)), "--dist-timeout", TIMEOUT_S
    flags += "--cluster-secret", "sesame", "--speculative-algorithm", "NGRAM", "--speculative-num-steps", 3
    started = [
        launch_for_module(*flags, "--node-rank", node, "--memory-budget", budget, model=tiny_model, wait=False)
        for node, budget in enumerate(("64MiB", "4MiB"))  # The poorer rank decides the capacity.
    ]
    return [server.wait_for_start() for server in started]


def test_it_matches_transformers_with_speculation(nodes, tiny_model):
    requests = [(0, [5]), (0, random_tokens(20) * 5), (0, random_tokens(700, below=12))]
    replies = assert_near_transformers(nodes[0], tiny_model, requests, 60)
    assert sum(reply["meta_info"]["spec_verify_ct"] for reply in replies) > 0
    assert 4096 < nodes[0].stats()["pools"]["kv"]["capacity"] < 4 * 2**20 // 256
    assert "sesame" not in nodes[0].http.get("/server_info").text + nodes[0].log + nodes[1].log


def test_every_node_answers_probes_and_has_metrics(nodes):
    for route in ("/health", "/health_generate", "/ready", "/ping", "/metrics"):
        assert [node.http.get(route).status_code for node in nodes] == [200, 200]
    metrics = dict(re.findall(r'^ledgerserve:(\w+)\{.*node_rank="1"} (.*)', nodes[1].http.get("/metrics").text, re.M))
    assert metrics["node_ranks"] == metrics["node_live_ranks"] == "1.0" and float(metrics["node_resident_bytes"]) > 1e7
    assert "Ask node 0" in nodes[1].http.post("/generate").text


def test_each_rank_holds_a_sequence_to_its_grammar(nodes):
    reply = nodes[0].generate([5], regex="[a-c]{12}", temperature=1.0)
    assert len(reply["text"]) == 12 and set(reply["text"]) <= set("abc")


def test_ranks_sleep_past_the_deadline_and_then_go_on(nodes):
    nodes[0].assert_balanced()
    for node, seconds in zip(nodes, (TIMEOUT_S, 1), strict=True):
        ranks.assert_asleep(node, seconds)
    assert len(on_rank(nodes[0], 0, [5], 3)["output_ids"]) == 3


def test_a_frozen_rank_ends_both_nodes(nodes):
    ranks.assert_all_fail(nodes, nodes[1].rank(1).suspend, f"silent past --dist-timeout {TIMEOUT_S}")
    assert "--dist-timeout" in nodes[1].log


def test_a_replica_that_freezes_on_another_node_is_restarted_with_the_budget_that_it_missed(launch, tiny_model):
    flags = *node_flags(ranks.free_ports(1), "--dp"), "--watchdog-timeout", 4, "--memory-budget", "8MiB"
    started = [launch(*flags, "--node-rank", node, model=tiny_model, wait=False) for node in (0, 1)]
    first, second = (server.wait_for_start() for server in started)
    (frozen := second.rank(1)).suspend()
    assert set_budget(first, 4 * 2**20)["budget_bytes"] <= 4 * 2**20  # A job goes on without it.
    wait_until(lambda: ranks.is_gone(frozen))
    assert on_rank(first, 0, [5], 3)["output_ids"] == on_rank(first, 1, [5], 3)["output_ids"]
    assert len({stats["pools"]["kv"]["capacity"] for stats in first.ledger()}) == 1
    assert [one["restarts"] for one in replicas(first)] == [0, 1]


def test_nodes_that_disagree_both_name_what_differs(launch, tiny_model, tmp_path):
    flags, other = node_flags(port := ranks.free_ports(1)), tiny_checkpoint(tmp_path, seed=1)
    first = launch(*flags, model=tiny_model, wait=False)
    wait_until(lambda: "Waiting for the other nodes" in first.log, 240)
    with socket.create_connection(("127.0.0.1", port)) as health_check:
        health_check.sendall(b"GET / HTTP/1.1\r\n\r\n")
    for node in first, launch(*flags, "--node-rank", 1, "--page-size", 32, model=other, wait=False):
        assert node.process.wait(240) == 2
        assert "--page-size is 16 on node 0 and 32 on node 1; the weights' digest is" in node.log


@pytest.mark.skipif(len(ISAS) < 2, reason="this processor has one instruction set")
@pytest.mark.parametrize("axis", ["--dp", "--pp"])
def test_nodes_with_other_instruction_sets_would_give_other_bits(launch, tiny_model, axis):
    flags, isas = node_flags(ranks.free_ports(1), axis), (ISAS[0], "portable")
    nodes = [launch(*flags, "--node-rank", i, "--cpu-isa", isas[i], model=tiny_model, wait=False) for i in (0, 1)]
    for node in nodes:
        assert node.process.wait(240) != 0
        assert f"Rank 0 computes with {ISAS[0]} and rank 1 with portable" in node.log
        assert "Give --cpu-isa portable" in node.log
