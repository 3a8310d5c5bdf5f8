"""Finds the device, or says what is missing. Unlike its neighbours, this module needs no extra."""

from importlib.util import find_spec
from subprocess import SubprocessError
from typing import Any

import torch

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import CPU_CHUNK_TOKENS, Config
from ledgerserve.model_executor.backends.base import Backend, BackendUnavailableError
from ledgerserve.protocol.errors import ConfigError

_OLDEST_CAPABILITY = (8, 0)


def open_cuda(config: Config, spec: ModelSpec) -> tuple[Backend[Any, Any], list[str]]:
    """Also gives the warnings that the user must see."""
    if obstacle := cuda_obstacle(config):
        raise BackendUnavailableError(obstacle)
    _refuse_settings(config, spec)
    import triton

    from ledgerserve.model_executor.backends.cuda.device import open_device
    from ledgerserve.model_executor.backends.cuda.proving import proved_backend

    triton.knobs.language.default_fp_fusion = True  # Otherwise it would vary with the version, and so would the bits.
    if config.cpu_threads:
        torch.set_num_threads(config.cpu_threads)
    try:
        device = open_device(None if config.device == "cpu" else config.base_gpu_id)
        if config.topology.replica_size > 1:
            device.patience_s = config.dist_timeout
        return proved_backend(config, spec, device)
    except (MemoryError, RuntimeError) as error:
        if "out of memory" not in str(error):
            raise
        raise ConfigError(
            f"GPU {config.base_gpu_id} is out of memory before any weight is loaded. See in nvidia-smi what holds it, "
            "or choose another with --base-gpu-id."
        ) from error


def chunk_size(config: Config) -> int:
    """A step reads all weights and launches all kernels, however few tokens it has. A GPU needs many to repay that."""
    if config.chunked_prefill_size is not None:
        return config.chunked_prefill_size
    on_gpu = config.device != "cpu" and config.kernel_backend in ("auto", "cuda") and torch.cuda.is_available()
    if not on_gpu or cuda_obstacle(config):
        return CPU_CHUNK_TOKENS
    gib = torch.cuda.get_device_properties(config.base_gpu_id).total_memory / 2**30
    tokens = 2048 if gib < 35 else 4096 if gib < 60 else 8192
    if config.enable_phase_flip:  # A prompt must be several chunks to fill a pipeline.
        return 1024
    return max(tokens // config.topology.attention_groups, CPU_CHUNK_TOKENS)  # An MLP gets the tokens of all groups.


def check_base_gpu(config: Config) -> None:
    """For the user's own config, before each rank adds its place to the number."""
    if not (config.base_gpu_id or config.rank_gpu_id):
        return
    flag = f"--rank-gpu-id {config.rank_gpu_id}" if config.rank_gpu_id else f"--base-gpu-id {config.base_gpu_id}"
    if config.device == "cpu" or config.kernel_backend in ("cpu", "reference"):
        other = "--device cpu" if config.device == "cpu" else f"--kernel-backend {config.kernel_backend}"
        raise ConfigError(f"{flag} picks a GPU, and cannot go with {other}. Drop one.")
    if obstacle := cuda_obstacle(config):
        raise ConfigError(f"{flag} picks a GPU, and none can be used. Drop it, or mend this: {obstacle}")


def cuda_obstacle(config: Config) -> str | None:
    """Why this machine cannot run the cuda back end on the config's device."""
    if config.device != "cpu" and (obstacle := _gpu_obstacle(config.base_gpu_id)):
        return obstacle
    if not (find_spec("triton") and find_spec("cuda") and find_spec("cuda.bindings")):
        return "The cuda back end needs Triton and cuda-bindings. Run `pip install '.[cuda]'` in a clone."
    import triton

    if triton.knobs.runtime.interpret == (config.device == "cpu"):
        return None if config.device == "cpu" else _launcher_obstacle()
    if config.device == "cpu":
        return (
            "With --device cpu, the cuda back end runs only under Triton's interpreter, "
            "which is slow and meant for tests. Drop --kernel-backend cuda, or set TRITON_INTERPRET=1."
        )
    return "TRITON_INTERPRET is set, so Triton's kernels would not run on the GPU. Unset it, or give --device cpu."


def _launcher_obstacle() -> str | None:
    """Triton builds a C module when it is first asked for its driver, and asserts that it finds libcuda."""
    import triton

    try:
        triton.runtime.driver.active.get_current_target()
    except (RuntimeError, AssertionError, OSError, SubprocessError) as error:
        return (
            f"Triton cannot build its launcher ({str(error).strip()[:200]}). It needs a C compiler, Python's headers "
            "and libcuda.so.1: on Debian or Ubuntu, install gcc and python3-dev."
        )
    return None


def _gpu_obstacle(index: int) -> str | None:
    if torch.version.cuda is None:
        return (
            f"The cuda back end needs an NVIDIA GPU and a CUDA build of PyTorch, and this one is {torch.__version__}. "
            "Install a CUDA build, and `pip install '.[cuda]'` in a clone; or use --device cpu."
        )
    if not torch.cuda.is_available():
        return "PyTorch finds no NVIDIA GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu."
    if index >= (count := torch.cuda.device_count()):
        raise ConfigError(
            f"GPU {index} is needed, counting from 0, but PyTorch finds {count}. "
            "Lower --base-gpu-id, --rank-gpu-id or the number of ranks, or check CUDA_VISIBLE_DEVICES."
        )
    if (capability := torch.cuda.get_device_capability(index)) < _OLDEST_CAPABILITY:
        return (
            f"The cuda back end needs compute capability 8.0 or above, and {torch.cuda.get_device_name(index)} has "
            f"{capability[0]}.{capability[1]}. Use a newer GPU, or --device cpu."
        )
    return None


def _refuse_settings(config: Config, spec: ModelSpec) -> None:
    if (int8 := spec.rounding(config) == "int8") or config.cpu_isa != "auto":
        flag = "--quantization int8" if int8 else f"--cpu-isa {config.cpu_isa}"
        raise ConfigError(
            f"{flag} needs the cpu back end, and cannot go with cuda. Drop it, or give --kernel-backend cpu."
        )
    if config.device == "cpu" and config.attention_backend == "flashinfer":
        raise ConfigError("--attention-backend flashinfer needs a GPU, and cannot go with --device cpu. Drop one.")
    if config.device == "cpu" and spec.dtype == "bfloat16":
        raise ConfigError("Triton's interpreter multiplies bfloat16 wrongly. With --device cpu, give --dtype float32.")
