"""Proposes what followed the latest tokens before: in the sequence itself, or in a recent answer with the same salt.

Tokens are kept as strings, one character each, so that all searching is done by `str.rfind`.
"""

import sys
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.ops import Batch, Ints
from ledgerserve.model_executor.drafters.base import Drafter, Proposals, known_tokens
from ledgerserve.protocol.step import NewSequence, StepPlan

_MATCH_LENGTHS = (2, 3, 5, 8, 16, 32)
_KEY_TOKENS = 3  # An answer is found by this many of its tokens.
_REMEMBERED_TOKENS = 2**17  # Over all salts. Each takes about 130 bytes.
_LONGEST_ANSWER = 2**13  # Indexing one holds up the step loop, for about 0.2 microseconds a token.
_ANSWER_OVERHEAD = 4  # In tokens.


class NgramMatch(NamedTuple):
    length: int
    sequel: str


def longest_match(ending: str, text: str, most: int) -> NgramMatch:
    """Up to `most` tokens that follow the latest of the longest matches. It reads `text` at most once."""
    matched, end = 0, len(text) - 1
    for length in _MATCH_LENGTHS:
        if length > len(ending) or (found := text.rfind(ending[-length:], 0, end)) < 0:
            break
        matched, end = length, found + length
    return NgramMatch(matched, text[end : end + most] if matched else "")


class RecentAnswers:
    def __init__(self, capacity: int = _REMEMBERED_TOKENS) -> None:
        self._room = capacity
        self._answers: deque[tuple[str, str]] = deque()  # With their salts, oldest first.
        self._latest: dict[str, dict[str, str]] = {}  # By salt and key: the last answer that holds the key.

    def add(self, salt: str, answer: str) -> None:
        if len(answer) <= _KEY_TOKENS:
            return
        self._latest.setdefault(salt, {}).update(dict.fromkeys(_keys(answer), answer))
        self._answers.append((salt, answer))
        self._room -= _size(salt, answer)
        while self._room < 0:
            self._forget(*self._answers.popleft())

    def match(self, salt: str, ending: str, most: int) -> NgramMatch:
        answer = self._latest.get(salt, {}).get(ending[-_KEY_TOKENS:], "")
        return longest_match(ending, answer, most)

    def _forget(self, salt: str, answer: str) -> None:
        self._room += _size(salt, answer)
        latest = self._latest.pop(salt, {})
        for key in _keys(answer):
            if latest.get(key) is answer:
                del latest[key]
        if latest:
            # A dictionary never shrinks, and an idle salt would keep the memory of its busiest time.
            self._latest[salt] = dict(latest) if sys.getsizeof(latest) > 256 * len(latest) else latest


@dataclass(slots=True)
class _Sequence:
    salt: str
    prompt_len: int
    text: str = ""  # It catches up only when a proposal is wanted.


class NgramDrafter(Drafter):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self._adaptive = config.speculative_num_steps is None
        self._answers = RecentAnswers()
        self._sequences: dict[int, _Sequence] = {}
        self._ends = np.zeros(config.max_running_requests, np.int32)

    def add(self, new: NewSequence) -> None:
        self._sequences[new.slot] = _Sequence(new.salt, new.prompt_len)
        self._ends[new.slot] = 0

    def free_slot(self, slot: int) -> None:
        sequence, end = self._sequences.pop(slot), int(self._ends[slot])
        first = max(sequence.prompt_len - _KEY_TOKENS, end - _LONGEST_ANSWER, 0)
        self._answers.add(sequence.salt, _as_text(self._slots.tokens[slot, first:end]))

    def propose(self, plan: StepPlan) -> Proposals:
        return {
            draft.row: self._continue(plan.slots[draft.row], known_tokens(plan, draft.row), draft.depth)
            for draft in plan.drafts
        }

    def follow(self, batch: Batch, ends: Ints, cursors: Ints) -> None:
        self._ends[batch.slots] = ends

    def _continue(self, slot: int, known: int, depth: int) -> list[int]:
        sequence = self._sequences[slot]
        sequence.text += _as_text(self._slots.tokens[slot, len(sequence.text) : known])
        ending = sequence.text[-_MATCH_LENGTHS[-1] :]
        length, sequel = longest_match(ending, sequence.text, depth)
        sequel *= depth // max(len(sequel), 1) + 1  # A sequel that runs into the end of the text is a loop.
        if (answer := self._answers.match(sequence.salt, ending, depth)).length > length:
            length, sequel = answer
        # A short match is often a coincidence, and does not go on for long.
        return list(map(ord, sequel[: min(depth, 2 * length) if self._adaptive else depth]))


def _as_text(tokens: Ints) -> str:
    return tokens.tobytes().decode("utf-32-le", "surrogatepass")


def _keys(answer: str) -> list[str]:
    return [answer[first : first + _KEY_TOKENS] for first in range(len(answer) - _KEY_TOKENS)]


def _size(salt: str, answer: str) -> int:
    return len(answer) + len(salt) // 32 + _ANSWER_OVERHEAD
