from collections import Counter

from ledgerserve.simulator.fuzz import run_seed


def test_300_seeds_break_no_rule_and_reach_the_hard_cases():
    seen = sum(map(run_seed, range(300)), Counter())
    states = "queued", "between chunks", "in its last chunk", "decoding", "draining", "retracted", "ended"
    states += "blocked on grammar", "blocked on peer", "blocked on grammar and peer"
    endings = "stop", "length", "abort", "error"
    for case in (
        "cache hits",
        "state hits",
        "hits past a window",
        "tier hits past a window",
        "host hits",
        "storage hits",
        "adapter hits",
        "adapter hits in a tier",
        "waits for an adapter slot",
        "retractions",
        "pooled whole",
        "pooled in chunks",
        "moved memory",
        "shrinks",
        "flips",
        "flips by the policy",
        "refused flips",
        "shrinks under a copy",
        "blocked past the deadline",
        "accepted proposals",
        "rejected proposals",
        "abort when under a copy",
        *(f"{kind} done" for kind in ("backup", "load", "store", "fetch", "send", "receive")),
        *(f"{kind} failed" for kind in ("backup", "store", "fetch", "send", "receive")),
        *(f"abort when {s}" for s in states),
        *(f"ended by {e}" for e in endings),
    ):
        assert seen[case] >= 3, f"the seeds hardly reach: {case}"


def test_unblockers_hear_of_an_end_in_a_turn_without_a_report():
    assert run_seed(923)


def test_an_excuse_that_lapses_in_a_turn_without_a_command_is_withdrawn():
    assert run_seed(1023)


def test_a_seed_repeats_exactly():
    assert run_seed(7) == run_seed(7) != run_seed(8)
