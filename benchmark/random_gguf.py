"""GGUF files of random weights in the shapes of real families, with the types of a Q4_K_M file."""

import json
import math
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

Tensors = dict[str, tuple[int, ...]]  # A name without an ending is a weight.


class Shape(NamedTuple):
    architecture: str
    layers: int
    width: int
    keys: dict[str, Any]
    layer: Callable[[int, int], Tensors]  # From its index and the width.

    def tensors(self, vocab_size: int) -> Tensors:
        table = vocab_size, self.width
        ends: Tensors = {"token_embd": table, "output": table, "output_norm": (self.width,)}
        layers = (self.layer(index, self.width) | {"attn_norm": (self.width,)} for index in range(self.layers))
        return ends | {f"blk.{index}.{name}": own[name] for index, own in enumerate(layers) for name in own}


def _mlp(width: int, size: int, ending: str = "", stack: tuple[int, ...] = ()) -> Tensors:
    ups: Tensors = {f"ffn_{part}{ending}": (*stack, size, width) for part in ("gate", "up")}
    return ups | {f"ffn_down{ending}": (*stack, width, size)}


def _experts(width: int) -> Tensors:
    return _mlp(width, 512, "_exps", (32,)) | {"ffn_gate_inp": (32, width), "ffn_norm": (width,)}


def _attention(width: int, heads: int, kv_heads: int, dim: int, *, gated: bool = False) -> Tensors:
    keys: Tensors = {"attn_k": (kv_heads * dim, width), "attn_v": (kv_heads * dim, width), "attn_k_norm": (dim,)}
    queries: Tensors = {"attn_q": (heads * dim * (1 + gated), width), "attn_q_norm": (dim,)}
    return queries | keys | {"attn_output": (width, heads * dim)}


def _qwen3_moe(index: int, width: int) -> Tensors:
    return _attention(width, 16, 4, 128) | _experts(width)


def _deepseek_v3(index: int, width: int) -> Tensors:
    attention: Tensors = {
        "attn_q_a": (768, width),
        "attn_q_a_norm": (768,),
        "attn_q_b": (16 * 192, 768),
        "attn_kv_a_mqa": (576, width),
        "attn_kv_a_norm": (512,),
        "attn_k_b": (16, 512, 128),
        "attn_v_b": (16, 128, 512),
        "attn_output": (width, 16 * 128),
    }
    if index == 0:
        return attention | _mlp(width, 4096) | {"ffn_norm": (width,)}
    return attention | _experts(width) | _mlp(width, 512, "_shexp") | {"exp_probs_b.bias": (32,)}


def _qwen3_5(index: int, width: int) -> Tensors:
    delta_net: Tensors = {
        "attn_qkv": (6144, width),
        "attn_gate": (2048, width),
        "ssm_out": (width, 2048),
        "ssm_alpha": (16, width),
        "ssm_beta": (16, width),
        "ssm_conv1d": (6144, 4),
        "ssm_a": (16,),
        "ssm_dt.bias": (16,),
        "ssm_norm": (128,),
    }
    mixer = _attention(width, 8, 2, 256, gated=True) if index % 4 == 3 else delta_net
    return mixer | _mlp(width, 4608) | {"post_attention_norm": (width,)}


def _heads(heads: int, kv_heads: int, key: int, value: int, turning: int) -> dict[str, Any]:
    sizes = {"head_count": heads, "head_count_kv": kv_heads, "key_length": key, "value_length": value}
    return {f"attention.{name}": size for name, size in sizes.items()} | {"rope.dimension_count": turning}


