"""Whether FlashInfer serves a model. It is tried at start, because it builds its kernels on first use."""

import os
import sysconfig
from subprocess import SubprocessError
from typing import TYPE_CHECKING

import torch

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.cuda.passes import Stager
from ledgerserve.model_executor.backends.cuda.pools import KvPool
from ledgerserve.model_executor.backends.cuda.tables import scratch_batch
from ledgerserve.model_executor.backends.ops import Attention, Rotary
from ledgerserve.model_executor.weights.checkpoint import TORCH_DTYPES
from ledgerserve.protocol.errors import ConfigError

if TYPE_CHECKING:
    from ledgerserve.model_executor.backends.cuda.flashinfer_attention import FlashInferAttention

_HEAD_DIMS = (64, 128, 256)


def choose_flashinfer(
    config: Config, spec: ModelSpec, stager: Stager, pool: KvPool
) -> tuple["FlashInferAttention | None", list[str]]:
    """None means our Triton kernels. Also gives the warnings that the user must see."""
    asked = config.attention_backend == "flashinfer"
    if asked and config.enable_deterministic_inference:
        raise ConfigError(
            "--attention-backend flashinfer cannot go with --enable-deterministic-inference: its sums depend on the "
            "batch. Drop one."
        )
    automatic = config.attention_backend == "auto" and stager.device.torch.type == "cuda"
    if not spec.kv.layers or config.enable_deterministic_inference or not (asked or automatic):
        return None, []
    if spec.dtype == "float32":
        obstacle = "it has no kernels for --dtype float32"
    elif spec.kv.head_dim not in _HEAD_DIMS:
        obstacle = f"it has no kernels for heads of {spec.kv.head_dim} elements"
    else:
        try:
            return _start(spec, stager, pool), []
        except ImportError as error:
            obstacle = f"it cannot be imported ({error}), so install the cuda extra"
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, OSError, SubprocessError) as error:
            obstacle = f"it could not build or run its kernels, for which it needs nvcc ({str(error).strip()[-300:]})"
    if asked:
        raise ConfigError(f"--attention-backend flashinfer cannot be used: {obstacle}. Or give triton.")
    return None, [f"Attention runs on our Triton kernels and not on FlashInfer: {obstacle}."]


def _start(spec: ModelSpec, stager: Stager, pool: KvPool) -> "FlashInferAttention":
    from ledgerserve.model_executor.backends.cuda.flashinfer_attention import FlashInferAttention

    # It runs the ninja that was installed with it, which is on the path only in an activated environment.
    paths, scripts = os.get_exec_path(), sysconfig.get_path("scripts")
    if scripts not in paths:
        os.environ["PATH"] = os.pathsep.join([*paths, scripts])
    shape, dtype, kv = spec.kv, TORCH_DTYPES[spec.dtype], pool.layers[0]
    attention = FlashInferAttention(
        stager.device, shape, stager.page_size, dtype, kv.dtype, max(stager.sizes, default=0)
    )
    counts = [1, 128]  # For its smallest tile and its largest, which a card may have too little shared memory for.
    step, no_rotary = stager.loose(scratch_batch(counts, stager.page_size)), Rotary(torch.empty(0), 1.0)
    queries = kv.new_zeros(sum(counts), shape.heads, shape.head_dim, dtype=dtype)
    for window in {layer.window for layer in spec.attention_layers.values()}:
        attention.attend(queries, kv, step, Attention(0, no_rotary, None, None, 0.0, shape.head_dim**-0.5, window))
    return attention
