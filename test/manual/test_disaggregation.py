"""A prefill and a decode server behind sglang-router give what one server gives."""

import contextlib
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from support.dialects import CHAT, COMPLETIONS, GENERATE, ask, body_for, every_route, streamed_or_not
from support.server import wait_until

TEXT = "The quick brown fox jumps over the lazy dog. " * 4
SMALL = "--max-total-tokens", "16k", "--cpu-threads", 1
LOOPBACK_UCX = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def healthy_workers(http):
    with contextlib.suppress(httpx.ConnectError):
        return sum(worker["is_healthy"] for worker in http.get("/workers").json()["workers"])


@contextlib.contextmanager
def routed(launch, model, both=(), decode_only=()):
    bootstrap, port, environment = free_port(), free_port(), os.environ | LOOPBACK_UCX

    def start(side, *flags):
        return launch(*SMALL, "--disaggregation-mode", side, *both, *flags, model=model, env=environment)

    def start_prefill(*flags):
        return start("prefill", "--disaggregation-bootstrap-port", bootstrap, *flags)

    prefill, decode = start_prefill(), start("decode", *decode_only)
    command = [sys.executable, "-m", "sglang_router.launch_router", "--pd-disaggregation"]
    command += ["--prefill", prefill.url, str(bootstrap), "--decode", decode.url, "--health-check-interval-secs=1"]
    command += ["--host=127.0.0.1", f"--port={port}", "--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
    # It asks the model hub for a tokenizer, even when told to stay offline.
    process = subprocess.Popen(command, env=os.environ | {"HF_ENDPOINT": prefill.url})
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as http:
            wait_until(lambda: healthy_workers(http) == 2, what="the registration of both servers")
            yield SimpleNamespace(http=http, prefill=prefill, decode=decode, start_prefill=start_prefill)
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module", params=["tcp", "tcp --cluster-secret sesame", "nixl --cluster-secret sesame"])
def _router(request, launch_for_module, tiny_model):
    flags = ["--disaggregation-transfer-backend", *request.param.split()]
    with routed(launch_for_module, tiny_model, flags) as router:
        yield router


@pytest.fixture
def router(_router):
    yield _router
    for server in (_router.prefill, _router.decode):
        server.assert_balanced()
        assert "Traceback" not in server.log


def answer(server, route, prompt=TEXT, **fields):
    """The router needs a model's name, drops `return_token_ids`, and may change the last digit of a double."""
    found = ask(server, route, prompt, **fields, **{} if route == GENERATE else {"model": "any"})
    choices = [(one.text, one.finish, np.float32(one.logprobs).tolist()) for one in found.choices]
    return choices, found.prompt_tokens, found.completion_tokens


@every_route
@streamed_or_not
@pytest.mark.parametrize("n", [1, 3])
def test_answers_equal_those_of_one_server(router, tiny_server, route, stream, n):
    fields = {"stream": stream, "n": n, "temperature": 1.0, "seed": 3, "top": 2}
    assert answer(router, route, **fields) == answer(tiny_server, route, **fields)


def test_batches(router, tiny_server):
    native = {"input_ids": [[5] * 40, [6, 7] * 30], "sampling_params": {"temperature": 0, "max_new_tokens": 8}}
    routed, direct = (server.http.post(GENERATE, json=native).json() for server in (router, tiny_server))
    assert [reply["output_ids"] for reply in routed] == [reply["output_ids"] for reply in direct]
    assert answer(router, COMPLETIONS, [TEXT, "Hi"]) == answer(tiny_server, COMPLETIONS, [TEXT, "Hi"])


@pytest.mark.parametrize("start", [-1, 0, 100])
def test_prompt_logprobs_survive_the_routers_merge(router, tiny_server, start):
    body = body_for(GENERATE, TEXT, top=2) | {"logprob_start_len": start}
    replies = (server.http.post(GENERATE, json=body) for server in (router, tiny_server))
    routed, direct = (reply.json(parse_float=np.float32)["meta_info"] for reply in replies)
    for column in ("input_token_logprobs", "input_top_logprobs", "output_token_logprobs"):
        assert routed[column] == direct[column]


def test_a_burst_of_clients_that_hang_up_leaves_nothing_behind(router):
    def hang_up(number):
        body = body_for(CHAT, f"{number} {TEXT * 10}", max_tokens=1000, ignore_eos=True, stream=True)
        with contextlib.suppress(httpx.TimeoutException):
            httpx.post(f"{router.http.base_url}{CHAT}", json=body, timeout=0.01 * (1 + number % 8))

    with ThreadPoolExecutor(32) as threads:
        list(threads.map(hang_up, range(64)))
    assert router.http.get("/health_generate").status_code == 200


def test_a_restarted_prefill_server_is_used_again(router, tiny_server):
    router.prefill.stop()
    assert router.http.post(GENERATE, json=body_for(GENERATE, TEXT)).status_code >= 500
    router.prefill = router.start_prefill("--port", httpx.URL(router.prefill.url).port)
    wait_until(lambda: router.http.post(GENERATE, json=body_for(GENERATE, TEXT)).is_success, 120, "a reply")
    assert answer(router, CHAT, TEXT) == answer(tiny_server, CHAT, TEXT)


def test_the_client_is_told_of_a_mismatch(launch, tiny_model):
    with routed(launch, tiny_model, decode_only=["--kv-cache-dtype", "fp8_e4m3"]) as router:
        reply = router.http.post(GENERATE, json=body_for(GENERATE, TEXT))
        assert reply.status_code >= 500 and "is float32 on prefill and fp8_e4m3 on decode" in reply.text
