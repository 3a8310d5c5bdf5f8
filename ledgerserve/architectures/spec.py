"""A model, as the rest of the server knows it, whatever its family."""

from itertools import accumulate
from typing import Any, Literal

import msgspec

from ledgerserve.architectures.layers import (
    AttentionSpec,
    ExpertsSpec,
    LatentSpec,
    Layer,
    NormSpec,
    RecurrentSpec,
    Stacking,
)
from ledgerserve.architectures.parts import KvShape, Shard, Split, StateShape
from ledgerserve.architectures.pooling.spec import EncoderSpec, Pooling
from ledgerserve.architectures.scheme import Scheme
from ledgerserve.architectures.vision.spec import VisionSpec
from ledgerserve.config.settings import Config
from ledgerserve.config.topology import Topology
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.groups import FULL, WINDOW, Window

DType = Literal["bfloat16", "float16", "float32"]
Task = Literal["generate", "embed", "classify"]
Rounding = Literal["int8", "fp8"]
ROUNDINGS: dict[str | None, Rounding] = {"int8": "int8", "fp8": "fp8"}


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    architecture: str
    implementation: Literal["native", "transformers"] = "native"  # Transformers' code needs only the sizes.
    model_type: str
    vocab_size: int
    context_length: int  # Prompt + output, with --context-length applied.
    eos_token_ids: tuple[int, ...] = ()
    dtype: DType = "float32"  # Of the weights once loaded, with --dtype applied.
    hidden_size: int
    layers: tuple[Layer, ...]
    mtp_layer: Layer | None = None  # That of its own draft head, if the flags ask for it.
    final_norm: NormSpec
    tied_head: bool
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # On what each mixer and MLP adds.
    logits_scale: float = 1.0
    logits_cap: float = 0.0  # Unless 0, a logit x becomes cap * tanh(x / cap).
    tensor_names: dict[str, str]  # See `Family`.
    scheme: Scheme | None = None  # Of a checkpoint that is already quantized.
    shard: Shard = Shard()  # The sizes above are the whole model's. `kv` and `state` are the shard's.
    window: Window | None = None  # Given if the windowed layers are a cache group of their own.
    encoder: EncoderSpec | None = None  # If it has BERT's skeleton.
    pooling: Pooling | None = None  # If it gives a vector for each input, and generates nothing.
    vision: VisionSpec | None = None
    no_vision: str = ""  # Why it takes no images.
    warnings: tuple[str, ...] = ()

    @property
    def task(self) -> Task:
        return "generate" if self.pooling is None else "classify" if self.pooling.labels else "embed"

    @property
    def is_bidirectional(self) -> bool:
        """Then it keeps no KV, and takes each input whole."""
        return isinstance(mixer := self.layers[0].mixer, AttentionSpec) and mixer.bidirectional

    @property
    def own_layers(self) -> range:
        return range(len(self.layers))[self.shard.first_layer : self.shard.end_layer]

    @property
    def attention_layers(self) -> dict[int, AttentionSpec]:
        """The shard's, by index."""
        return {i: mixer for i in self.own_layers if isinstance(mixer := self.layers[i].mixer, AttentionSpec)}

    @property
    def recurrent_layers(self) -> dict[int, StateShape]:
        """The shard's, by index."""
        return {i: mixer.shape for i in self.own_layers if isinstance(mixer := self.layers[i].mixer, RecurrentSpec)}

    @property
    def is_recurrent(self) -> bool:
        """Whether any layer is, in whichever shard."""
        return any(isinstance(layer.mixer, RecurrentSpec) for layer in self.layers)

    @property
    def kv(self) -> tuple[KvShape, ...]:
        """The rows that the shard stores, in the order of the layers. A layer may have several, or none."""
        return tuple(
            msgspec.structs.replace(shape, layer=index, group=WINDOW if self.window and layer.reach else FULL)
            for index, layer in self.attention_layers.items()
            for shape in layer.stored(self.shard.mixer)
        )

    def heads(self, layer: int) -> int:
        """The shard's query heads in an attention layer."""
        return len(self.attention_layers[layer].own_heads(self.shard.mixer)[0])

    @property
    def stage_starts(self) -> list[int]:
        """The layers that a pipeline's stage may begin with, so that each has a cache and needs no earlier indexer."""
        mixers = enumerate(layer.mixer for layer in self.layers)
        free = [i for i, one in mixers if one and not (isinstance(one, LatentSpec) and one.budget and not one.indexer)]
        early = len(self.vision.early_mergers) if self.vision else 0  # The first stage has the tower.
        return [0, *(index for index in free[1:] if index >= early)]

    @property
    def groups(self) -> range:
        """The cache groups with pages. A shard may have no layer of one."""
        return range(WINDOW + 1 if self.window else FULL + 1)

    @property
    def state(self) -> StateShape | None:
        if not (layers := self.recurrent_layers):
            return None
        (whole,) = set(layers.values())  # The pool has one shape for all layers.
        keys, values = whole.own_heads(self.shard.mixer)
        return msgspec.structs.replace(whole, layers=len(layers), key_heads=len(keys), value_heads=len(values))

    @property
    def stacking(self) -> Stacking:
        """That of all its experts."""
        return next((layer.mlp.stacking for layer in self.layers if isinstance(layer.mlp, ExpertsSpec)), Stacking())

    @property
    def experts_per_token(self) -> int:
        return max((layer.mlp.chosen for layer in self.layers if isinstance(layer.mlp, ExpertsSpec)), default=0)

    @property
    def has_long_rope(self) -> bool:
        """Whether --context-length chose longrope's long factors."""
        return any(isinstance(mixer := layer.mixer, AttentionSpec) and mixer.rope.long for layer in self.layers)

    @property
    def mtp_head(self) -> "ModelSpec":
        """The head as a model of one layer, which the ranks of a stage share as they do any other."""
        assert self.mtp_layer is not None
        shard = msgspec.structs.replace(self.shard, first_layer=0, end_layer=None)
        return msgspec.structs.replace(self, layers=(self.mtp_layer,), mtp_layer=None, shard=shard, window=None)

    @property
    def longest_row(self) -> int:
        """The most tokens that must be computed in one step, whatever the size of a chunk."""
        return self.vision.most_tokens if self.vision and self.vision.both_ways else 0

    @property
    def rotary_axes(self) -> tuple[int, ...]:
        return self.vision.axes if self.vision else ()

    def in_groups(self, config: Config) -> "ModelSpec":
        """With its windowed layers as a cache group of their own, unless that is turned off or could free nothing."""
        mixers = [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]
        chunks = sorted({mixer.chunk for mixer in mixers if mixer.chunk and not mixer.window})
        window = Window(max((mixer.window for mixer in mixers), default=0), tuple(chunks), self.longest_row)
        if not window.longest or self.implementation != "native" or config.disable_hybrid_swa_memory:
            return self
        # The two sides of a KV transfer must decide alike, whatever their context lengths.
        wanted = config.swa_full_tokens_ratio or config.disaggregation_mode != "null"
        return msgspec.structs.replace(self, window=window) if wanted or window.longest < self.context_length else self

    def rounding(self, config: Config) -> Rounding | None:
        """What the weights are rounded to as they load. Otherwise --quantization only names what the files hold."""
        return None if self.scheme else ROUNDINGS.get(config.quantization)

    def weight_format(self, config: Config) -> str:
        """For people."""
        return str(self.scheme or self.rounding(config) or self.dtype)

    def facts(self) -> dict[str, Any]:
        """For naming what differs between two models. A value is listed by layer unless all layers agree on it."""
        layers = [_flat(msgspec.to_builtins(layer)) for layer in self.layers]
        columns = {name: [layer.get(name) for layer in layers] for name in set().union(*layers)}
        of_layers = {name: values if len(set(values)) > 1 else values[0] for name, values in sorted(columns.items())}
        whole: dict[str, Any] = msgspec.to_builtins(msgspec.structs.replace(self, vision=None, no_vision=""))
        return whole | {"layers": len(layers), "scheme": str(self.scheme or "unquantized")} | of_layers


