"""How many tokens each sequence should have proposed in the next step."""

from typing import Protocol

from ledgerserve.protocol.config import Config
from ledgerserve.protocol.step import StepPlan, StepResult
from ledgerserve.scheduler.request import Run


class DepthPolicy(Protocol):
    def choose(self, decodes: list[Run], prompt_tokens: int) -> dict[Run, int]:
        """Leaves out those at depth zero. The step also has `prompt_tokens` of prefill, and may never be launched."""

    def observe(self, plan: StepPlan, runs: list[Run], result: StepResult) -> None:
        """Every finished step; `runs` are its rows."""


class FixedDepth:
    def __init__(self, depth: int) -> None:
        self._depth = depth

    def choose(self, decodes: list[Run], prompt_tokens: int) -> dict[Run, int]:
        return dict.fromkeys(decodes, self._depth)

    def observe(self, plan: StepPlan, runs: list[Run], result: StepResult) -> None:
        """It learns nothing."""


def depth_policy(config: Config) -> DepthPolicy:
    return FixedDepth(config.speculative_num_steps or 3)
