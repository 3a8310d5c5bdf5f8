"""Each Triton kernel against the reference back end, and as a cubin."""

import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from support.cuda import CUDA, NARROW, assert_passed
from support.operations import ints, randn

from ledgerserve.architectures.layers import Routing
from ledgerserve.model_executor.backends.base import FAILED, Draws
from ledgerserve.model_executor.backends.cuda import kernels
from ledgerserve.model_executor.backends.ops import Attention, Batch, Rotary
from ledgerserve.model_executor.backends.trials import latent, operations
from ledgerserve.model_executor.backends.trials.operations import OPERATIONS
from ledgerserve.model_executor.backends.trials.trial import Trial
from ledgerserve.model_executor.doctor.checks import long_batches
from ledgerserve.model_executor.doctor.checks.latent import LATENT
from ledgerserve.model_executor.doctor.context import DENSE, HYBRID

EAGER = CUDA.but(disable_cuda_graph=True)
# Nothing is a power of two.
ODD = HYBRID | {"num_attention_heads": 6, "head_dim": 24, "linear_key_head_dim": 24, "linear_conv_kernel_dim": 3}
ONE_KV_HEAD = {"num_key_value_heads": 1}


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation(doctor, name):
    assert_passed([doctor.compare(EAGER.but(page_size=10), OPERATIONS[name], ODD)])


@pytest.mark.parametrize("name", ["embedding, norm and products", "attention"])
def test_the_deterministic_kernels_in_16_bits(doctor, name):
    setup = EAGER.but(enable_deterministic_inference=True, dtype="float16")
    assert_passed([doctor.compare(setup, OPERATIONS[name], HYBRID | NARROW | ONE_KV_HEAD)])


def test_many_query_heads_on_one_kv_head(doctor):
    attention = partial(operations.attention, steps=((34, 1, 2), (1, 1, 1)))
    assert_passed([doctor.compare(EAGER, attention, DENSE | ONE_KV_HEAD | {"num_attention_heads": 20})])


def test_heads_of_512(doctor):
    attention = partial(operations.attention, variant=True, steps=((18, 1, 2), (1, 1, 1)))
    assert_passed([doctor.compare(EAGER, attention, DENSE | ONE_KV_HEAD | {"head_dim": 512})])


def test_experts_with_more_pairs_than_a_tile(doctor):
    assert_passed([doctor.compare(EAGER, partial(operations.experts, routing=Routing(), steps=((120, 1, 1),)))])


def test_experts_in_large_tiles(doctor):
    crowded = partial(operations.experts, routing=Routing(), variant=True, steps=((430, 1, 1),))
    assert_passed([doctor.compare(EAGER.but(dtype="float16"), crowded)])


@pytest.mark.parametrize("scale", [1, 45], ids=["token by token", "in chunks"])
@pytest.mark.parametrize("delta", [True, False])
def test_only_kept_tokens_advance_a_state(doctor, delta, scale):
    class Rewinding(Trial):
        def run(self, forward, width, steps):
            run, slots, results = self.ops.compile(forward), ints([0, 1]), []
            for starts, counts, kept in (([0, 0], [4, 1], [3, 0]), ([3, 1], [2, 2], [1, 0]), ([4, 1], [1, 1], [1, 1])):
                starts, counts, kept = (scale * ints(one) for one in (starts, counts, kept))
                tokens, fed = ints([0] * sum(counts)), self.ops.upload(self.randn(sum(counts), width).numpy())
                batch = Batch(tokens, slots, starts, counts, ints([]), np.zeros((1, 2, 16), np.int32), slots, kept, fed)
                results.append(run(batch).cpu())
            return torch.cat(results)

    def operation(trial):
        return operations.recurrent(Rewinding(trial.ops, trial.spec), delta=delta)

    assert_passed([doctor.compare(EAGER, operation, HYBRID | {"linear_num_value_heads": 1})])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_chunked_scan_holds_for_keys_that_hardly_change_and_never_fade(doctor, dtype):
    class Repeating(Trial):
        def randn(self, *shape, scale=1.0):
            x = super().randn(*shape, scale=scale)
            return x[:1] + 0.05 * x if shape[0] == 130 else x

        def weight(self, *shape):
            return 1e-3 * super().weight(*shape)

    def operation(trial):
        return operations.recurrent(Repeating(trial.ops, trial.spec), delta=True, steps=((130,), (1,)))

    assert_passed([doctor.compare(EAGER.but(dtype=dtype), operation)])


def test_the_doctors_long_batches(doctor):
    model = DENSE | NARROW | ONE_KV_HEAD
    assert_passed([long_batches.crowded_attention(doctor, CUDA, model, long_row=400, rows=3)])
    assert_passed(long_batches.other_layers(doctor, EAGER, HYBRID | {"linear_num_value_heads": 1}, long_row=70))


