"""Sequences that wait for their grammar, on a real worker whose compiler is kept busy."""

import threading

import pytest
from llguidance import LLMatcher
from support.local import Local
from support.server import wait_until

from ledgerserve.controller.ledger_view import ledger_row
from ledgerserve.protocol.messages import Abort
from ledgerserve.scheduler import blocked

DIGITS = LLMatcher.grammar_from_regex("[0-9]{40}")


@pytest.fixture
def busy(tiny_model, monkeypatch, request):
    """A server, and the event that lets its compiler go on."""
    monkeypatch.setattr(blocked, "GRAMMAR_TIMEOUT_S", getattr(request, "param", 60))
    server, go_on = Local(tiny_model), threading.Event()
    for _ in range(2):
        server.worker.grammars._threads.submit(go_on.wait)
    yield server, go_on
    go_on.set()
    server.assert_balanced()
    server.close()


def test_it_is_in_the_ledger_and_the_floor_holds_nothing_and_is_in_nobodys_way(busy):
    server, go_on = busy
    waiting = server.submit([5] * 300, 20, grammar=DIGITS)
    assert server.submit([6] * 10).bits
    wait_until(lambda: server.report.stats.running == 0)
    row = ledger_row(server.report, server.worker.info)
    assert (row["waiting"], row["waiting_for"]) == (1, "grammar: the next request's grammar is being compiled")
    assert (row["pools"]["kv"].held, row["pools"]["kv"].committed, server.report.waiting_tokens) == (0, 0, 300)
    assert server.report.floor.largest_request_pages == 20
    go_on.set()
    assert len(waiting.bits[0]) == 20


def test_it_can_be_aborted_alone_or_by_a_pause(busy):
    server, _ = busy
    first, second = (server.submit([5], grammar=DIGITS) for _ in range(2))
    server.post(Abort(first.id))
    assert first.wait().finished.reason == "abort" and not second.ended.is_set()
    server.pause("abort")
    assert second.wait().finished.reason == "abort"


@pytest.mark.parametrize("busy", [0.05], indirect=True)
def test_an_idle_scheduler_wakes_for_its_deadline(busy):
    late = busy[0].submit([5], grammar=DIGITS)
    assert "did not compile within 0.05 s" in late.error and late.finished.status == 503


def test_a_bad_grammar_fails_only_its_sequence(busy):
    server, go_on = busy
    bad, good = server.submit([5], grammar="start: missing"), server.submit([5], grammar=DIGITS)
    go_on.set()
    assert "The grammar cannot be used" in bad.error and bad.finished.status == 400 and good.bits
