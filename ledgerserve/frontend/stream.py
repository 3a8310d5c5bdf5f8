"""The one output path: a scheduler's events in, deltas out."""

import asyncio
import base64
import codecs
import math
from array import array
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Protocol

from ledgerserve.config.settings import Config
from ledgerserve.frontend.generation import Delta, Finish, GenerationError, Score, Usage
from ledgerserve.frontend.limits import MAX_LOGPROBS, MAX_UNREAD_VALUES
from ledgerserve.frontend.prepare import Prepared
from ledgerserve.frontend.quota import current_account
from ledgerserve.frontend.stops import StopScanner
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.protocol.errors import UnavailableError
from ledgerserve.protocol.messages import Event, Finished, PromptScores, Routed, Started, Token
from ledgerserve.protocol.sampling import ExpertChoices, Logprobs

# In bytes: a token with its text, a scored token's objects, and one logprob with its id, packed and as JSON.
_TOKEN_BYTES, _SCORE_BYTES, _LOGPROB_BYTES, WRITTEN_LOGPROB_BYTES = 16, 256, 8, 48
_WAITING_TOKEN_BYTES = 512
_COPIES_OF_EXPERTS = 4  # As they came, as base64, and as JSON.
_CREDIT_BYTES = 512  # Taken from the quota beyond what is needed, so that most tokens need not touch it.
_DELTAS_PER_TURN = 16

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Outlet(Protocol):
    """Does with a delta what the stream's reader would, but at once."""

    def is_free(self) -> bool: ...

    def put(self, delta: Delta) -> None: ...


class Choice:
    """One sequence's output, decided token by token and kept until it is taken."""

    def __init__(self, index: int, prompt: Prepared, tokenizer: Tokenizer) -> None:
        self.index, self.prompt = index, prompt
        self.started: Started | None = None
        self.taken_tokens = 0
        self.dp_rank = 0
        self.matched: int | str | None = None
        self.finish: Finish | None = None
        self.weight_versions: list[tuple[int, str]] = []  # Each with the place of its first token in the output.

        request = prompt.request
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if request.skip_special_tokens else frozenset()
        self._shown, self._stop_token_ids = request.shown_token_ids, prompt.sampling.stop_token_ids
        self._utf8 = Utf8Decoder(errors="replace")  # For the scanner. Without one, `take` decodes.
        self._scanner = StopScanner(prompt.stops, keep_match=request.no_stop_trim) if prompt.stops else None
        self._text, self._token_ids = bytearray(), array("i")
        self._scores: list[Score] = []
        self._prompt_scores: list[Score] = []
        self._experts, self._expert_bytes = bytearray(), 0  # The second is a token's.
        if request.score_from == 0:
            self._prompt_scores.append(Score(prompt.tokens[0], tokenizer.token_bytes(prompt.tokens[0])))

    @property
    def cached_tokens(self) -> int:
        return self.started.cached_tokens if self.started else 0

    @property
    def untaken_tokens(self) -> int:
        return len(self._token_ids)

    def add_prompt_scores(self, scores: list[Logprobs]) -> None:
        start = (self.prompt.request.score_from or 0) + len(self._prompt_scores)
        for token_id, logprobs in zip(self.prompt.tokens[start : start + len(scores)], scores, strict=True):
            self._prompt_scores.append(Score(token_id, self._tokenizer.token_bytes(token_id), logprobs))

    def add_experts(self, choices: ExpertChoices) -> int:
        """Gives the bytes that it has grown by."""
        before, self._expert_bytes = len(self._experts), len(choices.ids) // choices.tokens
        start = (choices.first - (self.prompt.request.experts_from or 0)) * self._expert_bytes
        self._experts[start : start + len(choices.ids)] = choices.ids
        return len(self._experts) - before

    def routed_experts(self) -> str | None:
        """As SGLang writes them, for all tokens but the last. None if it was aborted before those were computed."""
        first = self.prompt.request.experts_from or 0
        tokens = max(len(self.prompt.tokens) + self.taken_tokens - 1 - first, 0)
        if tokens * (self._expert_bytes or 1) > len(self._experts):
            return None
        return base64.b64encode(self._experts[: tokens * self._expert_bytes]).decode()

    def note_version(self, version: str) -> None:
        """That of the next token."""
        if not self.weight_versions or self.weight_versions[-1][1] != version:
            self.weight_versions.append((self.taken_tokens + len(self._token_ids), version))

    def add_token(self, token_id: int, logprobs: Logprobs | None) -> None:
        skipped = token_id in self._skipped and token_id not in self._shown
        raw = b"" if skipped else self._tokenizer.token_bytes(token_id)
        self._token_ids.append(token_id)
        if logprobs is not None:
            self._scores.append(Score(token_id, raw, logprobs))
        if token_id in self._stop_token_ids:
            self.matched = token_id
            if not self.prompt.request.no_stop_trim:
                return
        if self._scanner is None:
            self._text += raw
            return
        piece, least = self._utf8.decode(raw), self.prompt.sampling.min_new_tokens
        if text := self._tokenizer.token_text(token_id) if skipped else piece:
            may_stop = self.matched is None and self.taken_tokens + len(self._token_ids) > least
            piece = self._scanner.feed(text, may_stop=may_stop, skipped=skipped)
            if self._scanner.matched is not None:
                self.matched = self._scanner.matched
        self._text += piece.encode()

    def end(self, event: Finished) -> None:
        if self._scanner is not None and not isinstance(self.matched, str):
            self._text += (self._scanner.withheld + self._utf8.decode(b"", final=True)).encode()
        if self.matched is not None:
            self.finish = Finish("stop", self.matched, event.retractions, acceptance=event.acceptance)
        else:
            reason = "abort" if event.reason == "error" else event.reason
            self.finish = Finish(reason, None, event.retractions, event.message, event.acceptance)

    def take(self) -> Delta:
        self.taken_tokens += len(self._token_ids)
        text, decoded = codecs.utf_8_decode(self._text, "replace", self.finish is not None)
        delta = Delta(
            self.index,
            text,
            self._token_ids.tolist(),
            self._scores,
            self._prompt_scores,
            self.taken_tokens,
            self.cached_tokens,
            self.finish,
            self.dp_rank,
        )
        del self._text[:decoded], self._token_ids[:]
        self._scores, self._prompt_scores = [], []
        return delta


