"""Which layers FlashInfer serves. It is tried at start, because it builds its kernels on first use."""

from subprocess import SubprocessError
from typing import TYPE_CHECKING

import torch

from ledgerserve.architectures.layers import AttentionSpec
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.cuda.passes import Stager
from ledgerserve.model_executor.backends.cuda.pools import KvPool
from ledgerserve.model_executor.backends.cuda.toolkit import prepare_builds
from ledgerserve.model_executor.backends.ops import Attention, Rotary
from ledgerserve.model_executor.weights.checkpoint import TORCH_DTYPES
from ledgerserve.protocol.errors import ConfigError

if TYPE_CHECKING:
    from ledgerserve.model_executor.backends.cuda.flashinfer_attention import FlashInferAttention

_HEAD_DIMS = (64, 128, 256)


def flashinfer_lacks(head_dim: int, chunk: int, *, sinks: bool) -> str | None:
    """What keeps a layer on our Triton kernels."""
    if head_dim not in _HEAD_DIMS:
        return f"heads of {head_dim} elements"
    return "attention sinks" if sinks else "attention in chunks" if chunk else None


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
    layers = {row: spec.attention_layers[shape.layer] for row, shape in enumerate(spec.kv) if shape.values}
    lacks = {row: flashinfer_lacks(one.head_dim, one.chunk, sinks=one.sinks) for row, one in layers.items()}
    if not layers or config.enable_deterministic_inference or not (asked or automatic):
        return None, []
    served = {row: layer for row, layer in layers.items() if not lacks[row]}
    lacking = f"it has no kernels for {' or '.join(dict.fromkeys(filter(None, lacks.values())))}"
    some = f"{len(layers) - len(served)} of {len(layers)} attention layers run"
    if spec.dtype == "float32":
        obstacle = "it has no kernels for --dtype float32"
    elif not served:
        obstacle = lacking
    else:
        flaw = prepare_builds()  # Before the import, which reads the environment.
        try:
            warnings = [] if served == layers else [f"{some} on our Triton kernels and not on FlashInfer: {lacking}."]
            return _start(spec, served, stager, pool), warnings
        except ImportError as error:
            obstacle = f"it cannot be imported ({error}), so install the cuda extra"
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, OSError, SubprocessError) as error:
            obstacle = f"it could not build or run its kernels ({str(error).strip()[-300:]})"
            obstacle += f": {flaw}" if flaw else ""
    if asked:
        raise ConfigError(f"--attention-backend flashinfer cannot be used: {obstacle}. Or give triton.")
    return None, [f"Attention runs on our Triton kernels and not on FlashInfer: {obstacle}."]


def _start(spec: ModelSpec, layers: dict[int, AttentionSpec], stager: Stager, pool: KvPool) -> "FlashInferAttention":
    from ledgerserve.model_executor.backends.cuda.flashinfer_attention import FlashInferAttention

    dtype, no_rotary, stored = TORCH_DTYPES[spec.dtype], Rotary(torch.empty(0), 1.0), spec.kv
    rows = {  # One of each kind.
        (spec.heads(stored[row].layer), stored[row].kv_heads, layer.head_dim, layer.window, layer.cap): row
        for row, layer in layers.items()
    }
    shapes = [kind[:3] for kind in rows]
    attention = FlashInferAttention(stager.device, shapes, dtype, pool.layers[0].dtype, max(stager.sizes, default=0))
    counts = [1, 128]  # For its smallest tile and its largest, which a card may have too little shared memory for.
    step = stager.loose(stager.scratch(counts))
    for (heads, _, dim, window, cap), row in rows.items():
        kv, layer = (
            pool.layers[row],
            Attention(row, no_rotary, None, None, 0.0, dim**-0.5, window, heads=heads, cap=cap),
        )
        attention.attend(kv.new_zeros(sum(counts), heads, dim, dtype=dtype), kv, step, layer)
    return attention
