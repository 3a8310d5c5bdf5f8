"""The simulator can fail: each of these bugs is written into the real source, and some seed must find it.

The code's own assertions are compiled out, so only the simulator's independent checks count.
"""

import functools
import inspect
import random

import pytest

from ledgerserve.mem_cache import adapter_slots, group, ledger, page_pool, radix_tree, state, window
from ledgerserve.protocol import inputs
from ledgerserve.scheduler import adder, control, request, scheduler, speculation, transfers, waiting
from ledgerserve.simulator.fuzz import run_seed
from ledgerserve.simulator.scenario import make_scenario
from ledgerserve.simulator.violation import Violation

MODULES = (
    adapter_slots,
    adder,
    control,
    request,
    scheduler,
    speculation,
    transfers,
    waiting,
    group,
    inputs,
    ledger,
    page_pool,
    radix_tree,
    state,
    window,
)
OVERPROMISED = "more pages are promised|strict admission retracted|went to sleep with requests open"
# A bug with such a word in its name can show only in these scenarios, so no time is spent on the others.
NEEDS = {
    "adapter": lambda scenario: scenario.config.enable_lora,
    "window": lambda scenario: scenario.pools.window,
    "draft": lambda scenario: scenario.config.speculative_algorithm,
    "fetch": lambda scenario: scenario.config.fetches_from_storage,
    "pooled": lambda scenario: scenario.sequences[0].pool,
    "copy": lambda scenario: scenario.pools.host or scenario.config.uses_copies,
}

# Each is what the simulator must say, then edits of (module, old text, new text).
BUGS = {
    "an adapter's slot is not given back": ("adapter pool's accounts", (ledger, "if lease.adapter_slot:", "if False:")),
    "an adapter is unloaded under its sequences": (
        "adapter slot is not that of",
        (adapter_slots, " and not self.filled[digest].leases:", ":"),
    ),
    "every adapter may be pinned": ("have all the slots", (adapter_slots, "< self.capacity - 1", "< self.capacity")),
    "adapters share their cached pages": ("foreign page", (inputs, "{0: self.adapter.digest} if", "{} if")),
    "pooled positions come from the cache": (
        "pooled wrongly",
        (request, "else self.pool.first", "else self.prompt_len - 1"),
    ),
    "an encoder's pooled input is cut into chunks": (
        "input was cut",
        (adder, "if any(run.request.whole for run in wanted):", "if False:"),
    ),
    "admission charges only the first chunk": (
        "not wholly covered",
        (adder, "self._promise(request, cached))", "min(self._promise(request, cached), self._chunk_tokens))"),
    ),
    "the adder forgets commitments between passes": (
        OVERPROMISED,
        (adder, "        skipped = 0\n", "        skipped = 0\n        ledger.forgotten = ledger.committed\n"),
        (ledger, "commit)) > self.available:", "commit)) > self.available + self.forgotten:"),
    ),
    "availability is read once per pass": (
        OVERPROMISED,
        (adder, "        skipped = 0\n", "        skipped = 0\n        ledger.once = ledger.available\n"),
        (ledger, "commit)) > self.available:", "commit)) > self.once:"),
    ),
    "evictable size reads as zero": ("but the ledger says", (ledger, "return self.tree.evictable", "return 0")),
    "an exit path frees pages but keeps the tree lock": (
        "locks are not those of requests",
        (
            scheduler,
            "        self.ledger.release(run.lease)\n",
            "        self.ledger.release(run.lease)\n"
            "        if run.computed < run.prefill_end and not self.ledger.groups:\n"
            "            node = run.lease.node\n"
            "            tree = self.ledger.tree\n"
            "            tree.lock(tree.root, tree.match(node, run.request.inputs, 0))\n",
        ),
    ),
    "a double release": (
        "has two owners|locks are not those of requests|stale or foreign",
        (scheduler, "        self.ledger.release(run.lease)\n", "        self.ledger.release(run.lease)\n" * 2),
    ),
    "a page freed under a step in flight": (
        "in flight",
        (scheduler, "if run.last_step >= self.steps or run.copies:", "if run.copies:"),
    ),
    "a page freed under a copy": (
        "a copy in flight uses a page that was let go",
        (scheduler, "if run.last_step >= self.steps or run.copies:", "if run.last_step >= self.steps:"),
    ),
    "a tombstone leaf is not reclaimed": (
        "tombstone leaf",
        (group, "self.reclaim(unit.node)", "pass"),
    ),
    "a snapshot is stored at the wrong position": (
        "stale or foreign state|a state is lost",
        (state, "slot = self.reserve(depth)\n", "slot = self.reserve(1)\n"),
    ),
    "rejected proposals stay in the state": (
        "stale or foreign state",
        (scheduler, "if self.ledger.rewinds:", "if True:"),
    ),
    "a window slides only while it prefills": (
        "not bounded",
        (scheduler, "grow(run.lease, tokens, run.computed)", "grow(run.lease, tokens)"),
    ),
    "a window is left alone while drafts grow it": (
        "not bounded",
        (speculation, "known + depth, run.computed)", "known + depth)"),
    ),
    "a window lets go under a step in flight": (
        "a step in flight uses a page that was let go",
        (scheduler, "grow(run.lease, tokens, run.computed)", "grow(run.lease, tokens, run.scheduled)"),
    ),
    "a hit lacks the start of its window": (
        "window page|foreign window|a page that was let go",
        (
            window,
            "return self.window.needs(depth, self.page_size)",
            "return self.window.needs(depth, self.page_size)[-2:]",
        ),
    ),
    "a chunk outruns its window's quota": (
        "not wholly covered",
        (window, "return (self.first + self.quota) * self.group.page_size", "return NEVER"),
    ),
    "a page that leaves the window pays for no other": (
        "not wholly covered",
        (window, "self.quota - self.unshared), 0)", "self.quota - self.end), 0)"),
    ),
    "a fetch that stops short keeps the window pages that it did not fill": (
        "a window is lost",
        (window, "self.group.pool.give_back(unused)", "pass"),
    ),
    "a shrink does not tell the worker of a window's moved pages": (
        "window",
        (window, "super().follow(moves)\n        self._mapped = 0", "super().follow(moves)"),
    ),
    "draft and target share one cursor": (
        "stale or foreign draft KV",
        (speculation, "start = self._skip_cached(run)", "start = run.computed"),
    ),
    "a reused page is taken to have its draft KV": (
        "stale or foreign draft KV",
        (page_pool, "self.drafted.difference_update(pages)", "pass"),
    ),
    "a shrink does not tell the worker of moved pages": (
        "stale|in flight|beyond the pool",
        (control, "run.mapped = 0", "pass"),
    ),
    "a shrink does not move the pages of a copy that has yet to start": (
        "a copy in flight uses a page that was let go|stale or foreign",
        (control, "scheduler.transfers.follow(moves)", "pass"),
    ),
    "a resize waits for copies": (
        "a resize waits for a copy",
        (control, "while self._after_steps and", "while self._after_steps and not flights and"),
    ),
    "a copy is an excuse for ever": ("excuses are not those", (transfers, "flight.deadline_s < now_s", "False")),
    "an eviction emits no event": ("events drifted", (radix_tree, "self.log.removed(leaf, kept)", "pass")),
    "a pin takes pages which back a commitment": (
        OVERPROMISED,
        (ledger, "return prefix.unlocked + commit", "return commit"),
    ),
    "the cache ignores the salt": ("stale or foreign", (radix_tree, "return inputs.salt, ", "return '', ")),
    "the cache ignores images": ("stale or foreign", (radix_tree, 'extras.get(depth, b"")', 'b""')),
    "a run keeps its images": (
        "image pool came back|do not end|sleep",
        (scheduler, "self.images.release(run)", "pass"),
    ),
    "a flush keeps the tower's results": (
        "lacks an image|image pool came back",
        (scheduler, "self.images.flush()", "pass"),
    ),
    "a failed step's pages are cached": ("stale or foreign", (scheduler, "if run.failed:", "if False:")),
    "the worker keeps a page table that was traded": ("stale|in flight", (scheduler, "run.mapped = 0", "pass")),
    "the oldest request is retracted": (
        "oldest running",
        (scheduler, "_retract(youngest)", "_retract(min(self.running, key=by_age))"),
    ),
    "one answer lifts every block": (
        "blocked request was let in",
        (
            scheduler,
            "self.blocked.lift(request, command.reason)",
            "[self.blocked.lift(request, r) for r in set(request.blocked_on)]",
        ),
        (
            scheduler,
            "self.requests.get(command.id)) is not None:",
            "self.requests.get(command.id)) and request.blocked_on:",
        ),
    ),
    "a blocked request has no deadline": ("requests do not end", (scheduler, "deadline[0] <= now_s", "False")),
    "the floor keeps a request that has ended": (
        "the floor is not",
        (scheduler, "del self._limits[bisect_left(self._limits, request.limit)]", "pass"),
    ),
    "waiting earns nothing": (
        "waited too long",
        (waiting, "now_s - request.arrived_s >= self._aging_s", "False"),
    ),
}


