"""Compiles a request's stop regexes, each once, after it is known how large they would be."""

import math
import time
from collections.abc import Mapping
from typing import Any

import regex
from regex import _regex_core

from ledgerserve.frontend.limits import MAX_STOP_REGEX_PARTS, MAX_STOP_REGEX_REPEATS
from ledgerserve.protocol.errors import RequestError

syntax: Any = _regex_core  # Its stubs leave out the parser.

BYTES_PER_PART = 256
# Searches run on the event loop. A request's patterns start with this much time, and each search earns them a little.
_BUDGET_S = 0.1
_ALLOWANCE_S = 0.0005
_COUNTED_REPEAT = regex.compile(r"\{0*(\d+)")
_VERBOSE_FLAG = regex.compile(r"\(\?[\w-]*x")
_FOLDED_SET_PARTS = 512  # Under full case folding, a set becomes a choice between a hundred strings.
_UNUSABLE = (regex.error, ValueError, KeyError, RecursionError, TimeoutError, MemoryError, OverflowError)


class StopPatterns:
    """Those of all the prompts of one request. `compile` must come before `search`."""

    def __init__(self, params: Mapping[str, str]) -> None:
        """`params` gives the field that each pattern stands in."""
        self._params, self._budget_s = params, _BUDGET_S
        self._compiled: dict[str, regex.Pattern[str]] = {}

    def measure(self) -> int:
        """The parts that they would compile to. Raises RequestError."""
        parts = 0
        for pattern, param in self._params.items():
            _check_repeats(pattern, param)
            try:
                parts += len(pattern) + _compiled_parts(pattern)
            except _UNUSABLE as error:
                raise _unusable(param, error) from error
            if parts > MAX_STOP_REGEX_PARTS:
                raise RequestError(
                    f"With its repeats written out, `{param}` comes to more than {MAX_STOP_REGEX_PARTS} parts. Lower "
                    "the counts, nest fewer repeats, or use * for long runs.",
                    param,
                )
        return parts

    def compile(self) -> None:
        for pattern, param in self._params.items():
            try:
                self._compiled[pattern] = regex.compile(pattern)
                matches_nothing = self.search(pattern, "", 0, partial=False)
            except _UNUSABLE as error:
                raise _unusable(param, error) from error
            finally:
                regex.purge()  # Even with its cache turned off, the library would keep every pattern's text.
            if matches_nothing:
                message = f"`{param}` matches the empty text, so it would stop at once. Require a character."
                raise RequestError(message, param)

    def search(self, pattern: str, text: str, start: int, *, partial: bool) -> tuple[int, int] | None:
        """Raises TimeoutError once the patterns have spent their time."""
        if self._budget_s <= 0:
            raise TimeoutError
        began = time.thread_time()
        # Releasing the GIL for so short a search would only mean waiting to get it back.
        match = self._compiled[pattern].search(text, start, partial=partial, concurrent=False, timeout=_BUDGET_S)
        self._budget_s = min(_BUDGET_S, self._budget_s + _ALLOWANCE_S - (time.thread_time() - began))
        return None if match is None else match.span()


def _check_repeats(pattern: str, param: str) -> None:
    repeats = math.prod(max(1, int(count)) for count in _COUNTED_REPEAT.findall(pattern))
    if repeats > MAX_STOP_REGEX_REPEATS or _VERBOSE_FLAG.search(pattern):
        raise RequestError(
            f"`{param}` may not use verbose mode, and its counted repeats may multiply to at most "
            f"{MAX_STOP_REGEX_REPEATS}. Use + or * for long runs.",
            param,
        )


def _compiled_parts(pattern: str) -> int:
    """By the library's own parser, which is not public: another could be made to read a pattern differently."""
    flags = 0
    while True:
        source = syntax.Source(pattern)
        info = syntax.Info(flags, source.char_type, {})
        info.guess_encoding = regex.UNICODE
        try:
            tree = syntax._parse_pattern(source, info)
        except syntax._UnscopedFlagSet:
            flags = info.global_flags
        else:
            return _parts(tree) * (1 + len(info.group_calls))  # A group that is called may be compiled again.


def _parts(node: object) -> int:
    if isinstance(node, list | tuple):
        return sum(map(_parts, node))
    if not isinstance(node, syntax.RegexBase):
        return 0
    if isinstance(node, syntax.Grapheme):
        return 8
    inner = sum(_parts(value) for name, value in vars(node).items() if not name.startswith("_"))
    if isinstance(node, syntax.GreedyRepeat):  # Every kind of repeat. So each level of (x+)+ doubles the size.
        inner *= 1 + node.min_count
    folds = isinstance(node, syntax.SetBase | syntax.Range) and node.case_flags == syntax.FULLIGNORECASE
    return inner + (_FOLDED_SET_PARTS if folds else 1)


def _unusable(param: str, error: Exception) -> RequestError:
    return RequestError(f"`{param}` is not a usable regular expression: {error or type(error).__name__}.", param)
