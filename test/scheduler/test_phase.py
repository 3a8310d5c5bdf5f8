"""The phase flip's policy and states, on the simulator's audited testbed."""

from itertools import pairwise

import pytest
from support.rig import Rig, prompt

from benchmark.flip_simulation import alike, compare, gain, random_mix
from ledgerserve.bench.traces import TraceRequest
from ledgerserve.config.settings import KvEventsConfig
from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.protocol.maintenance import LoadWeights, Measure
from ledgerserve.protocol.messages import Abort, ForceLayout, Maintain
from ledgerserve.scheduler.pacing import StepCost
from ledgerserve.scheduler.phase.costs import FlipCost
from ledgerserve.scheduler.phase.state import HOLD_S
from ledgerserve.simulator.cards import Layouts
from ledgerserve.simulator.executor import Link, Pipeline

TP, PP, CHUNK, FLIP_S = StepCost(0.01, 0.01, 0, 0), StepCost(0.05, 0.003, 0, 0), 32, 1.0
LONG = 600


def layouts():
    return Layouts(TP, Pipeline(PP, (1 / 3,) * 3, Link(), 0), FlipCost(1000, PoolSizes(0), FLIP_S / 1000))


def flipping(pool_tokens=4096, **settings):
    settings |= {"tp_size": 3, "enable_phase_flip": True, "chunked_prefill_size": CHUNK}
    return Rig(pool_tokens, cost=TP, layouts=layouts(), **settings)


def force(rig, layout):
    rig.send(ForceLayout(ticket := len(rig.answers), layout))
    rig.until(lambda: ticket in rig.answers)
    return rig.answers[ticket]


def test_short_prompts_and_health_checks_cause_no_flip():
    rig = flipping()
    for mark in range(1, 60):
        rig.run(prompt(mark, 13), 8)
        rig.run([0], 1)
    assert rig.scheduler.phase.flips == 0


def test_a_prompt_flips_from_the_threshold_on_unless_it_is_cached_and_an_idle_pipeline_returns():
    rig = flipping()
    threshold = rig.scheduler.phase.threshold_tokens
    assert threshold == pytest.approx(2 * FLIP_S / (TP.per_token - PP.per_token / 3), rel=0.3)
    below = flipping()
    below.run(prompt(1, threshold - 10), 1)
    rig.run(prompt(1, threshold + 10), 1)
    assert (below.scheduler.phase.flips, rig.scheduler.phase.layout) == (0, "pp")
    rig.turn(3)
    assert rig.scheduler.phase.layout == "tp" and rig.scheduler.phase.seconds == pytest.approx(2 * FLIP_S)
    rig.clock.advance_to(rig.clock.now_s + 100)
    rig.run(prompt(1, threshold + 10), 1)
    assert rig.scheduler.phase.flips == 2


def test_under_endless_arrivals_gaps_and_the_share_of_flips_are_bounded():
    rig = flipping()
    stream, mark = rig.submit([1], 1500), 1
    while stream not in rig.ended:
        if len(rig.scheduler.requests) < 2 and rig.clock.now_s > 2.5 * mark:
            rig.submit(prompt(mark := mark + 1, 300), 1)
        rig.turn()
    gaps, phase = [later - earlier for earlier, later in pairwise(rig.token_times[stream])], rig.scheduler.phase
    assert phase.flips > 1 and phase.seconds < 0.5 * rig.clock.now_s and max(gaps) < 2 * FLIP_S + 1


@pytest.mark.parametrize("streams", [1, 30])
def test_a_long_prompt_beside_streams_does_flip_and_they_get_tp_back(streams):
    rig = flipping(16384)
    for mark in range(streams):
        rig.submit([mark], 200)
    rig.turn(5)
    long = rig.submit(prompt(50, LONG), 1)
    rig.until(lambda: rig.scheduler.phase.layout == "pp", 5)
    assert next(iter(rig.scheduler.prefilling)).computed == 0
    rig.until(lambda: long in rig.ended)
    if streams == 1:  # Many streams fill a pipeline, and are faster there.
        rig.until(lambda: rig.scheduler.phase.layout == "tp", 120)
    rig.finish()


@pytest.mark.parametrize(("gap_s", "flips"), [(FLIP_S / 4, 1), (4 * FLIP_S, 0)])
def test_prompts_below_the_threshold_add_up_unless_it_rests_between_them(gap_s, flips):
    trace = [TraceRequest(at * (gap_s + 1), 100, 1, ()) for at in range(40)]
    forecasts = compare(trace, 1, layouts(), chunk_tokens=CHUNK)
    assert forecasts["flip"].flips == flips
    assert forecasts["flip"].ttft_s["p50"] == pytest.approx(forecasts["pp" if flips else "tp"].ttft_s["p50"])


