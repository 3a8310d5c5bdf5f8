"""GGUF files as weights: their blocks, each family's layout, and what is refused."""

import math
import random
import re
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from model_executor.test_models import LONGROPE
from model_executor.test_shards import assert_same_bits_under_any_load
from safetensors.torch import load_file
from support.accuracy import EVERY_TOKEN, small_worker, transformers_logprobs
from support.checkpoints import tiny_checkpoint
from support.encodings import ENCODINGS
from support.gguf_files import ARCHITECTURES, rewritten, tiny_gguf
from support.workers import Job, load_worker, random_tokens, run_job

from ledgerserve.architectures.family import families
from ledgerserve.architectures.gguf.header import read_header
from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.architectures.spec import check_model
from ledgerserve.config.settings import Config
from ledgerserve.kv_transfer.storage_key import config_digest, weights_digest
from ledgerserve.model_executor.model_source import open_model
from ledgerserve.model_executor.weights.gguf.blocks import BLOCK_TYPES, decode
from ledgerserve.model_executor.weights.gguf.scratch import Scratch
from ledgerserve.protocol.errors import ConfigError

PROMPT = random_tokens(40)
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
WIDE = {"hidden_size": 256, "intermediate_size": 256}


def logprobs(worker):
    outcome = run_job(worker, Job(PROMPT, 0, EVERY_TOKEN, score_from=1))
    return torch.tensor([one.of_token_ids for one in outcome.prompt_logprobs])


def assert_matches(path, backend="reference", tolerance=1e-3, **settings):
    worker = small_worker(path, backend, **{"dtype": "float32"} | settings)
    torch.testing.assert_close(logprobs(worker), transformers_logprobs(path.parent, PROMPT), atol=tolerance, rtol=0)
    return worker


def open_file(path, **settings):
    return open_model(config := Config(**settings), read_model_spec(path, config), path)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_gguf(tmp_path_factory.mktemp("llama"), types="Q8_0")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", sorted(BLOCK_TYPES.keys() - {"Q1_0"}))
