"""Finds the checks and runs them."""

import gc
import pkgutil
import tempfile
from collections.abc import Callable, Iterator
from importlib import import_module, metadata
from pathlib import Path

import torch

from ledgerserve.model_executor.doctor import checks
from ledgerserve.model_executor.doctor.context import DoctorContext, Finding, find_setups
from ledgerserve.model_executor.host_memory import available_bytes, usable_cpus

CHECKS = [module.name for module in pkgutil.iter_modules(checks.__path__)]
_PACKAGES = ("ledgerserve", "torch", "transformers", "triton", "flashinfer-python", "cuda-bindings")


def examine(names: list[str], gpu: int) -> Iterator[tuple[str, Finding]]:
    """Gives each finding with its heading, as soon as it is known."""
    setups, obstacles = find_setups(gpu)
    for finding in (*_machine(), *obstacles):
        yield "machine", finding
    with tempfile.TemporaryDirectory() as folder:
        doctor = DoctorContext(Path(folder), setups)
        for name in names:
            check: Callable[[DoctorContext], Iterator[Finding]] = import_module(f"{checks.__name__}.{name}").check
            try:
                for finding in check(doctor):
                    yield name, finding
            except Exception as error:  # noqa: BLE001 - Triton's errors have no narrower base.
                yield name, Finding("could not finish", f"{type(error).__name__}: {error}", passed=False)
            gc.collect()  # Gives the last check's device memory back.


def _machine() -> Iterator[Finding]:
    yield Finding("packages", ", ".join(f"{name} {_version(name)}" for name in _PACKAGES))
    yield Finding("host", f"{usable_cpus()} CPUs, {available_bytes() / 2**30:.1f} GiB available")
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        sizes = f"{card.total_memory / 2**30:.1f} GiB, {card.multi_processor_count} multiprocessors"
        yield Finding(f"GPU {index}", f"{card.name}, capability {card.major}.{card.minor}, {sizes}")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "missing"
