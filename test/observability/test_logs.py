import logging
import os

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
