"""A question about a new picture: the wait for its first token beside transformers', and a running stream's gaps."""

import base64
import io
import json
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, pairwise
from statistics import median
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmark.harness import (
    TIMEOUT_S,
    Server,
    ledgerserve,
    median_and_range,
    positive,
    run_script,
    script_parser,
    table,
)
from benchmark.limits import usable_cpus

MODEL, QUESTION = "HuggingFaceTB/SmolVLM-256M-Instruct", "What is in this picture?"
_seeds = count()


def new_picture(size: tuple[int, int]) -> bytes:
    coarse = np.random.default_rng(next(_seeds)).integers(0, 256, (36, 64, 3), np.uint8)
    Image.fromarray(coarse).resize(size).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def ask_server(server: Server, picture: bytes, question: str = QUESTION) -> None:
    url = "data:image/jpeg;base64," + base64.b64encode(picture).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    server.call("/v1/chat/completions", {"messages": [{"role": "user", "content": content}], "max_tokens": 1})


def ask_transformers(processor: Any, network: Any, picture: bytes) -> None:
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=prompt, images=[Image.open(io.BytesIO(picture))], return_tensors="pt")
    network.generate(**inputs.to(network.dtype), do_sample=False, max_new_tokens=1)


def milliseconds(ask: Callable[[bytes], None], picture: bytes) -> float:
    started = time.perf_counter()
    ask(picture)
    return 1000 * (time.perf_counter() - started)


def gaps_beside_a_picture(server: Server, picture: bytes) -> tuple[list[float], float]:
    """A stream's, in ms, from when the picture is sent until it is answered. Also that wait."""
    sampling = {"max_new_tokens": None, "ignore_eos": True}
    body = json.dumps({"text": "Once upon a time", "sampling_params": sampling, "stream": True}).encode()
    request = urllib.request.Request(server.url + "/generate", body, {"Content-Type": "application/json"})
    direct, times = urllib.request.build_opener(urllib.request.ProxyHandler({})), []
    with ThreadPoolExecutor(1) as thread, direct.open(request, timeout=TIMEOUT_S) as stream:
        events = (time.perf_counter() for line in stream if line.startswith(b"data:"))
        times.append(next(events))
        asked = thread.submit(milliseconds, partial(ask_server, server), picture)
        for at in events:
            times.append(at)
            if asked.done():
                break
    return [1000 * (later - earlier) for earlier, later in pairwise(times)], asked.result()


def main() -> None:
    parser = script_parser("images", __doc__, rounds=3)
    parser.set_defaults(model=MODEL)
    parser.add_argument("--target", type=positive, default=50, help="--target-itl-ms for the stream (default: 50)")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"], help="of transformers")
    parser.add_argument("--size", nargs=2, type=positive, default=(1280, 720), help="in pixels (default: 1280 720)")
    args = parser.parse_args()
    size = tuple(args.size)
    torch.set_num_threads(usable_cpus())
    processor = AutoProcessor.from_pretrained(args.model)  # type: ignore[no-untyped-call]
    networks = {dtype: AutoModelForImageTextToText.from_pretrained(args.model, dtype=dtype) for dtype in args.dtypes}
    streams = []
    with ledgerserve(args.model) as server:
        engines: dict[str, Callable[[bytes], None]] = {"ledgerserve": partial(ask_server, server)}
        engines |= {
            f"transformers in {name}": partial(ask_transformers, processor, one) for name, one in networks.items()
        }
        engines["ledgerserve, a second question"] = partial(ask_server, server, question="Describe its colours.")
        waits: dict[str, list[float]] = {name: [] for name in engines}
        for picture in (new_picture(size) for _ in range(1 + args.rounds)):
            for name, ask in engines.items():
                waits[name].append(milliseconds(ask, picture))
        streams.append(("none", *gaps_beside_a_picture(server, new_picture(size))))
    with ledgerserve(args.model, flags=["--target-itl-ms", str(args.target)]) as server:
        ask_server(server, new_picture(size))
        streams.append((str(args.target), *gaps_beside_a_picture(server, new_picture(size))))
    print(table(["Engine", "First token, ms"], [(name, median_and_range(own[1:])) for name, own in waits.items()]))
    ours, *theirs, _ = (median(own[1:]) for own in waits.values())
    print(f"{min(theirs) / ours:.2f} times sooner than transformers at its faster type\n")
    rows = [
        [name, *(f"{ms:.0f}" for ms in (*np.percentile(gaps, [50, 99, 100]), wait))] for name, gaps, wait in streams
    ]
    print(table(["Target, ms", "Median gap", "99th percentile", "Longest", "The picture's first token"], rows))


if __name__ == "__main__":
    run_script(main)
