"""The worst request that each limit allows: how far it raises the server's memory, and how long it stalls others.

The model is cut to one narrow layer with a context of 128k, and keeps its tokenizer, so that what is measured is the
server's work and not the forward pass. Each case gets a new server, since memory that one freed would hide the next's.
"""

import gzip
import json
import random
import re
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from benchmark.harness import MIB, BenchmarkError, Server, http_server, launch_command, run_script, script_parser, table
from ledgerserve.frontend import limits

CONTEXT, VOCABULARY = 2**17, 49_000
SHAPE = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "head_dim": 64}
SHAPE |= {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": CONTEXT}
FLAGS = ["--load-format", "dummy", "--json-model-override-args", json.dumps(SHAPE), "--cpu-threads", "1"]
FLAGS += ["--max-total-tokens", str(2 * CONTEXT), "--chunked-prefill-size", "256"]
CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
FULL = limits.MAX_BODY_BYTES - MIB
LISTED = {"token_ids_logprob": list(range(limits.MAX_LISTED_IDS))}
HELLO = [{"role": "user", "content": "Hello"}]


@dataclass(frozen=True)
class Case:
    name: str
    route: str
    body: Callable[[], dict[str, Any]]
    clients: int = 1
    reads: bool = True
    gzipped: bool = False
    seconds: float = 60  # Then its clients hang up.


def prose(chars: int) -> str:
    words = random.Random(0).choices(re.findall(r"\w+,?", __doc__), k=chars // 3)
    return " ".join(words)[:chars]


def short(**fields: Any) -> dict[str, Any]:
    return {"prompt": "Hello", "max_tokens": 2} | fields


def biases() -> dict[str, float]:
    return {str(token): 0.5 for token in range(VOCABULARY)}


def alternatives(n: int, tokens: int, **fields: Any) -> dict[str, Any]:
    sampling = {"n": n, "max_new_tokens": tokens, "ignore_eos": True}
    scores = {"return_logprob": True, "top_logprobs_num": limits.MAX_TOP_LOGPROBS}
    return {"text": "Hello", "sampling_params": sampling} | scores | fields


CASES = [
    Case("nothing: a short request", COMPLETIONS, short),
    Case("regex: 250 classes, 10,000 times", COMPLETIONS, lambda: short(stop_regex=f"({'[ab]' * 250}){{10000}}")),
    Case("regex: 19 nested repeats", COMPLETIONS, lambda: short(stop_regex="(?:" * 19 + "a" + ")+" * 19)),
    Case("regex: the largest accepted", COMPLETIONS, lambda: short(stop_regex=f"({'[ab]' * 8}){{9000}}")),
    Case("regex: 64 prompts share one", COMPLETIONS, lambda: short(prompt=["a"] * 64, stop_regex="(ab){10000}")),
    Case("regex: endless recursion", COMPLETIONS, lambda: short(stop_regex="((?1))a")),
    Case("text: 10 MB", COMPLETIONS, lambda: short(prompt=prose(10**7))),
    Case("text: 10 MB without spaces", CHAT, lambda: {"messages": [{"role": "user", "content": "ab" * 5 * 10**6}]}),
    Case("text: 10 MB of digits", COMPLETIONS, lambda: short(prompt="7" * 10**7)),
    Case("text: 4 MB of blanks, which fit", COMPLETIONS, lambda: short(prompt=" " * 4 * 10**6), seconds=20),
    Case("text: 31 MiB with an emoji", COMPLETIONS, lambda: short(prompt="😀" + prose(FULL))),
    Case("tokenize: 2M characters", "/tokenize", lambda: {"prompt": prose(limits.MAX_TOKENIZE_CHARS)}),
    Case("tokenize: 2M of Chinese", "/tokenize", lambda: {"prompt": "账本" * (limits.MAX_TOKENIZE_CHARS // 2)}),
    Case("detokenize: 1M ids", "/detokenize", lambda: {"tokens": [1000] * limits.MAX_DETOKENIZE_TOKENS}),
    Case("choices: 49,000 biases, n 128", COMPLETIONS, lambda: short(logit_bias=biases(), n=limits.MAX_N)),
    Case("choices: 49,000 biases, 256 prompts", COMPLETIONS, lambda: short(logit_bias=biases(), prompt=["a"] * 256)),
    Case("choices: 130,000 ids, n 128", COMPLETIONS, lambda: short(prompt=[1000] * 130_000, n=128), seconds=5),
    Case("body: 31 MiB of ids", GENERATE, lambda: {"input_ids": [1000] * (FULL // 5)}),
    Case("body: the same, gzipped", GENERATE, lambda: {"input_ids": [1000] * (FULL // 5)}, gzipped=True),
    Case("body: 16M ids that fit", GENERATE, lambda: {"input_ids": [[7] * 127_000] * 128}, seconds=30),
    Case("body: 31 MiB of short strings", COMPLETIONS, lambda: short(prompt=["ab"] * (FULL // 5))),
    Case("body: 31 MiB of empty objects", COMPLETIONS, lambda: short(x=[{}] * (FULL // 3))),
    Case("body: 690,000 keys", COMPLETIONS, lambda: short(logit_bias={str(key): 0.5 for key in range(690_000)})),
    Case("body: 190,000 messages", CHAT, lambda: {"messages": HELLO * 190_000}),
    Case("output: 8 streams, unread", GENERATE, lambda: alternatives(8, 4000, stream=True), 8, False, seconds=25),
    Case("output: 64 replies, unread", GENERATE, lambda: alternatives(1, 400, **LISTED), 64, False, seconds=40),
    Case("output: 4M logprobs", GENERATE, lambda: alternatives(128, 250)),
    Case(
        "output: 1M on chat",
        CHAT,
        lambda: short(messages=HELLO, n=128, max_tokens=390, ignore_eos=True, logprobs=True, top_logprobs=20),
    ),
    Case(
        "output: 4M of a prompt, streamed",
        GENERATE,
        lambda: alternatives(1, 1, stream=True, logprob_start_len=0, text=" a" * 3600, **LISTED),
    ),
]


def request_bytes(route: str, body: dict[str, Any], *, gzipped: bool = False) -> bytes:
    data = json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode()
    data, coding = (gzip.compress(data, 1), "gzip") if gzipped else (data, "identity")
    head = f"POST {route} HTTP/1.1\r\nHost: benchmark\r\nConnection: close\r\nContent-Encoding: {coding}\r\n"
    return f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data


def connect(server: Server) -> socket.socket:
    return socket.create_connection(("127.0.0.1", urlsplit(server.url).port or 0))


def send(server: Server, case: Case, request: bytes) -> str:
    """Gives the status, if one came in time."""
    deadline, head = time.monotonic() + case.seconds, b""
    with connect(server) as connection, suppress(TimeoutError, ConnectionError):
        connection.sendall(request)
        time.sleep(0 if case.reads else case.seconds)
        while True:
            connection.settimeout(max(deadline - time.monotonic(), 0.1))
            data = connection.recv(MIB)
            head = head or data
            if not data or time.monotonic() > deadline:
                break
    return head[9:12].decode() or "left open"


def watch_stream(connection: socket.socket, done: threading.Event) -> list[float]:
    times = [time.monotonic()]
    while not done.is_set():
        if not connection.recv(MIB):
            raise BenchmarkError("The other stream ended before the case did.")
        times.append(time.monotonic())
    return times


def watch_health(server: Server, done: threading.Event) -> float:
    longest_s = 0.0
    while not done.wait(0.005):
        began = time.monotonic()
        server.call("/health")
        longest_s = max(longest_s, time.monotonic() - began)
    return longest_s


def peaks_mib(server: Server, *, reset: bool = False) -> dict[int, float]:
    """By process: the kernel's high-water marks, which miss no peak. They need not coincide, so their sum errs high."""
    peaks = {}
    for process in server.processes():
        if reset:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")
        peaks[process.pid] = (
            int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) / 1024
        )
    return peaks


def measure(model: str, case: Case) -> list[str]:
    request, done = request_bytes(case.route, case.body(), gzipped=case.gzipped), threading.Event()
    other = short(stream=True, max_tokens=CONTEXT - 8, ignore_eos=True, return_token_ids=True)
    with ExitStack() as stack:
        server = stack.enter_context(http_server(launch_command(model, 16, FLAGS), model))
        server.call(CHAT, {"messages": HELLO, "max_tokens": 2})
        (stream := stack.enter_context(connect(server))).sendall(request_bytes(COMPLETIONS, other))
        stream.recv(MIB)
        pool, before = stack.enter_context(ThreadPoolExecutor(case.clients + 2)), peaks_mib(server, reset=True)
        stack.callback(done.set)
        times, health_s = pool.submit(watch_stream, stream, done), pool.submit(watch_health, server, done)
        statuses = set(pool.map(lambda _: send(server, case, request), range(case.clients)))
        time.sleep(0.3)  # Freeing takes time too.
        done.set()
        gap_s = max(later - earlier for earlier, later in pairwise(times.result()))
        rises = {pid: peak - before.get(pid, 0) for pid, peak in peaks_mib(server).items()}
        figures = sum(rises.values()), rises[server.pid], 1000 * gap_s, 1000 * health_s.result()
    return [case.name, ", ".join(sorted(statuses)), *(f"{figure:.0f}" for figure in figures)]


def main() -> None:
    parser = script_parser("worst_requests", __doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases whose names match")
    args = parser.parse_args()
    print(table(["Request", "Status", "Peak MiB", "Front end", "Longest gap, ms", "Slowest `/health`, ms"], []), end="")
    for case in CASES:
        if re.search(args.only, case.name):
            print(f"| {' | '.join(measure(args.model, case))} |", flush=True)


if __name__ == "__main__":
    run_script(main)
