"""Models that run on transformers' code: right on our attention, or refused."""

import asyncio
import contextlib
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.accuracy import assert_matches_transformers, assert_real_model_matches
from support.checkpoints import VOCAB_SIZE, real_checkpoint, tiny_checkpoint
from support.hub import NAME, local_hub
from support.workers import Job, load_worker, random_tokens, run_job
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.phi import modeling_phi

from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.sampling import Sampling
from ledgerserve.runtime.launch import complete_model, describe_model

TINY = {"vocab_size": VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 4, "max_position_embeddings": 256, "initializer_range": 0.15}
TINY |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WEIGHTS = "model.safetensors"
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
FIT = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gemma": GROUPED,
    "gemma3_text": GROUPED | {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]},
    "phi": {},  # Its head has a bias.
    "phi3": {"sliding_window": 20},
    "cohere": {},  # It scales its logits.
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32},
}
UNFIT = [
    ("gemma2", GROUPED, "softcap"),
    ("gemma2", GROUPED | {"attn_logit_softcapping": None}, "caps its logits"),
    ("gpt_oss", GROUPED | {"num_local_experts": 4}, "s_aux"),
    ("falcon", {"alibi": True}, "no other attention than its own"),
    ("diffllama", GROUPED, "2 layers attend 4 times"),
    ("electra", {}, "neither causal nor a sliding window"),
    ("doge", {}, "a trial run ended"),
]


def saved_by_transformers(folder, model_type, keys):
    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **TINY, **keys))
    for name, weight in network.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.3)
    network.save_pretrained(tiny_checkpoint(folder))
    return folder


@pytest.mark.parametrize("model_type", FIT)
def test_an_architecture(tmp_path, model_type):
    assert_matches_transformers(saved_by_transformers(tmp_path, model_type, FIT[model_type]), model_impl="transformers")


def test_it_can_be_asked_for_and_says_what_it_is(tiny_model):
    assert_matches_transformers(tiny_model, model_impl="transformers")
    assert_matches_transformers(tiny_model, tolerance=0.1, model_impl="transformers", dtype="float16")
    info = load_worker(tiny_model, model_impl="transformers").info
    assert not info.deterministic and "runs on transformers' code" in info.warnings[0]
    assert info.weight_bytes == pytest.approx(load_worker(tiny_model).info.weight_bytes, rel=0.1)


@pytest.mark.parametrize(("model_type", "keys", "reason"), UNFIT)
def test_what_would_be_silently_wrong_is_refused(tmp_path, model_type, keys, reason):
    with pytest.raises(ConfigError, match=f"would be wrong on our paged attention.*{reason}"):
        load_worker(saved_by_transformers(tmp_path, model_type, keys), model_impl="transformers")


@pytest.mark.parametrize(
    ("model_type", "keys", "settings", "reason"),
    [
        *((kind, keys, {"model_impl": "transformers"}, why) for kind, keys, why in UNFIT if "trial" not in why),
        ("llama", {}, {"tp_size": 8}, "attention heads .* 8 ranks"),
        ("gemma4_text", {"layer_types": None}, {"pp_size": 2}, "--pp-size 2 cannot go with .* per-layer embeddings"),
        ("phi", {}, {}, None),
    ],
    ids=str,
)
def test_a_refusal_comes_before_the_download(tmp_path, monkeypatch, model_type, keys, settings, reason):
    config = Config(model_path=NAME, download_dir=str(tmp_path), **settings)
    with local_hub(monkeypatch) as hub:
        hub.files = {"config.json": json.dumps(TINY | keys | {"model_type": model_type}).encode(), WEIGHTS: b"1"}
        with pytest.raises(ConfigError, match=reason) if reason else contextlib.nullcontext():
            asyncio.run(complete_model(asyncio.run(describe_model(config))))
    assert (WEIGHTS in hub.downloaded) == (reason is None)


def test_a_model_that_mixes_tokens_outside_attention_is_refused(tmp_path, monkeypatch):
    plain = modeling_phi.PhiMLP.forward
    monkeypatch.setattr(modeling_phi.PhiMLP, "forward", lambda self, x: plain(self, x + 0.1 * x.roll(1, dims=1)))
    with pytest.raises(ConfigError, match="affect each other outside attention"):
        load_worker(saved_by_transformers(tmp_path, "phi", {}))


def test_missing_weights_are_not_made_up(tmp_path):
    path = saved_by_transformers(tmp_path, "phi", {}) / "model.safetensors"
    save_file({name: one for name, one in load_file(path, backend="pread").items() if "1.mlp.fc1.w" not in name}, path)
    with pytest.raises(ConfigError, match=r"lacks 1 tensors.*layers\.1\.mlp\.fc1"):
        load_worker(tmp_path)
    path.unlink()
    with pytest.raises(ConfigError, match=r"no \.safetensors"):
        load_worker(tmp_path)
    job = Job(random_tokens(9), 2, Sampling(logprobs=True))
    first, again, other = (run_job(load_worker(tmp_path, load_format="dummy", random_seed=n), job) for n in (1, 1, 2))
    assert first == again != other


FC1 = "model.layers.1.mlp.fc1"


@pytest.mark.parametrize(
    ("file", "tensors", "cause"),
    [
        (("hf_quant_config.json", '{"quantization": {"quant_algo": "FP8"}}'), {}, "quantized as modelopt"),
        (("quantize_config.json", '{"bits": 4}'), {}, "quantized as gptq"),
        (("quant_config.json", '{"w_bit": 4}'), {}, "quantized as awq"),
        (None, {f"{FC1}.weight": torch.ones(96, 64).to(torch.float8_e4m3fn)}, "fc1.weight is stored as F8_E4M3"),
        (None, {f"{FC1}.weight": torch.ones(96, 64, dtype=torch.int8)}, "fc1.weight is stored as I8"),
        (None, {f"{FC1}.weight_scale": torch.ones(1)}, "holds .*fc1.weight_scale"),
    ],
)
def test_a_quantized_checkpoint_is_refused(tmp_path, file, tensors, cause):
    path = saved_by_transformers(tmp_path, "phi", {}) / "model.safetensors"
    save_file(load_file(path, backend="pread") | tensors, path)
    if file:
        (tmp_path / file[0]).write_text(file[1])
    with pytest.raises(ConfigError, match=cause):
        load_worker(tmp_path)


@pytest.mark.parametrize(
    "setting",
    [{"quantization": "int8"}, {"enable_deterministic_inference": True}, {"tp_size": 2}, {"pp_size": 2}],
    ids=str,
)
def test_settings_that_it_would_ignore_are_refused(tiny_model, setting):
    with pytest.raises(ConfigError, match=f"--{next(iter(setting)).replace('_', '-')}.*--model-impl transformers"):
        load_worker(tiny_model, model_impl="transformers", **setting)


def test_the_real_gpt2():
    folder = real_checkpoint("openai-community/gpt2")
    text = "The ledger counts every page, so the server never promises memory that it cannot deliver. " * 3
    prompt = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert_real_model_matches(load_worker(folder, max_total_tokens=1024), folder, prompt, tolerance=1e-3)
