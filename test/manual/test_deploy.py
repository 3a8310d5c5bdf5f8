"""The files in deploy/ and the traces, with the programs that read them. Each test skips if its program is missing."""

import contextlib
import math
import re
import shutil
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution

import httpx
import pytest
import yaml
from support.deploy import DEPLOY, alerts, dashboard, dashboard_queries, instructions
from support.otlp import Receiver
from support.ranks import free_ports
from support.server import wait_until


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name} on PATH")


@contextlib.contextmanager
def running(*command):
    process = subprocess.Popen(list(map(str, command)))
    try:
        yield
    finally:
        process.kill()
        process.wait()


def answer(url, **params):
    with contextlib.suppress(httpx.TransportError):
        reply = httpx.get(url, params=params, timeout=60)
        assert reply.status_code != 400, reply.text
        return reply
    return None


def test_every_query_has_data_in_prometheus_and_alerts_fire(launch, tiny_model, tmp_path):
    prometheus, address = program("prometheus"), f"127.0.0.1:{free_ports(1)}"
    flags = "--dp", 2, "--max-total-tokens", 1024, "--max-queued-requests", 4, "--speculative-algorithm", "NGRAM"
    server = launch(*flags, "--speculative-num-steps", 2, "--cpu-threads", 1, model=tiny_model)
    job = {"job_name": "ledgerserve", "static_configs": [{"targets": [server.url.removeprefix("http://")]}]}
    times = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    settings = {"global": times, "scrape_configs": [job], "rule_files": [str(DEPLOY / "alerts.yaml")]}
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(settings))
    files = f"--config.file={tmp_path}/prometheus.yaml", f"--storage.tsdb.path={tmp_path}/data"

    def api(route, **params):
        reply = answer(f"http://{address}/api/v1/{route}", **params)
        return reply.json()["data"] if reply and reply.is_success else None

    def has_data(query):
        query = re.sub(r"\$(instance|model)", ".*", query).replace("$__rate_interval", "5m")
        found = api("query", query=query)
        return found and any(math.isfinite(float(one["value"][1])) for one in found["result"])

    def await_alerts(*names):
        def active():
            return {one["labels"]["alertname"].removeprefix("Ledgerserve") for one in api("alerts")["alerts"]}

        wait_until(lambda: active() >= set(names), 120, f"the alerts {names}")

    def send(count):
        body = {"input_ids": [[5, 6] * 150] * count, "sampling_params": {"max_new_tokens": 400, "ignore_eos": True}}
        return server.http.post("/generate", json=body | {"routed_dp_rank": 0}).status_code

    with running(prometheus, *files, f"--web.listen-address={address}"), ThreadPoolExecutor() as pool:
        wait_until(lambda: has_data("sglang:num_queue_reqs"), 120)
        assert not api("alerts")["alerts"]
        assert [send(3), send(3)] == [200, 200]  # They outgrow the pool.
        measures = [re.sub(r" (>|==) [\d.]+$", "", expression) for expression in alerts().values()]
        for query in dashboard_queries() + measures:
            wait_until(lambda query=query: has_data(query), 30, query)
        for variable in dashboard()["templating"]["list"][1:]:
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            assert len(api(f"label/{label}/values", **{"match[]": series.replace("$model", ".*")})) == 1

        server.http.post("/pause_generation", json={"mode": "in_place"})
        waiting = pool.submit(send, 4)
        server.wait_for(lambda stats: stats["waiting"] == 4)
        assert send(1) == 503
        await_alerts("Retracts", "QueueFull", "LeftPaused")
        server.rank(0).kill()
        await_alerts("ReplicaLost")
        server.stop()
        waiting.exception()
        await_alerts("Down")
        assert {rule["health"] for rule in api("rules")["groups"][0]["rules"]} == {"ok"}


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_real_collector_passes_traces_on_also_after_it_was_away(launch, tiny_model, monkeypatch, tmp_path, protocol):
    pytest.importorskip("rotel")
    first, collector = free_ports(2), distribution("rotel").locate_file("rotel/rotel-agent")
    ports = {"grpc": f"127.0.0.1:{first}", "http/protobuf": f"127.0.0.1:{first + 1}"}
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", protocol)
    server = launch("--otlp-traces-endpoint", ports[protocol], "--cpu-threads", 1, model=tiny_model)

    def ask():
        headers = {"traceparent": f"00-{(name := uuid.uuid4().hex)}-00f067aa0ba902b7-01"}
        body = {"prompt": "Hello", "max_tokens": 4, "ignore_eos": True}
        server.http.post("/v1/completions", json=body, headers=headers).raise_for_status()
        return name

    with contextlib.closing(Receiver()) as behind:
        flags = "--otlp-grpc-endpoint", ports["grpc"], "--otlp-http-endpoint", ports["http/protobuf"]
        flags += "--otlp-exporter-endpoint", f"http://{behind.grpc_address}", "--pid-file", tmp_path / "pid"
        for _ in range(2):
            ask()
            with running(collector, "start", *flags):
                wait_until(lambda: answer(f"http://{ports['http/protobuf']}"))
                names = {span.name for span in behind.trace(ask())}
                assert names >= {"llm_request", "tokenize", "prefill_waiting", "prefill_forward", "decode_forward"}


def test_the_manifest_fits_the_schemas_of_kubernetes():
    subprocess.run([program("kubernetes-validate"), "--strict", DEPLOY / "kubernetes.yaml"], check=True)


def test_the_dockerfiles_pass_their_linter():
    unpinned = "--ignore", "DL3008", "--ignore", "DL3013"  # pyproject.toml has the versions.
    subprocess.run([program("hadolint"), *unpinned, *DEPLOY.glob("*.Dockerfile")], check=True)


@pytest.mark.timeout(3600)
def test_the_cpu_images_commands_install_a_server(launch, tiny_model, tmp_path):
    """Without an engine: in a folder, on this machine's Python and compiler."""

    def here(text):
        return re.sub(r"(?<![\w.])/(opt/ledgerserve|src)", rf"{tmp_path}/\1", text)

    (tmp_path / "src").mkdir()
    for keyword, rest in instructions("cpu"):
        if keyword == "COPY" and "--from" not in rest:
            subprocess.run(["cp", "-r", *here(rest).split()], cwd=DEPLOY.parent, check=True)
            for built in tmp_path.glob("src/**/*.so"):
                built.unlink()
        elif keyword == "RUN" and "apt-get" not in rest:
            subprocess.run(here(rest).replace("python3 -m", f"{sys.executable} -m"), shell=True, check=True)
    command, env = (tmp_path / "opt/ledgerserve/bin/ledgerserve", "serve"), {"HOME": str(tmp_path)}
    with contextlib.closing(Receiver()) as receiver:
        server = launch("--otlp-traces-endpoint", receiver.grpc_address, model=tiny_model, command=command, env=env)
        assert server.generate([5], max_new_tokens=2) and wait_until(lambda: receiver.spans)
        assert server.http.get("/server_info").json()["kernel_backend"] == "cpu"
