"""Ranks that each hold some of the experts are the same model. test/runtime has it on real processes."""

import pytest
import torch
from model_executor.test_shards import PROMPTS, in_parallel, prefill_and_decode
from support.checkpoints import tiny_checkpoint
from support.gguf_files import tiny_gguf
from support.passes import Pass
from support.quantized import quantized_checkpoint

from ledgerserve.architectures.parts import Shard, Split

BACKENDS = ["reference"]
SOURCES = {
    "one by one": lambda folder: tiny_checkpoint(folder, "qwen3_moe"),
    "stacked": lambda folder: tiny_checkpoint(folder, "qwen3_5_moe"),
    "quantized": lambda folder: quantized_checkpoint(folder, "gptq act-order", "qwen3_moe"),
    "quantized and stacked": lambda folder: quantized_checkpoint(folder, "w4a16", "granitemoehybrid"),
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
    for rank in ranks:
        without = Pass(folder, backend, Shard(mlp=rank.spec.shard.mlp, mixer=rank.spec.shard.mixer), dtype="float32")
        assert rank.bytes_read == without.bytes_read
        assert not any("not used" in warning for warning in rank.source.warnings)


def test_neighbours_share_an_expert_and_the_groups_follow_the_order_of_the_experts():
    shards = [Shard(mlp=Split(rank, 4), expert_groups=2) for rank in range(4)]
    assert [(shard.expert_group.part(6, ""), shard.expert.part(32, "")) for shard in shards] == [
        (experts, part) for experts in (range(3), range(3, 6)) for part in (range(16), range(16, 32))
    ]
