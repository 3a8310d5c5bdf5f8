"""What a family says about its GGUF files."""

import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ledgerserve.architectures.gguf.header import Header
from ledgerserve.protocol.errors import ConfigError


class GgufFacts(NamedTuple):
    """Only what goes beyond `config.py` and `tensors.py`, which have the keys and names that families share."""

    architectures: tuple[str, ...]  # Values of `general.architecture`.
    keys: Mapping[str, str] = {}  # From a key of config.json to one that the file must have, after `{arch}.`.
    derived: Callable[[Header], dict[str, Any]] = lambda header: {}  # Further keys of config.json.
    rope: Callable[[Header], dict[str, Any]] = lambda header: {}  # Rope parameters. The usual keys win over these.
    paired_rope: bool = False  # Rows i and i + D/2 of each q and k head are stored as rows 2i and 2i + 1.
    tiled_values: bool = False  # DeltaNet's value heads are stored as the first of each key head, then the second.
    marked_by: str = ""  # A key that sets its files apart from another family's of the same architecture.


# From the tensors that hold a rope's parameters to those.
ROPE_TENSORS = {
    "rope_freqs.weight": "frequency_divisors",
    "rope_factors_short.weight": "short_factor",
    "rope_factors_long.weight": "long_factor",
}
EXPERT_KEYS = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
LOCAL_EXPERT_KEYS = {"num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}


def sparse_layers(header: Header) -> dict[str, Any]:
    """The file does not say whether the chosen experts' weights sum to 1. In llama.cpp they always do."""
    dense = [index for index, sparse in enumerate(layers_with(header, "ffn_gate_inp.weight")) if not sparse]
    return {"mlp_only_layers": dense, "norm_topk_prob": True}


def layer_types(header: Header) -> list[str]:
    return ["linear_attention" if recurrent else "full_attention" for recurrent in layers_with(header, "ssm_a")]


def layers_with(header: Header, tensor: str) -> list[bool]:
    """Whether each layer has it."""
    return [f"blk.{index}.{tensor}" in header.tensors for index in range(layer_count(header))]


def layer_count(header: Header) -> int:
    """Without those that predict further tokens."""
    count = header.get("{arch}.block_count", int) - header.get("{arch}.nextn_predict_layers", int, 0)
    return min(count, 1 << 16)  # Far too many, but no list that long runs out of memory.


def recurrent_head_size(header: Header) -> int:
    return header.get("{arch}.ssm.inner_size", int) // max(header.get("{arch}.ssm.time_step_rank", int), 1)


def stored_floats(header: Header, name: str) -> tuple[float, ...]:
    if (tensor := header.tensor(name)).type != "F32":
        raise ConfigError(f"{name} in {header.path} is {tensor.type}, not F32. Convert the model again.")
    tensor.read_into(memoryview(data := bytearray(tensor.row_bytes)))
    return struct.unpack(f"<{tensor.shape[-1]}f", data)
