"""A script that builds each kernel for one compute capability, with no GPU, and prints what it built as JSON.

The back end runs on the meta device at real models' sizes, so Triton specializes just as it would when serving.
Options such as an absent bias multiply the variants. Unless `all` is given, two of each kernel are built at most,
and one more for each of a few quantized encodings and of the options that only some families use.
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import torch
import triton
from support.cuda import CUDA, backend_on
from support.encodings import ENCODINGS, random_quantized
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from ledgerserve.architectures.layers import Routing
from ledgerserve.model_executor.backends.cuda.device import Device
from ledgerserve.model_executor.backends.cuda.kernels import rows
from ledgerserve.model_executor.backends.low_rank import SlotMemory
from ledgerserve.model_executor.backends.ops import Experts
from ledgerserve.model_executor.backends.trials import adapters
from ledgerserve.model_executor.backends.trials.operations import OPERATIONS
from ledgerserve.model_executor.backends.trials.trial import Trial
from ledgerserve.model_executor.doctor.checks.speed import LLAMA_8B
from ledgerserve.model_executor.doctor.context import DENSE, DoctorContext
from ledgerserve.model_executor.model_source import ModelSource
from ledgerserve.model_executor.weights.checkpoint import RandomWeights

LLAMA = LLAMA_8B | {"num_hidden_layers": 1}
QWEN3_NEXT = {
    "architectures": ["Qwen3NextForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 5120,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "max_position_embeddings": 262144,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
MAMBA2 = {
    "architectures": ["Mamba2ForCausalLM"],
    "vocab_size": 32768,
    "hidden_size": 4096,
    "num_hidden_layers": 1,
    "num_heads": 128,
    "head_dim": 64,
    "n_groups": 8,
    "state_size": 128,
}
DEEPSEEK_V32 = {
    "architectures": ["DeepseekV32ForCausalLM"],
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 1,
    "num_attention_heads": 128,
}
USUAL = [
    (QWEN3_NEXT, {"dtype": "bfloat16", "kv_cache_dtype": "fp8_e4m3", "enable_deterministic_inference": True}),
    (QWEN3_NEXT, {"dtype": "bfloat16", "kv_cache_dtype": "fp8_e4m3", "chunked_prefill_size": 8192}),
    (LLAMA, {"dtype": "bfloat16"}),
    (MAMBA2, {"dtype": "bfloat16"}),
    (DEEPSEEK_V32, {"dtype": "bfloat16"}),
]
OTHERS = [(model, {"dtype": dtype}) for model in (LLAMA, QWEN3_NEXT) for dtype in ("float16", "float32")]
OTHERS += [
    (DEEPSEEK_V32 | {"architectures": ["DeepseekV3ForCausalLM"]}, {"dtype": dtype, "kv_cache_dtype": kv})
    for dtype, kv in (("float32", "auto"), ("bfloat16", "auto"), ("bfloat16", "fp8_e4m3"))
]
TWICE = (
    "_attend",
    "_rotate_and_store",
    "_scan",
    "_scan_chunks",
    "_product",
)  # Their variants differ much.
QUANTIZED = {  # With rows for each size of tile.
    "_linear": [("q5_k", 8), ("w4 act-order", 64), ("fp8 by row", 512)],
    "_product": [("nvfp4", 512)],
    "_embed": [("iq4_xs", 8)],
}
OPTIONS = {
    "attention with sinks, in chunks": ["_attend", "_rotate_and_store"],
    "experts in groups, with biases": ["_route", "_product", "_activate"],
    "looked-up embeddings and layer norm": ["_rms_norm"],
    "attention in both directions, in spans and turned": [],
}


class NoCard:
    """All that Triton asks of a driver in order to compile."""

    def __init__(self, capability):
        self._target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def spilled_bytes(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def run_quantized(backend, kernel, encoding, count):
    weight = random_quantized(encoding, 64, 2048)
    x, matrix = torch.empty(count, 2048, dtype=torch.bfloat16, device="meta"), backend.matrix(weight, None)
    if kernel == "_linear":
        backend.linear(x, matrix)
    elif kernel == "_embed":
        tokens = x.new_empty(count, dtype=torch.int32)
        rows.embed(matrix.weight, tokens, tokens, 1.0, x.dtype)
    else:
        backend.experts(x, x, Experts(2, 1, Routing(), matrix, matrix), None, None)


def run_options(doctor, device, seen):
    """The doctor's checks of what only some families use, with the widest heads."""
    setup = CUDA.but(dtype="bfloat16", disable_cuda_graph=True)
    spec = doctor.spec(setup, DENSE | {"num_attention_heads": 16, "head_dim": 512})
    trial = Trial(backend_on(device, setup.config, spec)[0], spec)
    trial.run = trial.run_whole = lambda forward, *sizes, **given: trial.ops.rehearse(forward, None, 0)
    for name, kernels in OPTIONS.items():
        seen -= {key for key in seen if key[0] in kernels}
        OPERATIONS[name](trial)


