"""Grammars, compiled off the step loop, and the tokens that each allows next."""

import copy
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.model_executor.backends.ops import Ints
from ledgerserve.protocol.errors import RequestError


@dataclass(eq=False)
class CompiledGrammar:
    """A matcher at its start, which sequences copy."""

    matcher: LLMatcher
    tokenizer: LLTokenizer
    vocab_size: int  # The model's, which may be less than the tokenizer's.


class Grammars:
    def __init__(self, tokenizer_folder: Path, spec: ModelSpec) -> None:
        self._vocab_size = spec.vocab_size
        self._compiling: WeakValueDictionary[str, Future[object]] = WeakValueDictionary()
        self._compiled: WeakValueDictionary[str, CompiledGrammar] = WeakValueDictionary()
        # Two threads, so that one huge grammar does not hold up all the small ones.
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="grammar")
        # Built while the weights load. It holds the GIL, so on first use it would freeze every running stream.
        self._tokenizer = self._threads.submit(_build_tokenizer, tokenizer_folder / "tokenizer.json", spec)

    def refusal(self) -> str | None:
        """Waits for the tokenizer, and says why no grammar can work, if so."""
        if (error := self._tokenizer.exception()) is None:
            return None
        return (
            f"Structured output is off, because the model's tokenizer.json cannot be used: {error}. "
            "Start the server with a --tokenizer-path that has one."
        )

    def compile(self, grammar: str) -> Future[object]:
        """Fails with RequestError for a bad grammar. While the result is kept alive, `get` costs nothing."""
        if (compiled := self._compiled.get(grammar)) is not None:
            done: Future[object] = Future()
            done.set_result(compiled)
            return done
        # The choices of one request share a future, or they would take both threads to do the same work.
        if (future := self._compiling.get(grammar)) is None:
            future = self._compiling[grammar] = self._threads.submit(self.get, grammar)
        return future

    def get(self, grammar: str) -> CompiledGrammar:
        if (compiled := self._compiled.get(grammar)) is not None:
            return compiled
        if refusal := self.refusal():
            raise RequestError(refusal)
        tokenizer = self._tokenizer.result()
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # The first mask is by far the slowest, and copies inherit the work.
        if matcher.is_error():
            raise RequestError(f"The grammar cannot be used: {matcher.get_error().strip()}")
        return self._compiled.setdefault(grammar, CompiledGrammar(matcher, tokenizer, self._vocab_size))


def _build_tokenizer(path: Path, spec: ModelSpec) -> LLTokenizer:
    source, end_tokens = path.read_text(encoding="utf-8-sig").lstrip(), list(spec.eos_token_ids) or None
    if not source.startswith("{"):  # Any other text would be taken for a tokenizer's name.
        raise ValueError("it is not a JSON object")
    try:
        return LLTokenizer(source, n_vocab=spec.vocab_size, eos_token=end_tokens)
    except ValueError:  # Some tokenizers have tokens that the model lacks.
        return LLTokenizer(source, eos_token=end_tokens)


class Matcher:
    """One sequence's place in its grammar."""

    def __init__(self, grammar: CompiledGrammar, stop_tokens: frozenset[int]) -> None:
        self._grammar, self._matcher, self._consumed = grammar, grammar.matcher.deep_copy(), 0
        self._stops = sorted(stop_tokens)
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

    def allowed(self, output: Ints, *, may_stop: bool) -> NDArray[np.bool_]:
        """Raises RequestError if the grammar allows nothing, or has run into one of llguidance's limits.

        `output` is all of it so far: whatever is new is consumed first, so a resumed sequence catches up.
        """
        matcher = self._matcher
        for token in output[self._consumed :].tolist():
            # A step that was planned ahead asks for one more token after the last.
            if not (token in self._no_text and matcher.is_accepting()):
                matcher.consume_token(token)
        self._consumed = len(output)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise RequestError(f"The grammar cannot go on: {matcher.get_error().strip()}")
        allowed = np.unpackbits(bits, count=self._grammar.vocab_size, bitorder="little").view(np.bool_)
        complete = matcher.is_accepting()
        if complete:
            allowed[self._model_ends] = False
            allowed[self._endings] = True
        if not may_stop:
            going_on = allowed.copy()
            going_on[self._stops] = False
            if going_on.any():  # Otherwise the grammar wins.
                return going_on
        if complete and not allowed.any():
            # End tokens are being ignored. With nothing else to stop at, they pad the output and leave its text valid.
            allowed[self._stops or self._model_ends] = True
        if not allowed.any():
            raise RequestError("The grammar cannot go on: the model has no token that it allows.")
        return allowed
