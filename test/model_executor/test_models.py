"""Every architecture, on every back end, against transformers in float32."""

import json

import pytest
from safetensors.torch import load_file, save_file
from support.accuracy import assert_matches_transformers, assert_real_model_matches, small_worker
from support.checkpoints import TINY, real_checkpoint, tiny_checkpoint
from support.workers import Job, load_worker, random_tokens, run_job
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from ledgerserve.protocol.sampling import Sampling

TRAINED_ON_64 = {"factor": 4.0, "original_max_position_embeddings": 64}
LONGROPE = {"type": "longrope", "short_factor": [1, 1.2, 1.5, 2, 2, 3], "long_factor": [1.1, 2, 4, 9, 20, 30]}
VARIANTS = {
    "sharded": ("qwen2", {"shards": 3}),
    "tied": ("qwen3", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen3 biases": ("qwen3", {"attention_bias": True}),
    "one kv head": ("mistral", {"num_key_value_heads": 1, "head_dim": 24}),
    "odd sizes": (
        "llama",
        {"hidden_size": 70, "intermediate_size": 101, "num_attention_heads": 7, "num_key_value_heads": 7},
    ),
    "window": ("mistral", {"sliding_window": 37}),
    "window of one": ("mistral", {"sliding_window": 1}),
    "window in later layers": ("qwen2", {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1}),
    "window by layer type": (
        "qwen3",
        {"use_sliding_window": True, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "experts in one layer": (
        "qwen3_moe",
        {"mlp_only_layers": [0], "norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 20},
    ),
    "all experts, of an odd size": ("qwen3_moe", {"num_experts_per_tok": 6, "moe_intermediate_size": 20}),
    "delta net of odd sizes": (
        "qwen3_next",
        {"linear_num_key_heads": 3, "linear_num_value_heads": 9, "linear_key_head_dim": 20, "linear_value_head_dim": 12}
        | {"linear_conv_kernel_dim": 2, "norm_topk_prob": False, "attention_bias": True},
    ),
    "yarn on part of a head": (
        "qwen3_5",
        {"rope_scaling": {"type": "yarn", **TRAINED_ON_64}, "partial_rotary_factor": 0.5, "tie_word_embeddings": True},
    ),
    "granite without experts": (
        "granitemoehybrid",
        {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope", "mamba_n_groups": 4}
        | {"mamba_proj_bias": True, "mamba_conv_bias": False, "tie_word_embeddings": True},
    ),
    "granite's own multipliers": (
        "granitemoehybrid",
        {"embedding_multiplier": 12, "residual_multiplier": 0.22, "logits_scaling": 6, "rms_norm_eps": 0.5},
    ),
    "mamba2 with biases": ("mamba2", {"use_bias": True, "tie_word_embeddings": True, "state_size": 7}),
    "experts in a latent width": (
        "nemotron_h",
        {"hybrid_override_pattern": "ME*EE", "moe_latent_size": 24, "mlp_bias": True, "use_bias": True}
        | {"use_conv_bias": False, "norm_topk_prob": False, "time_step_limit": [0.0, float("inf")]},
    ),
    "norms after yarn, and layers by list": (
        "llama4_text",
        {"rope_scaling": {"type": "yarn", **TRAINED_ON_64}, "use_qk_norm": True, "moe_layers": [0]}
        | {"no_rope_layers": [0, 1], "layer_types": ["chunked_attention", "full_attention"]},
    ),
    "latent attention with biases, on halves": (
        "deepseek_v3",
        {"attention_bias": True, "rope_interleave": False, "q_lora_rank": None, "n_shared_experts": 2}
        | {
            "kv_lora_rank": 22,
            "qk_rope_head_dim": 6,
            "rope_scaling": {"type": "yarn", "mscale_all_dim": 0.5, **TRAINED_ON_64},
        },
    ),
    "mistral 4 that sees": ("mistral3", TINY["mistral4"] | {"text_type": "mistral4", "n_group": 4, "topk_group": 2}),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 3}}),
    "dynamic": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "max_position_embeddings": 154}),
    "llama3": (
        "llama",
        {"rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED_ON_64}},
    ),
    "yarn": ("qwen2", {"rope_scaling": {"type": "yarn", **TRAINED_ON_64}, "max_position_embeddings": 64}),
    "yarn tuned": (
        "qwen3",
        {
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 900.0, "beta_fast": 8, "beta_slow": 2}
            | {"truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5, **TRAINED_ON_64}
        },
    ),
    "proportional": (
        "llama",
        {"rope_scaling": {"rope_type": "proportional", "partial_rotary_factor": 0.4, "factor": 2.0}},
    ),
    "longrope": ("phi3", {"rope_scaling": LONGROPE, "original_max_position_embeddings": 160}),
    "yarn with a scale": ("llama", {"rope_scaling": {"rope_type": "yarn", "attention_factor": 0.8, **TRAINED_ON_64}}),
}


@pytest.mark.parametrize("architecture", TINY)
def test_architecture(tmp_path, architecture):
    assert_matches_transformers(tiny_checkpoint(tmp_path, architecture))


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant(tmp_path, variant):
    architecture, overrides = VARIANTS[variant]
    assert_matches_transformers(tiny_checkpoint(tmp_path, architecture, **overrides))


def test_a_long_context_has_longropes_long_factors_from_its_start(tmp_path):
    folder = tiny_checkpoint(tmp_path, "phi3", rope_scaling=LONGROPE, original_max_position_embeddings=100)
    assert_matches_transformers(folder, context_length=200)


@pytest.mark.parametrize("page_size", [1, 7, 64])
def test_page_size(tmp_path, page_size):
    assert_matches_transformers(tiny_checkpoint(tmp_path), page_size=page_size)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("architecture", ["qwen2", "qwen3_5", "mamba2"])
def test_16_bit_checkpoint(tmp_path, architecture, dtype):
    folder = tiny_checkpoint(tmp_path, architecture, torch_dtype=dtype)
    assert_matches_transformers(folder, tolerance=0.05)
    assert_matches_transformers(folder, dtype="float32")


def test_checkpoint_as_transformers_saves_it(tmp_path):
    first = tiny_checkpoint(tmp_path / "old", "qwen3", **VARIANTS["yarn"][1], tie_word_embeddings=True)
    AutoModelForCausalLM.from_pretrained(first).save_pretrained(tmp_path / "new", max_shard_size="200KB")
    assert "rope_parameters" in json.loads((tmp_path / "new/config.json").read_text())
    assert (tmp_path / "new/model.safetensors.index.json").exists()
    assert_matches_transformers(tmp_path / "new")


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize(
    "architecture", ["qwen3_moe", "qwen3_5_moe", "granitemoehybrid", "mamba2", "minimax_m2", "nemotron_h"]
)
def test_hybrid_as_transformers_saves_it(tmp_path, architecture, original_format):
    """It renames tensors, splits or stacks the experts, and spells config.json its own way."""
    first, second = tiny_checkpoint(tmp_path / "first", architecture), tmp_path / "second"
    AutoModelForCausalLM.from_pretrained(first).save_pretrained(second, save_original_format=original_format)
    job = Job(random_tokens(20), 2, Sampling(logprobs=True))
    assert run_job(small_worker(second, "reference"), job) == run_job(small_worker(first, "reference"), job)


@pytest.mark.parametrize("saved", ["only as the head", "twice", "trained apart"])
def test_tied_head_saved_another_way(tmp_path, saved):
    folder = tiny_checkpoint(tmp_path, tie_word_embeddings=True)
    once = load_worker(folder).info.weight_bytes
    weights = load_file(folder / "model.safetensors", backend="pread")
    embedding = weights["model.embed_tokens.weight"]
    weights["lm_head.weight"] = embedding.flip(0) if saved == "trained apart" else embedding.clone()
    if saved == "only as the head":
        del weights["model.embed_tokens.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert_matches_transformers(folder)
    assert (load_worker(folder).info.weight_bytes > once) == (saved == "trained apart")


def test_real_model_at_2000_tokens():
    folder = real_checkpoint()
    text = " ".join(
        f"On day {day}, the ledger showed {day * 37 % 101} free pages and nobody waited." for day in range(150)
    )
    prompt = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids[:2000]
    assert len(prompt) == 2000
    assert_real_model_matches(load_worker(folder, "cpu", cpu_threads=2), folder, prompt, tolerance=0.05)
