"""The simulator can fail: each of these bugs is written into the real source, and some seed must find it.

The code's own assertions are compiled out, so only the simulator's independent checks count.
"""

import ast
import inspect

import pytest

from ledgerserve.mem_cache import ledger, page_pool, radix_tree
from ledgerserve.scheduler import adder, scheduler, waiting
from ledgerserve.simulator.fuzz import run_seed
from ledgerserve.simulator.violation import Violation

MODULES = adder, ledger, page_pool, radix_tree, scheduler, waiting
OVERPROMISED = "more pages are promised|strict admission retracted|went to sleep with requests open"

# Each is what the simulator must say, then edits of (module, old text, new text).
BUGS = {
    "admission charges only the first chunk": (
        "not wholly covered",
        (adder, "self._promise(request, cached))", "min(self._promise(request, cached), self._chunk_tokens))"),
    ),
    "the adder forgets commitments between passes": (
        OVERPROMISED,
        (adder, "        skipped = 0\n", "        skipped = 0\n        self._forgotten = ledger.committed\n"),
        (adder, "commit), self._ledger.available", "commit), self._ledger.available + self._forgotten"),
    ),
    "availability is read once per pass": (
        OVERPROMISED,
        (adder, "        skipped = 0\n", "        skipped = 0\n        self._available = ledger.available\n"),
        (adder, "commit), self._ledger.available", "commit), self._available"),
    ),
    "evictable size reads as zero": ("but the ledger says", (ledger, "return self.tree.evictable", "return 0")),
    "an exit path frees pages but keeps the tree lock": (
        "locks are not those of requests",
        (
            scheduler,
            "        self.ledger.release(run.lease)\n",
            "        self.ledger.release(run.lease)\n"
            "        if run.computed < run.prefill_end:\n"
            "            node = run.lease.node\n"
            "            self.ledger.tree.lock(self.ledger.tree.root, self.ledger.tree.match(node, [], '', 0))\n",
        ),
    ),
    "a double release": (
        "has two owners|locks are not those of requests|stale or foreign",
        (scheduler, "        self.ledger.release(run.lease)\n", "        self.ledger.release(run.lease)\n" * 2),
    ),
    "a page freed under a step in flight": (
        "in flight",
        (
            scheduler,
            "        if run.last_step < self._steps:\n            self._rel",
            "        if True:\n            self._rel",
        ),
    ),
    "a pin takes pages which back a commitment": (
        OVERPROMISED,
        (ledger, "return prefix.unlocked + commit", "return commit"),
    ),
    "the cache ignores the salt": ("stale or foreign", (radix_tree, "return salt, tokens[", "return '', tokens[")),
    "a failed step's pages are cached": ("stale or foreign", (scheduler, "if run.failed:", "if False:")),
    "the worker keeps a page table that was traded": ("stale|in flight", (scheduler, "run.mapped = 0", "pass")),
    "the oldest request is retracted": ("oldest running", (scheduler, "_retract(max(", "_retract(min(")),
    "waiting earns nothing": (
        "waited too long",
        (waiting, "return now_s - request.arrived_s >= self._aging_s", "return False"),
    ),
}


def plant(monkeypatch, edits):
    """Gives every method of the scheduler and the cache its edited code, without assertions."""
    for module in MODULES:
        source = inspect.getsource(module)
        for _, old, new in (edit for edit in edits if edit[0] is module):
            assert source.count(old) == 1, f"{module.__name__} no longer has exactly one {old!r}"
            source = source.replace(old, new)
        for kind in (node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)):
            for method in (node for node in kind.body if isinstance(node, ast.FunctionDef)):
                defined = {}
                exec(compile(ast.Module([method], []), module.__file__, "exec", optimize=1), vars(module), defined)
                monkeypatch.setattr(vars(module)[kind.name], method.name, defined[method.name])


@pytest.mark.parametrize("bug", BUGS)
def test_the_simulator_finds(monkeypatch, bug):
    finding, *edits = BUGS[bug]
    plant(monkeypatch, edits)
    with pytest.raises(Violation, match=finding) as caught:
        for seed in range(300):
            run_seed(seed)
    assert f"python -m ledgerserve.simulator.fuzz {seed}" in caught.value.__notes__[0]


def test_planting_nothing_finds_nothing(monkeypatch):
    plant(monkeypatch, [])
    assert all(run_seed(seed)["steps"] for seed in range(10))
