"""Shows results on the terminal and appends them to the result file."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import inf
from pathlib import Path
from typing import Any

import msgspec
from rich import box
from rich.console import Console
from rich.table import Column, Table

from ledgerserve.bench.load import TimedRun
from ledgerserve.bench.stats import METRICS, STATISTICS

_METRIC_NAMES = ("End to end", "First token (TTFT)", "Per token (TPOT)", "Token gap (ITL)")
_TOTALS = {
    "Successful requests": "completed",
    "Failed requests": "failed",
    "Benchmark duration (s)": "duration",
    "Total input tokens": "total_input_tokens",
    "Total generated tokens": "total_output_tokens",
    "Total generated tokens (retokenized)": "total_output_tokens_retokenized",
    "Request throughput (req/s)": "request_throughput",
    "Input token throughput (tok/s)": "input_throughput",
    "Output token throughput (tok/s)": "output_throughput",
    "Peak output token throughput (tok/s)": "max_output_tokens_per_s",
    "Total token throughput (tok/s)": "total_throughput",
    "Concurrency": "concurrency",
    "Peak concurrent requests": "max_concurrent_requests",
}
_SWEEP = {
    "Rate": "request_rate",
    "Failed": "failed",
    "Req/s": "request_throughput",
    "Output tok/s": "output_throughput",
    "Median TTFT ms": "median_ttft_ms",
    "P99 TTFT ms": "p99_ttft_ms",
    "Median TPOT ms": "median_tpot_ms",
    "P99 E2E ms": "p99_e2e_latency_ms",
}


def print_result(console: Console, result: dict[str, Any]) -> None:
    totals = _table("Serving benchmark result", "")
    for name, value in _totals(result):
        totals.add_row(name, value)
    latencies = _table("Latency (ms)", *STATISTICS)
    for metric, name in zip(METRICS, _METRIC_NAMES, strict=True):
        latencies.add_row(name, *(_figure(result[f"{statistic}_{metric}_ms"], 1) for statistic in STATISTICS))
    console.print(totals, latencies)


def print_failures(console: Console, run: TimedRun) -> None:
    errors = Counter(reply.error for reply in run.replies if reply.error)
    for error, count in errors.most_common(5):
        console.print(f"{count} failed: {printable(error)}", style="red", soft_wrap=True)
    if len(errors) > 5:
        console.print(f"{len(errors) - 5} other errors are in the result file with --output-details.", style="red")


def print_sweep(console: Console, results: Sequence[dict[str, Any]]) -> None:
    columns = _SWEEP | ({"Good req/s": "request_goodput"} if "request_goodput" in results[0] else {})
    table = _table(*columns)
    for result in results:
        table.add_row(*(_figure(result[key], 0 if key.endswith("_ms") else 2) for key in columns.values()))
    console.print(table)


def append_result(path: Path, result: dict[str, Any]) -> None:
    # JSON has no word for infinity, but Python and JavaScript both read this number as one.
    rate = msgspec.Raw(b"1e999") if result["request_rate"] == inf else result["request_rate"]
    with path.open("ab") as file:
        file.write(msgspec.json.encode(result | {"request_rate": rate}) + b"\n")


def printable(text: str) -> str:
    """A server's words must not steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _totals(result: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Backend", result["backend"]
    yield "Data set", result["dataset_name"]
    yield "Traffic request rate", _figure(result["request_rate"])
    yield "Max request concurrency", _figure(result["max_concurrency"])
    yield from ((name, _figure(result[key])) for name, key in _TOTALS.items())
    if result["total_input_vision_tokens"]:
        yield "Total input vision tokens", _figure(result["total_input_vision_tokens"])
    if result["accept_length"] is not None:
        yield "Accept length", _figure(result["accept_length"])
    if "request_goodput" in result:
        yield "Request goodput (req/s)", _figure(result["request_goodput"])
        yield "Requests within all limits", f"{result['slo_attainment']:.1%}"
    if "cache_report" in result:
        report = result["cache_report"]
        yield "Cached prompt tokens", f"{report['hit_rate']:.1%}" if report else "not reported"


def _table(first: str, *others: str) -> Table:
    figures = (Column(name, justify="right", overflow="fold") for name in others)
    return Table(first, *figures, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)


def _figure(value: object, digits: int = 2) -> str:
    if value is None:
        return "-"
    return f"{value:.{digits}f}" if isinstance(value, float) else str(value)