def test_latent_attention_in_splits(doctor):
    sizes = {"num_attention_heads": 3, "kv_lora_rank": 40, "qk_nope_head_dim": 20, "qk_rope_head_dim": 6}
    assert_passed([doctor.compare(EAGER, partial(latent.attention, steps=((400, 1), (3, 1))), LATENT | sizes)])


def test_fp8_is_stored_as_torch_rounds_it_and_read_back(doctor):
    codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (codes[1:] + codes[:-1]) / 2
    sizes = torch.cat([codes[1:], ties, ties * 0.999, ties * 1.001, torch.tensor([449, 464, 500, 1e9] + [1e-9] * 4)])
    values = torch.cat([sizes, -sizes]).view(4, 256)
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn)
    model = DENSE | {"num_attention_heads": 1, "head_dim": 256} | ONE_KV_HEAD
    ops = doctor.backend(EAGER.but(kv_cache_dtype="fp8_e4m3"), model)
    assert (ops.kv_dtype, ops.kv_bytes_per_token) == ("fp8_e4m3", 2 * 2 * 256)
    ops.allocate_kv(1)
    # With a window of one token, attention gives back that token's value.
    layer = Attention(0, Rotary(ops.vector(torch.empty(0)), 1.0), None, None, 0.0, 1.0, window=1, heads=1)
    fed = ops.upload(torch.cat([values * 0, values, values], dim=1).numpy())
    batch = Batch(ints([0] * 4), ints([0]), ints([0]), ints([4]), ints([]), ints([[[0]]]), fed=fed)
    assert torch.equal(ops.compile(lambda: ops.attention(ops.fed(768), layer))(batch).cpu(), expected.float())
    assert torch.equal(ops.kv_pools()[0][0, 0, :, :4].cpu(), expected.view(torch.uint8).expand(2, 4, 256))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_ties_masks_and_rows_without_a_distribution(doctor):
    logits = (randn(12, 300) * 2).round()
    logits[0, 7], logits[1, 299], logits[2], logits[3, 2:], logits[4] = (
        torch.nan,
        torch.inf,
        -torch.inf,
        -torch.inf,
        -0.0,
    )
    logits[4, 1::2] = 0.0
    settings = [(1, 0, 0.5, 0)] * 5 + [(0, 0, 1, 0), (1e30, 2, 1, 0), (1e-5, 0, 1, 0), (3, 0, 1e-9, 0), (2, 0, 1, 1)]
    temperature, top_k, top_p, min_p = np.array([*settings, (5, 9, 1, 0), (4, 0, 0.2, 0)], np.float32).T.copy()
    draws = Draws(temperature, top_k.astype(np.int32), top_p, min_p, np.arange(12, dtype=np.uint32) * 357_913_941)
    results, masks = [], {row: np.full(38, 0b10110110, np.uint8) for row in (0, 6, 11)}
    logits[0, 7], logits[0, 8] = 1, torch.nan  # Under the mask.
    for setup in (EAGER, EAGER.reference):
        ops = doctor.backend(setup, DENSE)
        on_device = ops.upload(logits.numpy().copy())
        ops.mask(on_device, masks)
        tokens = ops.sample(on_device, draws)
        results.append((tokens, ops.logprobs(on_device, ops.placeholder_tokens(tokens)[:, None], 20)))
        ops.mark().wait()
    (tokens, scores), (expected_tokens, expected) = results
    assert tokens.tolist() == expected_tokens.tolist() and tokens[:3].tolist() == [FAILED] * 3
    assert scores.top_ids[3:].tolist() == expected.top_ids[3:].tolist()
    np.testing.assert_allclose(scores.of_ids, expected.of_ids, atol=1e-5)
    np.testing.assert_allclose(scores.top[3:], expected.top[3:], atol=1e-5)


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(capability, tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "support.cubins", str(capability)]
    built = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2], env=env))
    source = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"^ +(_\w+)\[", source, re.MULTILINE))
    assert {kernel["name"] for kernel in built} == launched and len(launched) > 15
    multiplying = ("_linear", "_product", "_attend", "_attend_latent", "_head_products")
    for kernel in built:
        # The least shared memory of any such card. A rough cosine or a TF32 product would lose digits only on a GPU.
        assert kernel["cubin"] and kernel["shared"] <= {80: 99, 90: 227}[capability] * 1024 and not kernel["rough"], (
            kernel
        )
        assert kernel["spilled"] <= 64, kernel  # Bytes for each thread.
        assert kernel["tensor_cores"] or kernel["name"] not in (*multiplying, "_invert", "_scan_chunks"), kernel
        assert kernel["fetches_ahead"] or not (kernel["name"] in multiplying and kernel["real_size"]), kernel
    large = [kernel for kernel in built if kernel["name"] in ("_linear", "_product") and kernel["warps"] == 8]
    assert len(large) >= 3 and all(kernel["warp_groups"] == (capability == 90) for kernel in large)
