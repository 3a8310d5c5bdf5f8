"""The storage key depends on what KV is, and not on the build that computed it."""

import hashlib
import json
import os
import random
import shutil
import struct
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import tiny_checkpoint
from support.encodings import ENCODINGS
from support.operations import cpu
from support.workers import random_tokens

import ledgerserve
from ledgerserve.model_executor.backends.cpu.native import supported_isas
from ledgerserve.model_executor.weights.weight import Quantized
from ledgerserve.protocol.maintenance import PARTS, LoadWeights, Release, Restore

PROMPT = random_tokens(100)


def root(server):
    return server.tiers._disk.roots[0].hex()


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def test_the_root_is_the_documented_one(local, disk, checkpoint):
    folder, overrides = checkpoint(), {"rms_norm_eps": 1e-4}
    saved = json.loads((folder / "config.json").read_text())
    del saved["eos_token_id"]
    fields = {
        "key_version": 2,
        "weights": digest([hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()])[:32],
        "config": digest([saved, overrides])[:32],
        "model_impl": "native",
        "kernel_backend": "reference",
        "dtype": "float32",
        "quantization": "none",
        "kv_cache_dtype": "float32",
        "page_size": "16",
        "tp_size": "1",
        "attention_tp_size": "1",
        "page_layout": [[f"kv.{layer}.{part}", 0, 2, 1024] for layer in (0, 1) for part in (0, 1)],
        "state_layout": [],
        "probe": "none",
    }
    assert root(local(kernel_backend="reference", json_model_override_args=overrides, **disk)) == digest(fields)


@pytest.mark.skipif("avx2" not in supported_isas(), reason="the pinned bits are those of AVX2")
@pytest.mark.parametrize(
    ("model", "settings", "expected"),
    [
        ("llama", {}, "a83a4fcb39899d86"),
        ("qwen3_moe", {"dtype": "bfloat16"}, "b44eb405b1cbaf68"),
        ("qwen3_next", {"quantization": "int8"}, "e1935340e5aa7e77"),
        ("granitemoehybrid", {"dtype": "float16", "kv_cache_dtype": "fp8_e4m3"}, "0d9d1f999624fe28"),
    ],
)
def test_released_number_formats_keep_their_bits_and_their_roots(local, disk, tmp_path, model, settings, expected):
    # Torch's generators may change, and its exp and pow vary by machine unless the result is exact.
    file = tiny_checkpoint(tmp_path / "model", model, rope_theta=65536.0) / "model.safetensors"
    weights = {}
    for name, weight in load_file(file).items():
        numbers, scale = random.Random(name), 0 if name.endswith("A_log") else 1 / 256
        values = [(int(numbers.random() * 128) - 64) * scale for _ in range(weight.numel())]
        weights[name] = torch.tensor(values, dtype=torch.float32).view_as(weight)
    save_file(weights, file)
    assert root(local(file.parent, cpu_isa="avx2", **settings, **disk))[:16] == expected


PACKED_BITS = {  # With AVX2, and with AVX-512.
    "q4_0": ("f3f8c3657054", "f3f8c3657054"),
    "q5_0": ("6a64ae6aa93f", "6a64ae6aa93f"),
    "q8_0": ("3d208270d1f7", "3d208270d1f7"),
    "q4_1": ("b8b8e19d417f", "d5de11278ed8"),
    "q5_1": ("54f769f063f0", "e5a2ba505f25"),
    "q2_k": ("09567d9ec0f8", "09567d9ec0f8"),
    "q3_k": ("9deb132e7581", "9deb132e7581"),
    "q4_k": ("1cde943dc493", "8857ceb67f86"),
    "q5_k": ("17f30f3b09f0", "c567ffdc2cf5"),
    "q6_k": ("6c1852fe1eda", "6c1852fe1eda"),
    "iq4_nl": ("8031c0c2322a", "8031c0c2322a"),
    "iq4_xs": ("1aec3e34e11f", "1aec3e34e11f"),
    "mxfp4": ("8bdb2529db75", "8bdb2529db75"),
    "nvfp4": ("6530fb442548", "6530fb442548"),
    "w4 symmetric": ("9f227e284352", "9f227e284352"),
    "w4 zero points": ("3c0ea46129dd", "a3500347fbcc"),
    "w4 by row": ("ef26b76348ae", "edb1c7c8937c"),
    "w4 act-order": ("4fb1584d4d24", "461236a59042"),
    "w8 zero points": ("d6eb02b5f88b", "99281fc3a18b"),
    "w8 by row": ("cdd75c773f3e", "cdd75c773f3e"),
    "fp8 by row": ("96c4ccd08407", "96c4ccd08407"),
    "fp8 blocks": ("195080ad849d", "195080ad849d"),
}


def whole_numbers(seed, rows, columns, end):
    numbers = random.Random(seed)
    return torch.tensor([int(numbers.random() * end) for _ in range(rows * columns)]).view(rows, columns)


