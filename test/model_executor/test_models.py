"""Every architecture, on every back end, against transformers in float32."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import ARCHITECTURES, VOCAB_SIZE, real_checkpoint, tiny_checkpoint
from support.workers import BACKENDS, Job, load_worker, random_tokens, run_job
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from ledgerserve.protocol.sampling import Sampling

EVERY_TOKEN = Sampling(logprobs=True, token_ids_logprob=tuple(range(VOCAB_SIZE)))
TRAINED_ON_64 = {"factor": 4.0, "original_max_position_embeddings": 64}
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
    "full window": ("mistral", {"sliding_window": 154}),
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
    "yarn with a scale": ("llama", {"rope_scaling": {"rope_type": "yarn", "attention_factor": 0.8, **TRAINED_ON_64}}),
}


def transformers_logprobs(folder, tokens):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    with torch.inference_mode():
        return model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)


def assert_matches_transformers(folder, tolerance=1e-3, page_size=16, **settings):
    """Over the whole vocabulary, at each position of a chunked prompt and of the decode steps after it."""
    job = Job(random_tokens(150), 4, EVERY_TOKEN, score_from=1)
    for backend in BACKENDS:
        worker = load_worker(folder, backend, page_size=page_size, **settings)
        outcome = run_job(worker, job, chunk=67, page_size=page_size)
        ours = torch.tensor([one.of_token_ids for one in outcome.prompt_logprobs + outcome.logprobs])
        expected = transformers_logprobs(folder, job.prompt + outcome.tokens)
        torch.testing.assert_close(ours, expected, atol=tolerance, rtol=0, msg=lambda text, b=backend: f"{b}: {text}")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_architecture(tmp_path, architecture):
    assert_matches_transformers(tiny_checkpoint(tmp_path, architecture))


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant(tmp_path, variant):
    architecture, overrides = VARIANTS[variant]
    assert_matches_transformers(tiny_checkpoint(tmp_path, architecture, **overrides))


@pytest.mark.parametrize("page_size", [1, 7, 64])
def test_page_size(tmp_path, page_size):
    assert_matches_transformers(tiny_checkpoint(tmp_path), page_size=page_size)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_checkpoint(tmp_path, dtype):
    folder = tiny_checkpoint(tmp_path, "qwen2", torch_dtype=dtype)
    assert_matches_transformers(folder, tolerance=0.05)
    assert_matches_transformers(folder, dtype="float32")


def test_checkpoint_as_transformers_saves_it(tmp_path):
    first = tiny_checkpoint(tmp_path / "old", "qwen3", **VARIANTS["yarn"][1], tie_word_embeddings=True)
    AutoModelForCausalLM.from_pretrained(first).save_pretrained(tmp_path / "new", max_shard_size="200KB")
    assert "rope_parameters" in json.loads((tmp_path / "new/config.json").read_text())
    assert (tmp_path / "new/model.safetensors.index.json").exists()
    assert_matches_transformers(tmp_path / "new")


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
    job = Job(prompt, 8, Sampling(logprobs=True, top_logprobs=5), score_from=1)
    outcome = run_job(load_worker(folder, "cpu", cpu_threads=2), job)
    tokens = prompt + outcome.tokens
    expected = transformers_logprobs(folder, tokens)
    scores = outcome.prompt_logprobs + outcome.logprobs
    ids = torch.tensor([[token, *dict(one.top)] for token, one in zip(tokens[1:], scores, strict=True)])
    ours = torch.tensor([[one.logprob, *dict(one.top).values()] for one in scores])
    torch.testing.assert_close(ours, expected.gather(1, ids), atol=0.05, rtol=0)
    torch.testing.assert_close(ours[:, 1:], expected.topk(5).values, atol=0.05, rtol=0)
