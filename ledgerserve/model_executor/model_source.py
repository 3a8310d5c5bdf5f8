"""The one way to a model, whatever its family."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from itertools import pairwise, starmap
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace
from torch import Tensor

from ledgerserve.architectures.files import is_pickled, weight_files
from ledgerserve.architectures.gguf.names import is_gguf
from ledgerserve.architectures.grid import Cell
from ledgerserve.architectures.layers import ExpertsSpec, Layer, Stacking
from ledgerserve.architectures.parts import Shard
from ledgerserve.architectures.scheme import FP8_AT_LOAD
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.architectures.vision.reader import without_vision
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.backends.ops import A, M, Ops
from ledgerserve.model_executor.flip.area import Areas
from ledgerserve.model_executor.layers.collectives import Collectives
from ledgerserve.model_executor.layers.decoder import Decoder, HiddenStateHooks
from ledgerserve.model_executor.layers.encoder import Encoder
from ledgerserve.model_executor.layers.mtp import MtpHead
from ledgerserve.model_executor.lora.loader import AdaptingLoader
from ledgerserve.model_executor.lora.slots import WorkerAdapters
from ledgerserve.model_executor.model import Flipping, Model, Sight
from ledgerserve.model_executor.pooling.stages import Stages, WithStageFiles
from ledgerserve.model_executor.vision.tower import Tower
from ledgerserve.model_executor.weights.checkpoint import (
    TORCH_DTYPES,
    Checkpoint,
    Progress,
    RandomWeights,
    WeightSource,
    check_finite,
)
from ledgerserve.model_executor.weights.loader import Loader, LoadPlanner, WeightLoader
from ledgerserve.model_executor.weights.quantized_checkpoint import QuantizedCheckpoint
from ledgerserve.model_executor.weights.random_codes import RandomCodes
from ledgerserve.model_executor.weights.record import LoadRecord, observed
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.phase import Layout

if TYPE_CHECKING:
    from ledgerserve.model_executor.fallback.source import TransformersSource


class Folders(NamedTuple):
    model: Path
    tokenizer: Path
    draft: Path | None


class ModelSource:
    """Checks the checkpoint when it is made, and reads the weights of `spec.shard` only in `load`."""

    warnings: list[str]

    def __init__(self, config: Config, spec: ModelSpec, folder: Path) -> None:
        try:
            self._open(config, spec, folder)
        except ConfigError as error:
            if spec.vision is None:
                raise
            # If the fault is not the tower's, this raises it again.
            self._open(config, replace(spec, vision=None), folder)
            text = without_vision(replace(spec, warnings=()), f"The vision tower cannot be loaded: {error}", config)
            self.no_vision = text.no_vision
            self.warnings.extend(text.warnings)

    def _open(self, config: Config, spec: ModelSpec, folder: Path) -> None:
        self.vision, self.no_vision = spec.vision, spec.no_vision
        if spec.vision:
            spec = replace(spec, tensor_names=spec.tensor_names | spec.vision.tensor_names)
        spec = _with_stored_stacking(config, spec, folder)
        self._weights = _open_weights(config, spec, folder)
        if spec.pooling and spec.pooling.folders and config.load_format != "dummy":
            self._weights = WithStageFiles(self._weights, folder, spec.pooling.folders)
        self._spec = replace(spec, tied_head=spec.tied_head and not self._weights.has_own_head())
        self._own = self._plan(spec.shard)
        self.pieces, self._all_cells = self._own.pieces, None
        if spec.shard.grid:
            self.pieces = self.pieces + self._plan(spec.shard.piped).pieces
            self._all_cells = self._plan(replace(spec.shard.only(0), count=spec.shard.mlp.size))
        self.shapes = (self._own if spec.shard == Shard() else self._plan(Shard())).shapes
        self.warnings = self._weights.check(self.shapes)
        matrices = (name for name, shape in self.shapes.items() if len(shape) == 2)
        self.encodings = {name: encoding for name in matrices if (encoding := self._weights.encoding(name))}

    def weight_bytes(self, ops: Ops[Any, Any]) -> int:
        if (areas := self._areas(ops)) is None:
            return self._own.bytes_on(ops)
        return self._own.bytes_on(ops, cells=False) + areas.block_bytes * areas.blocks(self._spec.shard.grid_rank)

    def cell_bytes(self, ops: Ops[Any, Any]) -> list[int]:
        """By layer, for this rank's shards."""
        sizes = self._own.cell_bytes(ops)
        return [sum(sizes[layer, shard] for shard in self._spec.shard.numbers) for layer in self._spec.own_layers]

    def layer_bytes(self, ops: Ops[Any, Any]) -> list[int]:
        """What each of the model's layers would take on this rank as a stage of a pipeline, with embedding or head."""
        stages = (replace(self._spec.shard, first_layer=i, end_layer=i + 1) for i in range(len(self._spec.layers)))
        return [self._plan(stage).bytes_on(ops) for stage in stages]

    def load(
        self,
        backend: Backend[A, M],
        progress: Progress,
        collectives: Collectives | None = None,
        hooks: HiddenStateHooks | None = None,
        adapters: WorkerAdapters[A, M] | None = None,
    ) -> Model[A, M]:
        backend.expect_weights(self.weight_bytes(backend))
        reading = self._weights, backend, TORCH_DTYPES[self._spec.dtype], progress, self._own.elements
        loader = AdaptingLoader(adapters, *reading) if adapters else WeightLoader(*reading)
        self.warnings += self._own.warnings_on(backend)
        if areas := self._areas(backend):
            area = backend.take_weights(areas.block_bytes * areas.blocks(self._spec.shard.grid_rank))
            loader.placing = self._placing(backend, areas, area, "tp")
        ends = [backend.weight_block_count]
        try:
            noting = observed(loader, lambda call: ends.append(backend.weight_block_count))
            body, mtp, stages, tower = build_model(self._spec, noting)
        finally:
            self._weights.unmap()
        if adapters and isinstance(body, Decoder):
            body.embedding, body.head = adapters.attach_ends(body.embedding, body.head)
        record = LoadRecord(self._spec, frozenset(self.shapes), self.encodings, list(starmap(range, pairwise(ends))))
        of_stages = partial(stages.forward, backend) if stages else None
        if isinstance(body, Encoder):
            forward = partial(body.forward, backend)
            return Model(
                partial(backend.compile, forward), forward, body.embedding, None, None, of_stages, None, record
            )

        def load_piped(hooks: HiddenStateHooks) -> Model[A, M]:
            assert areas is not None
            loader.placing = self._placing(backend, areas, area, "pp")
            try:
                return _decoder_model(backend, body.piped(), tower, None, hooks)
            finally:
                self._weights.unmap()

        model = _decoder_model(backend, body, tower, collectives, hooks or {})
        flipping = Flipping(areas, area, load_piped) if areas else None
        return dataclasses.replace(model, mtp=mtp, stages=of_stages, record=record, flipping=flipping)

    def check_finite(self) -> None:
        for name, shape in self._own.shapes.items():
            check_finite(name, self._weights.read(name, shape, lazily=False), self._spec.dtype)

    def _areas(self, ops: Ops[Any, Any]) -> Areas | None:
        grid = self._spec.shard.grid
        return Areas(grid, self._all_cells.cell_bytes(ops)) if grid and self._all_cells else None

    def _placing(
        self, backend: Backend[Any, Any], areas: Areas, area: Tensor, layout: Layout
    ) -> Callable[[Cell], AbstractContextManager[None]]:
        extents, blocks = areas.extents(self._spec.shard.grid_rank, layout), area.view(-1, areas.block_bytes)
        return lambda cell: backend.storing_in(blocks[extents[cell].start : extents[cell].stop].flatten())

    def _plan(self, shard: Shard) -> LoadPlanner:
        planner = LoadPlanner(self._weights)
        build_model(replace(self._spec, shard=shard), planner)
        return planner


