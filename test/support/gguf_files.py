"""Tiny GGUF files, laid out as llama.cpp's converter does. test/manual/test_gguf.py uses the converter itself."""

import itertools
import json
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file
from support.checkpoints import CHAT_TEMPLATE, EOS, SPECIAL_TOKENS, tiny_checkpoint

from ledgerserve.architectures.gguf.header import read_header

ARCHITECTURES = {
    **{kind: kind for kind in ("llama", "qwen2", "qwen3", "mamba2", "gemma2", "phi3")},
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "ministral3": "mistral3",
    "qwen2_5_vl": "qwen2vl",
    "qwen3_vl": "qwen3vl",
    "qwen3_vl_moe": "qwen3vlmoe",
    "qwen3_moe": "qwen3moe",
    "mixtral": "llama",
    "glm4_moe": "glm4moe",
    "minimax_m2": "minimax-m2",
    "gpt_oss": "gpt-oss",
    "llama4_text": "llama4",
    "nemotron_h": "nemotron_h",
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), "deepseek2"),
    "deepseek_v32": "deepseek32",
    "glm_moe_dsa": "glm-dsa",
    "mistral4": "mistral4",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "granitemoehybrid": "granitehybrid",
}
_KEYS = {  # From the file's keys to those of config.json, of which the last that is there counts.
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size intermediate_size_mlp",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "attention.sliding_window": "sliding_window",
    "rope.dimension_count": "rotary_dim",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_experts num_local_experts n_routed_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_norm": "norm_topk_prob",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "intermediate_size moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size",
    "moe_latent_size": "moe_latent_size",
    "ssm.conv_kernel": "conv_kernel mamba_d_conv linear_conv_kernel_dim",
    "ssm.state_size": "state_size ssm_state_size mamba_d_state linear_key_head_dim",
    "ssm.group_count": "n_groups mamba_n_groups linear_num_key_heads",
    "ssm.time_step_rank": "num_heads mamba_num_heads mamba_n_heads linear_num_value_heads",
    "ssm.inner_size": "head_dim mamba_head_dim mamba_d_head linear_value_head_dim",  # Of one head, so far.
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "rope.freq_base_swa": "rope_local_base_freq",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_OF_GEMMA4 = {
    "layer_scalar": "layer_output_scale",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
_OF_MTP_HEAD = {name: f"nextn.{name}.weight" for name in ("eh_proj", "enorm", "hnorm", "embed_tokens")}
_OF_MTP_HEAD |= {f"shared_head.{name}": f"nextn.shared_head_{name}.weight" for name in ("norm", "head")}
# Where a block has its float16 factors.
_FACTORS = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}


def tiny_gguf(folder, kind="llama", types="F32", *, parts=1, fused=False, seed=0, keys=None, **config):
    """Gives the first file. The folder also holds the same model in safetensors, with the values that the file has.

    Matrices take the `types` in turn, and all experts of a layer's gate and up the same one.
    """
    tiny_checkpoint(folder, kind, seed=seed, **{"norm_topk_prob": True} | config)
    config, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    config = config.get("text_config", {}) | config
    values = torch.cat([weight.flatten() for weight in weights.values()])
    spans = torch.arange(len(values)).split([weight.numel() for weight in weights.values()])
    places = {name: span.view(weights[name].shape) for name, span in zip(weights, spans, strict=True)}
    tensors, turn, adds_one = {}, 0, "linear_key_head_dim" in config or kind in ("gemma2", "gemma3_text")
    for name, place in sorted(_converted(config, places, fused).items()):
        data, chosen = values[place].numpy(), Type.F32
        if data.ndim > 1 and min(data.shape[-2:]) > 1 and not re.search("norm|conv1d|gate_inp|bias", name):
            turn += not re.search("ffn_up", name)
            chosen = Type[types.split()[turn % len(types.split())]]
            data = quantized(data, chosen, seed + turn)
            values[place] = torch.tensor(gguf.dequantize(data, chosen))
        elif name.endswith("ssm_a"):
            data = -np.exp(data)
        elif name.endswith("norm.weight") and adds_one and "ssm_norm" not in name:
            data = data + 1
        tensors[name] = data, chosen
    tensors |= {f"{name}.weight": (np.float32(one), Type.F32) for name, one in _rope_tensors(config).items()}
    save_file({name: values[place] for name, place in places.items()}, folder / "model.safetensors", {"format": "pt"})
    keys = _model_keys(config) | _tokenizer_keys(folder, config["vocab_size"]) | (keys or {})
    return write_gguf(folder / "model.gguf", keys, tensors, parts)


def quantized(data, kind, seed=0):
    """For a type that the gguf package cannot round to, random blocks whose values are about as large."""
    try:
        return gguf.quantize(data, kind)
    except NotImplementedError:
        weights, size = gguf.GGML_QUANT_SIZES[kind]
    rng = np.random.default_rng(seed)
    blocks = rng.integers(0, 256, (data.size // weights, size), np.uint8)
    factors = [blocks[:, at : at + 2].view(np.float16) for at in _FACTORS.get(kind.name, (0,))]
    for factor, size in zip(factors, (1, 2 ** int(kind.name[1]) / 2 if len(factors) > 1 else 1), strict=False):
        factor[:] = rng.uniform(0.5, 1, factor.shape) * size
    scale = data.std() / gguf.dequantize(blocks, kind).std()
    for factor in factors:
        factor *= scale
    return blocks.reshape(*data.shape[:-1], -1)


def write_gguf(path, keys, tensors, parts=1):
    """A key whose value is None is left out."""
    writer = gguf.GGUFWriter(path, keys["general.architecture"], split_max_tensors=-(-len(tensors) // parts))
    for key, value in keys.items():
        if key != "general.architecture" and value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def rewritten(source, target, keys=None, tensors=None, tensor=lambda one: (one.data, one.tensor_type)):
    """With these keys and tensors added, or left out where they are None, and `tensor` applied to the others."""
    header = read_header(source)
    old = {one.name: tensor(one) for one in gguf.GGUFReader(source).tensors} if header.tensors else {}
    kept = {name: one for name, one in (old | (tensors or {})).items() if one}
    return write_gguf(target, {key: header.find(key) for key in header.values} | (keys or {}), kept)


def _model_keys(config):
    keys = {key: config[name] for key, names in _KEYS.items() for name in names.split() if name in config}
    keys["ssm.inner_size"] = keys.get("ssm.inner_size", 0) * keys.get("ssm.time_step_rank", 0) or None
    if "linear_key_head_dim" in config:
        keys["rope.dimension_count"] = int(config["head_dim"] * config["partial_rotary_factor"])
    if config["model_type"] == "glm4_moe":
        keys |= {"rope.dimension_count": config["head_dim"] // 2, "expert_shared_count": 1}
        keys["leading_dense_block_count"] = 1
    if config["model_type"] == "gpt_oss":  # As in the published files, nothing says that YaRN is not truncated.
        yarn = {"type": "yarn", "factor": 32.0, "original_context_length": 4096}
        keys |= {f"rope.scaling.{key}": value for key, value in yarn.items()}
    if pattern := config.get("hybrid_override_pattern"):
        keys["feed_forward_length"] = [0] * len(pattern)
        keys["attention.layer_norm_epsilon"] = keys.pop("attention.layer_norm_rms_epsilon")
    if "position_embedding_type" in config:
        keys["rope.scaling.finetuned"] = config["position_embedding_type"] == "rope"
        keys["attention.head_count_kv"] = [2 * (kind == "attention") for kind in config["layer_types"]]
    if heads := config.get("num_nextn_predict_layers"):
        keys |= {"nextn_predict_layers": heads, "block_count": keys["block_count"] + heads}
    if "kv_lora_rank" in config:
        keys |= _latent_keys(config)
    name = ARCHITECTURES[config["model_type"]]
    keys |= {"gemma4": _gemma4_keys, "mistral3": _mistral3_keys, "phi3": _phi3_keys}.get(name, lambda _: {})(config)
    return {"general.architecture": name} | {f"{name}.{key}": value for key, value in keys.items()}


def _latent_keys(config):
    rank, turning, kind = config["kv_lora_rank"], config["qk_rope_head_dim"], config["model_type"]
    attention = {"head_count_kv": 1, "kv_lora_rank": rank, "q_lora_rank": config["q_lora_rank"]}
    attention |= {"key_length": rank + turning, "key_length_mla": config["qk_nope_head_dim"] + turning}
    attention |= {"value_length": rank, "value_length_mla": config["v_head_dim"]}
    for key, name in {"top_k": "topk", "key_length": "head_dim", "head_count": "n_heads"}.items():
        attention[f"indexer.{key}"] = config.get(f"index_{name}")
    keys = {f"attention.{key}": value for key, value in attention.items()} | {"rope.dimension_count": turning}
    if rope := config.get("rope_scaling") or config.get("rope_parameters"):
        yarn = {"type": "yarn", "factor": rope["factor"], "yarn_log_multiplier": rope["mscale_all_dim"] / 10}
        yarn["original_context_length"] = rope["original_max_position_embeddings"]
        keys |= {f"rope.scaling.{key}": value for key, value in yarn.items()}
    scale = {"deepseek_v2": 1.0, "mistral4": 1.0}.get(kind, 2.5)
    return keys | {"expert_shared_count": 1 + (kind == "deepseek_v2"), "expert_weights_scale": scale}


def _gemma4_keys(config):
    sliding, ropes = [kind == "sliding_attention" for kind in config["layer_types"]], config["rope_parameters"]
    heads = config.get("num_global_key_value_heads", 2), 2
    wide = [index >= len(sliding) - config["num_kv_shared_layers"] for index in range(len(sliding))]
    return {
        "attention.sliding_window_pattern": sliding,
        "attention.head_count_kv": [heads[slides] for slides in sliding],
        "attention.key_length": config["global_head_dim"],
        "attention.key_length_swa": config["head_dim"],
        "feed_forward_length": [config["intermediate_size"] * (1 + is_wide) for is_wide in wide],
        "rope.freq_base": ropes["full_attention"]["rope_theta"],
        "rope.freq_base_swa": ropes["sliding_attention"]["rope_theta"],
    }


def _mistral3_keys(config):
    rope = config["rope_parameters"]
    yarn = {"type": "yarn", "factor": rope["factor"], "yarn_log_multiplier": rope["mscale_all_dim"]}
    yarn["original_context_length"] = rope["original_max_position_embeddings"]
    others = {"rope.freq_base": rope["rope_theta"], "attention.temperature_scale": rope["llama_4_scaling_beta"]}
    return {f"rope.scaling.{key}": value for key, value in yarn.items()} | others


def _phi3_keys(config):
    return {
        "rope.dimension_count": 12,
        "rope.scaling.attn_factor": config.get("rope_scaling", {}).get("attention_factor"),
    }


def _rope_tensors(config):
    if size := config.get("global_head_dim"):
        return {"rope_freqs": [1.0] * (size // 8) + [1e30] * (3 * size // 8)}
    rope = config.get("rope_scaling") or {}
    return {f"rope_factors_{kind}": rope[f"{kind}_factor"] for kind in ("long", "short") if "long_factor" in rope}


def _tokenizer_keys(folder, size):
    model = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    types = [gguf.TokenType.CONTROL if token in SPECIAL_TOKENS else gguf.TokenType.NORMAL for token in tokens]
    padding = [f"[PAD{at}]" for at in range(len(tokens), size)]
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens + padding, "bos_token_id": 1, "eos_token_id": EOS}
    keys |= {"token_type": list(map(int, types + [gguf.TokenType.UNUSED] * len(padding)))}
    keys |= {"merges": list(map(" ".join, model["merges"]))}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": CHAT_TEMPLATE}


def _converted(config, tensors, fused):
    """Only moves numbers. `fused` joins what the converter may join."""
    widest = (
        ARCHITECTURES[config["model_type"]].replace("nemotron_h", "nemotron_h_moe").replace("deepseek32", "glm-dsa")
    )
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == widest)
    names, result = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"] + 1), {}
    tensors = {name.replace("language_model.", ""): one for name, one in tensors.items() if "visual" not in name}
    tensors = {_as_next_layer(config["num_hidden_layers"], name): tensor for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        name = name.replace(".dt_bias", ".dt_proj.bias").replace("correction_bias", "correction.bias")
        name = name.replace(".sinks", ".sinks.weight")
        if expert := re.search(r"experts\.(\d+)\.", name):
            if expert[1] != "0":
                continue
            each = (name.replace(expert[0], f"experts.{e}.") for e in itertools.count())
            tensor = torch.stack([tensors[one] for one in itertools.takewhile(tensors.__contains__, each)])
            name = name.replace(expert[0], "experts.")
        layer = re.search(r"layers\.(\d+)\.", name)
        for own, part in _rearranged(config, name, tensor):
            own = own or _OF_MTP_HEAD.get(name.partition(layer[0])[2].removesuffix(".weight") if layer else "")
            theirs = (
                f"blk.{layer[1]}.{own}" + ".weight" * ("." not in own)
                if own
                else names.get_name(name, (".weight", ".bias"))
            )
            result[theirs] = part.squeeze() if "conv1d" in theirs or "inp_shexp" in theirs else part
    joins = {"attn_qkv": "attn_q attn_k attn_v", "ffn_gate_up_exps": "ffn_gate_exps ffn_up_exps"}
    joins |= {"attn_qkv_gate": "attn_qkv attn_gate", "ssm_beta_alpha": "ssm_beta ssm_alpha"}
    for name in list(result) if fused else ():
        for whole, pieces in joins.items():
            each = [name.replace(f".{pieces.split()[0]}.", f".{piece}.") for piece in pieces.split()]
            if len(set(each)) > 1 and all(piece in result for piece in each):
                joined = torch.cat([result.pop(piece) for piece in each], int("exps" in whole))
                result[name.replace(pieces.split()[0], whole)] = joined
    return result


def _as_next_layer(index, name):
    own = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head.norm"}
    name = re.sub(r"^mtp\.(\w+)(?=\.weight)", lambda match: f"mtp.layers.0.{own[match[1]]}", name)
    return name.replace("mtp.layers.0.", f"model.layers.{index}.")


def _rearranged(config, name, tensor):
    """Gives tensors with their names in a layer of the file, or with None where the gguf package knows the name."""
    kind, groups = config["model_type"], config.get("linear_num_key_heads")
    if own := _OF_GEMMA4.get(name.split(".", 3)[-1]):
        return [(own, tensor)]
    if kind in ("llama", "mixtral", "ministral3", "granitemoehybrid") and (part := re.search(r"\.([qk])_proj", name)):
        heads = config["num_attention_heads" if part[1] == "q" else "num_key_value_heads"]
        return [(None, tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2))]
    if "input_linear" in name or "shared_mlp" in name:
        ending = "_exps" if tensor.ndim == 3 else "_shexp" * bool(config["num_local_experts"])
        parts = ("gate", "up") if "input_linear" in name else ("down",)
        return [(f"ffn_{part}{ending}", half) for part, half in zip(parts, tensor.chunk(len(parts), -2), strict=True)]
    if stack := re.search(r"experts\.(gate_up|down)_proj(_bias)?$", name):
        rows = tensor.mT if kind in ("gpt_oss", "llama4_text") and not stack[2] else tensor
        halves = (rows[:, ::2], rows[:, 1::2]) if kind == "gpt_oss" else rows.chunk(2, 1)
        parts = {"gate": halves[0], "up": halves[1]} if stack[1] == "gate_up" else {"down": rows}
        return [(f"ffn_{part}_exps" + ".bias" * bool(stack[2]), half) for part, half in parts.items()]
    if kind == "nemotron_h" and (part := re.search(r"(fc[12])_latent|(up|down)_proj\.w", name)):
        ending = "_shexp" if "shared" in name else "_exps" * (tensor.ndim == 3)
        return [({"fc1": "ffn_latent_down", "fc2": "ffn_latent_up"}.get(part[1], f"ffn_{part[2]}{ending}"), tensor)]
    if "kv_b_proj" in name:
        k, v = tensor.unflatten(0, (config["num_attention_heads"], -1)).tensor_split([config["qk_nope_head_dim"]], 1)
        return [("attn_k_b", k.mT), ("attn_v_b", v)]
    if "in_proj_qkvz" in name:
        key = config["linear_key_head_dim"]
        sizes = key, key, *[(len(tensor) // groups - 2 * key) // 2] * 2
        *qkv, z = (part.flatten(0, 1) for part in tensor.unflatten(0, (groups, -1)).split(sizes, 1))
        return [("attn_qkv", torch.cat(qkv)), ("attn_gate", z)]
    if kind.startswith("qwen3_5") and "linear_attn" in name and ".norm" not in name:
        axis, sharing = int("out_proj" in name), config["linear_num_value_heads"] // groups
        before = 2 * groups * config["linear_key_head_dim"] * bool(re.search("qkv|conv1d", name))
        keys, values = tensor.tensor_split([before], axis)
        tiled = values.unflatten(axis, (groups, sharing, -1)).transpose(axis, axis + 1).flatten(axis, axis + 2)
        return [(None, torch.cat([keys, tiled], axis))]
    if "mamba" in kind + name and name.endswith(("A_log", ".D")):
        return [(None, tensor[:, None])]
    return [(None, tensor)]
