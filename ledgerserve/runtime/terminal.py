"""What the server prints for people: progress, the start-up summary and the status line."""

import asyncio
import json
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeElapsedColumn

from ledgerserve.protocol.messages import Loading
from ledgerserve.server.client import SchedulerClient
from ledgerserve.server.frontend import Frontend

logger = logging.getLogger(__name__)

STATUS_INTERVAL_S = 10.0
LOADING_LOG_INTERVAL_S = 5.0


def configure_logging(level: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger().setLevel("ERROR" if level == "error" else "WARNING")
    logging.getLogger("ledgerserve").setLevel(level.upper())


@contextmanager
def loading_bar(model: str) -> Iterator[Callable[[Loading], None]]:
    """A bar on a terminal; elsewhere, a log line now and then."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(True), TimeElapsedColumn()
    logged_at = time.monotonic()
    if not console.is_terminal:
        logger.info("Loading %s", model)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(f"Loading {model}", total=None)

        def show(loading: Loading) -> None:
            nonlocal logged_at
            bar.update(task, completed=loading.done_bytes, total=loading.total_bytes or None)
            if not console.is_terminal and loading.done_bytes and time.monotonic() > logged_at + LOADING_LOG_INTERVAL_S:
                logged_at = time.monotonic()
                logger.info("Loaded %s of %s", _size(loading.done_bytes), _size(loading.total_bytes))

        yield show


def summary(frontend: Frontend, url: str) -> str:
    config, client = frontend.config, frontend.client
    worker, tokens = client.worker, client.capacity_tokens
    promise = "same bits under any load" if worker.deterministic else "output may depend on load"
    key = ' -H "Authorization: Bearer $KEY"' if config.api_key else ""
    body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}]})
    route = "/v1/chat/completions"
    if frontend.tokenizer.chat_template() is None:
        route, body = "/v1/completions", json.dumps({"prompt": "Hello"})
    return (
        f"\nledgerserve is serving {config.model_name}\n"
        f"  Back end  {worker.kernel_backend} ({worker.kernel_detail}); {promise}\n"
        f"  Weights   {_size(worker.weight_bytes)}, {config.quantization or worker.dtype}\n"
        f"  KV pool   {tokens:,} tokens, {_size(tokens * worker.kv_bytes_per_token)} when full\n"
        f"  Context   {min(frontend.spec.context_length, tokens):,} tokens\n"
        f"  URL       {url}\n\n"
        f"curl {url}{route} -H 'Content-Type: application/json'{key} -d '{body}'\n"
    )


async def log_status(client: SchedulerClient) -> None:
    """One line each interval, and none while idle."""
    last = client.report
    while True:
        await asyncio.sleep(STATUS_INTERVAL_S)
        now, books, kv = client.report, client.report.books, client.report.books.pools["kv"]
        if now.steps != last.steps or client.open_sequences:
            logger.info(
                "running %d, waiting %d | %.0f tokens/s computed, %.0f out | hit rate %.0f%% | "
                "kv held %d, committed %d, cached %d, free %d | retractions %d%s",
                books.running,
                books.waiting,
                (now.computed_tokens - last.computed_tokens) / STATUS_INTERVAL_S,
                client.throughput,
                100 * client.hit_rate,
                kv.held,
                kv.committed,
                kv.cached,
                kv.free,
                books.retractions,
                f" | waiting for {books.waiting_for}" if books.waiting_for else "",
            )
        last = now


def _size(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.1f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:.1f} MiB"
