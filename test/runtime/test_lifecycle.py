"""Health, signals and overload, with real processes."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.ranks import is_gone
from support.server import wait_until

from ledgerserve.transport.http.server import LINGER_S

ENDLESS = {"input_ids": [5], "sampling_params": {"max_new_tokens": 500_000, "ignore_eos": True}}
LONG_CONTEXT = json.dumps({"max_position_embeddings": 2**19})
# Loaded by every process of the server: the loop spins, and never admits anything.
SPINNING = """
from ledgerserve.scheduler import adder, loop
adder.PrefillAdder.admit = lambda *arguments, **options: []
loop.StepLoop.idle = property(lambda self: False, lambda self, idle: None)
"""


@pytest.fixture
def start(launch, tiny_model):
    flags = "--json-model-override-args", LONG_CONTEXT, "--max-total-tokens", "512Ki", "--cpu-threads", 1
    return lambda *more, **options: launch(*flags, *more, model=tiny_model, **options)


def assert_fails_openly(server, child, cause):
    health = server.http.get("/health")
    assert health.status_code == 503 and cause in health.text
    assert server.process.wait(30) == 1 and is_gone(child)
    assert '"committed":' in server.log and "Traceback" not in server.log


@pytest.mark.parametrize(("blow", "cause"), [(signal.SIGSTOP, "--watchdog-timeout"), (signal.SIGKILL, "was killed")])
def test_a_frozen_or_killed_scheduler_fails_requests_health_and_the_process(start, blow, cause):
    server = start("--watchdog-timeout", 2)
    stream = server.events("/generate", ENDLESS)
    next(stream)
    (child := server.scheduler()).send_signal(blow)
    assert cause in list(stream)[-1]["error"]["message"]
    assert_fails_openly(server, child, cause)


def test_a_transfer_is_an_excuse_only_for_its_request_and_only_from_a_live_scheduler(start):
    server = start("--watchdog-timeout", 1.5, "--disaggregation-mode", "decode", "--max-running-requests", 1)

    def health():
        return server.http.get("/health").status_code

    with socket.create_server(("127.0.0.1", 0)) as mute, ThreadPoolExecutor() as pool:
        peer = {"bootstrap_host": "127.0.0.1", "bootstrap_port": mute.getsockname()[1]}
        try:
            first = pool.submit(server.http.post, "/generate", json=ENDLESS | peer | {"bootstrap_room": 1})
            server.wait_for(lambda stats: stats["running"])
            time.sleep(2)
            assert health() == 200
            pool.submit(server.http.post, "/generate", json=ENDLESS | peer | {"bootstrap_room": 2, "rid": "behind"})
            wait_until(lambda: health() == 503, timeout_s=20)
            server.http.post("/abort_request", json={"rid": "behind"}).raise_for_status()
            wait_until(lambda: health() == 200, timeout_s=20)
            (child := server.scheduler()).suspend()
            assert "--watchdog-timeout" in first.result(20).text
            assert_fails_openly(server, child, "--watchdog-timeout")
        finally:
            server.process.kill()


def test_a_scheduler_that_spins_without_progress_is_unhealthy_too(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SPINNING)
    server = start("--watchdog-timeout", 1, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    child = server.scheduler()
    reply = server.http.post("/generate", json=ENDLESS)
    assert reply.status_code >= 500 and "--watchdog-timeout" in reply.text
    assert_fails_openly(server, child, "--watchdog-timeout")


def test_idleness_a_pause_and_a_long_prefill_are_healthy_but_an_endless_pause_is_not(start):
    server = start("--watchdog-timeout", 1, "--pause-timeout", 3, "--chunked-prefill-size", 16)
    child = server.scheduler()

    def stays_healthy():
        for _ in range(15):
            time.sleep(0.1)
            assert server.http.get("/health").status_code == server.http.get("/health_generate").status_code == 200

    stays_healthy()
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(server.http.post, "/generate", json={"input_ids": [7] * 500_000})
        server.wait_for(lambda stats: stats["running"])
        stays_healthy()
        assert (server.stats()["running"], server.stats()["waiting"], reply.done()) == (1, 0, False)
        server.http.post("/pause_generation", json={"mode": "in_place"}).raise_for_status()
        stays_healthy()
        assert "--pause-timeout" in reply.result().text
    assert_fails_openly(server, child, "--pause-timeout")


def test_sigterm_finishes_open_requests_refuses_new_ones_and_has_a_deadline(start):
    server = start("--drain-timeout", 4)
    child = server.scheduler()
    short = {"input_ids": [5], "sampling_params": {"max_new_tokens": 50, "ignore_eos": True}}
    server.http.post("/pause_generation", json={"mode": "in_place"}).raise_for_status()
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(list, server.events("/generate", short))
        endless = pool.submit(server.http.post, "/generate", json=ENDLESS)
        server.wait_for(lambda stats: stats["waiting"] == 2)
        for process in (server.process, child):  # As a service manager does.
            process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.http.get("/health").status_code == 503)
        assert server.http.post("/generate", json=short).status_code == 503
        server.http.post("/continue_generation", json={}).raise_for_status()
        assert stream.result()[-1]["meta_info"]["finish_reason"] == {"type": "length", "length": 50}
        assert "shutting down" in endless.result().text
    assert "Cutting off 1 unfinished" in server.log
    assert server.process.wait(30) == 0 and is_gone(child)


def test_sigterm_waits_for_slow_readers_and_tells_those_that_it_cuts_off(start):
    server = start("--drain-timeout", 600)
    params = {"n": 16, "max_new_tokens": 12, "ignore_eos": True}
    large = {"input_ids": [5], "return_logprob": True, "token_ids_logprob": list(range(256)), "sampling_params": params}
    with contextlib.ExitStack() as stack:
        whole, stream, _unread = (
            stack.enter_context(server.http.stream("POST", "/generate", json=large | {"stream": streams}))
            for streams in (False, True, True)
        )
        server.assert_balanced()
        server.process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(LINGER_S + 0.5)
        assert len(json.loads(whole.read())) == 16
        assert stream.read().count(b'"type":"length"') == 16 and stream.content.endswith(b"[DONE]\n\n")
        server.process.terminate()
        wait_until(lambda: "Cutting off 1 unfinished or unread replies" in server.log)
    assert server.process.wait(30) == 0 and "Traceback" not in server.log


@pytest.mark.parametrize("when", ["loading", "serving", "frozen"])
def test_the_scheduler_dies_with_its_parent(start, when):
    server = start(wait=when != "loading")
    wait_until(server.scheduler)
    if when == "frozen":
        server.scheduler().suspend()
    children = psutil.Process(server.process.pid).children(recursive=True)
    server.process.kill()
    wait_until(lambda: all(map(is_gone, children)), 20, "the end of every child")


def test_a_full_queue_refuses_at_once_and_an_idle_server_sleeps(start):
    server = start("--max-queued-requests", 3, "--max-queued-tokens", 100)
    server.http.post("/pause_generation", json={"mode": "in_place"}).raise_for_status()
    with ThreadPoolExecutor() as pool:
        accepted = []
        for bound, queued, overflow in (("--max-queued-tokens", 2, [5] * 99), ("--max-queued-requests", 3, [5])):
            accepted += [pool.submit(server.generate, [5], max_new_tokens=2) for _ in range(queued - len(accepted))]
            server.wait_for(lambda stats, queued=queued: stats["waiting"] == queued)
            reply = server.http.post("/v1/completions", json={"prompt": overflow, "stream": True})
            assert (reply.status_code, reply.headers["retry-after"]) == (503, "1") and bound in reply.text
        server.http.post("/continue_generation", json={}).raise_for_status()
        assert all(reply.result()["output_ids"] for reply in accepted)
    server.assert_balanced()
    child = server.scheduler()
    wait_until(lambda: child.status() == psutil.STATUS_SLEEPING)
    switches = child.num_ctx_switches()
    time.sleep(0.5)
    assert child.num_ctx_switches() == switches
