"""A stream that has to wait still sends bytes, and clients take them."""

import asyncio
import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import ollama
import openai
import pytest
from support.dialects import CHAT, COMPLETIONS, GENERATE, ROUTES, body_for, paused
from support.server import wait_until

from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import UnavailableError
from ledgerserve.runtime.http import bind, serving
from ledgerserve.server.keep_alive import KeepAlive
from ledgerserve.server.wire import DONE, EventStream, error_response, sse

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {route: body_for(route, stream=True) for route in ROUTES} | {
    MESSAGES: {"messages": HELLO, "max_tokens": 8, "stream": True},
    RESPONSES: {"input": "Hello", "max_output_tokens": 16, "stream": True},
}
INTERVAL_S = 0.02
PING = b'event: ping\ndata: {"type":"ping"}\n\n'


@pytest.fixture(scope="module")
def sleepy(launch_for_module, tiny_model):
    flags = "--stream-keep-alive", INTERVAL_S, "--sleep-after-idle", 0.3, "--max-total-tokens", "8k", "--cpu-threads", 1
    return launch_for_module(*flags, model=tiny_model)


@contextlib.contextmanager
def unable_to_wake(server):
    wait_until(lambda: '"asleep"' in server.http.get("/tenants").text)
    (scheduler := server.scheduler()).suspend()
    try:
        yield
    finally:
        scheduler.resume()


def read_chunks(server, route, chunks):
    with server.http.stream("POST", route, json=BODIES[route]) as reply:
        assert (reply.status_code, reply.headers["content-type"]) == (200, "text/event-stream; charset=utf-8")
        for chunk in reply.iter_bytes():
            chunks.append(chunk)


def sdk_calls(url):
    """Each streams a reply through an SDK's own accumulator, and gives the text."""
    ours, ask = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0), {"model": "any"}
    theirs = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)

    def chat():
        with ours.chat.completions.stream(**ask, messages=HELLO, max_tokens=8, temperature=0) as stream:
            return "".join(event.delta for event in stream if event.type == "content.delta")

    def completions():
        chunks = ours.completions.create(**ask, prompt="Hello", temperature=0, stream=True)
        return "".join(chunk.choices[0].text for chunk in chunks)

    def responses():
        with ours.responses.stream(**ask, input="Hello", max_output_tokens=16, temperature=0) as stream:
            return "".join(event.delta for event in stream if event.type == "response.output_text.delta")

    def messages():
        with theirs.messages.stream(**ask, messages=HELLO, max_tokens=8, extra_body={"temperature": 0}) as stream:
            return stream.get_final_text()

    return chat, completions, responses, messages


@pytest.mark.parametrize("waiting", [paused, unable_to_wake])
def test_every_dialect_sends_bytes_while_it_waits(sleepy, tiny_server, waiting):
    expected, seen = [call() for call in sdk_calls(tiny_server.url)], {route: [] for route in BODIES}
    calls = sdk_calls(sleepy.url)
    with ThreadPoolExecutor(10) as pool:
        with waiting(sleepy):
            texts = [pool.submit(call) for call in calls]
            whole = pool.submit(sleepy.http.post, COMPLETIONS, json=body_for(COMPLETIONS))
            readers = [pool.submit(read_chunks, sleepy, route, chunks) for route, chunks in seen.items()]
            wait_until(lambda: min(map(len, seen.values())) > 20)
            assert not any(future.done() for future in (*texts, *readers, whole))
        assert [text.result() for text in texts] == expected and all(expected)
    assert [reader.exception() for reader in readers] == [None] * len(BODIES)
    assert whole.result().content.startswith(b"{")
    assert b"".join(seen[MESSAGES]).startswith(PING)
    for route in ROUTES:  # SGLang's bench_serving skips blank lines, and reads any other as a reply.
        *lines, done = filter(None, b"".join(seen[route]).split(b"\n"))
        assert done == DONE.strip()
        assert all({"text", "choices"} & set(json.loads(line.removeprefix(b"data: "))) for line in lines)
    assert "Traceback" not in sleepy.log


def test_hanging_up_on_a_sleeping_model_leaves_nothing(sleepy):
    with unable_to_wake(sleepy), sleepy.http.stream("POST", CHAT, json=BODIES[CHAT] | {"rid": "left"}) as reply:
        next(reply.iter_bytes())
    wait_until(lambda: sleepy.http.post(CHAT, json=body_for(CHAT, rid="left")).status_code == 200)
    sleepy.assert_balanced()


def test_the_default_suits_proxies_and_a_prompt_refusal_keeps_its_status(tiny_server):
    assert Config().stream_keep_alive < 15
    for route, body in BODIES.items():
        assert tiny_server.http.post(route, json=body | {"top_p": 7, "sampling_params": 7}).status_code == 400


def served(app, client):
    """Gives what `client` makes of the URL of `app`."""

    async def run():
        with bind("127.0.0.1", 0) as listener:
            async with serving(KeepAlive(app, INTERVAL_S), listener, Config()):
                return await asyncio.to_thread(client, f"http://127.0.0.1:{listener.getsockname()[1]}")

    return asyncio.run(run())


def test_a_late_refusal_is_an_error_event_that_the_sdks_raise():
    async def refuse_late(scope, receive, send):
        if scope["type"] == "http":
            await asyncio.sleep(5 * INTERVAL_S)
            await error_response(scope["path"], UnavailableError("No memory."))(scope, receive, send)

    def client(url):
        for call in sdk_calls(url):
            with pytest.raises((openai.APIError, anthropic.APIError), match="No memory") as raised:
                call()
            assert getattr(raised.value, "status_code", 200) == 200
        assert httpx.post(url + CHAT, json={"stream": False}).status_code == 503

    served(refuse_late, client)


def test_a_silence_between_events_is_filled():
    async def events():
        yield sse(1)
        await asyncio.sleep(10 * INTERVAL_S)
        yield sse(2)

    async def hold_back(scope, receive, send):
        if scope["type"] == "http":
            await EventStream(events(), lambda: None)(scope, receive, send)

    content = served(hold_back, lambda url: httpx.post(url + GENERATE, json={"stream": True}).content)
    between = content.partition(sse(1))[2].removesuffix(sse(2))
    assert set(between) == set(b"\n") and len(between) <= 2 * 11


def test_ollamas_stream_is_filled_with_spaces_which_its_client_takes(sleepy):
    body = {"messages": HELLO, "options": {"num_predict": 8, "temperature": 0}}
    with ThreadPoolExecutor() as pool, paused(sleepy):
        sent = sleepy.http.send(sleepy.http.build_request("POST", "/api/chat", json=body), stream=True)
        parts = pool.submit(list, ollama.Client(sleepy.url).chat("any", **body, stream=True))
        chunks = sent.iter_bytes()
        assert not b"".join(next(chunks) for _ in range(5)).strip(b" ")
        sleepy.http.post("/continue_generation", json={})
        assert json.loads(b"".join(chunks).splitlines()[-1])["done"] and parts.result()[-1].done
