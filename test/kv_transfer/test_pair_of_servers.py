"""A prefill and a decode server as processes, with the test in the router's place."""

import itertools
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.dialects import CHAT, COMPLETIONS, GENERATE, body_for
from support.elastic import MIB, budget, post, set_budget
from support.server import wait_until
from support.workers import random_tokens

ROOMS = itertools.count(1000, 1000)
SINGLE_RANK = {"bootstrap_host": "2.2.2.2", "bootstrap_room": 0}  # SGLang's marker for "no transfer".
TEXT = "The quick brown fox jumps over the lazy dog. " * 2
HELLO = [{"role": "user", "content": TEXT}]
BODIES = {
    GENERATE: body_for(GENERATE, TEXT, top=2),
    COMPLETIONS: body_for(COMPLETIONS, TEXT, top=2),
    CHAT: body_for(CHAT, TEXT, top=2),
    "/v1/responses": {"input": TEXT, "temperature": 0, "max_output_tokens": 16},
    "/v1/messages": {"messages": HELLO, "temperature": 0, "max_tokens": 12},
}


class Pair:
    def __init__(self, launch, model):
        self._launch, self._model, self._threads = launch, model, ThreadPoolExecutor(4)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.prefill, self.decode = self.start("prefill"), self.start("decode")

    def start(self, side):
        flags = ["--disaggregation-mode", side, "--disaggregation-bootstrap-port", self.port, "--cpu-threads", 1]
        flags += ["--chunked-prefill-size", 64, "--cluster-secret", "sesame"]
        if side == "prefill":
            return self._launch(*flags, "--max-total-tokens", 3000, model=self._model)
        own = ["--disaggregation-allowed-hosts", "127.0.0.1", "--max-total-tokens", 3500]
        return self._launch(*flags, *own, model=self._model)

    def send(self, route, body, **bootstrap):
        """Gives the two replies to come."""
        body = body | {"bootstrap_host": "127.0.0.1", "bootstrap_port": None, "bootstrap_room": next(ROOMS)} | bootstrap
        return [self._threads.submit(server.http.post, route, json=body) for server in (self.prefill, self.decode)]

    def ask(self, route, body, **bootstrap):
        return [reply.result().raise_for_status().json() for reply in self.send(route, body, **bootstrap)]

    def alone(self, route, body):
        return self.decode.http.post(route, json=body | SINGLE_RANK).raise_for_status().json()


@pytest.fixture(scope="module")
def _pair(launch_for_module, checkpoint):
    """Its KV is wide, so that a long prompt's does not fit the sockets' buffers."""
    return Pair(launch_for_module, checkpoint("llama", head_dim=128, num_key_value_heads=4))


@pytest.fixture
def pair(_pair):
    yield _pair
    for server in (_pair.prefill, _pair.decode):
        server.assert_balanced()
        assert server.http.get("/health_generate").status_code == 200 and "Traceback" not in server.log


def metric(server, name):
    return sum(map(float, re.findall(rf"^sglang:{name}{{.*}} (\S+)$", server.http.get("/metrics").text, re.M)))


def substance(reply):
    """Without ids, times and counts of cached tokens."""
    if isinstance(reply, dict):
        passing = re.compile("^id$|created|_at$|latency|cache|^input_tokens$")
        return {key: substance(value) for key, value in reply.items() if not passing.search(key)}
    return list(map(substance, reply)) if isinstance(reply, list) else reply


@pytest.mark.parametrize("route", BODIES)
def test_every_route_hands_over_and_needs_a_room(pair, route):
    before = metric(pair.decode, "kv_transfer_latency_ms_count")
    assert substance(pair.ask(route, BODIES[route])[1]) == substance(pair.alone(route, BODIES[route]))
    assert metric(pair.decode, "kv_transfer_latency_ms_count") == before + 1
    for server in (pair.prefill, pair.decode):
        refusal = server.http.post(route, json=BODIES[route])
        assert refusal.status_code == 400 and "bootstrap_room" in refusal.text