def run_adapters(doctor, device):
    setup = CUDA.but(dtype="bfloat16", disable_cuda_graph=True, **adapters.SETTINGS)
    backend = backend_on(device, setup.config, doctor.spec(setup, LLAMA))[0]
    memory = SlotMemory([(4096, 4096)], 3, 64, backend.adapter_dtype)
    memory.allocate(backend.reserve)
    own = memory.take(0, (4096, 4096))
    matrix = backend.adapted(backend.matrix(torch.empty(4096, 4096, device="meta"), None), [own])
    backend.rehearse(lambda: backend.linear(backend.embed(matrix), matrix), matrix, 8)


def main(capability, everything):
    triton.runtime.driver.set_active(NoCard(capability))
    launch, built, seen = JITFunction.run, {}, set()
    real_size = True

    def build(kernel, *args, grid, warmup, **options):
        name = kernel.__name__
        assert grid[0] < 2**31 and all(size < 2**16 for size in grid[1:])
        variant = model["architectures"][0], options.get("num_warps"), name == "_attend" and args[1] is None
        first = (name, name in TWICE and variant)
        if everything or first not in seen:
            seen.add(first)
            binary = launch(kernel, *args, grid=grid, warmup=True, **options)
            rough = "cos.approx" in binary.asm["ptx"] or "tf32" in binary.asm["ptx"]
            built[binary.hash] = {
                "name": name,
                "real_size": real_size,
                "cubin": len(binary.asm["cubin"]),
                "shared": binary.metadata.shared,
                "rough": rough,
                "tensor_cores": "mma" in binary.asm["ptx"],
                "warp_groups": "wgmma" in binary.asm["ptx"],
                "fetches_ahead": "cp.async" in binary.asm["ptx"],
                "spilled": spilled_bytes(binary.asm["cubin"]),
                "warps": binary.metadata.num_warps,
            }

    JITFunction.run = build
    RandomWeights.read = lambda weights, name, shape, lazily: torch.empty(shape, device="meta")
    with tempfile.TemporaryDirectory() as folder:
        doctor, device = DoctorContext(Path(folder), []), Device("meta")
        device.processors = 132
        for model, settings in OTHERS * everything + USUAL:
            setup = CUDA.but(max_running_requests=256, max_total_tokens=None, disable_cuda_graph=True, **settings)
            spec = doctor.spec(setup, model)
            backend = backend_on(device, setup.config, spec)[0]
            loaded = ModelSource(setup.config, spec, doctor.folder(model)).load(backend, lambda done, total: None)
            loaded.compile()
            backend.rehearse(loaded.forward, loaded.head, 8)
        for kernel, names in QUANTIZED.items():
            for name, count in product(ENCODINGS, (8, 64, 512)) if everything else names:
                seen -= {key for key in seen if key[0] == kernel}
                run_quantized(backend, kernel, ENCODINGS[name], count)
        real_size = False
        run_options(doctor, device, seen)
        run_adapters(doctor, device)
    print(json.dumps(list(built.values())))


if __name__ == "__main__":
    main(int(sys.argv[1]), "all" in sys.argv)
