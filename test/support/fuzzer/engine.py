"""Runs a target on seeded examples. It fails on an undeclared error, a hang, or memory that grows."""

import gc
import logging
import random
import re
import signal
import tracemalloc
from collections import Counter
from contextlib import contextmanager

import psutil

HANG_CPU_S = 10  # For one example. CPU time, so that a busy machine does not look like a hang.
HANG_S = 90  # By the clock, for targets that wait on a socket.


class Hang(BaseException):
    """No `except Exception` in the target can hide it."""


class Growth(AssertionError):
    pass


class Heap:
    """What Python and NumPy allocate in this process."""

    kept_limit, peak_limit = 256 * 2**10, 64 * 2**20

    def __enter__(self):
        gc.freeze()  # Collections then skip all that was there before.
        tracemalloc.start()
        return self

    def __exit__(self, *_):
        tracemalloc.stop()
        gc.unfreeze()

    def peak(self):
        return tracemalloc.get_traced_memory()[1]

    def kept(self):
        re.purge()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]


class Resident:
    """The memory of a server's front end and scheduler. It is sampled between examples."""

    kept_limit, peak_limit = 32 * 2**20, 256 * 2**20

    def __init__(self, server):
        self._processes = psutil.Process(server.process.pid), server.scheduler()

    def __enter__(self):
        self._before = self._size()
        return self

    def __exit__(self, *_):
        pass

    def kept(self):
        return self._size() - self._before

    peak = kept

    def _size(self):
        return sum(process.memory_info().rss for process in self._processes)


def run(target, seed, examples, memory=None):
    """Calls `target(Random(n))` for each n from `seed` on. Counts what it returns: whether the input was accepted."""
    memory, outcomes = memory or Heap(), Counter()
    # Caches and pools fill once, so only memory that also grows over further examples is a leak.
    for first in (seed, seed + examples):
        with memory, _logged_errors() as logged:
            for one in range(first, first + examples):
                with _replayed_by(target, one, 1), _cpu_limit():
                    outcomes[target(random.Random(one))] += 1
                    assert not logged, logged[0]
                    if (peak := memory.peak()) > memory.peak_limit:
                        raise Growth(f"one example took {peak} bytes")
            if (kept := memory.kept()) <= memory.kept_limit:
                return outcomes
    with _replayed_by(target, seed, examples):
        raise Growth(f"{examples} examples left {kept} bytes behind")


@contextmanager
def _replayed_by(target, seed, examples):
    try:
        yield
    except BaseException as error:
        test = f"test/manual/test_long_fuzz.py::test_target[{target.__name__}]"
        error.add_note(f"Replay: pytest '{test}' --fuzz-seed={seed} --fuzz-examples={examples}")
        raise


@contextmanager
def _cpu_limit():
    def interrupt(*_):
        raise Hang(f"an example took {HANG_CPU_S} s of CPU time")

    before = signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, HANG_CPU_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


@contextmanager
def _logged_errors():
    """asyncio and uvicorn only log what a callback raises. Lesser records are dropped, as pytest would keep them."""
    handler, logged = logging.Handler(), []
    handler.emit = lambda record: logged.append(handler.format(record))
    logging.root.addHandler(handler)
    logging.disable(logging.WARNING)
    try:
        yield logged
    finally:
        logging.disable(logging.NOTSET)
        logging.root.removeHandler(handler)