@pytest.mark.parametrize(
    ("route", "body", "rooms"),
    [
        (CHAT, body_for(CHAT, TEXT, n=3), [5, 50, 500]),
        (COMPLETIONS, body_for(COMPLETIONS, [TEXT, "Hi"], n=2), [6, 60]),
        (GENERATE, body_for(GENERATE, TEXT, n=2) | {"text": [TEXT, "Hi"]}, 70),
    ],
)
def test_each_choice_of_each_prompt_has_its_own_hand_off(pair, route, body, rooms):
    sampling = {"temperature": 1.0, "sampling_seed" if route == GENERATE else "seed": 1}
    body = body | ({"sampling_params": body["sampling_params"] | sampling} if route == GENERATE else sampling)
    lists = {"bootstrap_host": ["127.0.0.1"] * len(rooms), "bootstrap_port": [None] * len(rooms)} if rooms != 70 else {}
    assert substance(pair.ask(route, body, bootstrap_room=rooms, **lists)[1]) == substance(pair.alone(route, body))


@pytest.mark.parametrize("start", [-1, 0, 40])
def test_prompt_logprobs_are_whole_after_a_routers_merge(pair, start):
    body = BODIES[GENERATE] | {"logprob_start_len": start}
    first, reply = pair.ask(GENERATE, body)
    reply["meta_info"]["input_token_logprobs"][:0] = first["meta_info"]["input_token_logprobs"]
    assert substance(reply) == substance(pair.alone(GENERATE, body))
    assert first["output_ids"] == reply["output_ids"][:1]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"bootstrap_host": "127.0.0.2"}, "--disaggregation-allowed-hosts"),
        ({"bootstrap_host": "127.0.0.1/health#"}, "bootstrap_host"),
        ({"bootstrap_host": None}, "bootstrap_host"),
        ({"bootstrap_room": [1, 2]}, "bootstrap_room"),
        ({"bootstrap_room": -1}, "bootstrap_room"),
        ({"bootstrap_port": 65536}, "bootstrap_port"),
    ],
)
def test_decode_refuses_bad_bootstrap_fields(pair, fields, param):
    body = BODIES[GENERATE] | {"bootstrap_host": "127.0.0.1", "bootstrap_room": 1} | fields
    refusal = pair.decode.http.post(GENERATE, json=body)
    assert refusal.status_code == 400 and param in refusal.text


def test_a_prompt_that_waits_for_its_decode_server_holds_the_floor(pair):
    body, idle = body_for(GENERATE, TEXT), budget(pair.prefill)
    paired = body | {"bootstrap_host": "127.0.0.1", "bootstrap_room": next(ROOMS)}
    with ThreadPoolExecutor() as pool:
        first = pool.submit(pair.prefill.http.post, GENERATE, json=paired)
        pair.prefill.wait_for(lambda stats: stats["waiting"])
        shrunk = pair.prefill.http.post("/memory_budget", json={"budget_bytes": idle["floor_bytes"]})
        set_budget(pair.prefill, budget(pair.prefill)["floor_bytes"])
        second = pair.decode.http.post(GENERATE, json=paired)
    set_budget(pair.prefill, idle["budget_bytes"])
    assert (shrunk.status_code, first.result().status_code) == (400, 200)
    assert substance(second.json()) == substance(pair.alone(GENERATE, body))


def test_a_half_that_never_comes_stops_no_control_and_no_other_request(pair):
    body, whole = body_for(GENERATE, TEXT), budget(pair.decode)["budget_bytes"]
    expected = substance(pair.alone(GENERATE, body))
    late = body | {"bootstrap_host": "127.0.0.1", "bootstrap_room": next(ROOMS)}
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(pair.decode.http.post, GENERATE, json=late)
        pair.decode.wait_for(lambda stats: stats["running"])
        try:
            for size in (whole + MIB, whole - MIB, whole):
                pool.submit(set_budget, pair.decode, size).result(30)
                assert substance(pair.ask(GENERATE, body)[1]) == expected
            assert pair.decode.http.get("/health_generate").status_code == 200
            update = pool.submit(post, pair.decode, "/update_weights_from_disk", model_path=pair.decode.model)
            time.sleep(0.5)
            assert substance(pool.submit(pair.alone, GENERATE, body).result(30)) == expected and not update.done()
        finally:
            pair.prefill.http.post(GENERATE, json=late)
        assert substance(reply.result().json()) == expected and update.result()["success"]


