"""sglang-router in front of two servers gives what one server gives."""

import contextlib
import os
import socket
import subprocess
import sys

import httpx
import openai
import pytest
from support.server import wait_until

HELLO = [{"role": "user", "content": "Hello"}]
NOW = {"type": "function", "function": {"name": "now", "parameters": {"type": "object", "properties": {}}}}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def healthy_workers(http):
    with contextlib.suppress(httpx.ConnectError):
        return sum(worker["is_healthy"] for worker in http.get("/workers").json()["workers"])


@pytest.fixture(scope="module")
def servers(launch_for_module, tiny_model):
    return [launch_for_module("--max-total-tokens", "16k", "--cpu-threads", 1, model=tiny_model) for _ in range(2)]


@pytest.fixture(params=["round_robin", "cache_aware", "power_of_two"])
def router(request, servers):
    port = free_port()
    command = [sys.executable, "-m", "sglang_router.launch_router", f"--policy={request.param}"]
    command += ["--host=127.0.0.1", f"--port={port}", "--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
    # It asks the model hub for a tokenizer, even when told to stay offline.
    environment = os.environ | {"HF_ENDPOINT": servers[0].url}
    process = subprocess.Popen([*command, "--worker-urls", *(server.url for server in servers)], env=environment)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as http:
            wait_until(lambda: healthy_workers(http) == 2, what="the registration of both servers")
            yield request.param, http
    finally:
        process.kill()
        process.wait()


def answers(url, model):
    ask = {"model": model, "temperature": 0}
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        chunks = client.chat.completions.create(**ask, messages=HELLO, max_tokens=8, stream=True)
        forced = client.chat.completions.create(**ask, messages=HELLO, tools=[NOW], tool_choice=NOW)
        native = {"text": "Hello", "sampling_params": {"temperature": 0, "max_new_tokens": 8}}
        return [
            "".join(chunk.choices[0].delta.content or "" for chunk in chunks),
            forced.choices[0].message.tool_calls[0].function,
            client.completions.create(**ask, prompt="Hello", max_tokens=8).choices[0].text,
            client.responses.create(**ask, input="Hello", max_output_tokens=16).output_text,
            httpx.post(f"{url}/generate", json=native).raise_for_status().json()["output_ids"],
        ]


def test_routed_answers_equal_direct_ones(router, servers):
    policy, http = router
    expected = answers(servers[0].url, servers[0].model)
    assert http.post("/flush_cache").status_code == 200
    assert [server.stats()["pools"]["kv"]["cached"] for server in servers] == [0, 0]
    for _ in range(4):
        assert answers(str(http.base_url).rstrip("/"), servers[0].model) == expected
    for server in servers:
        server.assert_balanced()
        assert policy != "round_robin" or server.stats()["pools"]["kv"]["cached"] > 0
    assert http.get("/v1/models").json()["data"][0]["id"] == servers[0].model
