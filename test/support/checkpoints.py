"""Tiny random checkpoints, which both a real server and transformers can load."""

import functools
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
EOS = 2
TOKENIZER_SIZE = 320
VOCAB_SIZE = 325  # As in real models, the embedding has rows that the tokenizer lacks. And it is no round number.
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CORPUS = (
    "system user assistant. The ledger counts every page, and the server answers the question in order. "
    'Hello there, what is the weather in the north today? {"name": "value", "answer": true, "count": 12}'
)


def tiny_checkpoint(folder, architecture="llama", *, seed=0, shards=1, **config_overrides) -> Path:
    """`architecture` is "qwen3" or "Qwen3ForCausalLM". Weights are float32 unless `torch_dtype` says otherwise."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = _config(architecture.removesuffix("ForCausalLM").lower()) | config_overrides
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": config["eos_token_id"]}))
    (folder / "tokenizer.json").write_text(_tokenizer_json(), encoding="utf-8")
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": SPECIAL_TOKENS[EOS],
        "pad_token": SPECIAL_TOKENS[0],
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    _save(folder, _weights(config, seed), shards)
    return folder


def real_checkpoint() -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    download = functools.partial(
        snapshot_download, REAL_MODEL, allow_patterns=["config.json", "gen*", "tok*", "model.*"]
    )
    try:
        folder = Path(download(local_files_only=True))
    except LocalEntryNotFoundError:
        return Path(download())
    return folder if (folder / "model.safetensors").exists() else Path(download())


def _config(model_type):
    config = {
        "architectures": [f"{model_type.capitalize()}ForCausalLM"],
        "model_type": model_type,
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "hidden_act": "silu",
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5000.0,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": EOS,
        "torch_dtype": "float32",
    }
    return config | {"mistral": {"sliding_window": None}, "qwen3": {"head_dim": 32}}.get(model_type, {})


def _weights(config, seed):
    """The usual initialisation is so faint that attention is uniform, and norms and biases do nothing."""
    generator = torch.Generator().manual_seed(seed)
    hidden, inner, family = config["hidden_size"], config["intermediate_size"], config["model_type"]
    head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    attention_bias, mlp_bias = config.get("attention_bias", False), config.get("mlp_bias", False)
    weights = {}

    def linear(name, outputs, inputs, bias=False, gain=1.0):
        weights[f"{name}.weight"] = torch.randn(outputs, inputs, generator=generator) * gain / inputs**0.5
        if bias:
            weights[f"{name}.bias"] = torch.randn(outputs, generator=generator) * 0.5

    def norm(name, size):
        weights[f"{name}.weight"] = torch.rand(size, generator=generator) + 0.5

    linear("model.embed_tokens", config["vocab_size"], hidden, gain=2.0)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm", hidden)
        norm(f"{layer}.post_attention_layernorm", hidden)
        for name, size in (("q", queries), ("k", keys), ("v", keys)):
            linear(f"{layer}.self_attn.{name}_proj", size, hidden, attention_bias or family == "qwen2", gain=1.5)
        linear(f"{layer}.self_attn.o_proj", hidden, queries, attention_bias)
        if family == "qwen3":
            norm(f"{layer}.self_attn.q_norm", head_dim)
            norm(f"{layer}.self_attn.k_norm", head_dim)
        linear(f"{layer}.mlp.gate_proj", inner, hidden, mlp_bias)
        linear(f"{layer}.mlp.up_proj", inner, hidden, mlp_bias)
        linear(f"{layer}.mlp.down_proj", hidden, inner, mlp_bias)
    norm("model.norm", hidden)
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], hidden, gain=2.0)
    dtype = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}[config["torch_dtype"]]
    return {name: weight.to(dtype) for name, weight in weights.items()}


def _save(folder, weights, shards):
    if shards == 1:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return
    # Dealt out in turn, so that the parts of a fused matrix come from different files.
    files = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in weights if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


@functools.cache
def _tokenizer_json():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENIZER_SIZE,
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    assert tokenizer.get_vocab_size() == TOKENIZER_SIZE
    return tokenizer.to_str()
