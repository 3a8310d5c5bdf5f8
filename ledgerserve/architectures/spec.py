"""A model, as the rest of the server knows it, whatever its family."""

from collections.abc import Hashable
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import msgspec

from ledgerserve.architectures.grid import Cell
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


class PoolPlace(NamedTuple):
    rows: range  # Of `ModelSpec.kv`.
    state: int | None  # Among the layers of `ModelSpec.state`.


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
    def pool_cells(self) -> list[Cell]:
        """A cell for each slot of the worker's pools. With the phase flip, some slots are only for the other layout."""
        if grid := self.shard.grid:
            return grid.pool_slots(self.shard.grid_rank, self._pool_kind)[0]
        return [(layer, shard) for layer in self.own_layers for shard in self.shard.numbers]

    @property
    def pool_places(self) -> list[PoolPlace]:
        """By slot."""
        places, rows, states = [], 0, 0
        for layer, shard in self.pool_cells:
            count, is_recurrent = len(self._stored(layer, shard)), isinstance(self.layers[layer].mixer, RecurrentSpec)
            places.append(PoolPlace(range(rows, rows + count), states if is_recurrent else None))
            rows, states = rows + count, states + is_recurrent
        return places

    def pool_slots(self, *, piped: bool = False) -> dict[Cell, int]:
        """Of each cell that the worker holds."""
        if piped and (grid := self.shard.grid):
            return grid.pool_slots(self.shard.grid_rank, self._pool_kind)[1]
        return {cell: slot for slot, cell in enumerate(self.pool_cells[: len(self.own_layers) * self.shard.count])}

    @property
    def kv(self) -> tuple[KvShape, ...]:
        """The rows that the worker stores, slot by slot. A cell may have several, or none."""
        return tuple(shape for cell in self.pool_cells for shape in self._stored(*cell))

    def _stored(self, layer: int, shard: int) -> list[KvShape]:
        if not isinstance(mixer := self.layers[layer].mixer, AttentionSpec):
            return []
        group, shapes = WINDOW if self.window and mixer.reach else FULL, mixer.stored(self.shard.only(shard).mixer)
        return [msgspec.structs.replace(shape, layer=layer, shard=shard, group=group) for shape in shapes]

    def _pool_kind(self, layer: int) -> Hashable:
        shapes = [(one.kv_heads, one.head_dim, one.values, one.group) for one in self._stored(layer, 0)]
        return isinstance(self.layers[layer].mixer, RecurrentSpec), *shapes

    def heads(self, layer: int) -> int:
        """One shard's query heads in an attention layer."""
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
        cells = sum(layer in layers for layer, _ in self.pool_cells)
        return msgspec.structs.replace(whole, layers=cells, key_heads=len(keys), value_heads=len(values))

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
        shard = msgspec.structs.replace(self.shard, first_layer=0, end_layer=None, grid=None)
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
    stages = topology.pipeline_length
    piped = f"--enable-phase-flip with --tp-size {stages}" if topology.flips else f"--pp-size {stages}"
    if stages > layers:
        raise ConfigError(f"{piped} is more than the model's {layers} layers. Lower it.")
    if stages > 1 and any(map(_needs_earlier_layers, spec.layers)):
        raise ConfigError(
            f"{piped} cannot go with a model that has per-layer embeddings, or layers that reuse KV. "
            f"Give --tp-size {'alone' if topology.flips else 'instead'}."
        )
    if topology.flips and spec.pooling:
        raise ConfigError(
            "--enable-phase-flip cannot go with --is-embedding or any model that only prefills. Give --pp-size."
        )
    if (partition := topology.stage_layers) and sum(partition) != layers:
        raise ConfigError(
            f"--pp-layer-partition adds up to {sum(partition)} layers, and the model has {layers}. Mend it."
        )
    starts = spec.stage_starts
    if stages > len(starts) or not {*accumulate(partition[:-1])} <= {*starts}:
        flag = "--pp-layer-partition" if partition else piped
        raise ConfigError(
            f"{flag} would begin a stage with a layer that is only an MLP, that shares an earlier layer's indexer, or "
            f"that the vision tower adds to. Begin stages only with the layers {', '.join(map(str, starts))}."
        )
    try:
        if topology.shards or not config.rank_tp_ratio:  # Otherwise the ranks choose a number that suits.
            check_shards(spec, topology.shards or topology.tp_size, topology)
    except ConfigError as error:
        if not topology.shards:
            raise
        raise ConfigError(str(error).replace("--tp-size", "--tp-shards").replace(" ranks", " shards")) from None


def check_shards(spec: ModelSpec, shards: int, topology: Topology) -> None:
    """As each rank will when it loads."""
    for layer in set(spec.layers):
        if layer.mixer is not None:
            heads = layer.mixer if isinstance(layer.mixer, AttentionSpec) else layer.mixer.shape
            heads.own_heads(Split(0, shards // topology.attention_groups))
        for mlp in (layer.beside, layer.mlp.shared if isinstance(layer.mlp, ExpertsSpec) else layer.mlp):
            if mlp is not None:
                Split(0, shards).part(mlp.size, "intermediate size")
    _check_experts(shards, topology.expert_groups, {one.mlp for one in spec.layers if isinstance(one.mlp, ExpertsSpec)})


def _check_experts(tp: int, ep: int, mixtures: set[ExpertsSpec]) -> None:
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