def test_a_few_slow_steps_do_not_send_a_long_stream_back_to_pp():
    rig = flipping(16384)
    stream = rig.submit(prompt(1, LONG), 5000)
    rig.until(lambda: rig.tokens[stream] and rig.scheduler.phase.layout == "tp")
    rig.executor._cost = StepCost(0.2, 0.01, 0, 0)
    rig.turn(12)
    assert rig.scheduler.phase.flips == 2 and not rig.scheduler.phase.flipping


def test_the_threshold_follows_a_flip_that_has_become_slow():
    rig = flipping()
    before = rig.scheduler.phase.threshold_tokens
    rig.executor.flip.per_byte *= 7
    for layout in "pp", "tp", "pp", "tp":
        assert force(rig, layout) is None
    assert rig.scheduler.phase.threshold_tokens == pytest.approx(7 * before, rel=0.2)
    rig.clock.advance_to(rig.clock.now_s + HOLD_S)
    rig.run(prompt(1, LONG), 1)
    assert rig.scheduler.phase.flips == 4


@pytest.mark.parametrize("layout", ["tp", "pp"])
def test_with_every_flip_refused_every_request_ends(layout):
    rig = flipping()
    force(rig, layout)
    rig.executor.refusal_rate = 1
    rig.clock.advance_to(rig.clock.now_s + HOLD_S)
    for mark in range(1, 4):
        rig.run(prompt(mark, LONG), 300)
    phase = rig.scheduler.phase
    assert phase.layout == layout and 0 < phase.refusals <= rig.clock.now_s / HOLD_S
    assert force(rig, "pp" if layout == "tp" else "tp") == "injected"


@pytest.mark.parametrize("layout", ["tp", "pp"])
def test_prompts_get_a_pool_that_is_all_cache(layout):
    rig = flipping(512, phase_flip_policy="manual")
    rig.run(prompt(1, 511), 1)
    force(rig, layout)
    assert rig.scheduler.ledger.pool.free <= 1
    for mark in range(2, 6):
        rig.submit(prompt(mark, 400), 20)
    rig.finish()
    assert {end.reason for end in rig.ended.values()} == {"length"} and rig.scheduler.phase.layout == layout


def test_a_flip_with_an_empty_pool_or_a_full_one_changes_no_hit_and_no_event():
    def history(*layouts):
        rig = flipping(512, states=8, phase_flip_policy="manual", kv_events_config=KvEventsConfig("zmq"))
        for layout, mark in zip(layouts, (1, 1, 2, 1), strict=True):
            force(rig, layout)
            rig.run(prompt(mark, 500), 12)
        return rig.cached, rig.kv_events

    cached, events = history("pp", "tp", "pp", "tp")
    assert cached[1] > 400 and (cached, events) == history("tp", "tp", "tp", "tp")


def test_a_request_that_is_aborted_before_its_flip_causes_none():
    rig = flipping()
    long, short = rig.submit(prompt(1, LONG), 1), rig.submit(prompt(2, 400)[:10], 5)
    rig.until(lambda: rig.scheduler.phase.flipping)
    rig.send(Abort(long))
    rig.finish()
    assert rig.scheduler.phase.flips == 0 and rig.ended[short].reason == "length"


def test_after_an_abort_during_a_flip_those_that_wait_go_on_unprompted():
    rig = flipping(max_running_requests=1)
    long, waiting = rig.submit(prompt(1, LONG), 1), rig.submit([5], 5)
    rig.until(lambda: rig.scheduler.phase.layout == "pp")
    rig.send(Abort(long))
    rig.finish()
    rig.turn(3)
    assert rig.ended[waiting].reason == "length" and rig.scheduler.phase.layout == "tp"


def test_a_job_on_the_weights_gets_tp_first_and_a_reading_does_not():
    rig = flipping(phase_flip_policy="manual")
    force(rig, "pp")
    for ticket, job, layout in (10, Measure(), "pp"), (11, LoadWeights(""), "tp"):
        rig.send(Maintain(ticket, job))
        rig.until(lambda ticket=ticket: ticket in rig.answers)
        assert rig.scheduler.phase.layout == layout


def test_at_the_published_rates_a_mix_ends_half_as_fast_again():
    assert gain(compare(alike(32768, 1000, 4), 1)) > 1.5


@pytest.mark.parametrize("seed", [2, 5, 9, 27])
def test_no_mix_is_far_behind_the_better_fixed_layout(seed):
    assert gain(compare(*random_mix(seed, seconds=100))) > 0.95
