"""The request log, the traces and the metrics of one server with a small pool. Its last test stops it."""

import contextlib
import json
import re
import time
import uuid
from collections import Counter

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.dialects import backtracking
from support.otlp import Receiver
from support.server import wait_until

from ledgerserve.config.observability import collector_of
from ledgerserve.config.parse import make_config
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.runtime.background import Background
from ledgerserve.runtime.http import listening

PARENT = "00f067aa0ba902b7"
HOSTILE = 'héllo 世界\n[2030-01-01 00:00:00] Finish: \x1b[2J\x7f\x85\u2028\u202e\U000e0001\\ "%s'


@pytest.fixture(scope="module")
def receiver():
    with contextlib.closing(Receiver()) as receiver:
        yield receiver


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("requests") / "new"


@pytest.fixture(scope="module")
def _server(launch_for_module, tiny_model, receiver, folder):
    return launch_for_module(
        *("--enable-trace", "--otlp-traces-endpoint", receiver.grpc_address, "--otlp-service-name", "chat"),
        *("--log-requests-target", "stdout", folder, "--chunked-prefill-size", 256, "--max-total-tokens", 3008),
        *("--drain-delay", 600, "--cpu-threads", 1),
        model=tiny_model,
    )


@pytest.fixture
def observed(_server):
    configure(_server, log_requests=False, log_requests_level=2, log_requests_format="json", log_level="info")
    assert _server.http.get("/set_trace_level?level=3").text == "success"
    yield _server
    assert "Traceback" not in _server.log


def configure(server, **changes):
    assert changes.items() <= server.http.post("/configure_logging", json=changes).json().items()


def ask(server, body, route="/generate", flags="01", **headers):
    """Gives the reply, whose request id is also the id of its trace."""
    name = uuid.uuid4().hex
    headers = {"traceparent": f"00-{name}-{PARENT}-{flags}", "X-Request-Id": name} | headers
    return server.http.post(route, json=body, headers=headers), name


def prompt(text="Hi", tokens=5, **sampling):
    sampling |= {"max_new_tokens": tokens, "ignore_eos": True}
    return {"text" if isinstance(text, str) else "input_ids": text, "sampling_params": sampling}


def entries(text, name):
    lines = [line for line in text.splitlines() if name in line and '"event"' in line]
    return [json.loads(re.fullmatch(r"\[[\d :-]{19}\] (.*)", line)[1]) for line in lines]


def logged(server, name):
    return wait_until(lambda: len(found := entries(server.log, name)) == 2 and found)


def test_each_level_of_the_log_adds_what_it_says(observed, folder):
    text = "private " + "ab" * 1100 + " end"
    ask(observed, prompt(text))
    for level in range(4):
        configure(observed, log_requests=True, log_requests_level=level)
        assert level > 2 or "private" not in observed.log
        reply, name = ask(observed, prompt(text, temperature=0.5) | {"cache_salt": "sesame"})
        (received, finished), reply = logged(observed, name), reply.json()
        given, out = received["obj"], finished["out"]
        assert (received["event"], finished["event"]) == ("request.received", "request.finished")
        assert received["rid"] == reply["meta_info"]["id"] and finished["obj"] == given
        assert out["meta_info"]["completion_tokens"] == 5 and out["meta_info"]["finish_reason"] == {"type": "length"}
        assert given.get("sampling_params", {}).get("temperature") == (0.5 if level else None)
        assert given.get("text") == [None, None, f"{text[:1024]}...{text[-1024:]}", text][level]
        assert out.get("output_ids") == (reply["output_ids"] if level > 1 else None)
        assert entries(next(folder.glob("*_0.log")).read_text(), name) == [received, finished]
    assert "sesame" not in observed.log


def test_a_prompt_stays_text_in_both_formats(observed):
    configure(observed, log_requests=True)
    _, name = ask(observed, prompt(HOSTILE))
    assert logged(observed, name)[0]["obj"]["text"] == HOSTILE
    configure(observed, log_requests_format="text")
    _, name = ask(observed, prompt(HOSTILE), **{"X-SMG-Routing-Key": "tenant-7"})
    lines = [line for line in observed.log.split("\n") if name in line and "héllo 世界" in line and "tenant-7" in line]
    assert [line.split()[2] for line in lines] == ["Receive:", "Finish:"]
    assert all(line.isprintable() for line in observed.log.split("\n"))


