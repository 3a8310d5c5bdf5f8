"""With this folder on PYTHONPATH, a server's ranks compute nothing: each step takes a fixed time, and draws tokens.

Python runs it at the start of every process, so it works on the real command, and on earlier releases too.
"""

import os
import random
import sys
import time

STEP_S = float(os.environ["SIMULATED_STEP_S"])
WORDS = range(1000, 20_000)


def simulate_steps() -> None:
    from ledgerserve.model_executor.worker import Worker
    from ledgerserve.protocol.step import StepPlan, StepResult

    class Step:
        def __init__(self, plan: StepPlan) -> None:
            self._result = StepResult(random.choices(WORDS, k=len(plan.slots)), STEP_S)
            self._done_s = time.monotonic() + STEP_S

        def wait(self) -> StepResult:
            time.sleep(max(self._done_s - time.monotonic(), 0))
            return self._result

    Worker.launch = lambda self, plan: Step(plan)  # type: ignore[method-assign, assignment, misc]
    Worker.free_slots = lambda self, slots: None  # type: ignore[method-assign]


if "ledgerserve.runtime.rank_main" in sys.orig_argv:
    simulate_steps()
