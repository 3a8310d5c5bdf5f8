"""An LLM inference server that never promises memory it cannot deliver.

The names in `__all__` are the Python API. Every module below this one is internal.
"""

from typing import TYPE_CHECKING

from ledgerserve.protocol.errors import LedgerserveError

if TYPE_CHECKING:
    from ledgerserve.runtime.engine import Engine

__all__ = ["Engine", "LedgerserveError"]


def __getattr__(name: str) -> object:
    # Every command and child process imports this package, and none of them should pay for the front end.
    if name == "Engine":
        from ledgerserve.runtime.engine import Engine

        return Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
