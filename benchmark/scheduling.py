"""The scheduler's cost for one step with 256 running requests, and with ten times the waiting queue or the cache."""

import argparse
import itertools
import time
from statistics import mean
from typing import Literal

import numpy as np

from benchmark.harness import BenchmarkError, positive, run_script
from ledgerserve.commands.simulate import DEFAULT_COST
from ledgerserve.config.settings import Config
from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.protocol.messages import SequenceRequest, Submit
from ledgerserve.scheduler.loop import StepLoop
from ledgerserve.scheduler.scheduler import Scheduler
from ledgerserve.simulator.executor import Clock, TimedExecutor
from ledgerserve.simulator.world import ScriptedMailbox, turns

RUNNING, WAITING, CACHED_TOKENS = 256, 400, 200_000
PREFIXES, PREFIX_TOKENS, OWN_TOKENS, OUTPUT_TOKENS = 16, 128, 128, (64, 256)
SETTLING_STEPS, STEPS_PER_ROUND = 500, 100
SIZES = {
    "base": (WAITING, CACHED_TOKENS),
    "ten times the queue": (10 * WAITING, CACHED_TOKENS),
    "ten times the cache": (WAITING, 10 * CACHED_TOKENS),
}
Policy = Literal["fcfs", "lpm"]
POLICIES: tuple[Policy, ...] = ("fcfs", "lpm")


class SteadyState:
    """A full batch on a full pool: in most steps a request ends, another is admitted, and pages are evicted."""

    def __init__(self, policy: Policy, waiting: int, cached_tokens: int) -> None:
        # Overdue requests skip the policy, which would make the longer queue the cheaper one.
        config = Config(max_running_requests=RUNNING, schedule_policy=policy, schedule_aging_timeout=1e9)
        pool_tokens = cached_tokens + RUNNING * (OWN_TOKENS + OUTPUT_TOKENS[1] // 2)
        self.scheduler = Scheduler(config, PoolSizes(pool_tokens // config.page_size), pool_tokens, DEFAULT_COST)
        self.costs_ms: list[float] = []
        self.running: list[int] = []
        self._waiting, self._ids, self._rng = waiting, itertools.count(), np.random.default_rng(0)
        clock = Clock()
        self._mailbox = ScriptedMailbox([], clock, lambda report: None)
        loop = StepLoop(self.scheduler, TimedExecutor(clock, DEFAULT_COST), self._mailbox, lambda: clock.now_s)
        self._turns = turns(loop, self.scheduler, self._mailbox)
        while self.scheduler.stats().pools["kv"].free > pool_tokens // 100:
            self._step(output_tokens=(1, 1))
        for _ in range(SETTLING_STEPS):
            self._step(OUTPUT_TOKENS)

    def measure(self) -> None:
        for _ in range(STEPS_PER_ROUND):
            self.costs_ms.append(self._step(OUTPUT_TOKENS))
            self.running.append(self.scheduler.stats().running)

    def _step(self, output_tokens: tuple[int, int]) -> float:
        """Tops the queue up, and gives the processor time of one turn of the loop, the fake executor's included."""
        # Those that fill the cache must be gone before the measurement, so few of them wait.
        wanted = self._waiting + RUNNING if output_tokens == OUTPUT_TOKENS else 16
        for _ in range(wanted - len(self.scheduler.requests)):
            tokens = [int(self._rng.integers(PREFIXES))] * PREFIX_TOKENS
            tokens += self._rng.integers(50_000, size=OWN_TOKENS).tolist()
            sequence = SequenceRequest(
                tokens=tokens, max_new_tokens=int(self._rng.integers(*output_tokens, endpoint=True))
            )
            self._mailbox.injected.append(Submit(next(self._ids), sequence))
        started_s = time.thread_time()
        next(self._turns)
        return 1000 * (time.thread_time() - started_s)

    def describe(self) -> str:
        stats = self.scheduler.stats()
        state = f"{mean(self.running):.0f} running, {stats.waiting} waiting, {stats.pools['kv'].cached:,} tokens cached"
        return f"mean {mean(self.costs_ms):.3f} ms, p99 {np.percentile(self.costs_ms, 99):.3f} ({state})"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.scheduling", description=__doc__)
    parser.add_argument("--rounds", type=positive, default=20, help=f"of {STEPS_PER_ROUND} steps (default: 20)")
    args = parser.parse_args()
    for policy in POLICIES:
        states = {name: SteadyState(policy, *size) for name, size in SIZES.items()}
        for _, state in itertools.product(range(args.rounds), states.values()):
            state.measure()
        for name, state in states.items():
            print(f"{policy}, {name}: {state.describe()}")
            if mean(state.running) < 0.98 * RUNNING:
                raise BenchmarkError(f"The batch was not full, so this is not the cost of {RUNNING} requests.")
        base_ms, *larger_ms = (mean(state.costs_ms) for state in states.values())
        print(f"A step under {policy} costs {base_ms:.2f} ms")
        growth = max(larger_ms) / base_ms - 1
        print(f"Ten times the queue or cache changes that by {growth:+.0%} at most")


if __name__ == "__main__":
    run_script(main)
