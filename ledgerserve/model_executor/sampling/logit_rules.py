"""What one sequence does to its logits before it draws: penalties, then bias, then the mask of its stop tokens.

Everything follows from the sequence's tokens, so a sequence that resumes after a retraction loses nothing.
"""

from typing import Any

import numpy as np
import torch

from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.backends.ops import Ints
from ledgerserve.protocol.sampling import Sampling

_LEAST_REPETITION_PENALTY = 1e-20  # Dividing by less could overflow float32.


def edits_logits(sampling: Sampling) -> bool:
    return bool(_penalizes(sampling) or sampling.logit_bias or sampling.min_new_tokens)


def reads_tokens(sampling: Sampling) -> bool:
    """Whether the rules need to know the earlier tokens, and not only how many there are."""
    return _penalizes(sampling) or sampling.grammar is not None


def _penalizes(sampling: Sampling) -> bool:
    return bool(sampling.repetition_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty)


class Biases:
    """`Sampling.logit_bias` as operands. The sequences that have the same share one."""

    def __init__(self, packed: bytes) -> None:
        ids, values = np.frombuffer(packed, np.int32).reshape(2, -1)
        self.packed, self.ids, self.values = packed, ids.astype(np.int64), values.view(np.float32).copy()


class LogitRules:
    def __init__(self, sampling: Sampling, biases: Biases, prompt_len: int, backend: Backend[Any, Any]) -> None:
        self._sampling, self._biases, self._prompt_len = sampling, biases, prompt_len
        self._stops = np.array(sorted(sampling.stop_token_ids), np.int64)
        self._upload = backend.upload

    def apply(self, logits: torch.Tensor, tokens: Ints) -> None:
        """Edits one row in place; `tokens` is the prompt and all output."""
        sampling, output, upload = self._sampling, tokens[self._prompt_len :], self._upload
        if sampling.repetition_penalty != 1:
            penalty, seen = max(sampling.repetition_penalty, _LEAST_REPETITION_PENALTY), upload(tokens)
            values = logits[seen]
            logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
        if sampling.frequency_penalty or sampling.presence_penalty:
            said, counts = np.unique(output, return_counts=True)
            penalties = counts * sampling.frequency_penalty + sampling.presence_penalty
            logits[upload(said)] -= upload(penalties.astype(np.float32))
        if sampling.logit_bias:
            logits[upload(self._biases.ids)] += upload(self._biases.values)
        # A grammar's mask sees to this itself. Subtracted, not assigned, so that a NaN there still fails the row.
        if len(output) < sampling.min_new_tokens and sampling.grammar is None and len(self._stops) < len(logits):
            logits[upload(self._stops)] -= torch.inf
