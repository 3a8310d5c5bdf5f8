"""The load generator against servers that are not ours, and that misbehave in known ways."""

import asyncio
import re
import socket
import subprocess
import sys
import threading
import time

import pytest

from ledgerserve.bench.datasets import BenchConversation
from ledgerserve.bench.dialects import RequestFormat
from ledgerserve.bench.load import LoadGenerator, open_session
from ledgerserve.bench.tokenizer import BenchTokenizer

FLAGS = "--backend openai --warmup-requests 0 --random-input-len 8 --random-output-len 50 --random-range-ratio 1"
DONE = b"data: [DONE]\n\n"
FINISH = {"choices": [{"text": "", "finish_reason": "length"}]}


def test_it_counts_the_tokens_received_not_those_asked_for(bench, foreign):
    run = bench(foreign.url, f"{FLAGS} --num-prompts 3 --cache-report")
    assert [request.body["max_tokens"] for request in foreign.requests] == [50] * 3
    assert (run.status, run.result["total_input_tokens"], run.result["total_output_tokens"]) == (0, 24, 6)
    assert run.result["cache_report"] is run.result["server_info"] is None
    assert "counted in words" in run.err


def test_comments_split_lines_and_a_usage_chunk_are_read(bench, foreign):
    usage = {"choices": [], "usage": {"prompt_tokens": 11, "completion_tokens": 5}}
    split = (b': keep-alive\r\n\r\ndata:{"choices": [{"text": "caf\xc3', 0.01, b'\xa9"}]}\r\n\r\n')
    foreign.answer = lambda request: request.stream(*split, " noir", FINISH, usage, DONE)
    result = bench(foreign.url, f"{FLAGS} --num-prompts 1 --output-details").result
    assert (result["generated_texts"], result["input_lens"], result["output_lens"]) == (["café noir"], [11], [5])
    assert result["total_output_tokens_retokenized"] == 2


SPECULATING = {"internal_states": [{"avg_spec_accept_length": 2.5}, {"avg_spec_accept_length": 1}]}


@pytest.mark.parametrize(
    ("info", "length"),
    [
        (SPECULATING, 2.5),
        ({"prefill": [{}], "decode": [SPECULATING]}, 2.5),
        ({"internal_states": [{}]}, None),
        ({"internal_states": {"of": "another kind"}}, None),
    ],
)
def test_the_accept_length_is_the_servers_when_it_gives_one(bench, foreign, info, length):
    foreign.pages["/server_info"] = info
    run = bench(foreign.url, f"{FLAGS} --num-prompts 1")
    assert run.result["accept_length"] == length
    assert re.findall(r"Accept length +(\S+)", run.out) == (["2.50"] if length else [])


BREAKS = {
    "the connection broke": lambda request: request.stream(" time", cut=True),
    "the stream ended before": lambda request: request.stream(" time", " year"),
    "the stream ended before the reply": lambda request: request.stream(DONE),
    "out of memory": lambda request: request.stream(" time", {"error": {"message": "out of memory"}}, DONE),
    "slot lost": lambda request: request.stream(" time", b'error: {"message": "slot lost"}\n\n', DONE),
    "finish_reason abort": lambda request: request.stream(" time", {"choices": [{"finish_reason": "abort"}]}, DONE),
    "cannot be read": lambda request: request.stream(" time", b"data: {oops\n\n", DONE),
    "HTTP 503: queue full": lambda request: request.whole(503, {"error": {"message": "queue full"}}),
    "refused with a 200": lambda request: request.whole(200, {"message": "refused with a 200"}),
    "the connection failed": lambda request: request.connection.shutdown(socket.SHUT_RDWR),
}


@pytest.mark.parametrize("error", BREAKS)
def test_a_broken_reply_is_a_failure_and_earns_no_tokens(bench, foreign, error):
    sound = foreign.answer
    foreign.answer = lambda request: (BREAKS[error] if len(foreign.requests) == 2 else sound)(request)
    run = bench(foreign.url, f"{FLAGS} --num-prompts 3 --max-concurrency 1 --output-details --goodput e2el:60000")
    result = run.result
    assert (run.status, result["completed"], result["failed"], result["total_output_tokens"]) == (1, 2, 1, 4)
    assert error in result["errors"][1] and error in run.out
    assert result["output_lens"] == [2, 0, 2] and result["slo_attainment"] == pytest.approx(2 / 3)


