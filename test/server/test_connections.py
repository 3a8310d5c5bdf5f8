"""Clients that leave, stall or send a great deal cost the others nothing."""

import contextlib
import json
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.checkpoints import VOCAB_SIZE
from support.dialects import (
    COMPLETIONS,
    GENERATE,
    ask,
    body_for,
    events_of,
    every_route,
    paused,
    post,
    refusal,
    streamed_or_not,
)
from support.server import wait_until

from ledgerserve.frontend import limits

ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


def aborted(server):
    return float(re.search(r"^sglang:num_aborted_requests_total\S* (\S+)", server.http.get("/metrics").text, re.M)[1])


@contextlib.contextmanager
def sent(server, route, body, *, but=0):
    """A connection that has sent a request, but for its last bytes, and reads nothing."""
    data = json.dumps(body).encode()
    with socket.create_connection((server.http.base_url.host, server.http.base_url.port)) as connection:
        head = f"POST {route} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data[: len(data) - but])
        yield connection


@every_route
@streamed_or_not
def test_hanging_up_aborts_every_choice(tiny_server, route, stream):
    before = aborted(tiny_server)
    with sent(tiny_server, route, body_for(route, stream=stream, n=64, **ENDLESS)):
        wait_until(lambda: tiny_server.stats()["running"] > 1)
    tiny_server.assert_balanced()
    assert aborted(tiny_server) == before + 64


@every_route
@streamed_or_not
def test_hanging_up_in_the_queue_frees_the_place_and_the_id(tiny_server, route, stream):
    with paused(tiny_server):
        with sent(tiny_server, route, body_for(route, stream=stream, n=2, rid="left")):
            wait_until(lambda: tiny_server.stats()["waiting"] == 2)
            assert refusal(post(tiny_server, route, body_for(route, rid="left")))["param"] == "rid"
        tiny_server.assert_balanced()
    assert ask(tiny_server, route, rid="left").completion_tokens > 0


def test_hanging_up_in_the_middle_of_a_body_starts_nothing(tiny_server):
    before = aborted(tiny_server)
    with sent(tiny_server, GENERATE, body_for(GENERATE), but=1):
        pass
    wait_until(lambda: re.search('unrouted.*status_code="499"', tiny_server.http.get("/metrics").text))
    assert aborted(tiny_server) == before


@every_route
@streamed_or_not
def test_abort_request_ends_the_named_request_alone(tiny_server, route, stream):
    with ThreadPoolExecutor(2) as pool:
        with paused(tiny_server):
            named = pool.submit(ask, tiny_server, route, stream=stream, rid="job", n=2)
            other = pool.submit(ask, tiny_server, route, stream=stream, rid="job 2", ignore_eos=True)
            wait_until(lambda: tiny_server.stats()["waiting"] == 3)
            for body in ({"rid": "unknown"}, {"rid": ""}, {"rid": "job"}):
                assert post(tiny_server, "/abort_request", body).status_code == 200
            assert [choice.finish for choice in named.result().choices] == ["abort"] * 2
        assert other.result().only.finish == "length"


@pytest.mark.parametrize(("route", "body"), [("/abort_request", {"abort_all": True}), ("/pause_generation", {})])
def test_everything_can_be_aborted_and_keeps_what_it_had(tiny_server, route, body):
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(ask, tiny_server, COMPLETIONS, n=64, **ENDLESS)
        tiny_server.wait_for(lambda stats: stats["pools"]["kv"]["held"] > 64 * 16)  # Past the first page of each.
        assert tiny_server.http.post("/flush_cache").status_code == 400
        assert post(tiny_server, route, body).status_code == 200
        choices = answer.result().choices
    assert tiny_server.http.post("/continue_generation").json()["status"] == "ok"
    assert {choice.finish for choice in choices} == {"abort"}
    assert choices[0].token_ids
    whole = ask(tiny_server, COMPLETIONS, max_tokens=len(choices[0].token_ids), ignore_eos=True).only
    assert (choices[0].text, choices[0].token_ids) == (whole.text, whole.token_ids)


def test_a_client_that_stops_reading_is_cut_off_and_told_why(tiny_server):
    before = aborted(tiny_server)
    body = body_for(GENERATE, stream=True, top=128, n=4, **ENDLESS) | {"token_ids_logprob": list(range(VOCAB_SIZE))}
    with tiny_server.http.stream("POST", GENERATE, json=body) as reply:
        wait_until(lambda: aborted(tiny_server) == before + 4)
        tiny_server.assert_balanced()
        reply.read()
    assert f"more than {limits.MAX_UNREAD_VALUES}" in events_of(reply)[-1]["error"]["message"]


def scored(tokens, **fields):
    """A prompt with over a thousand logprobs for each token."""
    listed = {"token_ids_logprob": [5] * limits.MAX_LISTED_IDS, "logprob_start_len": 0}
    return body_for(GENERATE, [5] * tokens, top=128, max_tokens=1, **fields) | listed


