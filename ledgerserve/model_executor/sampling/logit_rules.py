"""What one sequence does to its logits before it draws: penalties, then bias, then the mask of its stop tokens.

Everything follows from the sequence's tokens, so a sequence that resumes after a retraction loses nothing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.backends.ops import Floats, Ints
from ledgerserve.protocol.sampling import Sampling

_LEAST_REPETITION_PENALTY = 1e-20  # Dividing by less could overflow float32.
_EDITS_AT_ONCE = 2**24  # If each row edited every logit.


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


class _Edits(NamedTuple):
    """Of one row. Each value goes with a token."""

    ids: NDArray[np.integer]
    values: Floats


class LogitRules:
    def __init__(self, sampling: Sampling, biases: Biases, prompt_len: int) -> None:
        self._sampling, self._biases, self._prompt_len = sampling, biases, prompt_len
        self._stops = np.array(sorted(sampling.stop_token_ids), np.int64)
        self._in_prompt: Ints | None = None

    def repeated(self, tokens: Ints) -> _Edits | None:
        """What logits are divided by if positive, and else multiplied by. `tokens` is the prompt and all output."""
        if (penalty := self._sampling.repetition_penalty) == 1:
            return None
        if self._in_prompt is None:
            self._in_prompt = np.unique(tokens[: self._prompt_len])
        ids = np.concatenate([self._in_prompt, tokens[self._prompt_len :]])
        return _Edits(ids, np.full(len(ids), max(penalty, _LEAST_REPETITION_PENALTY), np.float32))

    def added(self, tokens: Ints, vocab_size: int) -> tuple[_Edits | None, ...]:
        """What is then added, in turn."""
        sampling, output, penalties, stops = self._sampling, tokens[self._prompt_len :], None, None
        if sampling.frequency_penalty or sampling.presence_penalty:
            said, counts = np.unique(output, return_counts=True)
            values = counts * sampling.frequency_penalty + sampling.presence_penalty
            penalties = _Edits(said, -values.astype(np.float32))
        # A grammar's mask sees to this itself. Added, not assigned, so that a NaN there still fails the row.
        if len(output) < sampling.min_new_tokens and sampling.grammar is None and len(self._stops) < vocab_size:
            stops = _Edits(self._stops, np.full(len(self._stops), -np.inf, np.float32))
        return penalties, _Edits(self._biases.ids, self._biases.values) if sampling.logit_bias else None, stops


def apply_rules(backend: Backend[Any, Any], logits: torch.Tensor, rows: dict[int, tuple[LogitRules, Ints]]) -> None:
    """Each row has its rules and its sequence's tokens. A device takes many at once, in a few launches."""
    at_once = max(_EDITS_AT_ONCE // logits.shape[1], 1) if backend.asynchronous else 1
    numbers = list(rows)
    for part in (numbers[first : first + at_once] for first in range(0, len(numbers), at_once)):
        own = [rows[row] for row in part]
        if joined := _joined(backend, part, [rules.repeated(tokens) for rules, tokens in own]):
            where, factors = joined
            values = logits[where]
            logits[where] = torch.where(values > 0, values / factors, values * factors)
        for edits in zip(*(rules.added(tokens, logits.shape[1]) for rules, tokens in own), strict=True):
            if joined := _joined(backend, part, edits):
                logits[joined[0]] += joined[1]


def _joined(
    backend: Backend[Any, Any], rows: list[int], edits: Sequence[_Edits | None]
) -> tuple[tuple[torch.Tensor, torch.Tensor], torch.Tensor] | None:
    """Rows and ids, and their values, from one upload."""
    if not (given := {row: one for row, one in zip(rows, edits, strict=True) if one is not None}):
        return None
    ids, values = zip(*given.values(), strict=True)
    columns = [np.repeat(list(given), list(map(len, ids))), np.concatenate(ids), np.concatenate(values).view(np.int32)]
    table = backend.upload(np.stack(columns, dtype=np.int32))
    return (table[0], table[1]), table[2].view(torch.float32)
