"""Ranks that each hold some of the experts are the same model. test/runtime has it on real processes."""

import psutil
import pytest
import torch
from model_executor.test_shards import PROMPTS, assert_same_bits_under_any_load, in_parallel, prefill_and_decode
from support.checkpoints import TINY, tiny_checkpoint
from support.gguf_files import tiny_gguf
from support.passes import Pass
from support.quantized import quantized_checkpoint
from support.workers import BACKENDS

from ledgerserve.architectures.parts import Shard, Split
from ledgerserve.protocol.errors import ConfigError

SHARED = {"shared_intermediate_size": 64}  # It is split among all ranks, in whole groups of codes.
SOURCES = {
    "one by one": lambda folder: tiny_checkpoint(folder, "qwen3_moe"),
    "stacked": lambda folder: tiny_checkpoint(folder, "qwen3_5_moe"),
    "in a latent width": lambda folder: tiny_checkpoint(folder, "nemotron_h", moe_latent_size=24, mlp_bias=True),
    "quantized": lambda folder: quantized_checkpoint(folder, "gptq act-order", "qwen3_moe"),
    "quantized and stacked": lambda folder: quantized_checkpoint(folder, "w4a16", "granitemoehybrid", **SHARED),
    "gguf": lambda folder: tiny_gguf(folder, "qwen3_moe", "Q8_0 Q4_0", fused=True),
}


@pytest.fixture(scope="module", params=SOURCES)
def folder(request, tmp_path_factory):
    return SOURCES[request.param](tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("size", "rows_by_group"), [(2, [PROMPTS]), (4, [[], PROMPTS])], ids=["alone", "DP attention"])
def test_two_groups_each_hold_half_of_the_experts(folder, backend, size, rows_by_group):
    results, ranks = in_parallel(folder, backend, size, rows_by_group, 2, dtype="float32")
    expected = prefill_and_decode(Pass(folder, backend, dtype="float32"), PROMPTS)
    torch.testing.assert_close(results[-1], expected, atol=0.01, rtol=0)
    assert not any("not used" in warning for rank in ranks for warning in rank.source.warnings)


@pytest.mark.parametrize("size", [2, 4])
def test_each_experts_bias_is_added_once(tmp_path, size):
    results, _ = in_parallel(folder := tiny_checkpoint(tmp_path, "gpt_oss"), "cpu", size, [PROMPTS], 2)
    torch.testing.assert_close(results[0], prefill_and_decode(Pass(folder, "cpu"), PROMPTS), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", [kind for kind, keys in TINY.items() if any("experts" in key for key in keys)])
def test_every_family_with_experts(tmp_path, kind):
    folder = tiny_checkpoint(tmp_path, kind)
    expected = prefill_and_decode(Pass(folder, "cpu"), PROMPTS)
    torch.testing.assert_close(in_parallel(folder, "cpu", 2, [PROMPTS], 2)[0][0], expected, atol=1e-3, rtol=0)


def test_the_same_bits_under_any_load(folder):
    assert_same_bits_under_any_load(folder, 4, expert_groups=2)


def test_a_rank_reads_no_more_than_under_tensor_parallelism(folder):
    halves = (Shard(mlp=Split(1, 2), mixer=Split(1, 2), expert_groups=groups) for groups in (1, 2))
    assert len({Pass(folder, "reference", shard).bytes_read for shard in halves}) == 1


def test_a_stack_of_quantized_experts_is_not_read_whole(tmp_path):
    folder = quantized_checkpoint(tmp_path, "fp8 by channel", "granitemoe", num_local_experts=32, intermediate_size=256)
    for _ in range(2):  # The first may import something.
        before = psutil.Process().io_counters().read_chars
        Pass(folder, "reference", Shard(mlp=Split(1, 4), mixer=Split(1, 4), expert_groups=4))
    assert psutil.Process().io_counters().read_chars - before < (folder / "model.safetensors").stat().st_size / 2


def test_quantized_experts_that_cannot_be_cut_run_whole(tmp_path):
    folder = quantized_checkpoint(tmp_path, "w4a16", "qwen3_moe", moe_intermediate_size=48)
    with pytest.raises(ConfigError, match=r"share of 24 would cut them.*Give another --tp-size, or an --ep-size"):
        in_parallel(folder, "reference", 2, [PROMPTS])
    expected = prefill_and_decode(Pass(folder, "reference"), PROMPTS)
    torch.testing.assert_close(in_parallel(folder, "reference", 2, [PROMPTS], 2)[0][0], expected, atol=1e-3, rtol=0)


def test_neighbours_share_an_expert_and_the_groups_follow_the_order_of_the_experts():
    shards = [Shard(mlp=Split(rank, 4), expert_groups=2) for rank in range(4)]
    assert [(shard.expert_group.part(6, ""), shard.expert.part(32, "")) for shard in shards] == [
        (experts, part) for experts in (range(3), range(3, 6)) for part in (range(16), range(16, 32))
    ]
