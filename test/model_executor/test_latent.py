"""Models with latent attention: what they store, their shards, their quantized weights, and what is refused."""

import json

import pytest
import torch
from model_executor.test_quantized import rewrite
from model_executor.test_shards import PROMPTS, assert_same_bits_under_any_load, in_parallel, prefill_and_decode
from safetensors.torch import load_file
from support.accuracy import transformers_logprobs
from support.checkpoints import tiny_checkpoint
from support.passes import Pass
from support.quantized import quantized_checkpoint
from support.workers import BACKENDS

from ledgerserve.architectures.parts import Shard
from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.architectures.spec import check_model
from ledgerserve.config.parse import make_config
from ledgerserve.config.settings import Config
from ledgerserve.kv_transfer.records import Span, resplit, width_of
from ledgerserve.model_executor.copies.layout import kv_layout
from ledgerserve.model_executor.distributed.partition import LayerNeeds, plan_partition
from ledgerserve.protocol.errors import ConfigError

EVERY_EXPERT = {"num_experts_per_tok": 8, "n_group": 1, "topk_group": 1}  # So that no rounding changes a choice.


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    """Of its three layers, the second shares the choice of the first."""
    return tiny_checkpoint(tmp_path_factory.mktemp("glm"), "glm_moe_dsa", attention_bias=True)


@pytest.mark.parametrize(("kv", "size"), [("float32", 4), ("int16", 2), ("fp8_e4m3", 1)])
def test_only_the_compressed_row_and_the_indexers_keys_are_stored(glm, kv, size):
    elements, scales = 3 * (64 + 16) + 2 * 32, 3 * 2 + 2
    assert Pass(glm, "cpu", kv_cache_dtype=kv).backend.kv_bytes_per_token == elements * size + scales * 4


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("rows_by_group", [[PROMPTS], [[], PROMPTS]], ids=["tp", "dp attention"])
def test_every_rank_holds_the_same_rows_and_one_hands_them_over(glm, backend, rows_by_group):
    whole, (results, ranks) = Pass(glm, backend), in_parallel(glm, backend, 4, rows_by_group)
    torch.testing.assert_close(results[-1], prefill_and_decode(whole, PROMPTS), atol=1e-3, rtol=0)
    assert all(map(torch.equal, *(rank.backend.kv_pools() for rank in ranks[2:])))
    wanted, *senders = (kv_layout(one.spec, one.backend, {}).page for one in (whole, *ranks[2:]))
    assert resplit(senders, wanted) == [[Span(0, 0, width_of(wanted))], []]


def test_same_bits_under_any_load(glm):
    assert_same_bits_under_any_load(glm, 2)


def test_stages_begin_with_an_indexer(glm):
    first, last = Pass(glm, "cpu", Shard(end_layer=2)), Pass(glm, "cpu", Shard(first_layer=2))
    found = prefill_and_decode(lambda rows, start=0: last(rows, start, fed=first(rows, start)), PROMPTS)
    assert torch.equal(found, prefill_and_decode(Pass(glm, "cpu"), PROMPTS))
    needs = [LayerNeeds(read, 1, 0, index in first.spec.stage_starts) for index, read in enumerate((9, 1, 1))]
    assert plan_partition(needs, [9, 9], 1, 1) == [2, 1]

    def check(**settings):
        check_model(config := make_config({"model_path": str(glm)} | settings), read_model_spec(glm, config))

    check(pp_size=2, pp_layer_partition="2,1")
    for settings, flag in ({"pp_size": 3}, "size 3"), ({"pp_size": 2, "pp_layer_partition": "1,2"}, "layer-partition"):
        with pytest.raises(ConfigError, match=f"--pp-{flag} would begin a stage .* only with the layers 0, 2"):
            check(**settings)


