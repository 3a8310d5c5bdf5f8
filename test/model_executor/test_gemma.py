"""What Gemma's layers need beyond the tests of every family."""

import pytest
import torch
from model_executor.drafters.test_lossless import LOAD
from model_executor.test_quantized import rewrite
from model_executor.test_shards import PROMPTS, in_parallel, prefill_and_decode
from support.checkpoints import tiny_checkpoint
from support.passes import Pass
from support.speculation import Engine
from support.workers import BACKENDS, load_worker

from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.settings import Config


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    """No published size has all of these at once."""
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    heads = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    return tiny_checkpoint(tmp_path_factory.mktemp("gemma"), "gemma4_text", **experts, **heads)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("rows_by_group", [[PROMPTS], [PROMPTS, []]], ids=["tp", "dp attention"])
def test_split_among_ranks(everything, backend, rows_by_group):
    results, _ = in_parallel(everything, backend, 2 * len(rows_by_group), rows_by_group, expert_groups=2)
    torch.testing.assert_close(results[0], prefill_and_decode(Pass(everything, backend), PROMPTS), atol=1e-3, rtol=0)


def test_the_same_bits_in_a_crowd_with_drafts_and_from_the_cache(everything):
    plain = Engine(everything, quantization="int8", disable_radix_cache=True)
    expected = [plain.serve(sequence)[0] for sequence in LOAD[:4]]
    busy = Engine(everything, "NGRAM", quantization="int8", chunked_prefill_size=17)
    assert busy.serve(*LOAD[:4]) == expected == (again := busy.serve(*LOAD[:4]))
    assert any(reply.cached for reply in again)


def test_layers_that_reuse_kv_store_none_and_their_published_keys_are_skipped(tmp_path):
    folder = tiny_checkpoint(tmp_path, "gemma4_text")
    rewrite(
        folder, {f"model.layers.3.self_attn.{name}.weight": torch.ones(2) for name in ("k_proj", "v_proj", "k_norm")}
    )
    info = load_worker(folder, "reference").info
    assert not info.warnings and info.kv_bytes_per_token == 2 * 2 * 4 * (16 + 16 + 32)


def test_float16_is_never_the_default_and_comes_with_a_warning(tmp_path):
    folder = tiny_checkpoint(tmp_path, "gemma2", torch_dtype="float16")
    usual, asked = (read_model_spec(folder, Config(dtype=dtype)) for dtype in ("auto", "float16"))
    assert (usual.dtype, usual.warnings) == ("bfloat16", ())
    assert asked.dtype == "float16" and "overflows float16" in asked.warnings[0]