def test_every_end_is_reported_as_the_client_saw_it(observed, receiver):
    def ends(name):
        outs = logged(observed, name)[1]["out"]
        (root,) = (span for span in receiver.trace(name) if span.name == "llm_request")
        infos = [out["meta_info"] for out in (outs if isinstance(outs, list) else [outs])]
        assert root.about["gen_ai.response.finish_reasons"] == [info["finish_reason"]["type"] for info in infos]
        return [(info["finish_reason"]["type"], info["completion_tokens"]) for info in infos], root.error

    configure(observed, log_requests=True)
    failing = {"prompt": "a"} | backtracking(observed)
    stopping = failing | {"stop_regex": None, "stop": "QQQ", "n": 2}
    assert ends(ask(observed, stopping, "/v1/completions")[1]) == ([("stop", 3)] * 2, "")
    assert "takes too long" in ends(ask(observed, failing, "/v1/completions")[1])[1]
    name, endless = uuid.uuid4().hex, prompt(tokens=3000) | {"stream": True, "rid": "taken"}
    observed.http.post("/pause_generation", json={"mode": "in_place"})
    headers = {"traceparent": f"00-{name}-{PARENT}-01", "X-Request-Id": name}
    with observed.http.stream("POST", "/generate", json=endless, headers=headers):
        refused = ends(ask(observed, endless)[1])
    assert refused[0] == [("error", 0)] and "still running" in refused[1]
    assert ends(name) == ([("abort", 0)], "")
    observed.http.post("/continue_generation")


def test_the_log_level_changes_and_no_request_chooses_a_file(observed):
    assert observed.http.post("/configure_logging", json={"log_level": "WARNING"}).json()["log_level"] == "warning"
    quiet, loud = ask(observed, prompt())[1], ask(observed, {})[1]
    wait_until(lambda: loud in observed.log)
    assert quiet not in observed.log
    for body in ({"log_requests_target": ["/tmp"]}, {"dump_requests_folder": "/tmp"}, {"log_requests_level": 4}):
        assert observed.http.post("/configure_logging", json=body).json()["error"]["param"] in body


def test_a_trace_follows_its_parent_through_queue_prefill_and_decode(observed, receiver):
    before_ns = time.time_ns()
    reply, name = ask(observed, prompt([7] * 600, 50, temperature=0.5), tracestate="vendor=1")
    spans = receiver.trace(name)
    named = {span.name: span for span in spans}
    root, stages = named["llm_request"], ["tokenize", "prefill_waiting", "prefill_forward", "decode_forward"]
    counts = {"chunked_prefill": 3, "decode_loop": 32, "llm_request": 1, "request_process": 1}
    assert Counter(span.name for span in spans) == dict.fromkeys(stages, 1) | counts
    assert (root.parent, root.state, root.about["service.name"]) == (PARENT, "vendor=1", "chat")
    assert {named[stage].parent for stage in stages} == {root.id}
    assert named["chunked_prefill"].parent == named["prefill_forward"].id
    times = [at for stage in stages for at in (named[stage].start_ns, named[stage].end_ns)]
    times = [before_ns - 10**7, root.start_ns, *times, root.end_ns, time.time_ns()]
    assert times == sorted(times)
    about = {key.removeprefix("gen_ai."): value for key, value in root.about.items()}
    expected = {"request.id": reply.json()["meta_info"]["id"], "request.temperature": 0.5, "request.max_tokens": 50}
    expected |= {"usage.prompt_tokens": 600, "usage.completion_tokens": 50, "response.model": observed.model}
    assert expected.items() <= about.items()
    parts = (about[f"latency.time_in_{part}"] for part in ("queue", "model_prefill", "model_decode"))
    assert 0 < sum(parts) < about["latency.e2e"]


def test_the_level_and_the_parent_decide_what_is_traced(observed, receiver):
    unsampled = ask(observed, prompt(), flags="00")[1]
    assert ask(observed, prompt() | {"rid": "orphan"}, traceparent="00-zz", tracestate="= =")[0].status_code == 200
    observed.http.post("/set_trace_level?level=0")
    off = ask(observed, prompt())[1]
    observed.http.post("/set_trace_level?level=1")
    spans = receiver.trace(ask(observed, prompt() | {"text": ["private", "b"]})[1], prompts=2)
    names = "llm_request", "tokenize", "prefill_waiting", "prefill_forward", "decode_forward"
    assert Counter(span.name for span in spans) == dict.fromkeys(names, 2) and "private" not in str(spans)
    assert not [span for span in receiver.spans if span.trace in (unsampled, off)]
    assert [span.parent for span in receiver.spans if span.about.get("gen_ai.request.id") == "orphan"] == [""]
    assert observed.http.get("/set_trace_level?level=4").status_code == 400


