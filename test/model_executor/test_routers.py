"""What a checkpoint holds in float32 to choose its experts is not rounded, unless the first release rounded it."""

from importlib.util import find_spec

import pytest
import torch
from model_executor.test_quantized import rewrite
from safetensors.torch import load_file
from support.checkpoints import tiny_checkpoint
from support.cuda import CUDA
from support.operations import batch_of
from support.passes import Pass
from support.workers import BACKENDS, random_tokens

from ledgerserve.model_executor.doctor.context import DENSE

ROUTER, BIAS = "gate.weight", "e_score_correction_bias"


def nearly_tied(count):
    """All are 1 in 16 bits, where the first would win. It is neither the largest nor the smallest."""
    return 1 + 2e-5 * torch.arange(count) * torch.tensor([1, -1]).repeat(count // 2)


@pytest.mark.parametrize(
    ("kind", "part", "is_kept"),
    [
        ("deepseek_v3", ROUTER, True),
        ("deepseek_v3", BIAS, True),
        ("minimax_m2", ROUTER, True),
        ("qwen3_moe", ROUTER, False),
    ],
)
def test_experts_that_tie_in_16_bits(tmp_path, kind, part, is_kept):
    tiny_checkpoint(tmp_path, kind, n_group=1, topk_group=1)  # The groups' sums would tie in any type.
    stored = load_file(tmp_path / "model.safetensors", backend="pread")
    tied = {name: torch.full_like(one, 1 / 8) for name, one in stored.items() if name.endswith((ROUTER, BIAS))}
    apart = {name: (one.t() * nearly_tied(len(one))).t().contiguous() for name, one in tied.items() if part in name}
    results = []
    for tensors in tied, apart:
        rewrite(tmp_path, tensors)
        results.append([Pass(tmp_path, backend, dtype="bfloat16")([random_tokens(9)]) for backend in BACKENDS])
    for first, second in zip(*results, strict=True):
        assert (first - second).abs().max() > 0.1 if is_kept else torch.equal(first, second)
    assert not is_kept or torch.allclose(*results[1], atol=0.05)


@pytest.mark.skipif(not find_spec("triton"), reason="Triton exists only for Linux")
@pytest.mark.parametrize("deterministic", [False, True])
def test_cuda_keeps_the_scores_in_float32_too(doctor, deterministic):
    setup = CUDA.but(dtype="float16", disable_cuda_graph=True, enable_deterministic_inference=deterministic)
    ops, weight = doctor.backend(setup, DENSE), nearly_tied(8)[:, None].repeat(1, 16)
    ops.allocate_kv(1)
    router = ops.router_matrix(weight, float32=True)
    scores = ops.compile(lambda: ops.linear(ops.fed(16), router))(batch_of(ops.upload(torch.ones(1, 16).numpy())))
    torch.testing.assert_close(scores.cpu(), weight.sum(1)[None])
    assert ops.router_bytes(8, 16, float32=True) == router.weight.rows.nbytes
