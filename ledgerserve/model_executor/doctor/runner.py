"""Finds the checks and runs them, each in a process of its own, since a fault on a GPU spoils all later work there."""

import gc
import multiprocessing
import pkgutil
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module, metadata
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from ledgerserve.model_executor.doctor import checks
from ledgerserve.model_executor.doctor.context import DoctorContext, Finding, find_setups
from ledgerserve.model_executor.host_memory import available_bytes, usable_cpus
from ledgerserve.protocol.errors import ConfigError

CHECKS = [module.name for module in pkgutil.iter_modules(checks.__path__)]
_PACKAGES = ("ledgerserve", "torch", "transformers", "triton", "flashinfer-python", "cuda-bindings")


def examine(names: list[str], gpu: int) -> Iterator[tuple[str, Finding]]:
    """Gives each finding with its heading, as soon as it is known. This process never touches a GPU."""
    parts = {"machine": partial(_machine, gpu)} | {name: partial(_check, name, gpu) for name in names}
    for heading, findings in parts.items():
        for finding in _in_a_process(findings):
            yield heading, finding


def _in_a_process(findings: Callable[[], Iterator[Finding]]) -> Iterator[Finding]:
    forking = multiprocessing.get_context("fork")
    ours, theirs = forking.Pipe(duplex=False)
    child = forking.Process(target=_report, args=(findings, theirs), daemon=True)
    child.start()
    theirs.close()
    with ours, suppress(EOFError):
        while not isinstance(sent := ours.recv(), ConfigError):
            yield sent
        raise sent
    child.join()
    if code := child.exitcode:
        ending = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        yield Finding("could not finish", f"its process {ending}", passed=False)


def _report(findings: Callable[[], Iterator[Finding]], parent: Connection) -> None:
    gc.freeze()  # The parent's garbage may own mappings that this process does not have.
    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    try:
        for finding in findings():
            parent.send(finding)
    except ConfigError as error:
        parent.send(error)


def _check(name: str, gpu: int) -> Iterator[Finding]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            doctor = DoctorContext(Path(folder), find_setups(gpu)[0])
            yield from import_module(f"{checks.__name__}.{name}").check(doctor)
        except Exception as error:  # noqa: BLE001 - Triton's errors have no narrower base.
            yield Finding("could not finish", f"{type(error).__name__}: {error}", passed=False)


def _machine(gpu: int) -> Iterator[Finding]:
    _, obstacles = find_setups(gpu)
    yield Finding("packages", ", ".join(f"{name} {_version(name)}" for name in _PACKAGES))
    yield Finding("host", f"{usable_cpus()} CPUs, {available_bytes() / 2**30:.1f} GiB available")
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        sizes = f"{card.total_memory / 2**30:.1f} GiB, {card.multi_processor_count} multiprocessors"
        yield Finding(f"GPU {index}", f"{card.name}, capability {card.major}.{card.minor}, {sizes}")
    yield from obstacles


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "missing"