def _decoder_model(
    backend: Backend[A, M],
    body: Decoder[M],
    tower: Tower[M] | None,
    collectives: Collectives | None,
    hooks: HiddenStateHooks,
) -> Model[A, M]:
    forward, sight = partial(body.forward, backend, collectives, hooks), None
    if tower and body.embedding is not None:
        sight = Sight(tower, partial(body.embed, backend), partial(body.from_embeddings, backend, collectives, hooks))
    return Model(partial(backend.compile, forward), forward, body.embedding, body.head, sight=sight)


def build_model(
    spec: ModelSpec, load: Loader[M]
) -> tuple[Decoder[M] | Encoder[M], MtpHead[M] | None, Stages[M] | None, Tower[M] | None]:
    """Heads and the tower are part of the model's weights, so they are checked, updated and released with them."""
    body = Encoder(spec, load) if spec.encoder else Decoder(spec, load)
    drafts = spec.mtp_layer and spec.own_layers.start == 0
    mtp = MtpHead(spec, load, body) if drafts and isinstance(body, Decoder) else None
    stages = spec.pooling.stages if spec.pooling and spec.own_layers.stop == len(spec.layers) else ()
    tower = Tower(spec.vision, spec.hidden_size, load) if spec.vision and spec.own_layers.start == 0 else None
    return body, mtp, Stages(stages, load) if stages else None, tower


