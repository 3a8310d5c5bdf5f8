"""The child process that checks grammars: reused, replaced, bounded, and gone with its parent."""

import asyncio
import itertools
import subprocess
import sys

import psutil
import pytest
from support.server import wait_until

from ledgerserve.frontend.grammar import checker
from ledgerserve.protocol.errors import UnavailableError

NUMBERS = itertools.count()
SLOW = "start: %json " + str([f"{number}" for number in range(60_000)]).replace("'", '"').join(['{"enum":', "}"])


def check(lark=None):
    return asyncio.run(checker.find_fault(lark or f'start: "a new grammar, number {next(NUMBERS)}"'))


def checkers(parent=None):
    running = [child for child in psutil.Process(parent).children() if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in running if child.cmdline()[-1].endswith("check.py")]


@pytest.fixture
def child():
    checker.end_idle_checkers()
    assert check() == ""
    (child,) = checkers()
    yield child
    checker.end_idle_checkers()


def test_one_child_checks_every_new_grammar_and_sleeps_between_them(child):
    before = sum(child.cpu_times()[:2])
    assert [check() for _ in range(50)] == [""] * 50 and "missing" in check("start: missing")
    assert checkers() == [child] and sum(child.cpu_times()[:2]) - before < 50 * 0.01
    wait_until(lambda: child.status() == psutil.STATUS_SLEEPING)


def test_a_child_that_was_killed_is_replaced(child):
    child.kill()
    wait_until(lambda: child.status() == psutil.STATUS_ZOMBIE and child.num_threads() == 1)
    assert check() == ""


def test_a_crash_is_the_grammars_fault_and_the_next_one_is_checked(child):
    chain = "".join(f'T{number}: T{number + 1} | "a"\n' for number in range(30_000))
    assert "nested too deeply" in check(f'start: T0\n{chain}T30000: "b"')
    assert check() == "" and not child.is_running()


def test_a_fault_in_a_long_pattern_is_short_and_has_the_cause():
    fault = check(f"start: /{'a' * 100_000}(?=b)/")
    assert "look-around" in fault and len(fault) < 3000


def test_too_much_cpu_time_is_the_grammars_fault(child, monkeypatch):
    monkeypatch.setattr(checker, "MAX_COMPILE_CPU_S", 0.01)
    assert "more than 0.01 s of CPU time" in check(SLOW)
    assert not child.is_running()


def test_a_child_that_gets_no_cpu_is_the_servers_fault_and_is_not_remembered(child, monkeypatch):
    child.suspend()
    with monkeypatch.context() as patch, pytest.raises(UnavailableError, match="busy"):
        patch.setattr(checker, "MAX_COMPILE_WAIT_S", 0.1)
        check('start: "late"')
    wait_until(lambda: not child.is_running())
    assert check('start: "late"') == ""


def test_the_child_ends_with_a_parent_that_is_killed():
    script = f"import asyncio, {checker.__name__} as c; print(asyncio.run(c.find_fault('start: /a/'))); input()"
    with subprocess.Popen([sys.executable, "-uc", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (child,) = checkers(parent.pid)
        parent.kill()
    wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
