"""From hidden states to logits."""

from functools import partial

import torch
from torch import Tensor

from ledgerserve.model_executor.backends.cuda.fast_paths import FastPaths, TrialError, nearly_equal
from ledgerserve.model_executor.backends.cuda.kernels import linear
from ledgerserve.model_executor.backends.cuda.packing import Matrix
from ledgerserve.model_executor.backends.cuda.regions import round_up
from ledgerserve.model_executor.layers.collectives import Collectives

_ALIGNED_OUTPUTS = 64
# Reading a token's weights takes as long as gathering its logits in about hidden_size / 128 rows.
_HIDDEN_PER_GATHERED_ROW = 128


class Head:
    """Every rank holds all of the head. For a few rows, each reads only a part, and they gather the logits."""

    def __init__(self, paths: FastPaths, *, deterministic: bool) -> None:
        self.collectives: Collectives | None = None
        self._paths, self._deterministic = paths, deterministic

    def logits(self, hidden: Tensor, head: Matrix, *, alone: bool) -> Tensor:
        is_few = not alone and len(hidden) <= max(hidden.shape[1] // _HIDDEN_PER_GATHERED_ROW, 1)
        return self._gathered(hidden, head) if is_few and "split_head" in self._paths else self._product(hidden, head)

    def prove(self, hidden: Tensor, head: Matrix) -> None:
        """All ranks of the stage do this together."""
        if "split_head" in self._paths:
            self._paths.keep_if("split_head", partial(self._compare, hidden, head))

    def _compare(self, hidden: Tensor, head: Matrix) -> None:
        if not nearly_equal(self._gathered(hidden, head), self._product(hidden, head)):
            raise TrialError("the ranks' parts gave other logits than the whole")

    def _gathered(self, hidden: Tensor, head: Matrix) -> Tensor:
        assert self.collectives is not None
        vocab, split = len(head.weight.rows), self.collectives.place
        width = round_up(-(-vocab // split.size), _ALIGNED_OUTPUTS)
        own = slice(split.rank * width, (split.rank + 1) * width)
        rows, bias = head.weight.rows[own], None if head.bias is None else head.bias[own]
        part = self._product(hidden, Matrix((head.weight._replace(rows=rows),), bias))
        if len(rows) < width:
            part = torch.nn.functional.pad(part, (0, width - len(rows)))
        return self.collectives.gather_columns(part)[:, :vocab].contiguous()

    def _product(self, hidden: Tensor, head: Matrix) -> Tensor:
        if self._deterministic or not head.is_plain:
            return linear.linear(hidden, head, None, torch.float32, sized_tiles="sized_tiles" in self._paths)
        if hidden.dtype == torch.float32 or hidden.is_cpu:  # Only on a GPU can torch widen a product's result.
            logits = hidden.float() @ head.weight.rows.float().T
        else:
            logits = torch.mm(hidden, head.weight.rows.T, out_dtype=torch.float32)
        return logits if head.bias is None else logits.add_(head.bias)
