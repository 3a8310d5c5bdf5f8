from dataclasses import replace
from itertools import pairwise

import pytest
from support.rig import Rig, prompt

from ledgerserve.scheduler.pacing import StepCost, measure_step_cost
from ledgerserve.simulator.executor import Clock, TimedExecutor

CPU = StepCost(per_step=0.010, per_token=0.001, per_context_token=1e-6, per_pair=3e-7)


def test_a_stream_gets_a_token_in_every_step_while_prompts_pour_in():
    rig = Rig(4096, chunked_prefill_size=64)
    stream = rig.submit(prompt(0, 8), 60)
    for mark in range(1, 51):
        rig.submit(prompt(mark, 200), 1)
        rig.turn()
        assert len(rig.tokens[stream]) == mark


def test_a_short_prompt_does_not_wait_out_a_long_one_nor_starve_it():
    rig = Rig(8192, chunked_prefill_size=64)
    long = rig.submit(prompt(0, 2048), 1)
    rig.turn()
    short = rig.submit(prompt(1, 30), 1)
    rig.until(lambda: short in rig.ended, most_turns=1)
    for mark in range(2, 2 + 2048 // 32):
        rig.submit(prompt(mark, 32), 1)
        rig.turn()
    assert long in rig.ended


@pytest.mark.parametrize(("low_first", "order"), [(False, [1, 3, 0, 2]), (True, [2, 0, 1, 3])])
def test_priority_decides_and_then_arrival(low_first, order):
    rig = Rig(1024, max_running_requests=1, schedule_low_priority_values_first=low_first)
    for mark, priority in enumerate([0, 5, -5, 5]):
        rig.submit(prompt(mark, 8), 1, priority=priority)
    rig.finish()
    assert list(rig.ended) == order


@pytest.mark.parametrize(("policy", "order"), [("fcfs", [0, 1, 2, 3]), ("lpm", [0, 3, 2, 1])])
def test_lpm_takes_the_longest_cached_prefix_first(policy, order):
    rig = Rig(1024, max_running_requests=1, schedule_policy=policy)
    rig.submit(prompt(1, 100), 1)
    rig.finish()
    rig.submit(prompt(2, 100), 1), rig.submit(prompt(1, 40), 1), rig.submit(prompt(1, 100), 1)
    rig.finish()
    assert list(rig.ended) == order


@pytest.mark.parametrize(("policy", "priority"), [("lpm", 0), ("fcfs", 9)])
def test_ageing_bounds_the_wait_behind_endless_favourites(policy, priority):
    rig = Rig(1024, max_running_requests=1, schedule_policy=policy, schedule_aging_timeout=40)
    rig.submit(prompt(1, 100), 1)
    rig.finish()
    cold, began_s = rig.submit(prompt(2, 100), 1), rig.clock.now_s
    while cold not in rig.cached:
        waited_s = rig.clock.now_s - began_s
        assert waited_s < 45
        rig.submit(prompt(1, 100), 1, priority=priority)
        rig.turn()
    assert waited_s >= 40


@pytest.mark.parametrize("belief", [0.5, 1, 2])
def test_a_target_gap_holds_under_a_long_prompt_even_if_the_model_is_off(belief):
    rig = Rig(4352, cost=CPU, target_itl_ms=100)
    rig.scheduler._pacer._cost = replace(CPU, per_token=CPU.per_token * belief)
    stream = rig.submit(prompt(0, 8), 200)
    rig.turn()
    long = rig.submit(prompt(1, 4000), 1)
    rig.until(lambda: long in rig.ended)
    settled = [after - before for before, after in pairwise(rig.token_times[stream])][10:-1]
    assert len(settled) > 40 and min(settled) > 0.085 and max(settled) < 0.115


def test_with_no_stream_to_keep_pace_for_chunks_stay_whole():
    rig = Rig(4096, cost=CPU, target_itl_ms=20)
    rig.submit(prompt(1, 2048), 1)
    rig.finish()
    assert rig.scheduler.report().steps == 4


def test_measuring_recovers_a_device_s_costs():
    measured = measure_step_cost(TimedExecutor(Clock(), CPU), max_tokens=8192, chunk_tokens=512, page_size=16)
    for starts, counts in ([0], [512]), ([3000], [64]), ([500] * 16, [1] * 16):
        assert measured.of_step(starts, counts) == pytest.approx(CPU.of_step(starts, counts), rel=0.05)
