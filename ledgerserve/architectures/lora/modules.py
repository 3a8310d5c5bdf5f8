"""Which of a model's matrices can take an adapter. They have the names that the layers load them by."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ledgerserve.architectures.layers import (
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    LatentSpec,
    Layer,
    Mamba2Spec,
    MlpSpec,
)
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
# Each of these is one product, so naming a part of it in --lora-target-modules names all.
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class Shape(NamedTuple):
    """The whole model's. The embedding's inputs are the tokens."""

    outputs: int
    inputs: int


_Shapes = dict[str, Shape]


def adaptable_modules(spec: ModelSpec) -> _Shapes:
    modules = {EMBEDDING: Shape(spec.hidden_size, spec.vocab_size)}
    if spec.pooling is None:
        modules[HEAD] = Shape(spec.vocab_size, spec.hidden_size)
    if table := spec.layers[0].embedding:
        modules["model.per_layer_model_projection"] = Shape(table.width, spec.hidden_size)
    for index, layer in enumerate(spec.layers):
        for prefix, shapes in _of_layer(layer, spec.hidden_size):
            modules |= {f"model.layers.{index}.{prefix}{name}": shape for name, shape in shapes.items()}
    return modules


def target_of(module: str) -> str:
    """What --lora-target-modules calls it."""
    name = module.rpartition(".")[2]
    return next((whole for whole, parts in FUSED.items() if name in parts), name)


def chosen_targets(spec: ModelSpec, names: Iterable[str]) -> frozenset[str]:
    """From the values of --lora-target-modules."""
    known, asked = frozenset(map(target_of, adaptable_modules(spec))), {name: target_of(name) for name in names}
    if unknown := [name for name, target in asked.items() if target not in {*known, "all"}]:
        raise ConfigError(
            f"--lora-target-modules {unknown[0]} names nothing that takes an adapter in {spec.architecture}. "
            f"Give all, or some of {', '.join(sorted(known))}."
        )
    return known if "all" in asked else frozenset(asked.values())


def check_lora(config: Config, spec: ModelSpec) -> None:
    """For a server with --enable-lora, before any weights are fetched."""
    check_adaptable(spec)
    if config.topology.attention_groups > 1:
        raise ConfigError(
            "--enable-lora cannot go with --enable-dp-attention, whose groups share MLPs but not adapter slots. "
            "Give --tp-size or --dp-size without it."
        )


def check_adaptable(spec: ModelSpec) -> None:
    if spec.implementation != "native":
        raise ConfigError(
            f"--enable-lora cannot go with --model-impl transformers, whose code runs {spec.architecture} here. "
            "Choose a family that we run natively, or merge the adapter into the model."
        )
    if spec.encoder:
        raise ConfigError(
            f"--enable-lora cannot go with {spec.architecture}, which is an encoder. Merge the adapter into the model."
        )


def _of_layer(layer: Layer, hidden: int) -> Iterator[tuple[str, _Shapes]]:
    """Not routers, routed experts or indexers."""
    match layer.mixer:
        case LatentSpec():
            yield "self_attn.", _latent(layer.mixer, hidden)
        case AttentionSpec():
            yield "self_attn.", _attention(layer.mixer, hidden)
        case DeltaNetSpec():
            yield "linear_attn.", _delta_net(layer.mixer, hidden)
        case Mamba2Spec(shape=state):
            projection = Shape(state.values + state.channels + state.value_heads, hidden)
            yield "mamba.", {"in_proj": projection, "out_proj": Shape(hidden, state.values)}
    for mlp in (layer.beside, layer.mlp.shared if isinstance(layer.mlp, ExpertsSpec) else layer.mlp):
        if mlp is not None:
            yield f"{mlp.module}.", _mlp(mlp, hidden)
    if isinstance(layer.mlp, ExpertsSpec) and (size := layer.mlp.latent_size):
        yield "mlp.", {"fc1_latent_proj": Shape(size, hidden), "fc2_latent_proj": Shape(hidden, size)}
    if layer.embedding:
        size = layer.embedding.size
        yield "", {"per_layer_input_gate": Shape(size, hidden), "per_layer_projection": Shape(hidden, size)}


def _attention(spec: AttentionSpec, hidden: int) -> _Shapes:
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    outputs = {"q_proj": queries * (1 + spec.gated)}
    if spec.kv_source is None:
        outputs |= {"k_proj": keys} if spec.values_from_keys else {"k_proj": keys, "v_proj": keys}
    if spec.fused:
        outputs = {"qkv_proj": sum(outputs.values())}
    return _from(hidden, outputs) | {"o_proj": Shape(hidden, queries)}


def _latent(spec: LatentSpec, hidden: int) -> _Shapes:
    """Not `kv_b_proj`, which is multiplied into the queries and the results, a head at a time."""
    queries = spec.heads * (spec.plain_dim + spec.head_dim)
    shapes = {"q_proj": Shape(queries, hidden)}
    if spec.query_rank:
        shapes = {"q_a_proj": Shape(spec.query_rank, hidden), "q_b_proj": Shape(queries, spec.query_rank)}
    keys, output = Shape(spec.rank + spec.head_dim, hidden), Shape(hidden, spec.heads * spec.value_dim)
    return shapes | {"kv_a_proj_with_mqa": keys, "o_proj": output}


def _delta_net(spec: DeltaNetSpec, hidden: int) -> _Shapes:
    channels, values, heads = spec.shape.channels, spec.shape.values, spec.shape.value_heads
    outputs = {"in_proj_qkv": channels, "in_proj_z": values, "in_proj_a": heads, "in_proj_b": heads}
    if spec.by_key_head:
        outputs = {"in_proj_qkvz": channels + values, "in_proj_ba": 2 * heads}
    return _from(hidden, outputs) | {"out_proj": Shape(hidden, values)}


def _mlp(spec: MlpSpec, hidden: int) -> _Shapes:
    each = spec.size * (1 + spec.gated) // len(spec.gate_up)
    return _from(hidden, dict.fromkeys(spec.gate_up, each)) | {spec.down: Shape(hidden, spec.size)}


def _from(inputs: int, outputs: dict[str, int]) -> _Shapes:
    return {name: Shape(count, inputs) for name, count in outputs.items()}