class Stream:
    """The deltas of one submitted request. Unless it is streaming, each choice gives one, which holds everything.

    Iterating raises GenerationError if a choice fails. Leaving early aborts every choice; whoever may not get as far
    as iterating must call `close`.
    """

    def __init__(
        self,
        prompts: Sequence[Prepared],
        tokenizer: Tokenizer,
        abort: Callable[[list[int], bool], None],
        *,
        streaming: bool,
        bounded: bool,
    ) -> None:
        """`abort` takes the indices of choices, and whether their answers are complete. Raises UnavailableError."""
        self._account, self._untaken_bytes, self._credit_bytes = current_account(), 0, 0
        # A prompt's scores go out in one event, which is held as text too.
        per_logprob = _LOGPROB_BYTES + WRITTEN_LOGPROB_BYTES * streaming
        self._account.output.reserve(
            sum(_SCORE_BYTES * p.scored_tokens + per_logprob * p.prompt_logprobs for p in prompts)
        )
        self.prompts, self.has_patterns = prompts, any(prompt.stops.patterns for prompt in prompts)
        self.choices: list[Choice] = []
        self._first_choices: list[Choice] = []
        for prompt in prompts:
            start = len(self.choices)
            self.choices += [Choice(start + sample, prompt, tokenizer) for sample in range(prompt.request.n)]
            self._first_choices.append(self.choices[start])
        self._abort, self._streaming, self.running = abort, streaming, set(range(len(self.choices)))
        self._ready: dict[int, Choice] = {}
        self._loop, self._wake, self._reader_waits = asyncio.get_running_loop(), asyncio.Event(), False
        # Waking the reader costs more than all else that a chunk needs. This takes a lone choice's deltas while the
        # reader waits, but for the last.
        self.outlet: Outlet | None = None
        self._failure: Exception | None = None
        self._unread_values = 0
        self._most_unread = (MAX_UNREAD_VALUES if streaming else MAX_LOGPROBS) if bounded else math.inf
        self._prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        self._completion_tokens = 0

    @property
    def usage(self) -> Usage:
        """Of the deltas given out so far."""
        return Usage(self._prompt_tokens, sum(c.cached_tokens for c in self._first_choices), self._completion_tokens)

    def cache_sources(self, config: Config) -> dict[str, int | str] | None:
        return cache_sources(config, self._first_choices)

    async def __aiter__(self) -> AsyncGenerator[Delta, None]:
        try:
            while self.running or self._ready or self._failure:
                if self._failure is not None:
                    raise self._failure
                if not self._ready:
                    self._wake.clear()
                    self._reader_waits = True
                    await self._wake.wait()
                    self._reader_waits = False
                    continue
                ready, self._ready = self._ready, {}
                taken_bytes, self._untaken_bytes = self._untaken_bytes, 0
                if self._streaming:
                    self._unread_values = 0
                # All are taken at once: a choice that ended while we were suspended would else report it twice.
                for count, delta in enumerate([choice.take() for choice in ready.values()], 1):
                    self._completion_tokens += len(delta.token_ids)
                    yield delta
                    if count % _DELTAS_PER_TURN == 0:  # Sending lets others run only if the socket is full.
                        await asyncio.sleep(0)
                if self._streaming:
                    self._give_back(taken_bytes)
        finally:
            self.outlet = None
            self.close()

    async def collect(self) -> list[Delta]:
        """The whole choices of a request that is not streaming, in order."""
        assert not self._streaming
        return sorted([delta async for delta in self], key=lambda delta: delta.index)

    def close(self) -> None:
        """Ends the choices that still run, with the finish reason "abort"."""
        if self.running:
            self._abort(list(self.running), False)

    def reserve(self, size: int) -> None:
        """For output that is kept until the request ends. Without room for it, the stream fails."""
        try:
            self._account.output.reserve(size)
        except UnavailableError as error:
            self._account.output.add(size)
            self._fail(GenerationError(str(error), 503))

    def hold(self, event: Event) -> int:
        """Reserves room for an event that may wait to be heard. Gives what `hear` is to release as `held`."""
        if not isinstance(event, Token):
            return 0
        self.reserve(size := _WAITING_TOKEN_BYTES + _LOGPROB_BYTES * (event.logprobs.count if event.logprobs else 0))
        return size

    def hear(self, index: int, event: Event, held: int = 0) -> None:
        if held:
            self._account.output.add(-held)
        choice = self.choices[index]
        if isinstance(event, Token):
            if choice.matched is None and self._failure is None and self._account.is_open:
                self._hear_token(choice, event)
        elif isinstance(event, Started):
            choice.started, choice.dp_rank = event, event.dp_rank
        elif isinstance(event, PromptScores):
            if self._failure is None:
                choice.add_prompt_scores(event.logprobs)
        elif isinstance(event, Routed):
            if self._failure is None and self._account.is_open:
                self.reserve(_COPIES_OF_EXPERTS * choice.add_experts(event.choices))
        elif isinstance(event, Finished):
            self.running.remove(index)
            if event.reason == "error" and choice.matched is None:
                self._fail(GenerationError(event.message, event.status))
            choice.end(event)
            self._ready[index] = choice
            self._wake.set()

    def _hear_token(self, choice: Choice, event: Token) -> None:
        if event.weight_version is not None:
            choice.note_version(event.weight_version)
        try:
            choice.add_token(event.token, event.logprobs)
        except (TimeoutError, MemoryError):
            self._fail(GenerationError("`stop_regex` takes too long to match. Use a simpler pattern.", 400))
            return
        if isinstance(choice.matched, str):
            self._abort([choice.index], True)
        if self._streaming and choice.untaken_tokens >= choice.prompt.stream_interval:
            if self.outlet is None:
                self._wake.set()
            elif not self._ready:  # Not at once, since this turn may bring more tokens, or the end.
                self._loop.call_soon(self._use_outlet)
            self._ready[choice.index] = choice
        logprobs = event.logprobs.count if event.logprobs else 0
        size = _TOKEN_BYTES + _SCORE_BYTES + _LOGPROB_BYTES * logprobs if logprobs else _TOKEN_BYTES
        self._untaken_bytes += size
        self._credit_bytes -= size
        # While its connection takes bytes, it is the server that is behind.
        is_kept = not self._streaming or self._account.is_blocked
        if self._credit_bytes < 0:
            more, self._credit_bytes = _CREDIT_BYTES - self._credit_bytes, _CREDIT_BYTES
            (self.reserve if is_kept else self._account.output.add)(more)
        if is_kept:
            self._unread_values += logprobs + self._streaming
            if self._unread_values > self._most_unread:
                self._fail(_overflow(self._streaming))

    def _use_outlet(self) -> None:
        outlet = self.outlet
        if not (outlet and self._reader_waits and self.running and self._ready and outlet.is_free()) or self._failure:
            self._wake.set()
            return
        delta = self._ready.popitem()[1].take()
        self._completion_tokens += len(delta.token_ids)
        self._give_back(self._untaken_bytes)
        self._untaken_bytes = 0
        try:
            outlet.put(delta)
        except Exception as error:  # noqa: BLE001 - The reader raises it.
            self._fail(error)

    def _give_back(self, size: int) -> None:
        self._credit_bytes += size
        if self._credit_bytes > 2 * _CREDIT_BYTES:
            self._account.output.add(_CREDIT_BYTES - self._credit_bytes)
            self._credit_bytes = _CREDIT_BYTES

    def _fail(self, failure: Exception) -> None:
        if self._failure is None:
            self._failure = failure
            for choice in self.choices:  # A client that does not read would else keep it here.
                choice.take()
            self._account.output.add(-self._untaken_bytes)
            self.close()
            self._wake.set()


def cache_sources(config: Config, choices: Sequence[Choice]) -> dict[str, int | str] | None:
    """SGLang's `cached_tokens_details`. None without a hit."""
    hits = [choice.started for choice in choices if choice.started and choice.started.cached_tokens]
    if not hits:
        return None
    host, storage = sum(hit.from_host for hit in hits), sum(hit.from_storage for hit in hits)
    sources: dict[str, int | str] = {"device": sum(hit.cached_tokens for hit in hits) - host - storage, "host": host}
    if config.hicache_storage_backend:
        sources |= {"storage": storage, "storage_backend": config.hicache_storage_backend}
    return sources


def _overflow(streaming: bool) -> GenerationError:
    if streaming:
        message = f"The client left more than {MAX_UNREAD_VALUES} tokens and logprobs unread. Read as they come."
        return GenerationError(message, 408)
    return GenerationError(f"The reply would hold more than {MAX_LOGPROBS} logprobs. Stream it, or ask for fewer.", 400)
