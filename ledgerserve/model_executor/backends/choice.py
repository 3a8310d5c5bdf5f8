"""Picks the back end, and refuses settings that it would not honour."""

from typing import Any

import torch

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.base import Backend, BackendUnavailableError
from ledgerserve.model_executor.backends.cpu import CpuBackend
from ledgerserve.model_executor.backends.cuda.opening import cuda_obstacle, open_cuda
from ledgerserve.model_executor.backends.reference import ReferenceBackend
from ledgerserve.protocol.errors import ConfigError


def choose_backend(config: Config, spec: ModelSpec) -> tuple[Backend[Any, Any], list[str]]:
    """Also gives the warnings that the user must see."""
    if spec.rounding(config) and spec.dtype == "float32":
        raise ConfigError(f"--quantization {config.quantization} cannot go with --dtype {config.dtype}. Drop one.")
    if flag := _needs_cuda_backend(config):
        if config.kernel_backend in ("cpu", "reference"):
            raise ConfigError(f"{flag} cannot go with --kernel-backend {config.kernel_backend}. Drop one.")
        return open_cuda(config, spec)
    warnings = []
    if config.device == config.kernel_backend == "auto" and torch.cuda.is_available():
        try:
            return open_cuda(config, spec)
        except BackendUnavailableError as error:
            warnings = [f"Running on the CPU, although there is a GPU. {error}"]
    backend, fallback = _on_cpu(config, spec)
    return backend, warnings + fallback + _idle_on_cpu(config)


def _idle_on_cpu(config: Config) -> list[str]:
    """These ask for what a CPU does anyway, so a command line that was written for a GPU still starts."""
    given = {
        f"--attention-backend {config.attention_backend}": config.attention_backend != "auto",
        "--disable-cuda-graph": config.disable_cuda_graph,
        "--disable-fast-paths": config.disable_fast_paths,
        "--disable-overlap-schedule": config.disable_overlap_schedule,
    }
    return [f"{flag} changes nothing on a CPU." for flag, on in given.items() if on]


def _on_cpu(config: Config, spec: ModelSpec) -> tuple[Backend[Any, Any], list[str]]:
    flag = _needs_cpu_backend(config, spec)
    if config.kernel_backend == "reference":
        if flag:
            raise ConfigError(
                f"{flag} needs the cpu back end, and cannot go with --kernel-backend reference. Drop one."
            )
        return ReferenceBackend(config, spec), []
    try:
        backend = CpuBackend(config, spec)
    except BackendUnavailableError as error:
        if config.kernel_backend == "cpu":
            raise
        if flag:
            raise ConfigError(
                f"{flag} cannot go with --kernel-backend reference, the only one here. {error}"
            ) from error
        return ReferenceBackend(config, spec), [
            f"Running on the reference back end, which is slow, and whose output may vary with load. {error}"
        ]
    # Torch's threads spin after each operation, on the cores that the back end's own threads need.
    torch.set_num_threads(1)
    return backend, []


def _needs_cuda_backend(config: Config) -> str | None:
    if config.device == "cuda":
        return "--device cuda"
    # Without a GPU it asks for nothing, unless Triton's interpreter is ready to stand in for one.
    if config.attention_backend != "auto" and (
        cuda_obstacle(config) is None if config.device == "cpu" else torch.cuda.is_available()
    ):
        return f"--attention-backend {config.attention_backend}"
    return "--kernel-backend cuda" if config.kernel_backend == "cuda" else None


def _needs_cpu_backend(config: Config, spec: ModelSpec) -> str | None:
    if spec.rounding(config) == "int8":
        return "--quantization int8"
    if config.cpu_isa != "auto":
        return f"--cpu-isa {config.cpu_isa}"
    return "--enable-deterministic-inference" if config.enable_deterministic_inference else None
