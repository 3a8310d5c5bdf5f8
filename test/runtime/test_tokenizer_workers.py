"""Two tokenizer workers before a tiny model. Each test speaks to both, over a connection to each."""

import contextlib
import signal
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from support.same_bits import bits, make_load
from support.server import wait_until

from ledgerserve.frontend import limits
from ledgerserve.frontend.quota import Account, Quotas
from ledgerserve.protocol.errors import UnavailableError
from ledgerserve.runtime.tokenizer_workers.quotas import QuotaTable, WorkerQuotas

KEY, MOST_QUEUED = {"Authorization": "Bearer secret"}, 4


def body(new_tokens=4, **fields):
    params = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    return {"input_ids": [5, 6, 7], "sampling_params": params} | fields


def workers_of(server):
    children = psutil.Process(server.process.pid).children()
    with contextlib.suppress(psutil.NoSuchProcess):
        return [one for one in children if "ledgerserve.runtime.tokenizer_workers.main" in one.cmdline()]
    return []


def worker_behind(server, client):
    port = client.get("/health").extensions["network_stream"].get_extra_info("client_addr")[1]
    [worker] = [
        one for one in workers_of(server) if any(c.raddr and c.raddr.port == port for c in one.net_connections())
    ]
    return worker


def post(client, route, **fields):
    return client.post(route, json=fields).raise_for_status()


@pytest.fixture(scope="module")
def served(launch_for_module, tiny_model):
    flags = "--tokenizer-worker-num", 2, "--api-key", "secret", "--max-queued-requests", MOST_QUEUED, "--enable-lora"
    flags += "--max-lora-rank", 8, "--lora-target-modules", "all", "--max-total-tokens", "16k", "--cpu-threads", 1
    server = launch_for_module(*flags, model=tiny_model)
    server.http.headers["Connection"] = "close"  # So that it depends on neither worker.
    return server


@pytest.fixture
def clients(served):
    """One for each worker. A client that needs a second connection may get either."""
    options = {"base_url": served.url, "headers": KEY, "timeout": 60, "limits": httpx.Limits(keepalive_expiry=60)}
    with httpx.Client(**options) as first, httpx.Client(**options) as second:
        assert worker_behind(served, first) != worker_behind(served, second)
        yield first, second
    assert "Traceback" not in served.log


def test_each_worker_asks_for_the_key_and_gives_the_bits_of_a_single_front_end(clients, tiny_server):
    for client in clients:
        assert client.post("/generate", json=body(), headers={"Authorization": ""}).status_code == 401
        for prompt, params in make_load():
            fields = {"input_ids": prompt, "sampling_params": {"temperature": 0} | params, "return_logprob": True}
            assert bits(post(client, "/generate", **fields).json()) == bits(tiny_server.generate(prompt, **params))
        chat = {"messages": [{"role": "user", "content": "Héllo"}], "max_tokens": 9, "seed": 1, "n": 2}
        replies = [post(one, "/v1/chat/completions", **chat).json() for one in (client, tiny_server.http)]
        assert replies[0]["choices"] == replies[1]["choices"]


def test_a_pause_the_queues_bound_and_a_rid_are_the_servers(served, clients):
    first, second = clients
    post(first, "/pause_generation", mode="in_place")
    with ThreadPoolExecutor(1) as threads:
        batch = body(rid=list("abcd")) | {"input_ids": [[5]] * MOST_QUEUED}
        waiting = threads.submit(post, second, "/generate", **batch)
        wait_until(lambda: first.get("/ledger").json()["ranks"][0]["waiting"] == MOST_QUEUED)
        full, taken = (first.post("/generate", json=body(rid=rid)) for rid in ("e", "a"))
        assert (full.status_code, "Retry-After" in full.headers) == (503, True)
        assert (taken.status_code, "still running" in taken.text) == (400, True)
        post(first, "/abort_request", rid="b")
        post(first, "/continue_generation")
        reasons = [one["meta_info"]["finish_reason"]["type"] for one in waiting.result().json()]
    assert reasons == ["length", "abort", "length", "length"]
    served.assert_balanced()


def test_what_one_worker_changes_holds_for_the_next_request_to_the_other(clients, tiny_adapters):
    first, second = clients
    base = post(second, "/generate", **body(20)).json()
    post(first, "/load_lora_adapter", lora_name="tuned", lora_path=str(tiny_adapters["c"]))
    assert post(second, "/generate", **body(20, lora_path="tuned")).json()["output_ids"] != base["output_ids"]
    post(second, "/unload_lora_adapter", lora_name="tuned")
    assert first.post("/generate", json=body(lora_path="tuned")).status_code == 400
    post(first, "/update_weight_version", new_version="7")
    assert second.get("/model_info").json()["weight_version"] == "7"