def _with_stored_stacking(config: Config, spec: ModelSpec, folder: Path) -> ModelSpec:
    """Transformers saves some experts as [outputs, inputs] that were published the other way round."""
    if not spec.stacking.either_way or config.load_format == "dummy" or is_gguf(folder):
        return spec
    stored, hidden = Checkpoint(folder, spec.tensor_names), spec.hidden_size

    def as_stored(index: int, layer: Layer) -> Layer:
        if not isinstance(mlp := layer.mlp, ExpertsSpec):
            return layer
        upright = {"gate_up": (mlp.count, 2 * mlp.size, hidden), "down": (mlp.count, hidden, mlp.size)}
        shapes = {f"model.layers.{index}.mlp.experts.{part}_proj": shape for part, shape in upright.items()}
        is_upright = all(stored.has(name) and stored.tensor(name).shape == shapes[name] for name in shapes)
        return replace(layer, mlp=replace(mlp, stacking=Stacking())) if is_upright else layer

    return replace(spec, layers=tuple(starmap(as_stored, enumerate(spec.layers))))


def _open_weights(config: Config, spec: ModelSpec, folder: Path) -> WeightSource:
    scheme = FP8_AT_LOAD if spec.rounding(config) == "fp8" else spec.scheme
    if config.load_format == "dummy":
        seed = config.random_seed or 0
        return RandomCodes(spec.dtype, seed, scheme, len(spec.layers)) if scheme else RandomWeights(spec.dtype, seed)
    if is_gguf(folder):
        # Importing the gguf package takes 50 ms.
        from ledgerserve.model_executor.weights.gguf.source import GgufWeights

        return GgufWeights(folder, spec)
    if scheme:
        return QuantizedCheckpoint(folder, spec.tensor_names, scheme, spec.stacking)
    return Checkpoint(folder, spec.tensor_names)


def open_model(config: Config, spec: ModelSpec, folder: Path) -> "ModelSource | TransformersSource":
    if config.load_format == "safetensors" and is_pickled(first := weight_files(folder)[0]):
        raise ConfigError(f"--load-format safetensors rules out {first}, and there are no other weights. Drop it.")
    if spec.implementation == "native":
        return ModelSource(config, spec, folder)
    # Importing transformers' models takes seconds.
    from ledgerserve.model_executor.fallback.source import TransformersSource

    return TransformersSource(config, spec, folder)
