"""Which fast paths a back end takes, and why it gave others up."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from ledgerserve.config.fast_paths import FastPath
from ledgerserve.model_executor.backends.base import is_out_of_memory
from ledgerserve.protocol.errors import LedgerserveError

_MOST_QUOTED = 300


@dataclass
class FastPaths:
    on: set[FastPath] = field(default_factory=set)
    failed: dict[FastPath, str] = field(default_factory=dict)
    all_agree: Callable[[bool], bool] = bool  # Takes this rank's verdict, and gives whether all that it joins pass.

    def __contains__(self, path: FastPath) -> bool:
        return path in self.on

    def give_up(self, path: FastPath, reason: str) -> None:
        self.on.discard(path)
        self.failed[path] = reason

    def keep_if(self, path: FastPath, *stages: Callable[[], None]) -> None:
        """For a path that ranks take together. No rank begins a stage unless all have passed the one before."""
        for stage in stages:
            reason = None
            try:
                stage()
            except TrialError as error:
                reason = str(error)
            if not self.all_agree(reason is None):
                self.give_up(path, reason or "it failed on another rank")
                return


class TrialError(Exception):
    """Its message says what is wrong with a path."""


@contextmanager
def on_trial() -> Iterator[None]:
    """Whatever a compiler, a library or the driver raises within it becomes a `TrialError`."""
    try:
        yield
    except (TrialError, LedgerserveError):
        raise
    except ImportError as error:
        raise TrialError(f"it cannot be imported ({error}), so install the cuda extra") from error
    except Exception as error:  # Triton's errors have no narrower base.
        if is_out_of_memory(error):
            raise
        quoted = " ".join(str(error).split())[-_MOST_QUOTED:]
        raise TrialError(f"it could not build or run its kernels ({type(error).__name__}: {quoted})") from error


def nearly_equal(ours: torch.Tensor, expected: torch.Tensor) -> bool:
    """For a whole model's results, of which rounding may send a few elsewhere, and a fault sends most."""
    ours, expected = ours.float(), expected.float()
    slack = 0.05 * float(expected.nan_to_num(0, 0, 0).abs().mean())
    return float(torch.isclose(ours, expected, rtol=0.05, atol=slack, equal_nan=True).float().mean()) > 0.9
