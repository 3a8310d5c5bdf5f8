"""A worker's logprobs with random adapters, against PEFT's."""

import pytest
import torch
from support.accuracy import EVERY_TOKEN, small_worker
from support.adapters import (
    EVERYTHING,
    LINEAR,
    WITH_SLOTS,
    in_slot,
    peft_logprobs,
    random_adapter,
    registered,
)
from support.checkpoints import tiny_checkpoint
from support.gguf_files import tiny_gguf
from support.quantized import quantized_checkpoint
from support.workers import BACKENDS, Job, random_tokens, run_jobs

FUSED = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
TIED = {"tie_word_embeddings": True}
LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
# The model's type, its keys, and the adapter's options.
CASES = {
    "all linear layers": ("llama", {"attention_bias": True, "mlp_bias": True}, {"target_modules": "all-linear"}),
    "rsLoRA on q and v": ("qwen3", {}, {"use_rslora": True, "lora_alpha": 4, "target_modules": ["q_proj", "v_proj"]}),
    "patterns": (
        "llama",
        {"hidden_size": 70, "intermediate_size": 101, "num_attention_heads": 7, "num_key_value_heads": 7},
        {"rank_pattern": {"k_proj": 1, r"^model.layers.1.mlp.up_proj": 8, "proj": 2, "1.*_proj": 7}}
        | {"alpha_pattern": {"(o|down)_proj": 20, "0.self_attn.q_proj": 1.5}},
    ),
    "some layers": (
        "qwen2",
        {},
        {"layers_to_transform": [1], "layers_pattern": "layers", "exclude_modules": ["up_proj"]},
    ),
    "embedding and head": ("granite", {}, {"target_modules": EVERYTHING}),
    "tied": ("gemma3_text", {}, {"target_modules": EVERYTHING}),
    "only a tied head": ("llama", TIED, {"target_modules": ["lm_head"]}),
    "tied adapters": ("llama", TIED, {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}),
    "fused": ("phi3", {}, {"target_modules": FUSED}),
    "beside a vision tower": ("idefics3", {}, {}),
    "per-layer embeddings, shared KV": ("gemma4_text", {}, {"target_modules": "all-linear"}),
    "delta net": ("qwen3_5_text", {}, {"target_modules": "all-linear"}),
    "mamba": ("mamba2", {}, {"target_modules": ["in_proj", "embeddings"]}),
    "latent": ("deepseek_v3", {}, {"target_modules": LATENT}),
    "delta net by key head": ("qwen3_next", {}, {"target_modules": r".*\.(in_proj_\w+|[qko]_proj)"}),
    "shared expert": ("llama4_text", {}, {}),
}


def assert_matches_peft(model, floats, adapter, tolerance=1e-3, backends=BACKENDS, **settings):
    """Over the whole vocabulary, in chunks and then decoding, in a batch with the base."""
    prompt, chosen = random_tokens(40), in_slot(registered(adapter, model), 1)
    jobs = [Job(prompt, 3, EVERY_TOKEN, score_from=1), Job(prompt, 3, EVERY_TOKEN, score_from=1, adapter=chosen)]
    for backend in backends:
        outcomes = run_jobs(small_worker(model, backend, **WITH_SLOTS | settings), jobs, chunk=23)
        base, ours = (torch.tensor([s.of_token_ids for s in one.prompt_logprobs + one.logprobs]) for one in outcomes)
        expected = peft_logprobs(floats, adapter, prompt + outcomes[1].tokens)
        torch.testing.assert_close(ours, expected, atol=tolerance, rtol=0, msg=lambda text, b=backend: f"{b}: {text}")
        assert (base - expected)[:39].abs().max() > 0.5


@pytest.mark.parametrize("case", CASES)
def test_floats(tmp_path, case):
    kind, keys, options = CASES[case]
    model = tiny_checkpoint(tmp_path / "model", kind, **keys)
    assert_matches_peft(model, model, random_adapter(tmp_path / "adapter", model, **options))


def test_16_bits(tmp_path):
    model = tiny_checkpoint(tmp_path / "model", torch_dtype="bfloat16")
    assert_matches_peft(model, model, random_adapter(tmp_path / "adapter", model, target_modules=EVERYTHING), 0.03)


@pytest.mark.parametrize(("kind", "targets"), [("llama", LINEAR), ("phi3", FUSED)])
def test_gguf(tmp_path, kind, targets):
    """The converter reorders Llama's q and k, and we take Phi-3's matrices apart."""
    file = tiny_gguf(tmp_path, kind, "Q4_0 Q8_0 F32")
    adapter = random_adapter(tmp_path / "adapter", tmp_path, target_modules=[*targets, "embed_tokens", "lm_head"])
    assert_matches_peft(file, tmp_path, adapter, 0.01, dtype="float32")


def test_a_quantized_checkpoint(tmp_path):
    model = quantized_checkpoint(tmp_path / "model", "awq")
    assert_matches_peft(model, model / "floats", random_adapter(tmp_path / "adapter", model / "floats"), 0.01)
