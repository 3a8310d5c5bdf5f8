"""Checks grammars in child processes, because llguidance recurses without limit and cannot be interrupted."""

import asyncio
import atexit
import hashlib
import json
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ledgerserve.protocol.errors import UnavailableError

MAX_COMPILE_CPU_S = 20
MAX_COMPILE_WAIT_S = 60  # By the clock, with the time in line.
KNOWN_GRAMMARS = 4096
_RETIRE_AFTER_CPU_S = 0.5  # A child keeps the memory that a large grammar took.
_CRASHES = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT, -signal.SIGILL)

# A pool of its own, so that slow grammars never hold the threads that tokenize other requests.
_threads = ThreadPoolExecutor(2, thread_name_prefix="grammar")
_lock = threading.Lock()
_idle: list["_Child"] = []
# The verdicts on recent grammars by digest, so that a grammar in steady use never waits behind new ones.
_faults: dict[bytes, str] = {}


class _Child:
    """Runs check.py, which takes far longer to start than to check a usual grammar."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", str(Path(__file__).with_name("check.py"))]
            self.process = subprocess.Popen(command, stdin=theirs.fileno(), stdout=theirs.fileno())

    def ask(self, lark: str) -> tuple[str, float]:
        """The fault and the CPU time. Raises ConnectionError if the child ends, and TimeoutError."""
        self._socket.settimeout(MAX_COMPILE_WAIT_S)
        self._socket.sendall(json.dumps([lark, MAX_COMPILE_CPU_S]).encode() + b"\n")
        with self._socket.makefile("rb") as answers:
            if not (line := answers.readline()).endswith(b"\n"):
                raise ConnectionError
        fault, cpu_s = json.loads(line)
        return fault, cpu_s

    def end(self) -> int:
        self._socket.close()
        self.process.kill()
        return self.process.wait()


async def find_fault(lark: str) -> str:
    """What is wrong with the grammar, or nothing. Raises UnavailableError if the machine is too busy to tell."""
    digest = hashlib.blake2b(lark.encode()).digest()
    if (fault := _recall(digest)) is not None:
        return fault
    try:
        async with asyncio.timeout(MAX_COMPILE_WAIT_S):
            return await asyncio.get_running_loop().run_in_executor(_threads, _learn, digest, lark)
    except TimeoutError:
        message = f"The server is busy: the grammar was not checked within {MAX_COMPILE_WAIT_S} s. Try again soon."
        raise UnavailableError(message) from None


@atexit.register
def end_idle_checkers() -> None:
    """The next new grammar starts another."""
    with _lock:
        while _idle:
            _idle.pop().end()


def _recall(digest: bytes) -> str | None:
    with _lock:
        if digest in _faults:
            _faults[digest] = _faults.pop(digest)
        return _faults.get(digest)


def _learn(digest: bytes, lark: str) -> str:
    if (fault := _recall(digest)) is None:  # Another request with this grammar may have been ahead in the line.
        fault = _check(lark)
        with _lock:
            _faults[digest] = fault
            if len(_faults) > KNOWN_GRAMMARS:
                del _faults[next(iter(_faults))]
    return fault


def _check(lark: str) -> str:
    """Raises where the grammar may not be to blame, so that no such verdict is remembered."""
    child = _take_child()
    try:
        fault, cpu_s = child.ask(lark)
    except TimeoutError:
        child.end()
        raise
    except ConnectionError:
        return _fault_of_exit(child.end())
    if cpu_s > _RETIRE_AFTER_CPU_S:
        child.end()
    else:
        with _lock:
            _idle.append(child)
    return fault


def _take_child() -> _Child:
    with _lock:
        while _idle:
            if (child := _idle.pop()).process.poll() is None:
                return child
            child.end()
    try:
        return _Child()
    except OSError as error:
        raise UnavailableError(f"The grammar checker could not be started: {error}. Try again soon.") from error


def _fault_of_exit(status: int) -> str:
    if status == -signal.SIGPROF:
        return f"it takes more than {MAX_COMPILE_CPU_S} s of CPU time to compile."
    if status in _CRASHES:
        return "it is nested too deeply, or too large, to compile."
    if status < 0:
        raise UnavailableError(f"The grammar checker was ended by signal {-status}. Try again.")
    raise RuntimeError(f"The grammar checker failed with status {status}.")