@pytest.mark.parametrize("recipe", ["block fp8", "modelopt nvfp4", "gptq act-order"])
def test_quantized(tmp_path, recipe):
    folder = quantized_checkpoint(tmp_path, recipe, "deepseek_v3", **EVERY_EXPERT, v_head_dim=32)
    expected = torch.cat([transformers_logprobs(folder / "floats", [*prompt, 0]) for prompt in PROMPTS])
    ours = Pass(folder, "cpu", dtype="float16")
    torch.testing.assert_close(ours(PROMPTS), expected, atol=0.05, rtol=0)
    assert "model.layers.1.self_attn.kv_b_proj.weight" in ours.source.encodings
    assert not any("widened" in warning for warning in ours.source.warnings)
    halves = in_parallel(folder, "cpu", 2, [PROMPTS], dtype="float16")[0][0]
    torch.testing.assert_close(halves, prefill_and_decode(ours, PROMPTS), atol=0.05, rtol=0)


def test_rounded_as_it_loads(tmp_path):
    folder = tiny_checkpoint(tmp_path, "deepseek_v3", **EVERY_EXPERT)
    expected = Pass(folder, "cpu")(PROMPTS)
    for settings, most in ({"quantization": "int8"}, 0.15), ({"kv_cache_dtype": "fp8_e4m3"}, 0.3):
        assert 0.002 < (Pass(folder, "cpu", **settings)(PROMPTS) - expected).abs().mean() < most


def test_the_layer_of_the_draft_head_does_not_stop_a_start(tmp_path):
    folder = quantized_checkpoint(tmp_path, "block fp8", "deepseek_v32")
    expected, tensors = Pass(folder, "cpu")(PROMPTS), load_file(folder / "model.safetensors")
    layer = {
        name.replace("layers.1.", "layers.2."): one.clone() for name, one in tensors.items() if "layers.1." in name
    }
    own = "enorm", "hnorm", "eh_proj", "embed_tokens", "shared_head.norm", "shared_head.head"
    rewrite(folder, layer | {f"model.layers.2.{name}.weight": torch.ones(4) for name in own})
    assert torch.equal(Pass(folder, "cpu")(PROMPTS), expected)


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        (
            {"model_type": "deepseek_v4", "quantization_config": {"quant_method": "novel"}},
            "V4 .* we lack its pooled KV",
        ),
        ({"model_type": "deepseek_v2", "topk_method": "group_limited_greedy"}, "`topk_method` group_limited_greedy"),
        ({"model_type": "deepseek_v2", "norm_topk_prob": True}, "`norm_topk_prob` is not supported"),
        ({"model_type": "kimi_k2", "scoring_func": "softmax"}, "`scoring_func` softmax is not supported"),
        ({"moe_layer_freq": 2}, "`moe_layer_freq` 2 is not supported"),
        ({"n_group": 3}, "in 4 of 3 groups"),
        ({"qk_rope_head_dim": 7}, "even head size"),
        ({"mlp_layer_types": ["dense"]}, "`mlp_layer_types` names 1 of 2 layers"),
        ({"model_type": "deepseek_v32", "index_head_dim": 32}, "`index_head_dim` is less than"),
        ({"model_type": "glm_moe_dsa", "index_topk_pattern": "F"}, "`index_topk_pattern` names 1 of 2 layers"),
        ({"model_type": "glm_moe_dsa", "indexer_types": []}, "`indexer_types` names 0 of 2 layers"),
        ({"model_type": "glm_moe_dsa", "indexer_types": ["shared", "full"]}, "The first layer has no indexer"),
        ({"model_type": "mistral4", "partial_rotary_factor": 0.25}, "0.25 does not fit `qk_rope_head_dim`"),
    ],
)
def test_refusals(tmp_path, keys, error):
    least = {"model_type": "deepseek_v3", "vocab_size": 99, "hidden_size": 64, "intermediate_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(least | {"num_hidden_layers": 2, "num_attention_heads": 4} | keys))
    with pytest.raises(ConfigError, match=error):
        read_model_spec(tmp_path, Config())
