"""What a pooled vector passes: a classifier's head, or the stages of sentence-transformers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Generic

import torch

from ledgerserve.architectures.pooling.spec import Dense, Normalize
from ledgerserve.model_executor.backends.ops import A, M, Ops
from ledgerserve.model_executor.weights.checkpoint import Checkpoint, TensorShapes, WeightSource
from ledgerserve.model_executor.weights.loader import Loader, TensorSlice
from ledgerserve.model_executor.weights.weight import Encoding, Weight


class Stages(Generic[M]):
    """A pass of its own, with a row for each pooled vector."""

    def __init__(self, specs: Sequence[Dense | Normalize], load: Loader[M]) -> None:
        self._width = specs[0].inputs if isinstance(specs[0], Dense) else specs[0].width
        self._stages = [_Dense(one, load) if isinstance(one, Dense) else _Normalize(one, load) for one in specs]

    def forward(self, ops: Ops[A, M]) -> A:
        x = ops.fed(self._width)
        for stage in self._stages:
            x = stage.forward(ops, x)
        return x


class _Dense(Generic[M]):
    """Its matrices are small, and their errors are the result's, so they are never rounded to 8 bits."""

    def __init__(self, spec: Dense, load: Loader[M]) -> None:
        self._spec, shape = spec, (spec.outputs, spec.inputs)
        self._matrix = load.router_matrix(TensorSlice(f"{spec.module}.weight", shape), bias=spec.bias)
        projects = spec.residual and spec.inputs != spec.outputs
        self._shortcut = load.router_matrix(TensorSlice(f"{spec.folder}/residual.weight", shape)) if projects else None

    def forward(self, ops: Ops[A, M], x: A) -> A:
        activation = self._spec.activation
        y = ops.activate(x, self._matrix, activation) if activation else ops.linear(x, self._matrix)
        if self._shortcut is not None:
            return ops.linear(x, self._shortcut, y)
        return ops.add(y, x) if self._spec.residual else y


class _Normalize(Generic[M]):
    def __init__(self, spec: Normalize, load: Loader[M]) -> None:
        self._weight = load.constant(torch.full([spec.width], spec.width**-0.5))

    def forward(self, ops: Ops[A, M], x: A) -> A:
        return ops.rms_norm(x, self._weight, 1e-24)


class WithStageFiles:
    """A `WeightSource` in which FOLDER/NAME is a tensor of the files in that folder of the model's."""

    def __init__(self, own: WeightSource, folder: Path, stage_folders: list[str]) -> None:
        self._sources = {"": own} | {name: Checkpoint(folder / name, {"^": f"{name}/"}) for name in stage_folders}
        self.has_own_head = own.has_own_head

    def has(self, name: str) -> bool:
        return self._of(name).has(name)

    def check(self, shapes: TensorShapes) -> list[str]:
        return [
            warning
            for source in self._sources.values()
            for warning in source.check({name: shape for name, shape in shapes.items() if self._of(name) is source})
        ]

    def encoding(self, name: str) -> Encoding | None:
        return self._of(name).encoding(name)

    def read(self, name: str, shape: tuple[int, ...], *, lazily: bool) -> Weight:
        return self._of(name).read(name, shape, lazily=lazily)

    def unmap(self) -> None:
        for source in self._sources.values():
            source.unmap()

    def _of(self, name: str) -> WeightSource:
        return self._sources[name.rpartition("/")[0]]
