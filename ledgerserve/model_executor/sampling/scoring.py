"""Logprobs as the protocol reports them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.backends.ops import Ints
from ledgerserve.protocol.sampling import Logprobs, Sampling

LOGPROB_FLOOR = -9999.0  # JSON has no minus infinity.
NOT_FINITE = "The model's logits are not finite. Its weights may be damaged, or it may need --dtype float32."


class Scoring:
    """Has the back end score one token, or its placeholder, under each row of logits."""

    def __init__(
        self, backend: Backend[Any, Any], logits: torch.Tensor, tokens: Ints, samplings: Sequence[Sampling]
    ) -> None:
        ids = np.zeros((len(tokens), 1 + max(len(sampling.token_ids_logprob) for sampling in samplings)), np.int32)
        ids[:, 0] = tokens
        for row, sampling in enumerate(samplings):
            if sampling.token_ids_logprob:
                ids[row, 1 : 1 + len(sampling.token_ids_logprob)] = sampling.token_ids_logprob
        most = min(max(sampling.top_logprobs for sampling in samplings), logits.shape[1])
        self._scores, self._samplings = backend.logprobs(logits, ids, most), samplings

    def read(self) -> list[Logprobs | None]:
        """Once the device has got this far. None marks a row that has no distribution."""
        scores = self._scores
        of_ids, top = np.maximum(scores.of_ids, LOGPROB_FLOOR), np.maximum(scores.top, LOGPROB_FLOOR)
        top_ids, broken = scores.top_ids.astype(np.int32), np.isnan(of_ids[:, 0])
        assert of_ids.dtype == top.dtype == np.float32

        def report(row: int, sampling: Sampling) -> Logprobs:
            wanted, listed = slice(sampling.top_logprobs), slice(1, 1 + len(sampling.token_ids_logprob))
            lists = top_ids[row, wanted], top[row, wanted], of_ids[row, listed]
            return Logprobs(float(of_ids[row, 0]), *(values.tobytes() for values in lists))

        return [None if broken[row] else report(row, sampling) for row, sampling in enumerate(self._samplings)]
