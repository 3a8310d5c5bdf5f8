"""What every script shares: starting and stopping servers, timing a workload over HTTP, and formatting figures."""

import argparse
import json
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import median
from typing import IO, Any

import psutil
import uvloop
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError

from benchmark.workloads import WARM_UP, Workload
from ledgerserve.bench.datasets import BenchConversation
from ledgerserve.bench.dialects import RequestFormat, error_message
from ledgerserve.bench.load import LoadGenerator, TimedRun, open_session
from ledgerserve.bench.tokenizer import BenchTokenizer
from ledgerserve.protocol.errors import ConfigError, LedgerserveError

MODELS = {"135M": "HuggingFaceTB/SmolLM2-135M-Instruct", "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct"}
TIMEOUT_S = 900
MIB = 2**20
_MODEL_FILES = ["config.json", "generation_config.json", "*token*.json", "model*.safetensors*"]

load_tokenizer = cache(BenchTokenizer.load)
# A proxy set in the environment must not come between us and loopback.
_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


class BenchmarkError(LedgerserveError):
    """A measurement that cannot be made, or whose result cannot be trusted."""


@dataclass(frozen=True)
class Server:
    url: str
    model: str
    pid: int

    def call(self, route: str, body: dict[str, Any] | None = None) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + route, data, {"Content-Type": "application/json"})
        try:
            with _open(request, timeout=TIMEOUT_S) as response:
                return bytes(response.read())
        except urllib.error.HTTPError as error:
            raise BenchmarkError(f"{route} answered HTTP {error.code}: {error_message(error.read())}") from None

    def processes(self) -> list[psutil.Process]:
        """The front end first."""
        parent = psutil.Process(self.pid)
        return [parent, *parent.children(recursive=True)]

    def info(self) -> dict[str, Any]:
        return dict(json.loads(self.call("/server_info")))

    def run(self, conversations: Sequence[BenchConversation], concurrency: int, **fields: Any) -> TimedRun:
        """Streams /v1/completions with bench_serving's load generator; `fields` are added to each request."""
        request_format = RequestFormat("/v1/completions", self.model, load_tokenizer(self.model), extra_body=fields)

        async def send() -> TimedRun:
            async with open_session({}, TIMEOUT_S) as session:
                return await LoadGenerator(session, self.url, request_format).run(conversations, concurrency)

        run = uvloop.run(send())
        if errors := [reply.error for reply in run.replies if reply.error]:
            raise BenchmarkError(f"{len(errors)} of {len(run.replies)} requests failed, the first with: {errors[0]}")
        return run

    def rate(self, workload: Workload, seed: int, **fields: Any) -> float:
        prompts = workload.prompts(load_tokenizer(self.model), seed)
        conversations = [BenchConversation(text, workload.output_tokens) for text in prompts]
        run = self.run(conversations, workload.concurrency, **fields)
        lengths = [(reply.prompt_tokens, reply.output_tokens) for reply in run.replies]
        return checked_rate(workload, lengths, run.duration_s)


def checked_rate(workload: Workload, lengths: Sequence[Sequence[int | None]], duration_s: float) -> float:
    """Tokens/s, provided that the engine did the very work that the others do."""
    expected = (workload.prompt_tokens, workload.output_tokens)
    if len(lengths) != workload.requests or any(tuple(pair) != expected for pair in lengths):
        raise BenchmarkError(f"{workload.name} is {workload.describe()}, but the engine counted (in, out) {lengths}.")
    return workload.counted_tokens / duration_s


@dataclass(frozen=True)
class Child:
    process: subprocess.Popen[bytes]
    log: IO[bytes]

    def failure(self, what: str) -> BenchmarkError:
        self.log.seek(0)
        return BenchmarkError(f"{what}. Its output ended:\n{self.log.read()[-2000:].decode(errors='replace')}")


@contextmanager
def child(command: Sequence[str | Path], *, piped: bool = False) -> Iterator[Child]:
    with tempfile.TemporaryFile() as log:
        stdin, stdout = (subprocess.PIPE, subprocess.PIPE) if piped else (subprocess.DEVNULL, log.fileno())
        with subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=log) as process:
            try:
                yield Child(process, log)
            finally:
                process.terminate()
                try:
                    process.wait(10)
                except subprocess.TimeoutExpired:
                    process.kill()


@contextmanager
def http_server(command: Sequence[str | Path], model: str, start_s: float = TIMEOUT_S) -> Iterator[Server]:
    """Runs `command` on a free port of loopback, and yields when it is healthy."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with child([*command, "--host", "127.0.0.1", "--port", str(port)]) as started:
        server = Server(f"http://127.0.0.1:{port}", model, started.process.pid)
        deadline = time.monotonic() + start_s
        while not _is_healthy(server):
            if started.process.poll() is not None or time.monotonic() > deadline:
                raise started.failure(f"{' '.join(map(str, command))} did not start")
            time.sleep(0.05)
        yield server


def _is_healthy(server: Server) -> bool:
    try:
        server.call("/health")
    except (BenchmarkError, OSError):
        return False
    return True


@cache
def model_folder(model: str) -> Path:
    if Path(model).exists():
        return Path(model)
    try:
        return Path(snapshot_download(model, allow_patterns=_MODEL_FILES))
    except (HFValidationError, OSError) as error:
        raise BenchmarkError(f"{model!r} is not a folder, and the hub did not give it: {error}") from None


def launch_command(model: str, bits: int, flags: Sequence[str]) -> list[str]:
    quantization = ["--quantization", "int8"] if bits == 8 else []
    return [sys.executable, "-m", "ledgerserve.launch_server", "--model-path", model, *quantization, *flags]


@contextmanager
def ledgerserve(model: str, bits: int = 16, flags: Sequence[str] = (), file: Path | None = None) -> Iterator[Server]:
    """Our server with its default settings but for `flags`, warmed up. It may read `model` from a GGUF `file`."""
    with http_server(launch_command(str(file or model), bits, flags), model) as server:
        if server.info()["kernel_backend"] == "reference" and "reference" not in flags:
            raise BenchmarkError("The kernels are not built, so this would time plain PyTorch. Reinstall with g++.")
        server.rate(WARM_UP, seed=0)
        yield server


def script_parser(name: str, description: str | None, *, rounds: int | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m benchmark.{name}", description=description)
    parser.add_argument("--model", type=lambda name: MODELS.get(name, name), default="135M", help="135M, 1.7B or any")
    if rounds:
        parser.add_argument("--rounds", type=positive, default=rounds, help=f"the median is given (default: {rounds})")
    return parser


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{value} is less than 1")
    return value


def median_and_range(values: Sequence[float], digits: int = 0) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def table(header: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [header, ["---"] * len(header), *body])


def run_script(main: Callable[[], None]) -> None:
    # As an exception, so that `timeout` and `kill` stop the servers too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        main()
    except (BenchmarkError, ConfigError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