def test_a_silent_server_times_out_and_what_was_not_measured_is_null(bench, foreign):
    foreign.answer = lambda request: (request.stream(" time", cut=True), request.rfile.read())
    run = bench(foreign.url, f"{FLAGS} --num-prompts 1 --request-timeout 0.2")
    assert run.status == 1 and "sent nothing for 0.2 s" in run.out
    assert run.result["completed"] == 0 and run.result["median_ttft_ms"] is None


def test_a_server_that_never_reads_the_request_times_out():
    async def send(url):
        async with open_session({}, 0.2) as session, asyncio.timeout(20):
            generator = LoadGenerator(session, url, RequestFormat("/generate", "m", BenchTokenizer.of_words()))
            return await generator.run([BenchConversation("a" * 2**25, 1)])  # More than the sockets buffer.

    with socket.create_server(("127.0.0.1", 0)) as deaf:
        (reply,) = asyncio.run(send(f"http://127.0.0.1:{deaf.getsockname()[1]}")).replies
    assert "sent nothing for 0.2 s" in reply.error


def test_the_first_token_is_the_first_text_not_the_role(bench, foreign):
    role, thought = ({"choices": [{"delta": delta}]} for delta in ({"role": "assistant"}, {"reasoning_content": "Hm"}))
    foreign.answer = lambda request: request.stream(
        role, 0.1, thought, {"choices": [{"delta": {"content": "!"}}]}, DONE
    )
    result = bench(foreign.url, f"{FLAGS} --backend openai-chat --num-prompts 1 --output-details").result
    assert result["ttfts"][0] >= 0.1 and result["generated_texts"] == ["Hm!"]


def test_the_concurrency_cap_is_reached_and_kept(bench, foreign):
    three, sound = threading.Barrier(3, timeout=200), foreign.answer
    foreign.answer = lambda request: (three.wait(), sound(request))
    result = bench(foreign.url, f"{FLAGS} --num-prompts 9 --max-concurrency 3").result
    assert (result["completed"], result["max_concurrent_requests"]) == (9, 3)