def test_output_is_bounded_in_sum_and_small_requests_are_still_taken(tiny_server):
    with paused(tiny_server), sent(tiny_server, GENERATE, scored(3000, stream=True)):
        wait_until(lambda: tiny_server.stats()["waiting"] == 1)
        reply = post(tiny_server, GENERATE, scored(200))
        assert "MiB of output" in refusal(reply, 503)["message"] and reply.headers["retry-after"]
        with sent(tiny_server, GENERATE, scored(20)):
            wait_until(lambda: tiny_server.stats()["waiting"] == 2)
    tiny_server.assert_balanced()
    assert len(post(tiny_server, GENERATE, scored(200)).json()["meta_info"]["input_token_ids_logprobs"]) == 200


def test_a_client_gives_way_to_one_that_needs_the_room_only_once_it_has_stopped_reading(tiny_server):
    def is_served():
        return post(tiny_server, GENERATE, scored(800, stream=True)).status_code == 200

    with sent(tiny_server, GENERATE, scored(1400, stream=True)) as client:
        client.recv(1)
        for _ in range(round(10 * limits.STALLED_AFTER_S) + 10):  # So slowly that one write waits all this time.
            time.sleep(0.1)
            client.recv(12_000)
            assert not is_served()
        wait_until(is_served)
        assert b"[DONE]" not in client.makefile("rb").read()
    assert "had stopped reading" in tiny_server.log


def test_a_stream_that_is_read_goes_on_while_the_quota_is_overfull(tiny_server):
    many = body_for(GENERATE, [5] * 12, stream=True, top=128, n=32, max_tokens=1) | {"logprob_start_len": 0}
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        with paused(tiny_server):
            reply = pool.submit(post, tiny_server, GENERATE, many)
            wait_until(lambda: tiny_server.stats()["waiting"] == 32)
            stack.enter_context(sent(tiny_server, GENERATE, scored(3000, stream=True)))
            wait_until(lambda: tiny_server.stats()["waiting"] == 33)
        assert [event.get("error") for event in events_of(reply.result())] == [None] * 32


@pytest.mark.parametrize("route", [COMPLETIONS, GENERATE])
def test_more_ids_than_are_decoded_at_once_are_refused_with_their_count(tiny_server, route):
    assert "too long: 200000 tokens" in refusal(post(tiny_server, route, body_for(route, [5] * 200_000)))["message"]


def test_a_batch_too_long_to_decode_at_once_is_served(tiny_server):
    prompts = [[7] * 4000 + [5 + at] for at in range(40)]
    body = {"prompt": prompts, "max_tokens": 1, "echo": True, "return_token_ids": True}
    assert [choice["prompt_token_ids"] for choice in post(tiny_server, COMPLETIONS, body).json()["choices"]] == prompts
    texts = post(tiny_server, "/detokenize", {"tokens": prompts}).json()["text"]
    assert post(tiny_server, "/tokenize", {"prompt": texts}).json()["tokens"] == prompts


def test_a_client_that_reads_is_not_cut_off_by_one_large_step(tiny_server):
    listed = list(range(VOCAB_SIZE)) * 3
    body = body_for(GENERATE, [[5], [6]], stream=True, top=128, n=128, max_tokens=1) | {"token_ids_logprob": listed}
    assert 256 * (128 + len(listed)) > limits.MAX_UNREAD_VALUES
    assert b'"error"' not in post(tiny_server, GENERATE, body).content


@pytest.mark.parametrize(
    ("route", "body", "status"),
    [
        ("/tokenize", {"prompt": "the ledger counts " * 110_000}, 200),
        ("/tokenize", {"messages": [{"role": "user", "content": "the ledger counts " * 5}] * 8000}, 200),
        (COMPLETIONS, {"prompt": ["the ledger counts " * 200] * 400 + [""]}, 400),
    ],
    ids=["text", "chat", "batch"],
)
def test_others_are_served_while_megabytes_are_tokenized(tiny_server, route, body, status):
    def spent():
        """The front end's CPU time, a clock that a busy machine does not move."""
        return sum(psutil.Process(tiny_server.process.pid).cpu_times()[:2])

    data, times = json.dumps(body), [spent()]
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(tiny_server.http.post, route, content=data)
        while not large.done():
            assert ask(tiny_server, COMPLETIONS, stream=True, max_tokens=1).completion_tokens == 1
            times.append(spent())
    assert large.result().status_code == status
    # On the event loop, the large request would be one gap that takes nearly all of the time.
    assert max(map(float.__sub__, times[1:], times)) < 0.6 * (times[-1] - times[0])


@every_route
def test_a_hopeless_prompt_is_refused_without_being_tokenized(tiny_server, route):
    error = refusal(post(tiny_server, route, body_for(route, "word " * 2_000_000, stream=True)))
    assert error["code"] == "context_length_exceeded"
    assert "too long: at least " in error["message"]  # An estimate, not a count.
