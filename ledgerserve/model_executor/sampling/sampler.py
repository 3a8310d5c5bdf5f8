"""From logits to each sequence's next token. Only sequences with rules or logprobs cost any Python of their own."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import msgspec
import numpy as np
import torch

from ledgerserve.model_executor.backends.base import FAILED, Backend, Bits, Draws, noise_keys, noise_stream
from ledgerserve.model_executor.backends.ops import Ints
from ledgerserve.model_executor.host_memory import lazy_zeros
from ledgerserve.model_executor.sampling.grammars import Grammars
from ledgerserve.model_executor.sampling.logit_rules import Biases, LogitRules, apply_rules, edits_logits, reads_tokens
from ledgerserve.model_executor.sampling.masks import Matcher
from ledgerserve.model_executor.sampling.scoring import NOT_FINITE, Scoring
from ledgerserve.protocol.errors import Failure, RequestError
from ledgerserve.protocol.sampling import Logprobs, Sampling
from ledgerserve.protocol.step import NewSequence

# Below these, sampling is greedy. With the cap, they keep every setting a normal float32.
_LEAST_TEMPERATURE, _LEAST_TOP_P, _MOST_TEMPERATURE = 1e-5, 1e-9, 1e30


class Drawing(NamedTuple):
    """Tokens that the device may still be working on."""

    slots: Ints
    positions: Ints
    tokens: Ints
    failures: dict[int, Failure]
    reported: list[int]  # The rows that `scoring` is about.
    scoring: Scoring | None


class Sampled(NamedTuple):
    """The dictionaries are keyed by row of the logits."""

    tokens: list[int]
    logprobs: dict[int, Logprobs]
    failures: dict[int, Failure]


class Sampler:
    def __init__(
        self,
        backend: Backend[Any, Any],
        grammars: Grammars,
        histories: Ints,
        vocab_size: int,
        *,
        tempered: bool = False,
    ) -> None:
        """`histories` holds each slot's tokens. The sampler appends to it: a placeholder, and later the token.

        `tempered` logprobs are those of the distribution that top-k, top-p and min-p then cut.
        """
        self._backend, self._grammars, self._histories, self._vocab_size = backend, grammars, histories, vocab_size
        slots, self._tempered = len(histories), tempered
        self._temperature, self._top_p, self._min_p = np.zeros((3, slots), np.float32)
        self._top_k, self._streams = np.zeros(slots, np.int32), np.zeros(slots, np.uint64)
        self._random: set[int] = set()
        self._reading: set[int] = set()
        self._rules: dict[int, LogitRules] = {}
        self._biases: WeakValueDictionary[bytes, Biases] = WeakValueDictionary()
        self._reporting: dict[int, Sampling] = {}
        self._matchers: dict[int, Matcher] = {}
        self._prompt_lens: dict[int, int] = {}  # Of the slots that have a matcher.
        self._bad_grammars: dict[int, Failure] = {}
        self._mask_thread = ThreadPoolExecutor(1, thread_name_prefix="masks")
        self._masking: Future[None] | None = None
        self._copied_logits = torch.empty(0)
        self._unread_guesses: list[tuple[Ints, Ints]] = []  # Placeholders, and where their tokens will arrive.

    def add(self, new: NewSequence) -> None:
        slot, sampling = new.slot, new.sampling
        greedy = sampling.temperature < _LEAST_TEMPERATURE or sampling.top_k == 1 or sampling.top_p < _LEAST_TOP_P
        self._temperature[slot] = 0 if greedy else min(sampling.temperature, _MOST_TEMPERATURE)
        self._top_k[slot] = sampling.top_k if sampling.top_k < self._vocab_size else 0
        self._top_p[slot], self._min_p[slot] = sampling.top_p, sampling.min_p
        if not greedy:
            self._random.add(slot)
            self._streams[slot] = noise_stream(sampling.seed, sampling.choice)
        if edits_logits(sampling):
            if (biases := self._biases.get(sampling.logit_bias)) is None:
                biases = self._biases[sampling.logit_bias] = Biases(sampling.logit_bias)
            # A worker in another process gets a new copy with each step that admits one of the choices.
            sampling = msgspec.structs.replace(sampling, logit_bias=biases.packed)
            self._rules[slot] = LogitRules(sampling, biases, new.prompt_len)
        if reads_tokens(sampling):
            self._reading.add(slot)
        if sampling.grammar is not None:
            self._add_matcher(new, sampling.grammar)
        if sampling.logprobs:
            self._reporting[slot] = sampling

    def free_slot(self, slot: int) -> None:
        self._random.discard(slot)
        self._reading.discard(slot)
        for by_slot in (self._rules, self._reporting, self._matchers, self._prompt_lens, self._bad_grammars):
            by_slot.pop(slot, None)

    def reads_tokens(self, slots: list[int]) -> bool:
        """Whether `draw` for these slots must come after `read` of all their earlier draws."""
        return bool(self._reading) and not self._reading.isdisjoint(slots)

    def start_masks(self, slots: Ints, positions: Ints) -> None:
        """Has a thread compute the masks that `draw` will need. The tokens before `positions` must be known."""
        if rows := _rows_in(self._matchers, slots):
            self._wait_for_masks()
            self._masking = self._mask_thread.submit(Matcher.compute_masks, self._outputs(slots[rows], positions[rows]))

    def draw(self, logits: torch.Tensor, slots: Ints, positions: Ints) -> Drawing:
        """Row i gives the token at `positions[i]` of `slots[i]`. The logits are used up. Waits only for masks."""
        backend = self._backend
        reported = _rows_in(self._reporting, slots)
        # The model's own logprobs need a copy from before the rules.
        edited = reported and not self._tempered and (_rows_in(self._rules, slots) or self._matchers)
        untouched = self._copy_rows(logits, reported) if edited else None
        failures = self._apply_rules(logits, slots, positions)
        tokens = backend.sample(logits, self._draws(slots, positions))
        placeholder_tokens = backend.placeholder_tokens(tokens)
        scoring = None
        if reported:
            samplings = [self._reporting[slots[row]] for row in reported]
            scored = self._as_drawn(logits, reported, slots) if untouched is None else untouched
            scoring = Scoring(backend, scored, placeholder_tokens[reported], samplings)
        self._histories[slots, positions] = placeholder_tokens
        return Drawing(slots, positions, tokens, failures, reported, scoring)

    def read(self, drawing: Drawing) -> Sampled:
        """Once the device has got this far."""
        slots, positions, drawn, failures, reported, scoring = drawing
        if self._backend.asynchronous:
            # A step that is already planned may feed a failed row's token to the model, so it must be a real one.
            self._histories[slots, positions] = np.maximum(drawn, 0)
        tokens = drawn.tolist()
        if FAILED in tokens:
            failures = dict.fromkeys(np.flatnonzero(drawn == FAILED).tolist(), Failure(NOT_FINITE)) | failures
        if scoring is None:
            return Sampled(tokens, {}, failures)
        scores = zip(reported, scoring.read(), strict=True)
        return Sampled(tokens, {row: one for row, one in scores if one and row not in failures}, failures)

    def guess(self, logits: torch.Tensor, slots: Ints, positions: Ints) -> list[tuple[int, float]]:
        """Draws from a drafter's logits with the same rules and noise. Gives each token, or FAILED, and its logprob."""
        backend = self._backend
        failures = self._apply_rules(logits, slots, positions)
        tokens = backend.sample(logits, self._draws(slots, positions))
        scores = backend.logprobs(logits, backend.placeholder_tokens(tokens)[:, None], 0)
        backend.mark().wait()
        self._histories[slots, positions] = np.maximum(tokens, 0)
        if failures:
            tokens[list(failures)] = FAILED
        return list(zip(tokens.tolist(), scores.of_ids[:, 0].tolist(), strict=True))

    def guess_unread(self, logits: torch.Tensor, slots: Ints, positions: Ints) -> list[int]:
        """As `guess`, for slots that read no tokens, but it does not wait. Gives placeholders, for `read_guesses`."""
        self._apply_rules(logits, slots, positions)
        tokens = self._backend.sample(logits, self._draws(slots, positions))
        self._histories[slots, positions] = placeholders = self._backend.placeholder_tokens(tokens)
        self._unread_guesses.append((placeholders, tokens))
        return list(placeholders.tolist())

    def read_guesses(self, proposals: Iterable[list[int]]) -> None:
        """Once the device has got this far: puts the tokens in their placeholders' places."""
        unread, self._unread_guesses = self._unread_guesses, []
        read = {at: max(token, 0) for own in unread for at, token in zip(*(x.tolist() for x in own), strict=True)}
        for tokens in proposals if read else ():
            tokens[:] = [read.get(token, token) for token in tokens]

    @contextmanager
    def supposing(self, slots: list[int]) -> Iterator[None]:
        """Within it, these slots' grammars may read tokens that will turn out to be wrong."""
        self._wait_for_masks()
        true = {slot: self._matchers[slot] for slot in slots if slot in self._matchers}
        self._matchers |= {slot: matcher.fork() for slot, matcher in true.items()}
        try:
            yield
        finally:
            self._matchers |= true

    def _as_drawn(self, logits: torch.Tensor, rows: list[int], slots: Ints) -> torch.Tensor:
        """These rows, which it uses up. A greedy one is scored at temperature 1, as in SGLang."""
        own = logits if len(rows) == len(slots) else self._copy_rows(logits, rows)
        if not self._tempered:
            return own
        temperature = self._temperature[slots[rows], None]
        temperature[temperature == 0] = 1
        return own.sub_(own.amax(1, keepdim=True)).div_(self._backend.upload(temperature))

    def _copy_rows(self, logits: torch.Tensor, rows: list[int]) -> torch.Tensor:
        index = self._backend.upload(np.array(rows))
        if not logits.is_cpu:
            return logits[index]
        # Allocated anew for each step, it would leave holes of ten times its size in the heap.
        if len(self._copied_logits) < len(rows):
            self._copied_logits = torch.from_numpy(lazy_zeros((2 * len(rows), logits.shape[1]), np.float32))
        return torch.index_select(logits, 0, index, out=self._copied_logits[: len(rows)])

    def _add_matcher(self, new: NewSequence, grammar: str) -> None:
        try:
            self._matchers[new.slot] = Matcher(self._grammars.get(grammar), new.sampling)
            self._prompt_lens[new.slot] = new.prompt_len
        except RequestError as error:
            self._bad_grammars[new.slot] = Failure(str(error), error.status)

    def _apply_rules(self, logits: torch.Tensor, slots: Ints, positions: Ints) -> dict[int, Failure]:
        """Penalties and biases, then grammars. Gives the rows that fail."""
        if ruled := _rows_in(self._rules, slots):
            own = {row: (self._rules[slots[row]], self._histories[slots[row], : positions[row]]) for row in ruled}
            apply_rules(self._backend, logits, own)
        failures = {row: self._bad_grammars[slots[row]] for row in _rows_in(self._bad_grammars, slots)}
        if not (rows := _rows_in(self._matchers, slots)):
            return failures
        self._wait_for_masks()
        outputs = self._outputs(slots[rows], positions[rows])
        Matcher.compute_masks(outputs)  # Those that were not started: after a proposal, or for one.
        masks: dict[int, Bits] = {}
        for row, (matcher, _) in zip(rows, outputs, strict=True):
            if isinstance(matcher.mask, Failure):
                failures[row] = matcher.mask
            else:
                masks[row] = matcher.mask
        if masks:
            self._backend.mask(logits, masks)
        return failures

    def _outputs(self, slots: Ints, positions: Ints) -> list[tuple[Matcher, Ints]]:
        return [
            (self._matchers[slot], self._histories[slot, self._prompt_lens[slot] : position])
            for slot, position in zip(slots.tolist(), positions.tolist(), strict=True)
        ]

    def _wait_for_masks(self) -> None:
        masking, self._masking = self._masking, None
        if masking is not None:
            masking.result()

    def _draws(self, slots: Ints, positions: Ints) -> Draws:
        keys = noise_keys(self._streams.take(slots), positions) if self._random else np.zeros(len(slots), np.uint32)
        return Draws(
            self._temperature.take(slots),
            self._top_k.take(slots),
            self._top_p.take(slots),
            self._min_p.take(slots),
            keys,
        )


def _rows_in(by_slot: dict[int, Any], slots: Ints) -> list[int]:
    return [row for row, slot in enumerate(slots.tolist()) if slot in by_slot] if by_slot else []