def test_random_blocks_decode_to_the_values_of_the_gguf_package(kind):
    """More rows than are decoded at once. An MXFP4 exponent of 255 is not a number."""
    weights, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    rows = np.random.default_rng(0).integers(0, 255 if kind == "MXFP4" else 256, (700, 768 // weights * size), np.uint8)
    ours, theirs = decode(rows, kind, Scratch()), torch.tensor(gguf.dequantize(rows, Type[kind]))
    assert ours.encoding == ENCODINGS[kind.lower()]
    torch.testing.assert_close(ours.dequantize(), theirs, atol=0, rtol=0, equal_nan=True)


def test_a_q1_0_bit_is_a_sign():
    block = np.frombuffer(np.float16(0.5).tobytes() + bytes([0b101] + [0] * 14 + [128]), np.uint8)
    assert decode(block[None], "Q1_0", Scratch()).dequantize().tolist() == [[0.5, -0.5, 0.5] + [-0.5] * 124 + [0.5]]


def test_scratch_memory_is_used_again_only_when_nothing_refers_to_it():
    scratch = Scratch()
    held = torch.from_numpy(scratch.take(64, 64)[1:]).view(torch.int8)[:, 3:]
    address = held.data_ptr() - 64 - 3
    other = scratch.take(64, 64)
    assert other.ctypes.data != address
    del held
    assert scratch.take(32, 128).ctypes.data == address


def test_every_family_with_gguf_facts_is_tested():
    named = {family.gguf.architectures[0] for family in families().values() if "gguf" in vars(family)}
    assert named == set(ARCHITECTURES.values())


MISTRAL4_ROPE = {"rope_type": "yarn", "factor": 512.0, "original_max_position_embeddings": 8, "rope_theta": 5000.0}
MISTRAL4_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
AS_FILES_IMPLY = {  # What no key holds.
    "mixtral": {"sliding_window": None},
    "gemma2": {"query_pre_attn_scalar": 32},
    "gemma3_text": {"query_pre_attn_scalar": 32},
    "deepseek_v2": {"norm_topk_prob": False},
    "mistral4": {"qk_nope_head_dim": 32, "rope_parameters": MISTRAL4_ROPE},
    "gpt_oss": {"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
    "llama4_text": {"num_hidden_layers": 4, "no_rope_layer_interval": 4, "use_qk_norm": True}
    | {"attention_chunk_size": 8192, "floor_scale": 8192},
}
LAYOUTS = [
    *((kind, {}) for kind in ARCHITECTURES),
    ("llama", {"fused": True, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "parts": 3}),
    ("nemotron_h", {"moe_latent_size": 32}),
    ("gemma4_text", GEMMA_EXPERTS | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    ("phi3", {"rope_scaling": LONGROPE | {"attention_factor": 1.3}, "original_max_position_embeddings": 64}),
    ("qwen3_5_moe_text", {"fused": True, "linear_num_value_heads": 6}),
    ("granitemoehybrid", {"num_local_experts": 0, "position_embedding_type": "rope"}),
]


@pytest.mark.parametrize(("kind", "options"), LAYOUTS, ids=str)
def test_each_family_matches_transformers_on_the_dequantized_weights(tmp_path, kind, options):
    sizes = {"shared_intermediate_size": 64} if "granite" in kind else {}
    sizes |= AS_FILES_IMPLY.get(kind, {})
    sizes |= {"mlp_only_layers": []} if kind == "qwen3_next" else {}  # The gguf package has no names for those.
    sizes |= {"shared_expert_intermediate_size": 64} if kind in ("qwen3_next", "qwen3_5_moe_text") else {}
    assert_matches(tiny_gguf(tmp_path, kind, "Q8_0 Q4_0 Q5_1 F16 MXFP4 BF16 IQ4_NL", **sizes | options))


def test_gemma_4_skips_the_keys_of_layers_that_reuse_kv(tmp_path):
    unused = {f"blk.4.attn_{name}.weight": (np.ones(2, np.float32), Type.F32) for name in ("k", "v", "k_norm")}
    assert_matches(rewritten(tiny_gguf(tmp_path, "gemma4_text"), tmp_path / "published.gguf", tensors=unused))


def test_older_files_of_latent_attention_hold_kv_b_whole(tmp_path):
    path = tiny_gguf(tmp_path, "deepseek_v3", attention_bias=True)
    weights, keys = load_file(tmp_path / "model.safetensors"), {}
    tensors = dict.fromkeys(name for name in read_header(path).tensors if re.search("attn_[kv]_b", name))
    for at in range(2):
        tensors[f"blk.{at}.attn_kv_b.weight"] = (
            weights[f"model.layers.{at}.self_attn.kv_b_proj.weight"].numpy(),
            Type.F32,
        )
    for part in ("key", "value"):
        keys |= {f"deepseek2.attention.{part}_length_mla": None, f"deepseek2.attention.{part}_length": 48}
    assert_matches(rewritten(path, tmp_path / "older.gguf", keys, tensors))


def test_granite_with_experts_needs_no_shared_one(tmp_path):
    path = tiny_gguf(tmp_path, "granitemoehybrid", shared_intermediate_size=64)
    shared = dict.fromkeys(name for name in read_header(path).tensors if "shexp" in name)
    key = {"granitehybrid.expert_shared_feed_forward_length": None}
    assert logprobs(load_worker(rewritten(path, tmp_path / "other.gguf", key, shared))).isfinite().all()


def test_llama_4s_rope_divisors_leave_its_layers_without_rope_alone(tmp_path):
    scaling = {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    path = tiny_gguf(tmp_path, "llama4_text", **AS_FILES_IMPLY["llama4_text"] | scaling)
    divisors = {"rope_freqs.weight": (np.full(8, 2, np.float32), Type.F32)}
    assert_matches(rewritten(path, tmp_path / "scaled.gguf", tensors=divisors))


def test_a_reply_of_gpt_oss_goes_on_after_its_first_message(tmp_path):
    path = tiny_gguf(tmp_path, "gpt_oss")
    tokens = read_header(path).find("tokenizer.ggml.tokens")[3:]
    for first, ends in (["<|end|>", "<|call|>", "<|return|>"], (2, 1)), (["<|end|>", "<|call|>", "<|x|>"], (2, 0)):
        other = rewritten(path, tmp_path / f"{ends[1]}.gguf", {"tokenizer.ggml.tokens": first + tokens})
        assert read_model_spec(other, Config()).eos_token_ids == ends


def test_k_types_run_on_our_kernels_and_leave_no_file_mapped(tmp_path):
    """Value heads of 64 are put back in order across blocks of 256."""
    types = "Q4_K Q6_K Q2_K Q5_K IQ4_XS Q3_K Q4_1 Q5_0"
    path = tiny_gguf(tmp_path, "qwen3_5_text", types, linear_value_head_dim=64, head_dim=64, **WIDE)
    worker = assert_matches(path, "cpu", 0.25, dtype="auto")
    assert worker.info.dtype == "float16"
    assert str(path) not in Path("/proc/self/maps").read_text()
    assert_matches(path)


@pytest.mark.parametrize(("kind", "sizes"), [("llama", {}), ("qwen3_5_text", {"linear_value_head_dim": 64})])
def test_tensor_parallelism_gives_the_same_bits_under_any_load(tmp_path, kind, sizes):
    """A rank's share of the inputs is half of a block."""
    assert_same_bits_under_any_load(
        tiny_gguf(tmp_path, kind, "Q4_K Q6_K Q8_0 Q3_K IQ4_XS Q5_0", head_dim=64, **WIDE | sizes), 2
    )


def test_another_type_is_widened_with_its_cost(tmp_path):
    worker = assert_matches(tiny_gguf(tmp_path, types="IQ3_S TQ2_0", **WIDE))
    assert (
        "types IQ3_S, TQ2_0 are widened to float32 at load, and take 3.6 MiB instead of 0.3" in worker.info.warnings[0]
    )


def test_nvfp4_has_a_scale_for_each_expert(tmp_path):
    path, name = tiny_gguf(tmp_path, "qwen3_moe"), "blk.0.ffn_up_exps"
    blocks = np.random.default_rng(0).integers(0, 127, (6, 32, 36), np.uint8)
    scales = np.arange(1, 7, dtype=np.float32) / 1000
    tensors = {"weight": (blocks, Type.NVFP4), "scale": (scales, Type.F32), "input_scale": (scales, Type.F32)}
    ours = rewritten(path, tmp_path / "a.gguf", tensors={f"{name}.{key}": tensors[key] for key in tensors})
    floats = gguf.dequantize(blocks, Type.NVFP4) * scales[:, None, None]
    theirs = rewritten(path, tmp_path / "b.gguf", tensors={f"{name}.weight": (floats, Type.F32)})
    assert torch.equal(*(logprobs(load_worker(one, "reference", dtype="float32")) for one in (ours, theirs)))


def test_the_quantization_flag_names_a_file_or_rounds_its_floats(llama, tmp_path):
    def described(path, value):
        check_model(config := Config(quantization=value), spec := read_model_spec(path, config))
        return spec.weight_format(config)

    floats = tiny_gguf(tmp_path, types="F16")
    assert [described(floats, value) for value in (None, "gguf", "int8")] == ["float16", "gguf", "int8"]
    assert described(llama, None) == described(llama, "gguf") == "gguf"
    for path, value in ((llama, "int8"), (tmp_path, "gguf")):
        with pytest.raises(ConfigError, match=f"--quantization {value} does not name this checkpoint"):
            described(path, value)
    with pytest.raises(ConfigError, match=r"--quantization fp8 cannot go with .* a GGUF file of floats"):
        described(floats, "fp8")


@pytest.mark.parametrize("kind", ["llama3", "yarn", "linear"])
def test_rope_scaling(tmp_path, kind):
    scaling = {"rope_type": kind, "factor": 4.0} | (
        {} if kind == "linear" else {"original_max_position_embeddings": 64}
    )
    if kind == "llama3":
        path = tiny_gguf(tmp_path, rope_scaling=scaling | {"low_freq_factor": 1.0, "high_freq_factor": 4.0})
        smooth = ((64 / math.tau / 5000 ** (np.arange(8) / 8) - 1) / 3).clip(0, 1)
        divisors = (1 / ((1 - smooth) / 4 + smooth)).astype(np.float32)
        path = rewritten(path, tmp_path / "scaled.gguf", tensors={"rope_freqs.weight": (divisors, Type.F32)})
    else:
        keys = {"type": kind, "factor": 4.0, "original_context_length": scaling.get("original_max_position_embeddings")}
        path = tiny_gguf(tmp_path, keys={f"llama.rope.scaling.{key}": keys[key] for key in keys}, rope_scaling=scaling)
    assert_matches(path)


def test_layers_that_predict_further_tokens_are_left_out(llama, tmp_path):
    keys = {"llama.block_count": 3, "llama.nextn_predict_layers": 1}
    path = rewritten(llama, tmp_path / "m.gguf", keys, {"blk.2.nextn.enorm.weight": VECTOR})
    assert open_file(path).shapes == open_file(llama).shapes


def test_a_file_describes_the_same_model_as_its_config_json(llama):
    config = Config(dtype="float16")
    ours, theirs = (read_model_spec(path, config).facts() for path in (llama, llama.parent))
    assert ours == theirs | {"eos_token_ids": (2, 0), "scheme": "gguf"}


VECTOR = np.ones(64, np.float32), Type.F32
REFUSED = {  # By the error: keys and tensors.
    "architecture bloom of .* is not supported.*qwen3": ({"general.architecture": "bloom"},),
    "of the type adapter, not a model": ({"general.type": "adapter"},),
    "embeds or ranks": ({"llama.pooling_type": 3},),
    "attends in both directions": ({"llama.attention.causal": False},),
    "Hadamard": ({"prism.hadamard.version": 1},),
    "rope type longrope": ({"llama.rope.scaling.type": "longrope"},),
    "lacks the key llama.attention.head_count": ({"llama.attention.head_count": None},),
    "llama.block_count in .* cannot be used": ({"llama.block_count": "two"},),
    r"blk.0.ffn_gate.weight in .* has the shape \[160, 64\]": ({"llama.feed_forward_length": 128},),
    r"blk.0.attn_k.weight in .* has the shape \[32, 64\]": ({"llama.attention.head_count_kv": 1},),
    "holds the tensor blk.1.attn_q_norm.weight": ({}, {"blk.1.attn_q_norm.weight": VECTOR}),
    "holds the tensor blk.2.attn_norm.weight": ({}, {"blk.2.attn_norm.weight": VECTOR}),
    "holds the tensor blk.0.ffn_up.scale": ({}, {"blk.0.ffn_up.scale": VECTOR}),
    "holds the tensor cls.weight": ({}, {"cls.weight": VECTOR}),
    "lacks the tensor blk.1.ffn_up.weight": ({}, {"blk.1.ffn_up.weight": None}),
    "lacks the tensor blk.0.attn_output.bias": ({}, {"blk.1.attn_output.bias": VECTOR}),
    "has 64 factors for 8 frequencies": ({}, {"rope_freqs.weight": VECTOR}),
    "output_norm.weight in .* type I32": ({}, {"output_norm.weight": (np.ones(64, np.int32), Type.I32)}),
}


@pytest.mark.parametrize("error", REFUSED)
def test_what_would_run_wrongly_is_refused_by_name(llama, tmp_path, error):
    with pytest.raises(ConfigError, match=error):
        open_file(rewritten(llama, tmp_path / "m.gguf", *REFUSED[error]))


def test_transformers_code_and_eagle3_are_refused(llama):
    with pytest.raises(ConfigError, match="--model-impl transformers cannot go with the GGUF file"):
        open_file(llama, model_impl="transformers")
    with pytest.raises(ConfigError, match="A head cannot be a GGUF file"):
        load_worker(llama, speculative_algorithm="EAGLE3", speculative_draft_model_path=str(llama))


def test_a_file_that_is_cut_anywhere_is_named(llama, tmp_path):
    data = llama.read_bytes()
    for size in (0, 3, 6, 20, *range(24, 9000, 331), len(data) // 2, len(data) - 40):
        (path := tmp_path / f"{size}.gguf").write_bytes(data[:size])
        with pytest.raises(ConfigError, match=rf"{size}\.gguf is (cut short|a file, but not a GGUF file)"):
            open_file(path)


def test_a_damaged_header_gives_no_other_error(llama, tmp_path):
    data, rng = llama.read_bytes(), random.Random(0)
    end = min(tensor.offset for tensor in read_header(llama).tensors.values())
    refused = 0
    for number in range(300):
        at = rng.choice((rng.randrange(700), end - rng.randrange(1, 1600)))
        (path := tmp_path / f"{number}.gguf").write_bytes(data[:at] + bytes([rng.choice((0, 9, 255))]) + data[at + 1 :])
        try:
            open_file(path)
        except ConfigError:
            refused += 1
    assert refused > 150


def test_parts_must_be_there_and_belong_together(tmp_path):
    first, other = (tiny_gguf(tmp_path / name, parts=3, attention_bias=name == "b") for name in "ab")
    last = first.with_name("model-00003-of-00003.gguf")
    last.unlink()
    with pytest.raises(ConfigError, match=re.escape(f"{last} is missing")):
        open_file(first)
    other.with_name(last.name).rename(last)
    with pytest.raises(ConfigError, match="do not belong together"):
        open_file(first)
    with pytest.raises(ConfigError, match="is one of 3 parts, and its name says 1"):
        open_file(first.rename(first.with_name("model.gguf")))


def test_a_draft_that_changed_while_asleep_is_not_read(llama, tmp_path):
    draft = tiny_gguf(tmp_path)
    worker = load_worker(llama, speculative_algorithm="STANDALONE", speculative_draft_model_path=str(draft))
    tiny_gguf(tmp_path, seed=1)
    with pytest.raises(ConfigError, match="has changed since it was opened"):
        worker.drafter.reload()


def test_a_draft_and_its_target_may_be_in_either_format_but_share_their_tokens(llama, tmp_path):
    def load(target, draft):
        return load_worker(target, speculative_algorithm="STANDALONE", speculative_draft_model_path=str(draft))

    load(tiny_checkpoint(tmp_path), llama)
    tokens = read_header(llama).find("tokenizer.ggml.tokens")
    draft = rewritten(llama, tmp_path / "draft.gguf", {"tokenizer.ggml.tokens": ["<other>", *tokens[1:]]})
    with pytest.raises(ConfigError, match="1 ids differ"):
        load(tmp_path, draft)


def test_the_storage_key_follows_the_content_of_every_part(tmp_path):
    def key(path):
        return weights_digest(Config(), path), config_digest(path, None)

    first, same = (tiny_gguf(tmp_path / name, parts=2) for name in "ab")
    assert key(first) == key(same)
    last = same.with_name("model-00002-of-00002.gguf")
    last.write_bytes(last.read_bytes()[:-1] + b"\x01")
    assert key(first)[0] != key(same)[0]
    assert key(first)[1] != key(tiny_gguf(tmp_path / "c", rope_theta=100.0))[1]
