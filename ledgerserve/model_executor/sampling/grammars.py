"""Grammars, compiled off the step loop with the model's vocabulary."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from ledgerserve.architectures.files import tokenizer_json
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.protocol.errors import RequestError


@dataclass(eq=False)
class CompiledGrammar:
    """A matcher at its start, which sequences copy."""

    matcher: LLMatcher
    tokenizer: LLTokenizer
    vocab_size: int  # The model's, which may be less than the tokenizer's.
    failed: bool = False  # The copies share a lexer, and one that has reached a limit stays broken.


class Grammars:
    def __init__(self, tokenizer_folder: Path, spec: ModelSpec) -> None:
        self._vocab_size = spec.vocab_size
        self._compiling: WeakValueDictionary[str, Future[object]] = WeakValueDictionary()
        self._compiled: WeakValueDictionary[str, CompiledGrammar] = WeakValueDictionary()
        # Two threads, so that one huge grammar does not hold up all the small ones.
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="grammar")
        # Built while the weights load. It holds the GIL, so on first use it would freeze every running stream.
        self._tokenizer = self._threads.submit(_build_tokenizer, tokenizer_folder, spec)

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
        if (compiled := self._compiled.get(grammar)) is not None and not compiled.failed:
            done: Future[object] = Future()
            done.set_result(compiled)
            return done
        # The choices of one request share a future, or they would take both threads to do the same work.
        if (future := self._compiling.get(grammar)) is None or future.done():
            future = self._compiling[grammar] = self._threads.submit(self.get, grammar)
        return future

    def get(self, grammar: str) -> CompiledGrammar:
        if (compiled := self._compiled.get(grammar)) is not None and not compiled.failed:
            return compiled
        if refusal := self.refusal():
            raise RequestError(refusal)
        tokenizer = self._tokenizer.result()
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # The first mask is by far the slowest, and copies inherit the work.
        if matcher.is_error():
            raise RequestError(f"The grammar cannot be used: {refusal_of(matcher)}")
        compiled = self._compiled[grammar] = CompiledGrammar(matcher, tokenizer, self._vocab_size)
        return compiled


def refusal_of(matcher: LLMatcher) -> str:
    """Why a matcher has failed, and what to do about it."""
    reason = matcher.get_error().removesuffix("<non-verbose/>").strip()[:500]
    return f"{reason}. Simplify the pattern or schema: nested and counted repeats cost the most."


def _build_tokenizer(folder: Path, spec: ModelSpec) -> LLTokenizer:
    if spec.pooling:
        raise RequestError("the model generates nothing")
    source = tokenizer_json(folder)
    document = msgspec.json.decode(source, type=dict[str, Any])
    # Where the model names no end token, llguidance looks for one by name.
    end_tokens = list(spec.eos_token_ids) or LLTokenizer(source.lstrip()).eos_tokens
    _rename_special_tokens(document)
    source = msgspec.json.encode(document).decode()
    del document
    try:
        return LLTokenizer(source, n_vocab=spec.vocab_size, eos_token=end_tokens)
    except ValueError:  # Some tokenizers have tokens that the model lacks.
        return LLTokenizer(source, eos_token=end_tokens)


def _rename_special_tokens(tokenizer: dict[str, Any]) -> None:
    """Gives them names that no text has. Grammars know them by id.

    llguidance tokenizes the text that a grammar forces, and fails if that yields a token which it holds to be special.
    Its option `no_forcing` avoids that too, but lets the model cut all forced text into tokens that it has never seen.
    """
    names = {}
    for token in tokenizer.get("added_tokens") or ():
        if token["special"] or (token["content"].startswith("<") and token["content"].endswith(">")):
            names[token["content"]] = name = f"<\ufdd0{token['id']}>"
            token.update(content=name, normalized=False)
    model = tokenizer.get("model") or {}
    if isinstance(vocab := model.get("vocab", {}), list):
        model["vocab"] = [(names.get(text, text), score) for text, score in vocab]
    elif renamed := names.keys() & vocab.keys():
        vocab.update({names[text]: vocab.pop(text) for text in renamed})
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", ()))
        model["merges"] = [pair for pair in pairs if renamed.isdisjoint((*pair, "".join(pair)))]
        if model.get("unk_token") in renamed:
            model["unk_token"] = names[model["unk_token"]]
