"""Where a process's log lines go."""

import fcntl
import logging
import math
import os
import select
import stat
import sys
import time

from ledgerserve.config.settings import Config
from ledgerserve.protocol.control import LogSettings

ACCESS_LOGGER = "ledgerserve.access"
STDOUT, STDERR = 1, 2
STALL_S, _TURN_POLL_S = 1.0, 0.0001
TRACING_COMPLAINT_S = 60


class LineHandler(logging.Handler):
    """Writes to a file descriptor. A pipe that nobody reads costs one wait, and then lines, but never the server."""

    def __init__(self, descriptor: int, *, shared: bool = False) -> None:
        """It is `shared` if other processes write long lines to it too."""
        super().__init__()
        self._descriptor, self._dropped = descriptor, 0
        # A pipe that is ready takes only this much without blocking.
        self._piece_bytes = None if stat.S_ISREG(os.fstat(descriptor).st_mode) else select.PIPE_BUF
        self._takes_turns = shared and self._piece_bytes is not None and sys.platform == "linux"

    def emit(self, record: logging.LogRecord) -> None:
        try:
            notice = f"\n{self._dropped} lines were dropped: the log was not being read.\n" if self._dropped else ""
            line = f"{notice}{self.format(record)}\n".encode(errors="backslashreplace")
            write = self._write_in_turn if self._takes_turns else self._write
            self._dropped = 0 if write(memoryview(line)) else self._dropped + 1
        except OSError:  # The reader has gone, or the disk is full.
            self._dropped += 1
        except Exception:  # noqa: BLE001
            self.handleError(record)

    def _write_in_turn(self, line: memoryview) -> bool:
        """It polls for the lock, whose holder may be frozen."""
        deadline_s = time.monotonic() + (0 if self._dropped else STALL_S)
        while True:
            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline_s:
                    return False
                time.sleep(_TURN_POLL_S)
        try:
            return self._write(line)
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def _write(self, rest: memoryview) -> bool:
        patience_s = 0 if self._dropped else STALL_S
        while rest and select.select([], [self._descriptor], [], patience_s)[1]:
            rest, patience_s = rest[os.write(self._descriptor, rest[: self._piece_bytes]) :], STALL_S
        return not rest


class _FewTracingComplaints(logging.Filter):
    """OpenTelemetry would log each retry and each dropped span for as long as its collector is away."""

    _last_s = -math.inf

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith("opentelemetry"):
            return True
        if is_due := record.created >= self._last_s + TRACING_COMPLAINT_S:
            self._last_s = record.created
        return is_due


def configure_logging(config: Config) -> None:
    """Each process that serves calls this once."""
    handlers = [LineHandler(STDERR, shared=config.tokenizer_worker_num > 1)]
    handlers[0].addFilter(_FewTracingComplaints())
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S", handlers=handlers)
    set_log_level(config.log_level)
    logging.getLogger(ACCESS_LOGGER).setLevel((config.log_level_http or "notset").upper())


def first_log_settings(config: Config) -> LogSettings:
    requests = config.log_requests, config.log_requests_level, config.log_requests_format
    return LogSettings(config.log_level, *requests, trace_level=3 if config.enable_trace else 0)


def set_log_level(level: str) -> None:
    logging.getLogger().setLevel("ERROR" if level == "error" else "WARNING")
    logging.getLogger("ledgerserve").setLevel(level.upper())
