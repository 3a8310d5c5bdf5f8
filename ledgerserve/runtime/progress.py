"""Shows how far a model has loaded."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeElapsedColumn

from ledgerserve.protocol.messages import Loading

logger = logging.getLogger(__name__)

LOADING_LOG_INTERVAL_S = 5.0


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
                logger.info("Loaded %s of %s", format_size(loading.done_bytes), format_size(loading.total_bytes))

        yield show


def format_size(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.1f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:.1f} MiB"
