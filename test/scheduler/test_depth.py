"""Adaptive depth in the real scheduler, on a device whose costs it is not told."""

import random
from collections import defaultdict
from dataclasses import dataclass

import pytest

from ledgerserve.config.settings import Config
from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.protocol.messages import SequenceRequest, Submit
from ledgerserve.protocol.step import Verdict
from ledgerserve.scheduler.loop import StepLoop
from ledgerserve.scheduler.pacing import StepCost
from ledgerserve.scheduler.scheduler import Scheduler
from ledgerserve.simulator.executor import Clock, TimedExecutor
from ledgerserve.simulator.world import ScriptedMailbox, turns


@dataclass
class Machine:
    """A pass is flat up to `knee` tokens. `draft` is the draft model's share of its cost."""

    flat_s: float
    knee: int
    draft: float = 0.08
    in_flight: int = 1
    stages: int = 1

    def seconds(self, tokens):
        return self.flat_s * max(1 + 0.1 * tokens / self.knee, 1.1 * tokens / self.knee)


CPU, GPU = Machine(0.08, 7), Machine(0.008, 120, in_flight=2)


class Device(TimedExecutor):
    def __init__(self, clock, machine, chance):
        """`chance(first token of the prompt, position)` is that of a proposal being accepted."""
        super().__init__(clock, StepCost(0, 0, 0, 0))
        self._machine, self._chance, self._rng, self._kinds = machine, chance, random.Random(0), {}
        self.proposed, self.most_in_a_step = defaultdict(int), 0

    def compute(self, plan, result):
        self._kinds |= {join.slot: join.tokens[0] for join in plan.new_sequences}
        passes = defaultdict(int)
        for draft in plan.drafts:
            kind, accepted = self._kinds[plan.slots[draft.row]], 0
            while accepted < draft.depth and self._rng.random() < self._chance(kind, plan.starts[draft.row]):
                accepted += 1
            if draft.depth:
                result.verdicts[draft.row] = Verdict(draft.depth, [0] * accepted, [])
            self.proposed[kind] += draft.depth
            for index in range(max(draft.depth, 1) if draft.count else 0):
                passes[index] += 1 if index else draft.count
        proposals, speed = sum(draft.depth for draft in plan.drafts), self._rng.lognormvariate(0, 0.1)
        self.most_in_a_step = max(self.most_in_a_step, proposals)
        result.draft_seconds = speed * self._machine.draft * sum(map(self._machine.seconds, passes.values()))
        result.seconds = speed * self._machine.seconds(sum(plan.counts) + proposals) + result.draft_seconds
        if plan.drafts and self._machine.in_flight > 1:
            self._clock.now_s += 0.001  # The device waits for the host.


def serve(machine, chance, algorithm=None, steps=None, *, at_once=1, requests=6, prompt=100, output=200):
    """Gives the time that it took, and the device."""
    config = Config(
        speculative_algorithm=algorithm,
        speculative_draft_model_path="draft" if algorithm == "STANDALONE" else None,
        speculative_num_steps=steps,
        max_running_requests=at_once,
        disable_radix_cache=True,
    )
    clock, scheduler = Clock(), Scheduler(config, PoolSizes(2**14), 2**16, stages=machine.stages)
    script = [(0.0, Submit(i, SequenceRequest(tokens=[i] * prompt, max_new_tokens=output))) for i in range(requests)]
    device, mailbox = Device(clock, machine, chance), ScriptedMailbox(script, clock, lambda report: None)
    for _ in turns(StepLoop(scheduler, device, mailbox, lambda: clock.now_s, machine.in_flight), scheduler, mailbox):
        assert device.most_in_a_step <= config.most_proposals
    return clock.now_s, device


def always(chance):
    return lambda kind, position: chance


@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE"])
@pytest.mark.parametrize("chance", [0.05, 0.65, 0.95])
@pytest.mark.parametrize(("machine", "at_once"), [(CPU, 1), (CPU, 3), (CPU, 16), (GPU, 1), (GPU, 24)])
def test_it_is_near_the_best_fixed_depth_and_never_much_slower_than_none(machine, at_once, chance, algorithm):
    load = {"at_once": at_once, "requests": max(at_once, 6), "output": 200}
    plain_s, _ = serve(machine, always(chance), **load)
    fixed_s = min(serve(machine, always(chance), algorithm, steps, **load)[0] for steps in (1, 3, 8))
    adaptive_s, _ = serve(machine, always(chance), algorithm, **load)
    assert plain_s / adaptive_s > 0.95 and fixed_s / adaptive_s > 0.87


@pytest.mark.parametrize(("machine", "at_once"), [(CPU, 32), (GPU, 256)])
def test_under_load_the_depth_is_zero(machine, at_once):
    _, device = serve(machine, always(0.6), "STANDALONE", at_once=at_once, requests=at_once, prompt=16, output=100)
    assert sum(device.proposed.values()) < 0.05 * at_once * 100


def test_a_pipeline_pays_for_its_probes_while_later_steps_are_planned():
    pipeline, load = Machine(0.08, 7, draft=0.5, in_flight=3, stages=3), {"at_once": 3, "output": 600}
    assert serve(pipeline, always(0), **load)[0] / serve(pipeline, always(0), "STANDALONE", **load)[0] > 0.95


def test_each_request_has_its_own_depth():
    _, device = serve(CPU, lambda kind, position: 0.9 * kind, "STANDALONE", at_once=2, requests=2, output=400)
    assert device.proposed[1] > 2 * device.proposed[0]  # In a quarter of the steps.


def test_it_comes_back_when_the_text_gets_easy():
    load = {"requests": 1, "output": 1500}
    plain_s, _ = serve(CPU, always(0), **load)
    adaptive_s, _ = serve(CPU, lambda kind, position: 0.9 * (position > 600), "STANDALONE", **load)
    assert adaptive_s < 0.7 * plain_s


def test_a_draft_does_not_read_a_long_prompt_for_a_short_answer():
    proposed = {}
    for output in (12, 300):
        _, device = serve(CPU, always(0.7), "STANDALONE", requests=4, prompt=2500, output=output)
        proposed[output] = sum(device.proposed[kind] for kind in (1, 2, 3))  # The first shows what the draft costs.
    assert proposed[12] == 0 and proposed[300] > 500


def test_a_draft_as_slow_as_the_target_is_left_alone():
    slow = Machine(0.08, 7, draft=1.0)
    assert serve(slow, always(1))[0] / serve(slow, always(1), "STANDALONE")[0] > 0.9
