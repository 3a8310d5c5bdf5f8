from collections import Counter
from dataclasses import asdict, replace

import pytest

from ledgerserve.controller.memory_policy import Decision, Move, Policy, TenantView
from ledgerserve.simulator.tenants import run_tenants
from ledgerserve.simulator.violation import Violation


def test_competing_tenants_break_no_rule_and_reach_the_hard_cases():
    seen = sum(map(run_tenants, range(40)), Counter())
    cases = (
        "wakes",
        "sleeps",
        "idle sleeps",
        "shrinks",
        "growths",
        "drains",
        "refusals",
        "strandings",
        "budgets lowered",
    )
    assert all(seen[case] >= 10 for case in cases), seen
    assert run_tenants(3) == run_tenants(3) != run_tenants(4)


def deciding(change_tenant=lambda tenant: tenant, change_decision=lambda decision: decision):
    class Planted(Policy):
        def decide(self, tenants, now_s):
            return change_decision(super().decide(list(map(change_tenant, tenants)), now_s))

    return lambda policy: Planted(**asdict(policy))


BUGS = {
    "the budget holds": lambda policy: replace(policy, budget_bytes=policy.budget_bytes + 50),
    "has its dwell": lambda policy: replace(policy, dwell_s=0),
    "starves": deciding(change_decision=lambda decision: replace(decision, draining=frozenset())),
    "moves nothing": deciding(change_decision=lambda d: replace(d, grant=None) if d.gives else d),
    "never smaller": deciding(lambda tenant: replace(tenant, needed_bytes=max(tenant.needed_bytes - 1, 0))),
    "stranded": deciding(lambda tenant: replace(tenant, stranded=False)),
    "keep room": deciding(lambda tenant: replace(tenant, busy=False)),
    "caches go before": deciding(lambda tenant: replace(tenant, floor_bytes=tenant.held_bytes)),
}


@pytest.mark.parametrize("rule", BUGS)
def test_a_planted_bug_is_found(rule):
    found = set()
    for seed in range(40):
        try:
            run_tenants(seed, BUGS[rule])
        except Violation as violation:
            found.add(str(violation))
            if rule in str(violation):
                return
    pytest.fail(f"only these rules were broken: {found}")


def test_the_coldest_gives_first_and_tenants_in_use_even_out():
    def tenant(held_bytes, **more):
        return TenantView(weight_bytes=100, step_bytes=10, floor_bytes=110, held_bytes=held_bytes, **more)

    policy, cold, colder = Policy(600, dwell_s=1), tenant(300, used_s=5), tenant(300, used_s=2)
    waking = policy.decide([cold, colder, tenant(0, needed_bytes=250)], 10)
    assert waking == Decision([Move(1, 110), Move(0, 240)], Move(2, 250))
    assert policy.decide([cold, colder, tenant(0, needed_bytes=400)], 10).gives == [Move(1, 0), Move(0, 200)]
    greedy = tenant(120, busy=True, wanted_bytes=10_000)
    assert policy.decide([tenant(480, used_s=5), greedy], 10) == Decision([Move(0, 110)], Move(1, 490))
    assert policy.decide([tenant(480, busy=True), greedy], 10) == Decision([Move(0, 300)], Move(1, 300))
    assert policy.decide([replace(greedy, held_bytes=300)] * 2, 10) == Decision()
