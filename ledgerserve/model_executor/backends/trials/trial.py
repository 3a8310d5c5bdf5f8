"""Runs one trial on one back end."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.backends.ops import Batch, whole_rows
from ledgerserve.model_executor.weights.checkpoint import TORCH_DTYPES
from ledgerserve.model_executor.weights.weight import Encoding, Part, Quantized

Steps = tuple[tuple[int, ...], ...]  # The tokens that each sequence adds in each step.
SHORT = (5, 1, 2), (1, 1, 3)


class Trial:
    """Gives every back end the same random numbers, which the model's type can hold exactly."""

    def __init__(self, backend: Backend[Any, Any], spec: ModelSpec, page_size: int = 16) -> None:
        self.ops, self.spec, self._random = backend, spec, torch.Generator().manual_seed(0)
        self._page_size = page_size
        self._allocate(3, 3)

    def _allocate(self, pages: int, states: int) -> None:
        self.ops.allocate_kv(pages)
        if self.spec.state:
            self.ops.allocate_states(states)
        for pool in self.ops.kv_pools() + self.ops.state_pools():
            pool.fill_(255)  # NaN, so that reading what was never written shows.

    def randn(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self._random) * scale).to(TORCH_DTYPES[self.spec.dtype])

    def weight(self, *shape: int) -> Tensor:
        return self.randn(*shape, scale=shape[-1] ** -0.5)

    def quantized(self, encoding: Encoding, outputs: int, inputs: int) -> Quantized:
        levels = encoding.table()
        codes = torch.randint(len(levels), (outputs, inputs), dtype=torch.uint8, generator=self._random)
        codes[levels[codes.int()].isnan()] = 0
        scale = 1 / float(levels.nan_to_num().std())

        def numbers(part: Part) -> Tensor:
            shape = outputs, -(-inputs // (part.group or inputs))
            if part.dtype.is_floating_point:
                return self.randn(*shape, scale=scale).to(part.dtype)
            return torch.randint(1, 8, shape, dtype=part.dtype, generator=self._random)

        order = torch.randperm(inputs, generator=self._random)
        groups = (order // (encoding.parts[0].group or inputs)).int() if encoding.scattered else None
        return Quantized(encoding, codes, tuple(map(numbers, encoding.parts)), groups)

    def vector(self, *shape: int) -> Tensor:
        return self.ops.vector(self.randn(*shape))

    def run(self, forward: Callable[[], Any], width: int, steps: Steps = SHORT) -> Tensor:
        """Feeds random rows of this width to a pass that gives a row for each token."""
        pages, slots = -(-np.sum(steps, axis=0) // self._page_size), np.arange(len(steps[0]), dtype=np.int32)
        table = np.zeros((1, len(slots), pages.max()), np.int32)
        table[0][np.arange(pages.max()) < pages[:, None]] = np.random.default_rng(0).permutation(pages.sum())
        self._allocate(int(pages.sum()), len(slots))
        run, results, starts = self.ops.compile(forward), [], np.zeros_like(slots)
        for sizes in steps:
            counts, tokens = np.array(sizes, np.int32), np.arange(sum(sizes), dtype=np.int32)
            fed = self.ops.upload(self.randn(len(tokens), width).float().numpy())
            results.append(
                run(Batch(tokens, slots, starts, counts, tokens, table, slots, counts, fed)).float().cpu().clone()
            )
            starts = starts + counts
        return torch.cat(results)

    def run_whole(self, forward: Callable[[], Any], width: int, counts: list[int], **given: Any) -> Tensor:
        """The same for one batch of whole rows. `given` are further fields of it."""
        fed = self.ops.upload(self.randn(sum(counts), width).float().numpy())
        batch = whole_rows(np.arange(len(fed), dtype=np.int32), np.array(counts, np.int32))._replace(fed=fed, **given)
        return self.ops.compile(forward)(batch).float().cpu().clone()


Operation = Callable[[Trial], Tensor]


def worst_row(ours: Tensor, expected: Tensor) -> float:
    """Its error, as a share of its size or of the median row's. NaN if any is."""
    sizes = expected.norm(dim=1)
    return float(((ours - expected).norm(dim=1) / sizes.clamp_min(sizes.median())).max())
