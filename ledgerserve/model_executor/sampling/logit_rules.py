"""What one sequence does to its logits before it draws: penalties, then bias, then masks.

Everything follows from the sequence's tokens, so a sequence that resumes after a retraction loses nothing.
"""

import copy
from typing import Any, Self

import numpy as np
import torch

from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.backends.ops import Ints
from ledgerserve.model_executor.sampling.grammars import Grammars, Matcher
from ledgerserve.protocol.sampling import Sampling

_LEAST_REPETITION_PENALTY = 1e-20  # Dividing by less could overflow float32.


def edits_logits(sampling: Sampling) -> bool:
    return bool(reads_tokens(sampling) or sampling.logit_bias or sampling.min_new_tokens)


def reads_tokens(sampling: Sampling) -> bool:
    """Whether the rules need to know the earlier tokens, and not only how many there are."""
    return bool(
        sampling.repetition_penalty != 1
        or sampling.frequency_penalty
        or sampling.presence_penalty
        or sampling.grammar is not None
    )


class LogitRules:
    def __init__(self, sampling: Sampling, prompt_len: int, grammars: Grammars, backend: Backend[Any, Any]) -> None:
        self._sampling, self._prompt_len = sampling, prompt_len
        self._biased = np.array(list(sampling.logit_bias), np.int64)
        self._biases = np.array(list(sampling.logit_bias.values()), np.float32)
        self._stops = np.array(sorted(sampling.stop_token_ids), np.int64)
        self._grammars, self._upload = grammars, backend.upload
        self._matcher: Matcher | None = None  # Made on first use, where a bad grammar fails only its own row.

    def fork(self) -> Self:
        """Tokens that the copy reads leave no trace in this one."""
        forked = copy.copy(self)
        forked._matcher = self._matcher and self._matcher.fork()
        return forked

    def apply(self, logits: torch.Tensor, tokens: Ints) -> None:
        """Edits one row in place; `tokens` is the prompt and all output. Raises RequestError for a grammar."""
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
            logits[upload(self._biased)] += upload(self._biases)
        # Masks are added, not assigned, so that a NaN under one still fails the row.
        may_stop = len(output) >= sampling.min_new_tokens
        if sampling.grammar is not None:
            self._matcher = self._matcher or Matcher(self._grammars.get(sampling.grammar), sampling.stop_token_ids)
            allowed = self._matcher.allowed(output, may_stop=may_stop)
            logits += torch.where(upload(allowed), 0.0, -torch.inf)
        elif not may_stop and len(self._stops) < len(logits):
            logits[upload(self._stops)] -= torch.inf
