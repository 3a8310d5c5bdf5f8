"""The tokens that grammars allow next: computed for a batch at a time, and kept as bits."""

import copy
import os
from collections.abc import Sequence
from functools import cache
from typing import Self

import numpy as np
from llguidance import LLExecutor
from llguidance.numpy import fill_next_token_bitmask_par, get_bitmask_shape

from ledgerserve.model_executor.backends.base import Bits
from ledgerserve.model_executor.backends.ops import Ints
from ledgerserve.model_executor.sampling.grammars import CompiledGrammar, refusal_of
from ledgerserve.protocol.errors import Failure
from ledgerserve.protocol.sampling import Sampling

_NO_TOKEN = Failure("The grammar cannot go on: the model has no token that it allows.", 400)


class Matcher:
    """One sequence's place in its grammar."""

    def __init__(self, grammar: CompiledGrammar, sampling: Sampling) -> None:
        self.mask: Bits | Failure = _NO_TOKEN  # For the token after the output that `compute_masks` last saw.
        self._grammar, self._matcher, self._consumed = grammar, grammar.matcher.deep_copy(), -1
        self._stops, self._min_tokens = sorted(sampling.stop_token_ids), sampling.min_new_tokens
        self._model_ends = [token for token in grammar.tokenizer.eos_tokens if token < grammar.vocab_size]
        # A chat model's end of turn is often missing from its config, and it is how that model says that it is done.
        self._endings = [
            token for token in self._stops if token in self._model_ends or grammar.tokenizer.is_special_token(token)
        ]
        self._no_text = {*self._stops, *self._model_ends}

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked._matcher = self._matcher.deep_copy()
        return forked

    @staticmethod
    def compute_masks(outputs: Sequence[tuple["Matcher", Ints]]) -> None:
        """Each output is all of it so far: whatever is new is consumed first, so a resumed sequence catches up."""
        moved = [matcher for matcher, output in outputs if matcher._consume(output)]
        if not moved:
            return
        grammar = moved[0]._grammar
        words = np.empty(get_bitmask_shape(len(moved), grammar.tokenizer.vocab_size), np.int32)
        fill_next_token_bitmask_par(_executor(), [(one._matcher, row) for row, one in enumerate(moved)], words)
        masks = words.view(np.uint8)[:, : -(-grammar.vocab_size // 8)]
        masks[:, -1] &= 0xFF >> -grammar.vocab_size % 8  # The tokenizer may have tokens that the model lacks.
        for matcher, mask, largest in zip(moved, masks, masks.max(axis=1).tolist(), strict=True):
            matcher.mask = matcher._with_endings(mask, is_empty=not largest)

    def _consume(self, output: Ints) -> bool:
        if len(output) == self._consumed:
            return False
        for token in output[max(self._consumed, 0) :].tolist():
            # A step that was planned ahead asks for one more token after the last.
            if not (token in self._no_text and self._matcher.is_accepting()):
                self._matcher.consume_token(token)
        self._consumed = len(output)
        return True

    def _with_endings(self, mask: Bits, *, is_empty: bool) -> Bits | Failure:
        if self._matcher.is_error():
            self._grammar.failed = True
            return Failure(f"The grammar cannot go on: {refusal_of(self._matcher)}", 400)
        complete, may_stop = self._matcher.is_accepting(), self._consumed >= self._min_tokens
        if may_stop and not complete:
            return _NO_TOKEN if is_empty else mask
        allowed = np.unpackbits(mask, bitorder="little").view(np.bool_)
        if complete:
            allowed[self._model_ends] = False
            allowed[self._endings] = True
        if not may_stop:
            going_on = allowed.copy()
            going_on[self._stops] = False
            if going_on.any():  # Otherwise the grammar wins.
                allowed = going_on
        if complete and not allowed.any():
            # End tokens are being ignored. With nothing else to stop at, they pad the output and leave its text valid.
            allowed[self._stops or self._model_ends] = True
        return np.packbits(allowed, bitorder="little") if allowed.any() else _NO_TOKEN


@cache
def _executor() -> LLExecutor:
    # Few threads: they run beside the kernels', and the sequences of one grammar take turns at its lexer.
    return LLExecutor(min(max((os.cpu_count() or 1) // 4, 1), 8))
