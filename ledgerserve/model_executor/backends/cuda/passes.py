"""Runs forward passes: from a graph if one holds the batch, and else kernel by kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ledgerserve.config.fast_paths import FastPath
from ledgerserve.model_executor.backends.cuda.fast_paths import FastPaths, TrialError, nearly_equal, on_trial
from ledgerserve.model_executor.backends.cuda.graphs import Graph, Shape
from ledgerserve.model_executor.backends.cuda.staging import Stager
from ledgerserve.model_executor.backends.cuda.tables import DeviceBatch
from ledgerserve.model_executor.backends.ops import Batch, Extent, RunPass
from ledgerserve.protocol.errors import UnavailableError

Forward = Callable[[], Tensor]


@dataclass
class PassTraits:
    """What a pass turned out to do when it was tried on scratch memory."""

    fed_width: int = 0
    narrows: bool = False  # To the rows of the outputs.
    multiplies: bool = False  # A pass without any matrix product is too short to gain from a graph.
    encodes: bool = False  # It reads indices or attends both ways, for which there are no graphs.


@dataclass
class _Pass:
    forward: Forward
    narrows: bool
    fed: Tensor | None
    replays: dict[Shape, Forward]


class Passes:
    """A back end's operations read the running pass's batch here."""

    step: DeviceBatch
    adapter_tiles: Tensor  # Of the rows that the pass has come to: all tokens, and at its end only the outputs.

    def __init__(self, stager: Stager, paths: FastPaths, plan_replay: Callable[[DeviceBatch], None]) -> None:
        self.traits: PassTraits | None = None  # While a pass is tried.
        self._stager, self._paths, self._plan_replay = stager, paths, plan_replay
        self._compiled: dict[Forward, RunPass] = {}
        self._in_pieces: Graph | None = None  # While it is captured.

    def compile(self, forward: Forward) -> RunPass:
        """The ranks that exchange in it compile it together."""
        if forward not in self._compiled:
            _, traits = self.attempt(forward, [1])
            has_graphs = traits.multiplies and not traits.encodes
            self._compiled[forward] = self._with_graphs(forward, traits) if has_graphs else partial(self.run, forward)
        return self._compiled[forward]

    def attempt(self, forward: Forward, counts: list[int]) -> tuple[Tensor, PassTraits]:
        self.traits = traits = PassTraits()
        try:
            return self.run(forward, self._stager.scratch(counts)), traits
        finally:
            self.traits = None

    def run(self, forward: Forward, batch: Batch) -> Tensor:
        return self._run(forward, self._stager.loose(batch))

    def shape_for(self, extent: Extent) -> Shape | None:
        return self._stager.shapes.holding(extent, self._paths.on)

    def by_rows(self, launch: Callable[..., None], *tensors: Tensor) -> None:
        """For kernels that read more than the tables by token. `launch` must hold no activation of its own."""
        if self._in_pieces:
            self._in_pieces.leave_out(launch, *tensors)
        else:
            launch(*tensors)

    def _run(self, forward: Forward, step: DeviceBatch) -> Tensor:
        self.step, self.adapter_tiles = step, step.tables.token_adapters
        return forward()

    def _replay(self, own: _Pass, batch: Batch) -> Tensor:
        if (shape := self.shape_for(batch.common or Extent.of(batch))) is None:
            return self.run(own.forward, batch)
        self._stage(own, batch, shape)
        return own.replays[shape]()[: len(batch.outputs if own.narrows else batch.tokens)]

    def _stage(self, own: _Pass, batch: Batch, shape: Shape) -> DeviceBatch:
        self.step = self._stager.fixed(batch, shape, own.fed)
        if shape.whole:
            self._plan_replay(self.step)
        return self.step

    def _with_graphs(self, forward: Forward, traits: PassTraits) -> RunPass:
        shapes, device = self._stager.shapes, self._stager.device
        families: dict[FastPath, list[Shape]] = {"decode_graphs": shapes.decode, "prefill_graphs": shapes.prefill}
        families = {path: family for path, family in families.items() if path in self._paths}
        most = max((family[-1].tokens for family in families.values()), default=0)
        fed = torch.zeros(most, traits.fed_width, device=device.torch) if traits.fed_width else None
        own = _Pass(forward, traits.narrows, fed, {})
        for path, family in families.items():
            if device.is_unproved:
                self._paths.keep_if(path, partial(self._capture, own, family), partial(self._check, own, family))
            else:
                own.replays |= dict.fromkeys(family, lambda: self._run(forward, self.step))
        return partial(self._replay, own)

    def _capture(self, own: _Pass, shapes: list[Shape]) -> None:
        """The graphs share their working memory, so the largest comes first."""
        steps = {}
        for shape in reversed(shapes):
            steps[shape] = self._stage(own, self._scratch(shape, 1 if shape.whole else shape.tokens), shape)
            self._run(own.forward, steps[shape])  # What compiles or sets itself up at first use cannot in a capture.
        with on_trial(), self._stager.device.capturing() as begin:
            for shape, step in steps.items():
                graph = Graph(begin)
                self._in_pieces = None if shape.whole else graph
                try:
                    graph.capture(partial(self._run, own.forward, step))
                except UnavailableError as error:  # Nothing is sent in a capture, so no rank was missed.
                    raise TrialError(f"a collective could not be captured ({error.__cause__})") from error
                finally:
                    self._in_pieces = None
                own.replays[shape] = graph.replay

    def _check(self, own: _Pass, shapes: list[Shape]) -> None:
        """With other tokens and rows than were captured. Rows that are alike may share the scratch page."""
        for shape in shapes:
            batch = self._scratch(shape, min(self._stager.page_size, 3))
            tokens = 1 + np.concatenate([np.arange(count, dtype=np.int32) for count in batch.counts])
            fed = None if own.fed is None else self._stager.device.upload(tokens[:, None]).expand(-1, own.fed.shape[1])
            step = self._stage(own, batch._replace(tokens=tokens, fed=fed), shape)
            replayed = own.replays[shape]().clone()
            if not nearly_equal(replayed, self._run(own.forward, step)):
                raise TrialError(f"the graph for {shape.tokens} tokens gave other results than its kernels do")

    def _scratch(self, shape: Shape, row: int) -> Batch:
        batch = self._stager.scratch([min(shape.tokens - first, row) for first in range(0, shape.tokens, row)])
        return batch._replace(outputs=batch.outputs[: shape.outputs])