def test_metrics_count_lengths_stages_and_retractions(observed):
    def scrape():
        totals = Counter()
        for family in text_string_to_metric_families(observed.http.get("/metrics").text):
            for sample in family.samples:
                part = sample.labels.get("le", "") + sample.labels.get("stage", "")
                totals[f"{sample.name.removeprefix('sglang:')} {part}".strip()] += sample.value
        return totals

    before = scrape()
    for _ in range(2):
        observed.generate([8] * 300, max_new_tokens=5, ignore_eos=True)
    expected = {"prompt_tokens_histogram_sum": 600, "uncached_prompt_tokens_histogram_sum": 300 + 12}
    expected |= {"prompt_tokens_histogram_bucket 300.0": 2, "prompt_tokens_histogram_bucket 100.0": 0}
    expected |= {"generation_tokens_histogram_sum": 10, "num_retractions_bucket 0.0": 2}
    for stage in ("request_process", "prefill_waiting", "prefill_forward", "chunked_prefill", "decode_forward"):
        expected[f"per_stage_req_latency_seconds_count {stage}"] = 2
    done = scrape() - before
    assert {name: done[name] for name in expected} == expected

    stream = observed.events("/generate", prompt([9] * 10, 2990))
    next(stream)
    observed.http.post("/pause_generation", json={"mode": "retract"})
    paused = scrape()
    stream.close(), observed.assert_balanced(), observed.http.post("/continue_generation")
    done = scrape() - before
    assert paused["num_paused_reqs"] == paused["num_retracted_reqs"] == done["num_retractions_sum"] == 1
    assert done["num_retracted_input_tokens_total"] == 10
    assert done["num_retracted_output_tokens_total"] == done["generation_tokens_total"] - 10 > 0


def test_embeddings_are_logged_and_traced_over_http(receiver, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf")
    settings = {"log_requests": True, "log_requests_target": [str(tmp_path / "log")], "cpu_threads": 1}
    settings |= {"is_embedding": True, "max_total_tokens": 256}
    settings |= {"model_path": tiny_model, "otlp_traces_endpoint": receiver.http_address, "port": 0}
    with contextlib.closing(Background(lambda: listening(make_config(settings)))) as running:
        httpx.post(f"{running.value.url}/v1/embeddings", json={"input": "bees"}).raise_for_status()
    spans = wait_until(lambda: [span for span in receiver.spans if span.about["service.name"] == "ledgerserve"])
    assert "prefill_forward" in (names := {span.name for span in spans}) and "decode_forward" not in names
    assert next((tmp_path / "log").iterdir()).read_text().count('"text": "bees"') == 2


def test_flags_that_cannot_work_are_refused_at_once(monkeypatch):
    assert collector_of(make_config({"otlp_traces_endpoint": "grpc://[::1]:4317/"})) == ("grpc", "http://[::1]:4317")
    for name, value in (
        *(("otlp_traces_endpoint", given) for given in ("", "host:port", "https://me:sesame@host")),
        ("otlp_service_name", "chat"),
        ("log_requests_target", [f"{__file__}/below"]),
    ):
        with pytest.raises(ConfigError, match=name.replace("_", "-")) as refusal:
            make_config({name: value})
        assert "sesame" not in str(refusal.value)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    with pytest.raises(ConfigError, match="OTEL_EXPORTER_OTLP_PROTOCOL"):
        make_config({"enable_trace": True})


def test_without_its_collector_it_serves_on_and_after_sigterm_only_readiness_fails(observed, receiver):
    receiver.close()
    assert ask(observed, prompt())[0].status_code == 200
    wait_until(lambda: receiver.grpc_address in observed.log)
    observed.process.terminate()
    wait_until(lambda: observed.http.get("/ready").status_code == 503)
    assert [observed.http.get(route).status_code for route in ("/ping", "/health")] == [503, 200]
    assert ask(observed, prompt())[0].status_code == 200
    observed.process.terminate()
    assert observed.process.wait(60) == 0