def product_bits(isa, name):
    """Of two chunks of inputs, with an outlier, and with 8-bit and 16-bit activations."""
    encoding, outputs, inputs, parts = ENCODINGS[name], 8, 1024, []
    codes = whole_numbers("codes", outputs, inputs, 2**encoding.bits)
    codes[encoding.table()[codes].isnan()] = 0
    for part in encoding.parts:
        numbers = whole_numbers(part.role, outputs, inputs // (part.group or inputs), 15) + 1
        parts.append((numbers.double() / 37 if part.dtype.is_floating_point else numbers).to(part.dtype))
    groups = (torch.arange(inputs) * 7 % inputs // encoding.parts[0].group).int() if encoding.scattered else None
    weight, ops = Quantized(encoding, codes.byte(), tuple(parts), groups), cpu(isa, dtype="bfloat16")
    x = (whole_numbers("x", 2, inputs, 60000).double() / 30000 - 1).float()
    x[0, 100] = 50
    matrices = ops.matrix(weight, None), ops.qkv_matrix([weight], None)
    return digest([ops.logits(x, matrix).view(torch.int32).tolist() for matrix in matrices])[:12]


@pytest.mark.parametrize("isa", [isa for isa in supported_isas() if isa != "portable"])  # Whose bits differ on Arm.
def test_packed_encodings_keep_their_bits(isa):
    pinned = {name: bits[isa == "avx512"] for name, bits in PACKED_BITS.items()}
    assert {name: product_bits(isa, name) for name in ENCODINGS} == pinned


@pytest.mark.parametrize("model", ["llama", "qwen3_5_text"])
def test_settings_that_leave_kv_alone_leave_the_root_alone(local, disk, model):
    tiny = local(model, max_total_tokens=32, context_length=24, **disk)
    others = [{"cpu_threads": 2}, {"chunked_prefill_size": 7}, {"chunked_prefill_size": -1}]
    assert {root(local(model, **settings, **disk)) for settings in others} == {root(tiny)}
    assert len(tiny.worker.backend.kv_pools()[0]) == 2


def test_longropes_long_factors_have_another_root(local, disk, tmp_path):
    rope = {"type": "longrope", "short_factor": [1] * 6, "long_factor": [2] * 6}
    folder = tiny_checkpoint(tmp_path / "model", "phi3", rope_scaling=rope, original_max_position_embeddings=64)
    usual, short, long, longer = (
        root(local(folder, kernel_backend="reference", context_length=length, **disk)) for length in (None, 32, 65, 99)
    )
    assert usual == short != long == longer


def test_a_config_that_was_saved_again_has_the_same_root(local, disk, checkpoint, tmp_path):
    path = shutil.copytree(checkpoint(), tmp_path / "copy") / "config.json"
    saved = json.loads(path.read_text()) | {"transformers_version": "9.0", "eos_token_id": [0, 2]}
    path.write_text(json.dumps(saved, indent=2, sort_keys=True), encoding="utf-8-sig", newline="\r\n")
    assert root(local(path.parent, **disk)) == root(local(**disk))


@pytest.mark.parametrize("asleep", [False, True])
def test_new_weights_have_the_root_of_a_server_that_started_with_them(local, disk, checkpoint, asleep):
    server, newer = local("qwen3_5_text", **disk), checkpoint("qwen3_5_text", 1, use_cache=False)
    jobs = [LoadWeights(str(newer))]
    for job in [Release(PARTS), *jobs, *(Restore(frozenset([part])) for part in PARTS)] if asleep else jobs:
        server.maintain(job)
    assert root(server) == root(local(newer, **disk))


def test_the_probe_leaves_the_cache_as_it_was(local, disk, checkpoint):
    server = local("qwen3_5_text", **disk)
    expected = server.generate(PROMPT).bits
    server.maintain(LoadWeights(str(checkpoint("qwen3_5_text"))), discard=False)
    reply = server.generate(PROMPT)
    assert (reply.bits, reply.started.cached_tokens, reply.started.from_storage) == (expected, 96, 0)


def test_a_library_with_other_bytes_hits_and_one_with_other_rounding_misses(local, disk, checkpoint, launch, tmp_path):
    def hits_with(name, change):
        package = shutil.copytree(Path(ledgerserve.__file__).parent, tmp_path / name / "ledgerserve")
        library = next(package.rglob("_kernels*.so"))
        library.write_bytes(changed := change(before := library.read_bytes()))
        assert changed != before
        environment = os.environ | {"PYTHONPATH": str(package.parent), "PYTHONSAFEPATH": "1"}
        flags = "--hicache-storage-backend", "file", "--hicache-storage-dir", disk["hicache_storage_dir"]
        server = launch(*flags, "--cpu-threads", 1, model=checkpoint(), env=environment)
        assert "WARNING" not in server.log
        return server.generate(PROMPT, max_new_tokens=1)["meta_info"]["cached_tokens"]

    local(**disk).generate(PROMPT)
    assert hits_with("longer", lambda content: content + b"\0") == 96
    log2_e = struct.pack("<f", -1.44269504), struct.pack("<f", -1.4426951)  # Its last bit, in the kernels' sigmoid.
    assert hits_with("rounding", lambda content: content.replace(*log2_e)) == 0
