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
    rows = [shape for shape in spec.kv if shape.values]
    if not rows or config.enable_deterministic_inference or not (asked or automatic):
        return None, []
    if spec.dtype == "float32":
        obstacle = "it has no kernels for --dtype float32"
    elif odd := [shape.head_dim for shape in rows if shape.head_dim not in _HEAD_DIMS]:
        obstacle = f"it has no kernels for heads of {odd[0]} elements"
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
    dtype, no_rotary, layers = TORCH_DTYPES[spec.dtype], Rotary(torch.empty(0), 1.0), spec.attention_layers
    rows = {  # One of each kind.
        (spec.heads(shape.layer), shape.kv_heads, shape.head_dim, layers[shape.layer].window): row
        for row, shape in enumerate(spec.kv)
        if shape.values
    }
    shapes = [kind[:3] for kind in rows]
    attention = FlashInferAttention(stager.device, shapes, dtype, pool.layers[0].dtype, max(stager.sizes, default=0))
    counts = [1, 128]  # For its smallest tile and its largest, which a card may have too little shared memory for.
    step = stager.loose(stager.scratch(counts))
    for (heads, _, dim, window), row in rows.items():
        kv, layer = pool.layers[row], Attention(row, no_rotary, None, None, 0.0, dim**-0.5, window, heads=heads)
        attention.attend(kv.new_zeros(sum(counts), heads, dim, dtype=dtype), kv, step, layer)
    return attention