@pytest.mark.parametrize(("prompt", "output", "statuses"), [(3200, 1, [400, 500]), (100, 3450, [500, 400])])
def test_a_refusal_on_one_side_ends_the_other_at_once(pair, prompt, output, statuses):
    body = {"input_ids": random_tokens(prompt), "sampling_params": {"max_new_tokens": output}}
    replies = [reply.result() for reply in pair.send(GENERATE, body)]
    assert [reply.status_code for reply in replies] == statuses
    assert all("maximum context length" in reply.text for reply in replies)


def test_an_abort_in_decodes_queue_ends_the_request_on_prefill(pair):
    pair.decode.http.post("/pause_generation", json={"mode": "in_place"}).raise_for_status()
    before = metric(pair.prefill, "num_bootstrap_failed_reqs_total")
    first, reply = pair.send(GENERATE, BODIES[GENERATE] | {"rid": "r"})
    wait_until(lambda: metric(pair.prefill, "num_prefill_bootstrap_queue_reqs") == 1)
    wait_until(lambda: metric(pair.decode, "num_decode_prealloc_queue_reqs") == 1)
    pair.decode.http.post("/abort_request", json={"rid": "r"}).raise_for_status()
    pair.decode.http.post("/continue_generation").raise_for_status()
    assert reply.result().json()["meta_info"]["finish_reason"]["type"] == "abort"
    assert "The decode server ended the request" in first.result().text
    assert metric(pair.prefill, "num_bootstrap_failed_reqs_total") == before + 1


def stall_in_mid_transfer(pair, seed):
    """Decode is frozen after it has asked, so some pages have left prefill and the rest cannot."""
    pair.prefill.http.post("/pause_generation", json={"mode": "in_place"}).raise_for_status()
    sent = metric(pair.prefill, "kv_transfer_latency_ms_count")
    replies = pair.send(GENERATE, {"input_ids": random_tokens(2900, seed), "sampling_params": {"max_new_tokens": 4}})
    pair.prefill.wait_for(lambda stats: stats["waiting"] and "pause" in stats["waiting_for"])
    wait_until(lambda: not metric(pair.prefill, "num_prefill_bootstrap_queue_reqs"))
    pair.decode.scheduler().suspend()
    pair.prefill.http.post("/continue_generation").raise_for_status()
    wait_until(lambda: metric(pair.prefill, "kv_transfer_latency_ms_count") > sent)
    return replies


def test_decode_outlives_a_killed_prefill_server_and_uses_its_successor(pair):
    _, reply = stall_in_mid_transfer(pair, 1)
    pair.prefill.scheduler().kill()
    pair.prefill.stop()
    pair.decode.scheduler().resume()
    assert reply.result().status_code == 500 and "connection to the prefill server was lost" in reply.result().text
    pair.decode.assert_balanced()
    assert metric(pair.decode, "num_transfer_failed_reqs_total") == 1
    pair.prefill = pair.start("prefill")
    assert substance(pair.ask(CHAT, BODIES[CHAT])[1]) == substance(pair.alone(CHAT, BODIES[CHAT]))


def test_prefill_outlives_a_killed_decode_server_and_serves_its_successor(pair):
    first, _ = stall_in_mid_transfer(pair, 2)
    pair.decode.scheduler().kill()
    pair.decode.stop()
    assert first.result().status_code == 500 and "decode server" in first.result().text
    pair.prefill.assert_balanced()
    pair.decode = pair.start("decode")
    assert substance(pair.ask(CHAT, BODIES[CHAT])[1]) == substance(pair.alone(CHAT, BODIES[CHAT]))
