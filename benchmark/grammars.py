"""What a new schema costs a request, and what JSON streams cost a step, each beside plain requests.

The model is cut to one layer, with its vocabulary whole, so that the forward pass does not drown the difference.
"""

import itertools
import json
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

from benchmark.harness import (
    BenchmarkError,
    Server,
    ledgerserve,
    median_and_range,
    positive,
    run_script,
    script_parser,
    table,
)

FLAGS = ["--load-format", "dummy", "--json-model-override-args", '{"num_hidden_layers": 1}']
REQUESTS, STEPS = 20, 40
_numbers = itertools.count()


def new_schema() -> dict[str, Any]:
    properties = {
        f"name{next(_numbers)}": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 150},
        "role": {"enum": ["admin", "member", "guest"]},
        "tags": {"type": "array", "items": {"type": "string"}},
    }
    return {"json_schema": json.dumps({"type": "object", "properties": properties, "required": list(properties)})}


def requests(server: Server, fields: Callable[[], dict[str, Any]]) -> int:
    for _ in range(REQUESTS):
        server.call("/generate", {"text": "Hello", "sampling_params": {"max_new_tokens": 1, **fields()}})
    return REQUESTS


def steps(server: Server, fields: Callable[[], dict[str, Any]], streams: int) -> int:
    sampling = {"max_new_tokens": STEPS, "temperature": 0, "ignore_eos": True, **fields()}
    replies = json.loads(server.call("/generate", {"text": ["Hello"] * streams, "sampling_params": sampling}))
    if (tokens := sum(reply["meta_info"]["completion_tokens"] for reply in replies)) != streams * STEPS:
        raise BenchmarkError(f"Some streams ended early: there were {tokens} tokens, not {streams * STEPS}.")
    return STEPS


def cost_ms(server: Server, work: Callable[[], int]) -> dict[str, float]:
    """For each unit of the work. CPU time is that of all the server's processes, those that have ended too."""

    def clocks() -> dict[str, float]:
        return {"CPU": sum(sum(one.cpu_times()[:4]) for one in server.processes()), "clock": time.perf_counter()}

    before, count = clocks(), work()
    return {clock: 1000 * (now - before[clock]) / count for clock, now in clocks().items()}


def main() -> None:
    parser = script_parser("grammars", __doc__, rounds=5)
    parser.add_argument("--streams", type=positive, default=256)
    parser.add_argument("--threads", type=positive, default=1, help="for the kernels; more spin, which blurs CPU time")
    args, rows = parser.parse_args(), []
    flags = [*FLAGS, "--cpu-threads", str(args.threads), "--max-running-requests", str(args.streams)]
    with ledgerserve(args.model, flags=flags) as server:
        server.call("/generate", {"text": "Hello", "sampling_params": {"max_new_tokens": 1, **new_schema()}})
        works: dict[str, Callable[..., int]] = {
            "A request with a new schema": partial(requests, server),
            f"A step of {args.streams} JSON streams": partial(steps, server, streams=args.streams),
        }
        for name, work in works.items():
            rounds = [
                [cost_ms(server, partial(work, fields)) for fields in (dict, new_schema)] for _ in range(args.rounds)
            ]
            for clock in "CPU", "clock":
                pairs = [(plain[clock], masked[clock]) for plain, masked in rounds]
                added = median_and_range([masked - plain for plain, masked in pairs], 1)
                ratio = median_and_range([masked / plain for plain, masked in pairs], 2)
                rows.append([name, clock, f"{median(plain for plain, _ in pairs):.1f}", added, ratio])
    print(table(["Work", "Time", "Plain, ms", "Added, ms", "Ratio to plain"], rows))


if __name__ == "__main__":
    run_script(main)
