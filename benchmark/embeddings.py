"""Embeddings a second over HTTP, against sentence-transformers and ONNX Runtime in-process and llama.cpp's server.

The engines take turns. A peer's figure is that of its fastest settings.
"""

import argparse
import base64
import json
import random
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import hf_hub_download, snapshot_download
from tokenizers import Tokenizer

from benchmark.harness import (
    TIMEOUT_S,
    BenchmarkError,
    child,
    http_server,
    launch_command,
    median_and_range,
    positive,
    run_script,
    table,
)
from benchmark.limits import usable_cpus
from benchmark.peers import DEFAULT_CACHE, GGUF_TYPES, PeerCache

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
OURS, LIBRARY, ONNX, LLAMA = "ledgerserve", "sentence-transformers", "onnxruntime", "llama.cpp"

Measure = Callable[[list[list[str]]], tuple[float, list[float]]]  # The seconds for these batches, and the first vector.


class Workload(NamedTuple):
    tokens: int  # In each text, with the special ones.
    texts: int
    batch: int  # Of a request. In-process peers also try smaller ones, which stay in the cache.


class Engine(NamedTuple):
    name: str
    bits: int
    measure: Measure
    in_process: bool = False


class Figure(NamedTuple):
    rate: float
    cosine: float  # Of its first vector and the first engine's.


WORKLOADS = {"queries": Workload(12, 300, 1), "passages": Workload(256, 128, 128)}


def make_texts(folder: Path, workload: Workload, seed: int) -> list[str]:
    """Of words that are one token each."""
    vocabulary, rng = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab(), random.Random(seed)
    words = sorted(word for word in vocabulary if word.isascii() and word.isalpha())
    return [" ".join(rng.choices(words, k=workload.tokens - 2)) for _ in range(workload.texts)]


@contextmanager
def over_http(command: list[str | Path]) -> Iterator[Measure]:
    def measure(batches: list[list[str]]) -> tuple[float, list[float]]:
        vectors, started = [], time.perf_counter()
        with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=TIMEOUT_S)) as connection:
            for batch in batches:
                body = json.dumps({"input": batch, "encoding_format": "base64"}).encode()
                connection.request("POST", "/v1/embeddings", body, {"Content-Type": "application/json"})
                if "data" not in (reply := json.loads(connection.getresponse().read())):
                    raise BenchmarkError(f"{command[0]} answered {reply}")
                vectors += [array("f", base64.b64decode(one["embedding"])) for one in reply["data"]]
        return time.perf_counter() - started, vectors[0].tolist()

    with http_server(command, MODEL) as server:
        yield measure


@contextmanager
def in_process(cache: PeerCache, **settings: Any) -> Iterator[Measure]:
    def measure(batches: list[list[str]]) -> tuple[float, list[float]]:
        assert worker.process.stdin and worker.process.stdout
        worker.process.stdin.write(json.dumps(batches).encode() + b"\n")
        worker.process.stdin.flush()
        if not (line := worker.process.stdout.readline()):
            raise worker.failure("A peer stopped")
        seconds, vector = json.loads(line)
        return seconds, vector

    script, given = Path(__file__).with_name("embedding_worker.py"), settings | {"threads": usable_cpus()}
    with child([cache.embedding_python(), "-P", script, json.dumps(given)], piped=True) as worker:
        yield measure


def start(stack: ExitStack, cache: PeerCache, folder: Path, peers: list[str], widths: list[int]) -> Iterator[Engine]:
    if LIBRARY in peers:
        yield Engine(LIBRARY, 32, stack.enter_context(in_process(cache, folder=str(folder))), in_process=True)
    for bits in widths:
        command = launch_command(str(folder), bits, ["--dtype", "float32"] if bits == 32 else [])
        yield Engine(OURS, bits, stack.enter_context(over_http([*command])))
        for weights in GGUF_TYPES.get(bits, ("f32",)) if LLAMA in peers else ():
            for flash in ("on", "off"):
                flags = f"--embeddings --pooling mean -t {usable_cpus()} -fa {flash} -np 2 -c 1024 --cache-ram 0"
                files: list[str | Path] = [cache.llama_program("llama-server"), "-m", cache.gguf_model(MODEL, weights)]
                yield Engine(LLAMA, bits, stack.enter_context(over_http([*files, *flags.split()])))
    # On a CPU, ONNX Runtime widens 16-bit weights, so float32 is its best for that width too.
    for bits in dict.fromkeys(8 if bits == 8 else 32 for bits in widths) if ONNX in peers else ():
        settings = {"folder": str(folder), "graph": hf_hub_download(ONNX_MODEL, "onnx/model.onnx"), "bits": bits}
        yield Engine(ONNX, bits, stack.enter_context(in_process(cache, **settings)), in_process=True)


def take_turns(engines: list[Engine], texts: list[str], batch: int) -> dict[tuple[str, int], Figure]:
    best: dict[tuple[str, int], Figure] = {}
    expected = None
    for name, bits, measure, is_in_process in engines:
        for size in {batch, *(min(size, batch) for size in (2, 8) if is_in_process)}:
            time.sleep(0.2)  # The threads of the engine before stop spinning.
            seconds, vector = measure([texts[first : first + size] for first in range(0, len(texts), size)])
            expected = expected or vector
            figure = Figure(len(texts) / seconds, sum(a * b for a, b in zip(vector, expected, strict=True)))
            if figure.cosine < 0.7:
                raise BenchmarkError(f"{name} and {engines[0].name} give different vectors.")
            best[name, bits] = max(best.get((name, bits), figure), figure)
    return best


def row(own: dict[str, list[Figure]]) -> list[str]:
    rates = [median_and_range([figure.rate for figure in own[name]], 1) for name in WORKLOADS]
    return [*rates, f"{min(figure.cosine for figures in own.values() for figure in figures):.4f}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.embeddings", description=__doc__)
    parser.add_argument("--cache-dir", type=Path, default=DEFAULT_CACHE, help="where peers and their models are kept")
    parser.add_argument("--peers", nargs="*", choices=(LIBRARY, ONNX, LLAMA), default=[LIBRARY, ONNX, LLAMA])
    parser.add_argument("--widths", nargs="+", type=int, choices=(32, 16, 8), default=[16, 8], help="bits per weight")
    parser.add_argument("--rounds", type=positive, default=3, help="the median is given (default: 3)")
    parser.add_argument("--share", type=float, default=1.0, help="of each workload's texts, for a quick run")
    args = parser.parse_args()
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    figures = defaultdict[tuple[str, int], dict[str, list[Figure]]](lambda: defaultdict(list))
    with ExitStack() as stack:
        engines = list(start(stack, PeerCache(args.cache_dir.resolve()), folder, args.peers, args.widths))
        for seed in range(args.rounds + 1):  # The first only warms up.
            for name, workload in WORKLOADS.items():
                texts = make_texts(folder, workload, seed)[: max(int(workload.texts * args.share), 8) if seed else 8]
                for engine, figure in take_turns(engines, texts, workload.batch).items():
                    figures[engine][name] += [figure] if seed else []
    rows = [[name, str(bits), *row(figures[name, bits])] for name, bits in sorted(figures, key=lambda one: -one[1])]
    print(table(["Engine", "Bits", *(f"{name}/s" for name in WORKLOADS), f"Least cosine to {engines[0].name}"], rows))


if __name__ == "__main__":
    run_script(main)
