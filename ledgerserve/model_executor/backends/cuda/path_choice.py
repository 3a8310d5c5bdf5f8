"""Which fast paths suit a model, its settings and the device."""

from ledgerserve.architectures.layers import AttentionSpec
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.fast_paths import FastPath, fallback_warning
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.cuda.device import Device
from ledgerserve.protocol.errors import ConfigError

_HEAD_DIMS = (64, 128, 256)
_VARY_WITH_THE_BATCH: set[FastPath] = {"flashinfer", "fa3", "split_attention", "chunked_scan", "sized_tiles"}


def suitable_paths(config: Config, spec: ModelSpec, device: Device) -> tuple[set[FastPath], list[str]]:
    """Also gives the warnings that the user must see."""
    has_flashinfer, warnings = _suits_flashinfer(config, spec, device)
    shard = spec.shard
    has_graphs = not (config.disable_cuda_graph or spec.is_bidirectional) and spec.implementation == "native"
    suits: dict[FastPath, bool] = {
        "flashinfer": has_flashinfer,
        "fa3": has_flashinfer and device.capability == (9, 0) and config.kv_cache_dtype != "fp8_e4m3",
        "split_attention": bool(spec.kv),
        "chunked_scan": spec.state is not None,
        "sized_tiles": True,
        "decode_graphs": has_graphs,
        "prefill_graphs": has_graphs,
        "narrow_collectives": not shard.is_whole and spec.dtype != "float32",
        "split_head": shard.mixer.size > shard.count
        and not spec.pooling
        and shard.end_layer in (None, len(spec.layers)),
    }
    paths = {path for path, fits in suits.items() if fits and path not in (config.disable_fast_paths or ())}
    return paths - _VARY_WITH_THE_BATCH if config.enable_deterministic_inference else paths, warnings


def flashinfer_lacks(head_dim: int, chunk: int, *, sinks: bool) -> str | None:
    """What keeps a layer on our Triton kernels."""
    if head_dim not in _HEAD_DIMS:
        return f"heads of {head_dim} elements"
    return "attention sinks" if sinks else "attention in chunks" if chunk else None


def flashinfer_layers(spec: ModelSpec) -> dict[int, AttentionSpec]:
    """Those that it can take, by their row of `spec.kv`."""
    layers = _paged_layers(spec).items()
    return {row: one for row, one in layers if not flashinfer_lacks(one.head_dim, one.chunk, sinks=one.sinks)}


def least_fa3_tokens(device: Device, heads: int) -> int:
    """FlashAttention 3 never splits KV, so its tiles of 128 queries must keep half of the processors busy."""
    return -(-64 * device.processors // heads)


def refuse_flashinfer(obstacle: str) -> ConfigError:
    return ConfigError(f"--attention-backend flashinfer cannot be used: {obstacle}. Or give triton.")


def _paged_layers(spec: ModelSpec) -> dict[int, AttentionSpec]:
    return {row: spec.attention_layers[shape.layer] for row, shape in enumerate(spec.kv) if shape.values}


def _suits_flashinfer(config: Config, spec: ModelSpec, device: Device) -> tuple[bool, list[str]]:
    asked, disabled = config.attention_backend == "flashinfer", "flashinfer" in (config.disable_fast_paths or ())
    if asked and config.enable_deterministic_inference:
        raise ConfigError(
            "--attention-backend flashinfer cannot go with --enable-deterministic-inference: its sums depend on the "
            "batch. Drop one."
        )
    if asked and disabled:
        raise ConfigError("--attention-backend flashinfer cannot go with --disable-fast-paths flashinfer. Drop one.")
    automatic = config.attention_backend == "auto" and device.torch.type == "cuda" and not disabled
    layers, served = _paged_layers(spec), flashinfer_layers(spec)
    if not layers or config.enable_deterministic_inference or not (asked or automatic):
        return False, []
    lacks = (flashinfer_lacks(one.head_dim, one.chunk, sinks=one.sinks) for one in layers.values())
    lacking = f"it has no kernels for {' or '.join(dict.fromkeys(filter(None, lacks)))}"
    if served and spec.dtype != "float32":
        some = f"{len(layers) - len(served)} of {len(layers)} attention layers"
        return True, [] if served == layers else [f"{some} run on our Triton kernels and not on FlashInfer: {lacking}."]
    obstacle = "it has no kernels for --dtype float32" if spec.dtype == "float32" else lacking
    if asked:
        raise refuse_flashinfer(obstacle)
    return False, [fallback_warning("flashinfer", obstacle)]
