from collections import Counter

import pytest

from ledgerserve.controller.replicas.failover import Failover
from ledgerserve.simulator.replicas import run_replicas
from ledgerserve.simulator.violation import Violation


def test_failing_replicas_break_no_rule_and_reach_the_hard_cases():
    seen = sum(map(run_replicas, range(40)), Counter())
    cases = "moves", "no replica left", "convictions", "waited too long", "struck twice", "thaws"
    assert all(seen[case] >= 3 for case in cases), seen
    assert run_replicas(3) == run_replicas(3) != run_replicas(4)


def forgetting(field, value):
    def begin_trial(self, rank, real=Failover._begin_trial):
        for sequence in (one for held in self._suspects.values() for one in held):
            setattr(sequence, field, value())
        real(self, rank)

    return "_begin_trial", begin_trial


def trying_all_at_once(self, rank, real=Failover._begin_trial):
    for _ in list(self._suspects):
        real(self, rank)


BUGS = {
    "other tokens|ended wrongly": forgetting("output", list),
    "started twice": forgetting("started", bool),
    "a third replica": ("_begin_trial", trying_all_at_once),
}


@pytest.mark.parametrize("complaint", BUGS)
def test_a_planted_bug_is_found(complaint, monkeypatch):
    monkeypatch.setattr(Failover, *BUGS[complaint])
    with pytest.raises(Violation, match=complaint):
        list(map(run_replicas, range(40)))
