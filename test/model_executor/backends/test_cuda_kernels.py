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
from ledgerserve.model_executor.doctor.checks import operations
from ledgerserve.model_executor.doctor.checks.operations import OPERATIONS, Trial, compare
from ledgerserve.model_executor.doctor.context import DENSE, HYBRID

EAGER = CUDA.but(disable_cuda_graph=True)
# Nothing is a power of two.
ODD = HYBRID | {"num_attention_heads": 6, "head_dim": 24, "linear_key_head_dim": 24, "linear_conv_kernel_dim": 3}
ONE_KV_HEAD = {"num_key_value_heads": 1}


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation(doctor, name):
    assert_passed([compare(doctor, EAGER.but(page_size=10), OPERATIONS[name], ODD)])


@pytest.mark.parametrize("name", ["embedding, norm and products", "attention"])
def test_the_deterministic_kernels_in_16_bits(doctor, name):
    setup = EAGER.but(enable_deterministic_inference=True, dtype="float16")
    assert_passed([compare(doctor, setup, OPERATIONS[name], HYBRID | NARROW | ONE_KV_HEAD)])


def test_many_query_heads_on_one_kv_head(doctor):
    attention = partial(operations.attention, steps=((34, 1, 2), (1, 1, 1)))
    assert_passed([compare(doctor, EAGER, attention, DENSE | ONE_KV_HEAD | {"num_attention_heads": 20})])


def test_heads_of_512(doctor):
    attention = partial(operations.attention, variant=True, steps=((18, 1, 2), (1, 1, 1)))
    assert_passed([compare(doctor, EAGER, attention, DENSE | ONE_KV_HEAD | {"head_dim": 512})])


def test_experts_with_more_pairs_than_a_tile(doctor):
    assert_passed([compare(doctor, EAGER, partial(operations.experts, routing=Routing(), steps=((120, 1, 1),)))])


@pytest.mark.parametrize("delta", [True, False])
def test_only_kept_tokens_advance_a_state(doctor, delta):
    class Rewinding(Trial):
        def run(self, forward, width):
            run, slots, results = self.ops.compile(forward), ints([0, 1]), []
            for starts, counts, kept in (([0, 0], [4, 1], [3, 0]), ([3, 1], [2, 2], [1, 0]), ([4, 1], [1, 1], [1, 1])):
                tokens, fed = ints([0] * sum(counts)), self.ops.upload(self.randn(sum(counts), width).numpy())
                rows = slots, ints(starts), ints(counts)
                batch = Batch(tokens, *rows, ints([]), np.zeros((1, 2, 1), np.int32), slots, ints(kept), fed)
                results.append(run(batch).cpu())
            return torch.cat(results)

    def operation(trial):
        return operations.recurrent(Rewinding(trial.ops, trial.spec), delta=delta)

    assert_passed([compare(doctor, EAGER, operation, HYBRID | {"linear_num_value_heads": 1})])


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
    results = []
    for setup in (EAGER, EAGER.reference):
        ops = doctor.backend(setup, DENSE)
        on_device = ops.upload(logits.numpy())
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
    for kernel in built:
        # The least shared memory of any such card. A rough cosine or a TF32 product would lose digits only on a GPU.
        assert kernel["cubin"] and kernel["shared"] <= 99 * 1024 and not kernel["rough"], kernel
        assert kernel["tensor_cores"] or kernel["name"] not in ("_linear", "_product"), kernel
