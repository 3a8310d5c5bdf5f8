"""What the default split of the memory holds for a model with five windowed layers to each full one."""

import pytest

from ledgerserve.config.settings import Config
from ledgerserve.model_executor.memory_plan import Needs, plan_pools
from ledgerserve.protocol.groups import Exchange, PoolSizes, Window
from ledgerserve.protocol.maintenance import Outcome
from ledgerserve.protocol.messages import SequenceRequest, Submit
from ledgerserve.scheduler.loop import StepLoop
from ledgerserve.scheduler.pacing import StepCost
from ledgerserve.scheduler.scheduler import Scheduler
from ledgerserve.scheduler.split import Split
from ledgerserve.simulator.executor import Clock, TimedExecutor
from ledgerserve.simulator.world import ScriptedMailbox, turns

CONTEXT = 32768
BUDGET = 6 * 2 * CONTEXT  # At a byte for each layer and token, two contexts in all layers.


def planned(window, **settings):
    needs = Needs(0, 0, kv_bytes_per_token=1, window=window, window_bytes_per_token=5)
    return plan_pools(Config(memory_budget=BUDGET, **settings), needs, 2**30, CONTEXT)


class Resizing(TimedExecutor):
    def maintain(self, job):
        return Outcome()


def most_running(window, requests, prompt_tokens, new_tokens):
    config, clock, cost, reports = Config(), Clock(), StepCost(1, 0, 0, 0), []
    scheduler, executor = Scheduler(config, planned(window), CONTEXT, window=window), Resizing(clock, cost)
    sequences = (SequenceRequest(tokens=[id] * prompt_tokens, max_new_tokens=new_tokens) for id in range(requests))
    mailbox = ScriptedMailbox([(0, Submit(*one)) for one in enumerate(sequences)], clock, reports.append)
    split = Split(config, scheduler, Exchange(frozenset([PoolSizes(1, 5)]), PoolSizes(2**20, 2**20)))
    list(
        turns(
            StepLoop(scheduler, executor, mailbox, lambda: clock.now_s, maintainer=executor, split=split),
            scheduler,
            mailbox,
        )
    )
    assert not reports[-1].stats.retractions
    return max(report.stats.running for report in reports)


@pytest.mark.parametrize("window", [Window(512), Window(1024)], ids=str)
def test_four_times_as_many_long_requests_run_at_once(window):
    assert 16 * planned(window).pages >= 4 * 2 * CONTEXT
    assert most_running(window, 8, CONTEXT - 600, 600) == 8


def test_short_requests_get_nearly_all_of_the_memory_too():
    """In every layer, 85% of it. The window pool begins with a third."""
    assert most_running(Window(1024), 87, 400, 240) == 87


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({"swa_full_tokens_ratio": 0.2}, (12286, 2458)),
        ({"swa_full_tokens_ratio": 0.001}, (24236, 68)),  # Never less than one sequence needs.
        ({"max_total_tokens": 1600}, (100, 100)),
        ({"max_total_tokens": 16000, "swa_full_tokens_ratio": 0.5}, (1000, 500)),
    ],
)
def test_flags_fix_the_split(settings, sizes):
    assert planned(Window(1024), **settings) == PoolSizes(*sizes)
