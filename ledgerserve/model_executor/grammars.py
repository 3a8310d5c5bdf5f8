"""Grammars, compiled off the step loop, and the tokens that each allows next."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from ledgerserve.model_executor.backends.base import Ints
from ledgerserve.protocol.errors import LedgerserveError, RequestError
from ledgerserve.protocol.model_spec import ModelSpec


class DeadGrammarError(LedgerserveError):
    """The grammar allows no next token, or has run into one of llguidance's limits."""


@dataclass(eq=False)
class Grammar:
    """A matcher at its start, which sequences copy."""

    matcher: LLMatcher
    end_tokens: frozenset[int]
    vocab_size: int


class Grammars:
    def __init__(self, tokenizer_folder: Path, spec: ModelSpec) -> None:
        self._path, self._spec = tokenizer_folder / "tokenizer.json", spec
        self._tokenizer: LLTokenizer | None = None
        self._tokenizer_lock = threading.Lock()
        self._compiled: WeakValueDictionary[str, Grammar] = WeakValueDictionary()
        # Two threads, so that one huge grammar does not hold up all the small ones.
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="grammar")

    def compile(self, grammar: str) -> Future[object]:
        """Fails with RequestError for a bad grammar. While the result is kept alive, `get` costs nothing."""
        if (compiled := self._compiled.get(grammar)) is None:
            return self._threads.submit(self.get, grammar)
        done: Future[object] = Future()
        done.set_result(compiled)
        return done

    def get(self, grammar: str) -> Grammar:
        if (compiled := self._compiled.get(grammar)) is not None:
            return compiled
        tokenizer = self._load_tokenizer()
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # The first mask is by far the slowest, and copies inherit the work.
        if matcher.is_error():
            raise RequestError(f"The grammar cannot be used: {matcher.get_error().strip()}")
        compiled = Grammar(matcher, frozenset(tokenizer.eos_tokens), self._spec.vocab_size)
        return self._compiled.setdefault(grammar, compiled)

    def _load_tokenizer(self) -> LLTokenizer:
        """On first use, because it takes tens of MiB that most servers never need."""
        with self._tokenizer_lock:
            if self._tokenizer is None:
                try:
                    self._tokenizer = self._build_tokenizer(self._path.read_text(encoding="utf-8-sig"))
                except (OSError, ValueError) as error:
                    raise RequestError(
                        f"Structured output needs the model's tokenizer.json, which cannot be used: {error}. "
                        "Start the server with a --tokenizer-path that has one."
                    ) from error
            return self._tokenizer

    def _build_tokenizer(self, source: str) -> LLTokenizer:
        end_tokens = list(self._spec.eos_token_ids) or None
        try:
            plain = LLTokenizer(source, n_vocab=self._spec.vocab_size, eos_token=end_tokens, slices=[])
        except ValueError:  # Some tokenizers have tokens that the model lacks.
            plain = LLTokenizer(source, eos_token=end_tokens, slices=[])
        # Each of these two calls holds the GIL. Made apart, they let a step through in between.
        return plain.with_slices(LLTokenizer.general_slices())


class Matcher:
    """One sequence's place in its grammar."""

    def __init__(self, grammar: Grammar, stop_tokens: frozenset[int]) -> None:
        self._matcher, self._consumed = grammar.matcher.deep_copy(), 0
        self._vocab_size, self._end_tokens = grammar.vocab_size, grammar.end_tokens
        self._stops = sorted(stop_tokens)
        self._endings = sorted(stop_tokens & grammar.end_tokens)

    def allowed(self, output: Ints, *, may_stop: bool) -> NDArray[np.bool_]:
        """`output` is all of it so far: whatever is new is consumed first, so a rejoined sequence catches up."""
        matcher = self._matcher
        for token in output[self._consumed :].tolist():
            if not (token in self._end_tokens and matcher.is_accepting()):
                matcher.consume_token(token)
        self._consumed = len(output)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise DeadGrammarError(f"The grammar cannot go on: {matcher.get_error().strip()}")
        allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        ends = [token for token in self._end_tokens if token < self._vocab_size]
        complete = matcher.is_accepting()
        if complete:
            allowed[ends] = False
            allowed[self._endings] = True
        if not may_stop:
            going_on = allowed.copy()
            going_on[self._stops] = False
            if going_on.any():  # Otherwise the grammar wins.
                return going_on
        if complete and not allowed.any():
            # End tokens are being ignored. With nothing else to stop at, they pad the output and leave its text valid.
            allowed[self._stops or ends] = True
        if not allowed.any():
            raise DeadGrammarError("The grammar cannot go on: the model has no token that it allows.")
        return allowed
