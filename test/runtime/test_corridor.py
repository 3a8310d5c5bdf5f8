"""`--min-free-memory`, on a machine whose free memory the test sets."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.elastic import MIB, budget, cached, post, set_budget
from support.same_bits import bits
from support.server import wait_until
from support.workers import load_worker, random_tokens

from ledgerserve.controller.corridor import allowed_bytes
from ledgerserve.model_executor.host_memory import available_bytes
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.protocol.maintenance import Footprint, Spare

FREE = 1024 * MIB
# Loaded by every process of a server.
_MACHINE = """
import psutil

real = psutil.virtual_memory
psutil.virtual_memory = lambda: real()._replace(available=int(open({file!r}).read()))
"""


def test_it_gives_way_cache_first_stops_at_its_promises_and_grows_back(launch, tiny_model, tmp_path):
    def leave(beyond):
        (tmp_path / "next").write_text(str(FREE + beyond))
        (tmp_path / "next").replace(tmp_path / "free")

    def until(condition):
        return wait_until(lambda: condition(status := budget(server)) and status)

    leave(1024 * MIB)
    (tmp_path / "sitecustomize.py").write_text(_MACHINE.format(file=str(tmp_path / "free")))
    flags = "--min-free-memory", FREE, "--max-total-tokens", "32k", "--cpu-threads", 1, "--tokenizer-worker-num", 2
    server = launch(*flags, model=tiny_model, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    whole, prompt = budget(server)["budget_bytes"], random_tokens(1000)
    expected = server.generate(prompt, max_new_tokens=200, ignore_eos=True)

    leave(2 * MIB)
    status = until(lambda status: status["budget_bytes"] < whole)
    assert status["budget_bytes"] <= status["resident_bytes"] + 2 * MIB and status["wanted_bytes"] == whole
    assert cached(server.generate(prompt, max_new_tokens=1)) > 900 and status["short_bytes"] == 0

    post(server, "/pause_generation", mode="in_place")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(server.generate, prompt, max_new_tokens=200, ignore_eos=True)
        server.wait_for(lambda stats: stats["waiting"])
        leave(-100 * MIB)
        status = until(lambda status: status["budget_bytes"] == status["floor_bytes"])
        assert status["short_bytes"] > 90 * MIB and "--min-free-memory is missed by" in server.log
        assert "ledgerserve:free_memory_short_bytes" in server.http.get("/metrics").text
        assert server.stats()["pools"]["kv"]["capacity"] == 1200
        post(server, "/continue_generation")
        assert bits(reply.result()) == bits(expected)

    assert "--min-free-memory" in post(server, "/generate", 503, input_ids=[5] * 2000)["error"]["message"]
    post(server, "/generate", 400, input_ids=[5] * 5000)

    leave(1024 * MIB)
    assert until(lambda status: status["budget_bytes"] == whole)["short_bytes"] == 0
    post(server, "/release_memory_occupation"), leave(4 * MIB)
    until(lambda status: status["budget_bytes"] < whole)
    post(server, "/resume_memory_occupation"), leave(1024 * MIB)
    until(lambda status: status["budget_bytes"] == whole)
    assert cached(server.generate([5] * 2000, max_new_tokens=1)) == 0
    assert set_budget(server, whole // 2)["wanted_bytes"] == whole // 2
    server.assert_balanced()


def test_a_start_leaves_it_free(tiny_model):
    pages = load_worker(tiny_model, max_total_tokens=None, min_free_memory=available_bytes() // 2).info.kv_pages
    assert pages == pytest.approx(load_worker(tiny_model, max_total_tokens=None).info.kv_pages / 2, rel=0.3)
    with pytest.raises(ConfigError, match="available beyond --min-free-memory"):
        load_worker(tiny_model, min_free_memory=2**50)


def test_the_rank_that_is_short_need_not_be_the_fullest():
    large, small = Footprint(3000, 0, PoolSizes(30)), Footprint(1000, 0, PoolSizes(10))
    ranks = frozenset([Spare(large, 6000, 500), Spare(small, 2000, -200)])
    assert allowed_bytes(ranks, PoolSizes(100)) == large.total_bytes(PoolSizes(80))
