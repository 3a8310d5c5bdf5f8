"""On a GPU: one stream of an 8B Llama shape, beside transformers and beside what the card itself can do."""

import gc
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.model_executor.doctor.context import DoctorContext, Finding, Setup
from ledgerserve.model_executor.doctor.driver import GenerationJob, generate
from ledgerserve.model_executor.weights.checkpoint import TORCH_DTYPES

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
_NEEDED_BYTES = 19 * 2**30


class Sizes(NamedTuple):
    prefill_tokens: int = 2048
    decode_tokens: int = 128
    copy_bytes: int = 2**30
    square: int = 8192  # The side of the matrices whose product gives the card's FLOP/s.


def check(doctor: DoctorContext) -> Iterator[Finding]:
    for setup in [setup for setup in doctor.cuda_setups if setup.config.device != "cpu"][:1]:
        torch.cuda.set_device(setup.config.base_gpu_id)
        _release()
        if (free := torch.cuda.mem_get_info()[0]) < _NEEDED_BYTES:
            yield Finding(
                "not measured", f"it needs {_NEEDED_BYTES >> 30} GiB of GPU memory, and {free >> 30} are free"
            )
        else:
            yield from measure(doctor, setup.but(attention_backend="auto"), LLAMA_8B, Sizes(), torch.device("cuda"))


def measure(
    doctor: DoctorContext, setup: Setup, model: dict[str, Any], sizes: Sizes, device: torch.device
) -> Iterator[Finding]:
    spec = doctor.spec(setup, model)
    bandwidth, flops = measure_limits(sizes, TORCH_DTYPES[spec.dtype], device)
    yield Finding(
        "device", f"copies {bandwidth / 1e9:,.0f} GB/s, read and written, and multiplies at {flops / 1e12:,.1f} TFLOP/s"
    )
    _release()
    detail, decode, prefill = _ours(doctor, setup, model, sizes, device)
    _release()
    their_decode, their_prefill = _transformers(model, spec, sizes, device)
    attention = sum(2 * (spec.heads(kv.layer) + kv.kv_heads) * kv.head_dim for kv in spec.kv)
    body = spec.hidden_size * (attention + 3 * len(spec.layers) * model["intermediate_size"])
    read = (body + spec.vocab_size * spec.hidden_size) * TORCH_DTYPES[spec.dtype].itemsize
    yield Finding("back end", detail)
    yield Finding(
        "decode at batch 1",
        f"{decode:,.1f} tokens/s, {decode / their_decode:.2f} times transformers' {their_decode:,.1f}; "
        f"{decode * read / bandwidth:.0%} of the bandwidth limit",
    )
    yield Finding(
        f"prefill of {sizes.prefill_tokens} tokens",
        f"{prefill:,.0f} tokens/s, {prefill / their_prefill:.2f} times transformers' {their_prefill:,.0f}; "
        f"its layers' products take {prefill * 2 * body / flops:.0%} of the FLOP/s limit",
    )


def measure_limits(sizes: Sizes, dtype: torch.dtype, device: torch.device) -> tuple[float, float]:
    """Bytes read and written in a second, and FLOP/s."""
    source, target = torch.zeros(2, sizes.copy_bytes, dtype=torch.uint8, device=device)
    # Random, because a card multiplies zeros faster.
    square = torch.randn(sizes.square, sizes.square, dtype=dtype, device=device)
    bandwidth = 20 * sizes.copy_bytes / _seconds(lambda: [target.copy_(source) for _ in range(10)], device)
    return bandwidth, 20 * sizes.square**3 / _seconds(lambda: [square @ square for _ in range(10)], device)


def _ours(
    doctor: DoctorContext, setup: Setup, model: dict[str, Any], sizes: Sizes, device: torch.device
) -> tuple[str, float, float]:
    chunk = sizes.prefill_tokens
    worker = doctor.worker(setup.but(chunked_prefill_size=chunk, max_total_tokens=2 * chunk + 512), model)
    depth = worker.info.steps_in_flight
    decode = _seconds(lambda: generate(worker, [GenerationJob([1], sizes.decode_tokens)], depth=depth), device)
    prefill = _seconds(
        lambda: generate(worker, [GenerationJob([i % 99 for i in range(chunk)], 1)], chunk=chunk), device
    )
    return worker.info.kernel_detail, sizes.decode_tokens / decode, chunk / prefill


def _transformers(model: dict[str, Any], spec: ModelSpec, sizes: Sizes, device: torch.device) -> tuple[float, float]:
    import transformers

    with device:
        network = transformers.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            transformers.LlamaConfig(**model), dtype=TORCH_DTYPES[spec.dtype]
        ).eval()

    def seconds(prompt_tokens: int, new_tokens: int) -> float:
        prompt = torch.arange(prompt_tokens, device=device)[None] % 99
        settings = {"max_new_tokens": new_tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        return _seconds(lambda: network.generate(prompt, attention_mask=torch.ones_like(prompt), **settings), device)

    return sizes.decode_tokens / seconds(1, sizes.decode_tokens), sizes.prefill_tokens / seconds(
        sizes.prefill_tokens, 1
    )


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The best of three, of which the first warms up."""
    times = []
    for _ in range(3):
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times)


def _release() -> None:
    gc.collect()
    torch.cuda.empty_cache()
