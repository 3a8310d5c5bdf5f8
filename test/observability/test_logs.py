import logging
import os
import sys
import time
from collections import Counter
from subprocess import PIPE, Popen

from ledgerserve.observability import logs


def test_a_pipe_that_nobody_reads_costs_lines_and_says_how_many(monkeypatch):
    monkeypatch.setattr(logs, "STALL_S", 0.01)
    reading, writing = os.pipe()
    handler = logs.LineHandler(writing)
    for _ in range(3000):
        handler.emit(logging.makeLogRecord({"msg": "a" * 99}))
    written = os.read(reading, 2**20).count(b"\n")
    handler.emit(logging.makeLogRecord({"msg": "b" * 5000}))
    after = os.read(reading, 2**20).decode().splitlines()
    assert after[1].startswith(f"{3000 - written} lines were dropped") and after[2] == "b" * 5000
    os.close(reading)
    handler.emit(logging.makeLogRecord({"msg": "to nobody"}))
    os.close(writing)


def test_long_lines_of_several_processes_stay_whole():
    script = (
        "import logging, sys; from ledgerserve.observability import logs; logs.STALL_S = 60\n"
        "handler = logs.LineHandler(1, shared=True); sys.stdin.read()\n"
        "for _ in range(40): handler.emit(logging.makeLogRecord({'msg': sys.argv[1] * 100_000}))"
    )
    reading, writing = os.pipe()
    writers = [Popen([sys.executable, "-c", script, letter], stdin=PIPE, stdout=writing) for letter in "ab"]
    os.close(writing)
    time.sleep(1)  # So that both are ready, and fill the pipe together.
    for writer in writers:
        writer.stdin.close()
    time.sleep(0.2)
    with open(reading) as pipe:
        assert Counter(pipe) == {letter * 100_000 + "\n": 40 for letter in "ab"}
    assert [writer.wait() for writer in writers] == [0, 0]