def test_a_trace_is_sent_at_its_times_without_waiting_for_replies(bench, foreign, tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n2024-01-01 10:00:00,3,7\n2024-01-01 10:00:30,5,9\n")
    both, sound = threading.Barrier(2, timeout=200), foreign.answer
    foreign.answer = lambda request: (both.wait(), sound(request))
    started_s = time.monotonic()
    run = bench(foreign.url, f"{FLAGS} --dataset-name azure --trace-slowdown-factor 0.01 --dataset-path", trace)
    assert (run.result["completed"], run.result["request_rate"]) == (2, "trace")
    sent = {(len(r.body["prompt"].split()), r.body["max_tokens"]): r.arrived_s for r in foreign.requests}
    assert set(sent) == {(3, 7), (5, 9)} and sent[5, 9] - started_s >= 0.29


def test_later_turns_carry_the_real_answers_and_stop_at_a_failure(bench, foreign):
    sound = foreign.answer
    foreign.answer = lambda request: sound(request) if len(foreign.requests) < 3 else request.whole(500, {})
    data = "--dataset-name generated-shared-prefix --gsp-num-groups 1 --gsp-prompts-per-group 1 --gsp-num-turns 4"
    result = bench(foreign.url, f"{FLAGS} --backend openai-chat {data}").result
    assert (result["completed"], result["failed"]) == (2, 2)
    first, second, third = (request.body["messages"] for request in foreign.requests)
    assert second[:2] == [*first, {"role": "assistant", "content": " time year"}]
    assert third[:3] == second and [message["role"] for message in third[3:]] == ["assistant", "user"]


def test_request_flags_reach_the_server(bench, foreign, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sesame")
    flags = "--temperature 0.7 --top-p 0.9 --disable-ignore-eos --header X-Team=a=b --served-model-name"
    extra = '{"top_k": 5, "stream_options": null}'
    bench(foreign.url + "/v1/", f"{FLAGS} --num-prompts 1 {flags}", "our alias", "--extra-request-body", extra)
    [request] = foreign.requests
    assert request.path == "/v1/completions"
    assert (request.headers["Authorization"], request.headers["X-Team"]) == ("Bearer sesame", "a=b")
    sampling = {"temperature": 0.7, "top_p": 0.9, "top_k": 5, "max_tokens": 50}
    assert request.body == {"model": "our alias", "stream": True, "prompt": request.body["prompt"], **sampling}


def test_a_server_without_the_route_is_explained(bench, foreign):
    foreign.answer = lambda request: request.whole(404, {"detail": "Not Found"})
    run = bench(foreign.url)
    assert (run.status, run.results) == (2, []) and "needs --backend openai" in run.err
    run = bench(foreign.url, f"{FLAGS} --num-prompts 1 --flush-cache")
    assert (run.status, run.results) == (2, []) and "Leave out --flush-cache" in run.err


def test_a_servers_words_cannot_steer_the_terminal(bench, foreign):
    foreign.answer = lambda request: request.whole(500, {"error": "\x1b[2J[/red]gone"})
    assert r"1 failed: HTTP 500: \x1b[2J[/red]gone" in bench(foreign.url, f"{FLAGS} --num-prompts 1").out


def test_no_server_is_explained(bench):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        run = bench(f"127.0.0.1:{deaf.getsockname()[1]}", "--ready-check-timeout-sec 0")
    assert run.status == 2 and "No server was ready" in run.err and "--base-url" in run.err


@pytest.mark.parametrize("entry", [["ledgerserve.bench_serving"], ["ledgerserve", "bench"]], ids=" ".join)
def test_both_commands_run_without_torch(foreign, tiny_model, tmp_path, entry):
    start = ["-m", *entry] if len(entry) == 1 else ["-c", "from ledgerserve.cli import main; exit(main())", entry[1]]
    flags = [*FLAGS.split(), "--base-url", foreign.url, "--num-prompts", "2", "--apply-chat-template"]
    command = [sys.executable, "-X", "importtime", *start, *flags, "--tokenizer", tiny_model]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=250)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "aiohttp" in imported and not imported & {"torch", "transformers", "matplotlib"}
    assert "2/2" in done.stderr and len(list(tmp_path.glob("openai_*_random.jsonl"))) == 1


@pytest.mark.parametrize(
    ("distribution", "first_share"), [("distinct", 0.5), ("uniform", 0.5), ("skewed --lora-zipf-alpha 9", 0.9)]
)
def test_requests_are_shared_out_among_adapters(bench, foreign, distribution, first_share):
    flags = (
        "--backend openai --num-prompts 60 --random-input-len 2 --max-concurrency 4 --warmup-requests 0 --lora-name a b"
    )
    assert bench(foreign.url, f"{flags} --lora-request-distribution {distribution}").status == 0
    chosen = [(request.body["model"], request.body["lora_path"]) for request in foreign.requests]
    assert set(chosen) == {("a", "a"), ("b", "b")} and chosen.count(("a", "a")) / 60 == pytest.approx(
        first_share, abs=0.15
    )


@pytest.mark.parametrize(
    ("flags", "needed"),
    [
        ("--profile-steps 3", "--profile."),
        ("--image-count 2", "--dataset-name image"),
        ("--lora-request-distribution distinct", "--lora-name"),
        ("--backend vllm-embedding --temperature 1", "a --backend that generates"),
        ("--dataset-name image --backend openai", "a chat back end"),
    ],
)
def test_a_flag_for_another_kind_of_load_is_refused(bench, foreign, flags, needed):
    run = bench(foreign.url, flags)
    assert run.status == 2 and needed in run.err and not foreign.requests
