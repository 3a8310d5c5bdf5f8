"""What a worker holds of a loaded model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from ledgerserve.model_executor.backends.ops import A, M, RunPass
from ledgerserve.model_executor.flip.area import Areas
from ledgerserve.model_executor.layers.decoder import HiddenStateHooks
from ledgerserve.model_executor.layers.mtp import MtpHead
from ledgerserve.model_executor.vision.tower import Tower
from ledgerserve.model_executor.weights.record import LoadRecord


@dataclass(frozen=True)
class Sight(Generic[A, M]):
    """The vision tower, and the model's pass cut in two, so that an image's tokens can be put in between."""

    tower: Tower[M]
    embed: Callable[[], A]
    from_embeddings: Callable[[], A]


@dataclass(frozen=True)
class Model(Generic[A, M]):
    compile: Callable[[], RunPass]  # Called once the pools exist.
    forward: Callable[[], A] | None  # The pass that it compiles, if the model is all in the back end's operations.
    embedding: M | None  # Of a pipeline's stages, only the first has this,
    head: M | None  # and only the last has this.
    mtp: MtpHead[M] | None = None  # With the first stage, if the spec has one.
    stages: Callable[[], A] | None = None  # The pass from pooled vectors to results, if the spec has any.
    sight: Sight[A, M] | None = None  # With the first stage.
    record: LoadRecord | None = None  # Unless it runs on transformers' code.
    flipping: "Flipping[A, M] | None" = None


@dataclass(frozen=True)
class Flipping(Generic[A, M]):
    """What a model has for the phase flip."""

    areas: Areas
    area: Tensor  # This rank's.
    load_piped: Callable[[HiddenStateHooks], Model[A, M]]  # Over the cells of TP, which only a flip brings back.
