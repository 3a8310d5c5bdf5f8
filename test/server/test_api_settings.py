"""A server with keys, a template of its own, a small pool and the other API flags."""

import contextlib
import json
import os
import select
import shutil
import socket
import subprocess
import sys

import httpx
import openai
import psutil
import pytest
from support.dialects import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    ask,
    body_for,
    events_of,
    every_route,
    openai_routes,
    post,
    refusal,
)
from support.server import wait_until

from ledgerserve.frontend import limits

KEY, ADMIN_KEY, NAME, POOL = "user-secret", "admin-secret", "org/tiny model", 256
OPEN = {"/health", "/health_generate", "/ready", "/ping", "/metrics"}
ADMIN = {"/flush_cache", "/abort_request", "/pause_generation", "/continue_generation", "/phase_flip"}
TEMPLATE = """\
{% for message in messages %}
{% if message.content == 'Bye' %}{{ raise_exception('It is too early to leave.') }}{% endif %}
{{ mark }}{{ message.content }}{{ eos_token }}
{% endfor %}
"""


@pytest.fixture(scope="module")
def configured(launch_for_module, tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("configured") / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, "top_k": 1, "temperature": 0.7}))
    (folder / "own.jinja").write_text(TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    (folder / "key.txt").write_text(f"{ADMIN_KEY}\n", encoding="utf-8-sig", newline="\r\n")
    server = launch_for_module(
        *("--admin-api-key-file", folder / "key.txt", "--served-model-name", NAME),
        *("--chat-template", folder / "own.jinja", "--default-chat-template-kwargs", '{"mark": "> "}'),
        *("--max-total-tokens", POOL, "--max-queued-tokens", 1000, "--cpu-threads", 1),
        *("--allow-auto-truncate", "--incremental-streaming-output"),
        model=folder,
        env=os.environ | {"LEDGERSERVE_API_KEY": KEY},
    )
    yield server
    server.assert_balanced()
    assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def stranger(configured):
    with httpx.Client(base_url=configured.url, timeout=60) as client:
        yield client


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_the_key_guards_every_route_but_health_and_metrics(configured, stranger):
    paths = configured.http.get("/openapi.json").json()["paths"]
    assert set(paths) >= OPEN | ADMIN
    others = {"/": ["get"], "/openapi.json": ["get"], "/health/more": ["get"], "/metrics_and_more": ["get"]}
    for path, methods in (paths | others).items():
        for method in methods:
            for headers in ({}, bearer(KEY[:-1]), bearer(KEY + "x"), {"Authorization": KEY}, {"x-api-key": b"\xff"}):
                reply = stranger.request(method, path, headers=headers)
                assert reply.status_code == (200 if path in OPEN else 401), (method, path)


def test_without_the_key_the_status_page_is_a_401_that_can_ask_for_it(configured, stranger):
    refused, shown = stranger.get("/"), configured.http.get("/")
    assert (refused.status_code, shown.status_code) == (401, 200)
    assert refused.headers["content-type"].startswith("text/html")
    assert refused.text == shown.text
    assert NAME not in refused.text


def test_a_key_is_taken_as_either_sdk_sends_it(configured, stranger):
    for headers in (bearer(KEY), {"Authorization": f"bearer  {KEY}"}, {"x-api-key": KEY}):
        assert stranger.get("/v1/models", headers=headers).status_code == 200
    with openai.OpenAI(base_url=f"{configured.url}/v1", api_key="wrong") as client:
        with pytest.raises(openai.AuthenticationError, match="--api-key"):
            client.models.list()
        assert client.with_options(api_key=KEY).models.retrieve(NAME).id == NAME


@pytest.mark.parametrize("path", sorted(ADMIN))
def test_only_the_admin_key_may_act_on_the_scheduler(stranger, path):
    for spelling in (path, path + "%0A", path.replace("_", "%5F")):
        assert "--admin-api-key" in refusal(stranger.post(spelling, headers=bearer(KEY)), 401)["message"]
    refusal(stranger.post(path, headers=bearer(ADMIN_KEY) | {"Sec-Fetch-Site": "cross-site"}), 403)
    assert stranger.post(path, headers=bearer(ADMIN_KEY)).status_code == (400 if path == "/phase_flip" else 200)
    assert stranger.post("/continue_generation", headers=bearer(ADMIN_KEY)).status_code == 200


def test_the_keys_are_shown_nowhere(configured):
    shown = configured.log + "".join(configured.http.get(path).text for path in ("/server_info", "/metrics", "/"))
    parent = psutil.Process(configured.process.pid)
    shown += str([process.cmdline() for process in (parent, *parent.children(recursive=True))])
    assert NAME in shown
    assert KEY not in shown
    assert ADMIN_KEY not in shown


def test_our_own_clients_take_the_keys_from_the_environment(configured, tmp_path):
    keys = {"LEDGERSERVE_API_KEY": KEY, "LEDGERSERVE_ADMIN_API_KEY": ADMIN_KEY, "OPENAI_API_KEY": "another"}
    chat = ["chat", "--url", configured.url, "--max-tokens", "1"]
    bench = ["bench", "--base-url", configured.url, "--flush-cache", "--output-file", tmp_path / "results.jsonl"]
    bench += ["--num-prompts=1", "--random-input-len=4", "--random-output-len=4"]
    for words in (chat, bench):
        command = [sys.executable, "-m", "ledgerserve", *words]
        done = subprocess.run(command, input="Hi\n", env=os.environ | keys, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


def test_huge_headers_are_refused_before_the_key_in_the_routes_dialect(stranger):
    assert "64 KiB" in refusal(stranger.post(CHAT, headers={"Cookie": "a" * 2**24}), 431)["message"]
    reply = stranger.post("/v1/messages?" + "a" * 60_000)
    assert (reply.status_code, reply.json()["type"]) == (414, "error")


def test_a_template_file_is_rendered_with_the_servers_variables_under_the_requests(configured):
    def prompt(**fields):
        tokens = post(configured, CHAT, body_for(CHAT, "Hi", return_prompt_token_ids=True, **fields)).json()
        body = {"tokens": tokens["choices"][0]["prompt_token_ids"], "skip_special_tokens": False}
        return post(configured, "/detokenize", body).json()["text"]

    assert prompt() == "> Hi<|im_end|>\n"
    assert prompt(chat_template_kwargs={"mark": "# "}) == "# Hi<|im_end|>\n"


def test_a_template_that_rejects_a_message_gives_its_reason(configured):
    error = refusal(post(configured, CHAT, body_for(CHAT, "Bye", stream=True)))
    assert error["param"] == "messages"
    assert "It is too early to leave." in error["message"]


def test_chat_alone_takes_unset_fields_from_the_model(configured):
    unset, greedy = {"temperature": None, "seed": 1, "ignore_eos": True}, {"ignore_eos": True}
    assert ask(configured, CHAT, **unset) == ask(configured, CHAT, **greedy)
    assert ask(configured, CHAT, **unset, top_k=-1) == ask(configured, CHAT, **unset | {"temperature": 0.7}, top_k=-1)
    assert ask(configured, CHAT, **unset, top_k=-1) != ask(configured, CHAT, **greedy)
    assert ask(configured, COMPLETIONS, **unset) != ask(configured, COMPLETIONS, **greedy)


@every_route
def test_auto_truncation_lowers_the_limit_but_never_cuts_the_prompt(configured, route):
    answer = ask(configured, route, "Q" * 240, max_tokens=1000, ignore_eos=True)
    assert answer.prompt_tokens >= 240
    assert (answer.prompt_tokens + answer.completion_tokens, answer.only.finish) == (POOL, "length")
    assert f"{POOL} tokens, the size of" in refusal(post(configured, route, body_for(route, "Q" * POOL)))["message"]


@openai_routes
def test_more_choices_than_fit_the_pool_together_take_turns(configured, route):
    answer = ask(configured, route, "Q" * 100, n=6, max_tokens=100, ignore_eos=True, stream=True)
    assert answer.choices == [ask(configured, route, "Q" * 100, max_tokens=100, ignore_eos=True).only] * 6


def test_generate_can_stream_increments(configured):
    body = body_for(GENERATE, top=0, max_tokens=100, ignore_eos=True, stream_interval=8)
    whole, parts = (
        post(configured, GENERATE, body).json(),
        events_of(post(configured, GENERATE, body | {"stream": True})),
    )
    assert all(len(part["output_ids"]) >= 8 for part in parts[:-1])
    assert "".join(part["text"] for part in parts) == whole["text"]
    scores = [score for part in parts for score in part["meta_info"]["output_token_logprobs"]]
    assert scores == whole["meta_info"]["output_token_logprobs"]


def test_unfinished_bodies_hold_bounded_memory_and_give_it_back(configured):
    def tokenize(size):
        return configured.http.post("/tokenize", content=b'{"prompt": "a"}'.ljust(size))

    head = (
        f"POST /tokenize HTTP/1.1\r\nHost: test\r\nx-api-key: {KEY}\r\nContent-Length: {limits.MAX_BODY_BYTES}\r\n\r\n"
    )
    with contextlib.ExitStack() as stack:
        address = ("127.0.0.1", configured.http.base_url.port)
        connections = [stack.enter_context(socket.create_connection(address)) for _ in range(3)]
        for connection, size in zip(connections, [limits.MAX_BODY_BYTES - 1] * 2 + [2**17], strict=True):
            connection.sendall(head.encode() + b" " * size)
        # Whichever is read last goes over the bound.
        (refused,) = select.select(connections, [], [], 50)[0]
        assert refused.recv(12) == b"HTTP/1.1 503"
        assert tokenize(limits.SMALL_BODY_BYTES).status_code == 200
    wait_until(lambda: tokenize(limits.MAX_BODY_BYTES).status_code == 200)
