"""The cpu back end: our own vector kernels and threads. docs/internals/back-ends.md says how they work."""

from ledgerserve.model_executor.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