def test_the_metrics_count_the_requests_of_both(clients):
    def counted(client):
        lines = client.get("/metrics").text.splitlines()
        wanted = "sglang:num_requests_total", "sglang:http_responses_total"
        return sum(float(one.split()[-1]) for one in lines if one.startswith(wanted) and "/metrics" not in one)

    before = counted(clients[0])
    for client in clients:
        post(client, "/generate", **body())
    wait_until(lambda: [counted(client) for client in clients] == [before + 4] * 2)


def test_the_controllers_replies_and_refusals_cross_to_a_worker(served, clients, tiny_model, tiny_server):
    client = clients[0]
    for route in "/server_info", "/v1/loads", "/ledger", "/memory_budget", "/tenants", "/v1/models":
        assert client.get(route).json().keys() == tiny_server.http.get(route).json().keys(), route
    before = post(client, "/generate", **body()).json()["output_ids"]
    post(client, "/release_memory_occupation")
    assert clients[1].get("/ready").status_code == clients[1].post("/generate", json=body()).status_code == 503
    post(client, "/resume_memory_occupation")
    post(client, "/update_weights_from_disk", model_path=str(tiny_model))
    wrong = {"model_path": str(tiny_model / "absent")}
    refusals = [one.post("/update_weights_from_disk", json=wrong) for one in (client, tiny_server.http)]
    assert (refusals[0].status_code, refusals[0].json()) == (400, refusals[1].json())
    assert client.get("/health_generate").status_code == client.post("/flush_cache").status_code == 200
    assert post(clients[1], "/generate", **body()).json()["output_ids"] == before


def test_the_workers_share_the_quotas_of_bytes_and_a_dead_ones_share_returns():
    with tempfile.TemporaryFile() as file:
        tables = [QuotaTable(file.fileno(), 2) for _ in range(2)]
    first, second = (Quotas(0, 0, make=WorkerQuotas(table, at).make) for at, table in enumerate(tables))
    Account(first).body.reserve(limits.BODY_QUOTA_BYTES * 3 // 4)
    with pytest.raises(UnavailableError, match="--max-queued-tokens"):
        Account(second).body.reserve(limits.BODY_QUOTA_BYTES // 2)
    Account(second).output.reserve(limits.OUTPUT_QUOTA_BYTES // 2)
    tables[1].clear(0)
    Account(second).body.reserve(limits.BODY_QUOTA_BYTES // 2)


def test_a_client_that_hangs_up_aborts_its_request(served):
    post(served.http, "/pause_generation", mode="in_place")
    with socket.create_connection(("127.0.0.1", served.http.base_url.port)) as connection:
        head = b"POST /generate HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer secret\r\nContent-Length: 17\r\n\r\n"
        connection.sendall(head + b'{"input_ids":[5]}')
        served.wait_for(lambda stats: stats["waiting"] == 1)
    served.assert_balanced()
    post(served.http, "/continue_generation")


def test_a_frozen_worker_gets_no_connections_and_a_dead_one_takes_only_its_own_requests(served, clients):
    first, second = clients
    victim = worker_behind(served, first)
    post(first, "/pause_generation", mode="in_place")
    with ThreadPoolExecutor(2) as threads:
        lost, kept = (threads.submit(post, client, "/generate", **body()) for client in clients)
        served.wait_for(lambda stats: stats["waiting"] == 2)
        victim.suspend()

        def all_answer():
            with contextlib.suppress(httpx.TimeoutException):
                return all(httpx.get(f"{served.url}/health", timeout=1).is_success for _ in range(4))
            return False

        wait_until(all_answer)
        victim.kill()
        assert isinstance(lost.exception(60), httpx.TransportError)
        served.wait_for(lambda stats: stats["waiting"] == 1)
        post(served.http, "/continue_generation")
        assert len(kept.result(60).json()["output_ids"]) == 4
    wait_until(lambda: "serves again" in served.log)
    assert "was killed" in served.log and len(workers_of(served)) == 2 and second.get("/health").is_success
    served.assert_balanced()


def test_sigterm_lets_each_workers_requests_end_and_leaves_no_process(served, clients):
    children = psutil.Process(served.process.pid).children()
    post(clients[0], "/pause_generation", mode="in_place")
    with ThreadPoolExecutor(2) as threads:
        replies = [threads.submit(post, client, "/generate", **body(300)) for client in clients]
        served.wait_for(lambda stats: stats["waiting"] == 2)
        served.process.send_signal(signal.SIGTERM)
        wait_until(lambda: served.http.get("/health").status_code == 503)
        post(served.http, "/continue_generation")
        assert [len(reply.result(60).json()["output_ids"]) for reply in replies] == [300, 300]
    assert served.process.wait(60) == 0 and not any(child.is_running() for child in children)