def _flat(fields: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in fields.items():
        flat |= _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def check_model(config: Config, spec: ModelSpec) -> None:
    """Before any weights are fetched."""
    _check_quantization(config.quantization, spec.scheme)
    if config.swa_full_tokens_ratio and not spec.in_groups(config).window:
        lacks = "this model has none" if spec.implementation == "native" else "transformers' code keeps every token"
        raise ConfigError(f"--swa-full-tokens-ratio sizes the pool of the windowed layers, and {lacks}. Drop it.")
    if config.enable_return_routed_experts and (spec.pooling or not spec.experts_per_token):
        lacks = "generates nothing" if spec.pooling else "has none, or runs on transformers' code (--model-impl)"
        raise ConfigError(f"--enable-return-routed-experts reports a model's experts, and this one {lacks}. Drop it.")
    layers, topology = len(spec.layers), config.topology
    if topology.stages > layers:
        raise ConfigError(f"--pp-size {topology.stages} is more than the model's {layers} layers. Lower it.")
    if topology.stages > 1 and any(map(_needs_earlier_layers, spec.layers)):
        raise ConfigError(
            f"--pp-size {topology.stages} cannot go with a model that has per-layer embeddings, or layers that "
            "reuse KV. Give --tp-size instead."
        )
    if (partition := topology.stage_layers) and sum(partition) != layers:
        raise ConfigError(
            f"--pp-layer-partition adds up to {sum(partition)} layers, and the model has {layers}. Mend it."
        )
    starts = spec.stage_starts
    if topology.stages > len(starts) or not {*accumulate(partition[:-1])} <= {*starts}:
        flag = "--pp-layer-partition" if partition else f"--pp-size {topology.stages}"
        raise ConfigError(
            f"{flag} would begin a stage with a layer that is only an MLP, that shares an earlier layer's indexer, or "
            f"that the vision tower adds to. Begin stages only with the layers {', '.join(map(str, starts))}."
        )
    _check_splits(topology, set(spec.layers))
    _check_experts(topology, {layer.mlp for layer in spec.layers if isinstance(layer.mlp, ExpertsSpec)})


def _check_splits(topology: Topology, layers: set[Layer]) -> None:
    """As each rank will when it loads."""
    for layer in layers:
        if layer.mixer is not None:
            heads = layer.mixer if isinstance(layer.mixer, AttentionSpec) else layer.mixer.shape
            heads.own_heads(Split(0, topology.attention_tp_size))
        for mlp in (layer.beside, layer.mlp.shared if isinstance(layer.mlp, ExpertsSpec) else layer.mlp):
            if mlp is not None:
                Split(0, topology.tp_size).part(mlp.size, "intermediate size")


def _check_experts(topology: Topology, mixtures: set[ExpertsSpec]) -> None:
    tp, ep = topology.tp_size, topology.expert_groups
    if ep > 1 and not mixtures:
        raise ConfigError(f"--ep-size {ep} shares out experts, and this model has none. Drop it, and keep --tp-size.")
    divisors = [size for size in range(1, tp + 1) if tp % size == 0]
    for one in mixtures:
        fitting = [size for size in divisors if one.count % size == one.size % (tp // size) == 0]
        if ep not in fitting:
            remedy = f"--ep-size {' or '.join(map(str, fitting))}" if fitting else "another --tp-size"
            raise ConfigError(
                f"--tp-size {tp} with --ep-size {ep} cannot split the model's {one.count} experts of the intermediate "
                f"size {one.size} evenly. Give {remedy}."
            )


def _needs_earlier_layers(layer: Layer) -> bool:
    """For more than the hidden state, which is all that a stage hands on."""
    return bool(layer.embedding) or (isinstance(layer.mixer, AttentionSpec) and layer.mixer.kv_source is not None)


def _check_quantization(value: str | None, scheme: Scheme | None) -> None:
    if scheme is None and value not in (None, "unquant", *ROUNDINGS):
        raise ConfigError(
            f"--quantization {value} does not name this checkpoint, which is unquantized. "
            "Drop it, or give int8 or fp8 to round the weights as they load."
        )
    if scheme is not None and value not in (None, *scheme.flag_values()):
        raise ConfigError(
            f"--quantization {value} does not name this checkpoint, which is already quantized as {scheme}. Drop it."
        )
