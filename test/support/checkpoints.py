"""Tiny random checkpoints, which both a real server and transformers can load."""

import copy
import functools
import json
import re
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from ledgerserve.architectures.reader import families
from ledgerserve.architectures.wrappers import WRAPPERS

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LOCAL_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 32}
_GROUPED_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_GROUPED_EXPERTS |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
_LLAMA4 = _LOCAL_EXPERTS | {"intermediate_size_mlp": 96, "head_dim": 16, "no_rope_layer_interval": 2}
_LLAMA4 |= {"attention_chunk_size": 24, "floor_scale": 16, "attn_scale": 0.3}
_DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
}
_DELTA_NET_EXPERTS = _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 48}
_GRANITE = {
    "attention_multiplier": 0.15,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 0.8,
}
_GEMMA = {"head_dim": 32, "sliding_window": 20, "tie_word_embeddings": True}
_GEMMA3 = _GEMMA | {"query_pre_attn_scalar": 20, "sliding_window_pattern": 2, "rope_local_base_freq": 300.0}
_GEMMA4 = _GEMMA | {
    "head_dim": 16,
    "global_head_dim": 32,
    "layer_types": ["sliding_attention", "full_attention"],
    "final_logit_softcapping": 3.0,
    "use_bidirectional_attention": "vision",
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        "full_attention": {"rope_type": "proportional", "rope_theta": 50.0, "partial_rotary_factor": 0.25},
    },
}
_SMALL_GEMMA4 = _GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": [f"{kind}_attention" for kind in ("sliding", "sliding", "full", "sliding", "full")],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
_LARGE_GEMMA4 = _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
_MINISTRAL3_ROPE = {"rope_type": "yarn", "rope_theta": 900.0, "factor": 128.0, "original_max_position_embeddings": 32}
_MROPE = {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
_INTERLEAVED_MROPE = {"rope_scaling": {"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True}}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 4}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "patch_size": 2}
# The models that also see images, by type: the type of their `text_config`, and their `vision_config`.
NESTED = {
    "qwen3_5": ("qwen3_5_text", {"depth": 1}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"depth": 1}),
    "qwen2_vl": ("qwen2_vl_text", _QWEN_TOWER | {"embed_dim": 16}),
    "qwen2_5_vl": ("qwen2_5_vl_text", _QWEN_TOWER | {"out_hidden_size": 64}),
    "qwen3_vl": ("qwen3_vl_text", _QWEN_TOWER | {"out_hidden_size": 64, "deepstack_visual_indexes": [0]}),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", _QWEN_TOWER | {"out_hidden_size": 64, "deepstack_visual_indexes": [0]}),
    "gemma3": ("gemma3_text", _TOWER | {"image_size": 64}),
    "gemma4": ("gemma4_text", _TOWER | {"head_dim": 16, "num_key_value_heads": 1, "position_embedding_size": 4}),
    "gemma4_unified": ("gemma4_unified_text", {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4}),
    "llama4": (
        "llama4_text",
        _TOWER | {f"{part}_dim": 16 for part in ("vision_output", "projector_input", "projector_output")},
    ),
    "idefics3": ("llama", _TOWER),
    "smolvlm": ("llama", _TOWER),
    "kimi_k25": ("kimi_k2", _TOWER),
    "mistral3": ("mistral", _TOWER | {"model_type": "pixtral", "head_dim": 16}),
}
_LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
_YARN = {"type": "yarn", "factor": 64.0, "original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 1.0}
_DEEPSEEK = _LATENT | {"n_group": 4, "topk_group": 2, "rope_scaling": _YARN}
_INDEXER = {"index_topk": 16, "index_head_dim": 32, "index_n_heads": 32}  # With few heads, many scores tie at 0.
# By model type: what its config.json has beyond `_config`. A row here puts a family in the tests of every family.
# Those that end in _text are as transformers saves them; without that ending, as published.
TINY = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "qwen2_vl": _MROPE,
    "qwen2_5_vl": _MROPE | {"tie_word_embeddings": True},
    "qwen3_vl": _INTERLEAVED_MROPE | {"head_dim": 32},
    "qwen3_vl_moe": _INTERLEAVED_MROPE | _EXPERTS | {"head_dim": 32},
    "gemma2": _GEMMA | {"query_pre_attn_scalar": 20, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3": _GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma3_text": _GEMMA3 | {"attention_bias": True, "final_logit_softcapping": 3.0},
    "gemma4": _LARGE_GEMMA4 | _EXPERTS | {"enable_moe_block": True, "top_k_experts": 2},
    "gemma4_text": _SMALL_GEMMA4,
    "gemma4_unified": _LARGE_GEMMA4,
    "gemma4_unified_text": _GEMMA4 | {"attention_bias": True},
    "ministral3": {
        "head_dim": 32,
        "rope_parameters": _MINISTRAL3_ROPE | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "idefics3": {},
    "smolvlm": {},
    "mistral3": {"sliding_window": None},
    "phi3": {"sliding_window": 20, "partial_rotary_factor": 0.75},
    "granite": _GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoe": _GRANITE | {"intermediate_size": 32, "num_local_experts": 6},
    "granitemoeshared": _GRANITE | {"intermediate_size": 32, "num_local_experts": 6, "shared_intermediate_size": 48},
    "qwen3_moe": _EXPERTS,
    "mixtral": _LOCAL_EXPERTS | {"sliding_window": 40},
    "glm4_moe": _GROUPED_EXPERTS | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "minimax_m2": _LOCAL_EXPERTS | {"head_dim": 32, "rotary_dim": 16},
    "gpt_oss": _LOCAL_EXPERTS | {"head_dim": 16, "sliding_window": 20, "swiglu_limit": 1.5, "swiglu_alpha": 1.3},
    "llama4": _LLAMA4 | {"num_experts_per_tok": 1},
    "llama4_text": _LLAMA4 | {"use_qk_norm": False, "interleave_moe_layer_step": 2, "attention_bias": True},
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK | _INDEXER,
    "deepseek_v2": _LATENT | {"q_lora_rank": None, "rope_scaling": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    "kimi_k25": _DEEPSEEK | {"n_group": 1, "topk_group": 1},
    "mistral4": _LATENT | {"qk_nope_head_dim": 16, "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5}},
    "glm4_moe_lite": _LATENT,
    "glm_moe_dsa": _LATENT | _INDEXER | {"num_hidden_layers": 3, "index_topk_freq": 2, "index_skip_topk_offset": 1},
    "qwen3_5": _DELTA_NET,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe": _DELTA_NET_EXPERTS,
    "qwen3_5_moe_text": _DELTA_NET_EXPERTS,
    "qwen3_next": _DELTA_NET_EXPERTS | {"mlp_only_layers": [1]},
    "granitemoehybrid": {
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "mamba", "attention"],
        "position_embedding_type": "nope",
        "intermediate_size": 32,
        "shared_intermediate_size": 48,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "mamba_n_groups": 1,
        "mamba_n_heads": 8,
        "mamba_d_head": 16,
        "mamba_d_state": 32,
        "mamba_d_conv": 4,
        "mamba_chunk_size": 32,
        **_GRANITE,
    },
    "nemotron_h": _GROUPED_EXPERTS
    | {"num_hidden_layers": 5, "hybrid_override_pattern": "M-*ME", "head_dim": 16, "layer_norm_epsilon": 1e-5}
    | {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16, "conv_kernel": 4}
    | {"chunk_size": 32, "moe_shared_expert_intermediate_size": 64},
    "mamba2": {"n_groups": 2, "num_heads": 8, "head_dim": 16, "state_size": 16, "conv_kernel": 4, "chunk_size": 32},
}
# The families of the first release. `_Weights` lays theirs out as published, and pinned digests depend on its numbers.
FIRST_FAMILIES = (
    *("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text"),
    *("qwen3_next", "granitemoehybrid", "mamba2"),
)
_FAMILIES = {kind: family for family in families().values() for kind in family.model_types.values()}
HYBRIDS = [kind for kind in TINY if kind in _FAMILIES and ".hybrid." in _FAMILIES[kind].__module__]
ARCHITECTURES = {family.model_types[name]: name for name, family in families().items()}
ARCHITECTURES |= {kind: wrapper.architecture for kind, wrapper in WRAPPERS.items()}


def tiny_checkpoint(folder, architecture="llama", *, seed=0, shards=1, mtp=None, **config_overrides) -> Path:
    """`architecture` is a model type, such as "qwen3". Weights are float32 unless `torch_dtype` says otherwise.

    With `mtp` it has a head of its own, which is "random", or "trained" to be right most of the time.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = _config(architecture) | (_declaring_mtp_head(architecture) if mtp else {}) | config_overrides
    (folder / "config.json").write_text(json.dumps(_as_published(config)))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": config["eos_token_id"]}))
    (folder / "tokenizer.json").write_text(_tokenizer_json(), encoding="utf-8")
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": SPECIAL_TOKENS[EOS],
        "pad_token": SPECIAL_TOKENS[0],
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    weights = _weights(architecture, config, seed)
    if mtp:
        weights = _with_mtp_head(weights, config, seed, trained=mtp == "trained")
    _save(folder, weights, shards)
    return folder


def tiny_config(folder, architecture) -> Path:
    """Only the config.json of a `tiny_checkpoint`."""
    (folder / "config.json").write_text(json.dumps(_as_published(_config(architecture))))
    return folder


def real_checkpoint(name=REAL_MODEL) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    download = functools.partial(snapshot_download, name, allow_patterns=["config.json", "gen*", "tok*", "model.*"])
    try:
        folder = Path(download(local_files_only=True))
    except LocalEntryNotFoundError:
        return Path(download())
    return folder if (folder / "model.safetensors").exists() else Path(download())


def _config(model_type):
    config = {
        "architectures": [ARCHITECTURES[model_type]],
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
    if model_type not in FIRST_FAMILIES:
        config["pad_token_id"] = 0  # A family's default may lie beyond the tiny vocabulary.
    return config | TINY[model_type]


def _as_published(config):
    """`text_type` chooses another text model for a wrapper."""
    if config["model_type"] not in NESTED:
        return config
    text_type, tower = NESTED[config["model_type"]]
    outer = {key: config[key] for key in ("architectures", "model_type", "tie_word_embeddings")}
    text = {key: value for key, value in config.items() if key != "architectures"}
    text["model_type"] = text.pop("text_type", text_type)
    return outer | {"text_config": text, "vision_config": dict(tower)}


def transformers_class(model_type):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    sees = model_type in (*NESTED, "mistral4") and model_type not in FIRST_FAMILIES  # It lists Mistral 4 only there.
    return AutoModelForImageTextToText if sees else AutoModelForCausalLM


def _weights(model_type, config, seed):
    weights = _Weights(config, seed).tensors if model_type in FIRST_FAMILIES else _weights_of_transformers(config, seed)
    if config["model_type"] in ("qwen3_5", "qwen3_5_moe"):
        weights = {name.replace("model.", "model.language_model."): weight for name, weight in weights.items()}
        weights |= {"model.visual.pos_embed.weight": torch.ones(4, 4), "mtp.fc.weight": torch.ones(4, 4)}
    dtype = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}[
        config["torch_dtype"] or "float32"
    ]
    return {name: weight.to(dtype) for name, weight in weights.items()}


def _declaring_mtp_head(model_type):
    """Transformers builds the head like the model's last layer, which attends in every published model."""
    types = {"layer_types": ["linear_attention", "linear_attention", "full_attention"]}
    return {"num_nextn_predict_layers": 1} | (types if model_type.startswith("qwen") else {})


def _with_mtp_head(weights, config, seed, *, trained):
    """Its layer is the last of another model. Where all layers add little, a token nearly decides the next."""
    kind, layers, hidden = config["model_type"], config["num_hidden_layers"], config["hidden_size"]
    qwen, generator = kind.startswith("qwen"), torch.Generator().manual_seed(seed)
    attending = {"layer_types": ["full_attention"] * layers, "mlp_only_layers": []} if qwen else {}
    other, last = _weights(kind, config | attending, seed + 1), f".layers.{layers - 1}."
    prefix = "mtp.layers.0." if qwen else f"model.layers.{layers}."
    weights = weights | {prefix + name.partition(last)[2]: weight for name, weight in other.items() if last in name}
    [final_norm] = (weight for name, weight in weights.items() if name.endswith("model.norm.weight"))
    *norms, norm = torch.rand(3, hidden, generator=generator) + 0.5
    projection = torch.randn(hidden, 2 * hidden, generator=generator) / hidden**0.5
    if trained:
        norms[0], norm, projection = (
            torch.ones(hidden),
            final_norm + qwen,
            0.03 * projection + torch.eye(hidden, 2 * hidden),
        )
        weights |= {name: w * 0.002 for name, w in weights.items() if re.search(r"\.(o|out|down)_proj", name)}
    names = ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
    if not qwen:
        names = [prefix + name for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]
        copies = {"embed_tokens": "model.embed_tokens", "shared_head.head": "lm_head"}
        copies = {copy: name for copy, name in copies.items() if f"{name}.weight" in weights}
        weights |= {f"{prefix}{copy}.weight": weights[f"{name}.weight"].clone() for copy, name in copies.items()}
    tensors = projection, *(one - float(qwen) for one in (*norms, norm))
    return weights | {f"{name}.weight": one.to(final_norm.dtype) for name, one in zip(names, tensors, strict=True)}


def _weights_of_transformers(config, seed):
    """The names and shapes that it saves, as published, with numbers as strong as those of `_Weights`."""
    from transformers import AutoConfig
    from transformers.core_model_loading import revert_weight_conversion

    generator = torch.Generator().manual_seed(seed)
    settings = AutoConfig.for_model(**copy.deepcopy(_as_published(config)))  # It changes the dictionaries within.
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model, weights = transformers_class(config["model_type"]).from_config(settings), {}
    saved = model.state_dict().keys()
    for name, usual in (*model.named_parameters(), *(one for one in model.named_buffers() if one[0] in saved)):
        noise = torch.randn(usual.shape, generator=generator)
        mean = {"A_log": -4.0, "dt_bias": -1.0}.get(name.rpartition(".")[2], usual.detach())  # States that fade slowly.
        weights[name] = mean + 0.3 * noise if usual.ndim == 1 else 1.5 * noise / usual.shape[-1] ** 0.5
    return {name: weight.contiguous().clone() for name, weight in revert_weight_conversion(model, weights).items()}


class _Weights:
    """The usual initialisation is so faint that attention is uniform, and norms, biases and states do nothing."""

    def __init__(self, config, seed):
        self.config, self.family, self.hidden = config, config["model_type"], config["hidden_size"]
        self.generator, self.tensors = torch.Generator().manual_seed(seed), {}
        plain_mamba = self.family == "mamba2"
        self.linear("backbone.embeddings" if plain_mamba else "model.embed_tokens", config["vocab_size"], gain=2.0)
        for index in range(config["num_hidden_layers"]):
            if plain_mamba:
                self.norm(f"backbone.layers.{index}.norm")
                sizes = (config[key] for key in ("n_groups", "num_heads", "head_dim", "state_size", "conv_kernel"))
                self.mamba(
                    f"backbone.layers.{index}.mixer", *sizes, config.get("use_bias"), config.get("use_conv_bias")
                )
            else:
                self.layer(f"model.layers.{index}", index)
        self.norm("backbone.norm_f" if plain_mamba else "model.norm")
        if not config["tie_word_embeddings"]:
            self.linear("lm_head", config["vocab_size"], gain=2.0)

    def normal(self, name, *shape, deviation=None):
        self.tensors[name] = torch.randn(shape, generator=self.generator) * (deviation or shape[-1] ** -0.5)

    def uniform(self, size, low, high):
        return torch.rand(size, generator=self.generator) * (high - low) + low

    def linear(self, name, outputs, inputs=None, bias=False, gain=1.0):
        inputs = inputs or self.hidden
        self.tensors[f"{name}.weight"] = torch.randn(outputs, inputs, generator=self.generator) * gain / inputs**0.5
        if bias:
            self.normal(f"{name}.bias", outputs, deviation=0.5)

    def norm(self, name, size=None):
        around_zero = "linear_key_head_dim" in self.config and "linear_attn" not in name
        self.tensors[f"{name}.weight"] = self.uniform(size or self.hidden, 0.5, 1.5) - float(around_zero)

    def layer(self, name, index):
        config = self.config
        self.norm(f"{name}.input_layernorm")
        self.norm(f"{name}.post_attention_layernorm")
        kind = config["layer_types"][index] if config.get("layer_types") else "attention"
        if kind == "linear_attention":
            self.delta_net(f"{name}.linear_attn")
        elif kind == "mamba":
            sizes = (config[f"mamba_{key}"] for key in ("n_groups", "n_heads", "d_head", "d_state", "d_conv"))
            self.mamba(f"{name}.mamba", *sizes, config.get("mamba_proj_bias"), config.get("mamba_conv_bias"))
        else:
            self.attention(f"{name}.self_attn")
        if self.family == "granitemoehybrid":
            self.granite_mlp(name)
        elif "num_experts" in config and index not in config.get("mlp_only_layers", ()):
            self.experts(f"{name}.mlp")
        else:
            self.mlp(f"{name}.mlp", config["intermediate_size"])

    def attention(self, name):
        config, bias = self.config, self.config.get("attention_bias", False)
        head_dim = config.get("head_dim") or self.hidden // config["num_attention_heads"]
        queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
        for part, size in (("q", queries * (2 if "linear_key_head_dim" in config else 1)), ("k", keys), ("v", keys)):
            self.linear(f"{name}.{part}_proj", size, bias=bias or self.family == "qwen2", gain=1.5)
        self.linear(f"{name}.o_proj", self.hidden, queries, bias)
        if self.family.startswith("qwen3"):
            self.norm(f"{name}.q_norm", head_dim)
            self.norm(f"{name}.k_norm", head_dim)

    def recurrence(self, name, channels, width, heads, values):
        self.normal(f"{name}.conv1d.weight", channels, 1, width, deviation=0.5)
        self.tensors[f"{name}.A_log"] = self.uniform(heads, 0.005, 0.05).log()
        self.tensors[f"{name}.dt_bias"] = self.uniform(heads, -1.5, -0.5)
        self.linear(f"{name}.out_proj", self.hidden, values, self.tensors.get(f"{name}.in_proj.bias") is not None)

    def delta_net(self, name):
        config, heads = self.config, self.config["linear_num_value_heads"]
        values = heads * config["linear_value_head_dim"]
        channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
        parts = {"qkv": channels, "z": values, "b": heads, "a": heads}
        for part, size in (
            {"qkvz": channels + values, "ba": 2 * heads} if self.family == "qwen3_next" else parts
        ).items():
            self.linear(f"{name}.in_proj_{part}", size)
        self.recurrence(name, channels, config["linear_conv_kernel_dim"], heads, values)
        self.norm(f"{name}.norm", config["linear_value_head_dim"])

    def mamba(self, name, groups, heads, head_dim, state, width, bias, conv_bias):
        values = heads * head_dim
        channels = values + 2 * groups * state
        self.linear(f"{name}.in_proj", values + channels + heads, bias=bias)
        self.recurrence(name, channels, width, heads, values)
        if conv_bias is not False:
            self.normal(f"{name}.conv1d.bias", channels, deviation=0.2)
        self.tensors[f"{name}.D"] = self.uniform(heads, 0.5, 1.5)
        self.norm(f"{name}.norm", values)

    def mlp(self, name, size):
        bias = self.config.get("mlp_bias", False)
        self.linear(f"{name}.gate_proj", size, bias=bias)
        self.linear(f"{name}.up_proj", size, bias=bias)
        self.linear(f"{name}.down_proj", self.hidden, size, bias)

    def experts(self, name):
        count, size = self.config["num_experts"], self.config["moe_intermediate_size"]
        self.linear(f"{name}.gate", count, gain=2.0)
        if self.family == "qwen3_5_moe":
            self.normal(f"{name}.experts.gate_up_proj", count, 2 * size, self.hidden)
            self.normal(f"{name}.experts.down_proj", count, self.hidden, size)
        else:
            for expert in range(count):
                self.mlp(f"{name}.experts.{expert}", size)
        if shared := self.config.get("shared_expert_intermediate_size"):
            self.mlp(f"{name}.shared_expert", shared)
            self.linear(f"{name}.shared_expert_gate", 1)

    def granite_mlp(self, name):
        count, size, shared = (
            self.config[key] for key in ("num_local_experts", "intermediate_size", "shared_intermediate_size")
        )
        self.linear(f"{name}.shared_mlp.input_linear", 2 * shared)
        self.linear(f"{name}.shared_mlp.output_linear", self.hidden, shared)
        if count:
            self.linear(f"{name}.block_sparse_moe.router.layer", count, gain=2.0)
            self.normal(f"{name}.block_sparse_moe.input_linear.weight", count, 2 * size, self.hidden)
            self.normal(f"{name}.block_sparse_moe.output_linear.weight", count, self.hidden, size)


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