_EXPERT_KEYS = {"feed_forward_length": 4096, "expert_count": 32, "expert_feed_forward_length": 512}
_LATENT_KEYS = {
    "attention.q_lora_rank": 768,
    "attention.kv_lora_rank": 512,
    "attention.key_length_mla": 192,
    "attention.value_length_mla": 128,
    "leading_dense_block_count": 1,
    "expert_used_count": 4,
    "expert_shared_count": 1,
    "expert_gating_func": 2,
    "expert_weights_norm": True,
    "expert_weights_scale": 2.5,
}
_HYBRID_KEYS = {
    "feed_forward_length": 4608,
    "full_attention_interval": 4,
    "rope.dimension_sections": [11, 11, 10, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 16,
    "ssm.inner_size": 2048,
}
SHAPES = {
    "experts": Shape(
        "qwen3moe", 16, 1024, _heads(16, 4, 128, 128, 128) | _EXPERT_KEYS | {"expert_used_count": 8}, _qwen3_moe
    ),
    "latent": Shape("deepseek2", 16, 1024, _heads(16, 1, 576, 512, 64) | _EXPERT_KEYS | _LATENT_KEYS, _deepseek_v3),
    "hybrid": Shape("qwen35", 24, 1536, _heads(8, 2, 256, 256, 64) | _HYBRID_KEYS, _qwen3_5),
}


def write_gguf(path: Path, shape: Shape, donor: Path) -> None:
    """It gets the tokenizer of the model in `donor`, which must split text as SmolLM2 does."""
    writer, rng = gguf.GGUFWriter(path, shape.architecture), np.random.default_rng(0)
    keys = {"block_count": shape.layers, "embedding_length": shape.width, "context_length": 32768}
    for key, value in (keys | {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6} | shape.keys).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{shape.architecture}.{key}", value, kind)
    for name, sizes in shape.tensors(_add_tokenizer(writer, donor)).items():
        data, stored_as = random_tensor(rng, name, sizes)
        writer.add_tensor(name if name.endswith((".bias", "ssm_a")) else f"{name}.weight", data, raw_dtype=stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, donor: Path) -> int:
    """Gives its size."""
    tokenizer = json.loads((donor / "tokenizer.json").read_bytes())
    vocab, added = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocab, key=vocab.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL for token in tokens])
    gguf.SpecialVocab(donor, load_merges=True).add_to_gguf(writer, quiet=True)
    return len(tokens)


def random_tensor(rng: np.random.Generator, name: str, sizes: tuple[int, ...]) -> tuple[NDArray[Any], Type]:
    """Layers add little to the embedding, so hidden states differ by token, and routers spread tokens evenly."""
    if len(sizes) == 1:
        return np.full(sizes, 1 if name.endswith("norm") else -0.1, np.float32), Type.F32
    gain = 0.25 if any(part in name for part in ("ffn_down", "attn_output", "ssm_out")) else 1
    deviation = 1 if name == "token_embd" else gain / math.sqrt(sizes[-1])
    if name.endswith(("ffn_gate_inp", "ssm_conv1d")):
        return rng.normal(0, deviation, sizes).astype(np.float32), Type.F32
    is_finer = name == "output" or (_is_odd_layer(name) and any(part in name for part in ("attn_v", "ffn_down")))
    kind = Type.Q8_0 if sizes[-1] % 256 else Type.Q6_K if is_finer else Type.Q4_K
    return _blocks(rng, kind, math.prod(sizes), deviation).reshape(*sizes[:-1], -1), kind


def _is_odd_layer(name: str) -> bool:
    return name.startswith("blk.") and int(name.split(".")[1]) % 2 == 1


def _blocks(rng: np.random.Generator, kind: Type, count: int, deviation: float) -> NDArray[np.uint8]:
    """Random codes, under scales that give the weights a mean of 0 and this deviation."""

    def halves(*factors: float) -> bytes:
        step = deviation * math.sqrt(12) / 2 ** int(kind.name[1])
        return struct.pack(f"<{len(factors)}e", *(step * factor for factor in factors))

    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (count // weights, size), np.uint8)
    if kind == Type.Q4_K:
        blocks[:, :16] = [*halves(1, 7.5), *[0x01] * 8, *[0x11] * 4]  # Each run's scale and minimum are 1.
    elif kind == Type.Q6_K:
        blocks[:, 192:] = [*[0x01, 0xFF] * 8, *halves(1)]  # The runs' scales are 1 and -1 in turn.
    else:
        blocks[:, :2] = [*halves(1)]
    return blocks