def functions(code):
    """Those of a module or a class, with any that its classes have."""
    for inner in filter(inspect.iscode, code.co_consts):
        if not inner.co_flags & inspect.CO_NEWLOCALS:
            yield from functions(inner)
        elif "<" not in inner.co_qualname:
            yield inner


def plant(monkeypatch, edits):
    """Gives every function of the scheduler and the cache its edited code, without assertions."""
    for module in MODULES:
        source = inspect.getsource(module)
        for _, old, new in (edit for edit in edits if edit[0] is module):
            assert source.count(old) == 1, f"{module.__name__} no longer has exactly one {old!r}"
            source = source.replace(old, new)
        for code in functions(compile(source, module.__file__, "exec", optimize=1)):
            function = functools.reduce(getattr, code.co_qualname.split("."), module)
            monkeypatch.setattr(getattr(function, "fget", function), "__code__", code)


@pytest.mark.parametrize("bug", BUGS)
def test_the_simulator_finds(monkeypatch, bug):
    finding, *edits = BUGS[bug]
    plant(monkeypatch, edits)
    with pytest.raises(Violation, match=finding) as caught:
        for seed in range(300):
            if all(has(make_scenario(random.Random(seed))) for word, has in NEEDS.items() if word in bug):
                run_seed(seed)
    assert f"python -m ledgerserve.simulator.fuzz {seed}" in caught.value.__notes__[0]


def test_planting_nothing_finds_nothing(monkeypatch):
    plant(monkeypatch, [])
    assert all(run_seed(seed)["steps"] for seed in range(10))
