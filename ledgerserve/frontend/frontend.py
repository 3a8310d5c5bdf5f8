"""Where every request enters, from a route or from `Engine`. It knows no HTTP, and all that it holds is its own."""

import asyncio
import itertools
import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.frontend.generation import Generation
from ledgerserve.frontend.limits import MAX_SEQUENCES
from ledgerserve.frontend.prepare import Preparer, check_size, read_sampling_defaults
from ledgerserve.frontend.stream import Stream
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.protocol.control import AbortSequences, Controller, SubmitRequest
from ledgerserve.protocol.errors import RequestError, UnavailableError
from ledgerserve.protocol.messages import Event

T = TypeVar("T")

_INLINE_CHARS = 2048  # About a millisecond of tokenizing.
_ORDINARY_CHARS = 2**16


class Frontend:
    def __init__(
        self,
        config: Config,
        spec: ModelSpec,
        model_folder: Path,
        tokenizer: Tokenizer,
        controller: Controller,
        *,
        bounded: bool = True,
    ) -> None:
        """`bounded` False lifts the limits on a request's size, which only protect one client from another."""
        self.config, self.spec, self.tokenizer, self.controller, self.bounded = (
            config,
            spec,
            tokenizer,
            controller,
            bounded,
        )
        self.sampling_defaults = read_sampling_defaults(config, model_folder)
        self._number, self._keys = controller.attach(self._hear), itertools.count()
        self._streams: dict[int, Stream] = {}
        # No two front ends draw the same seeds, and --random-seed is below 2**63.
        self._seeds = random.Random(None if config.random_seed is None else config.random_seed + (self._number << 63))
        self._disaggregation = None
        if config.disaggregation_mode != "null":
            from ledgerserve.frontend.disaggregation import Disaggregation  # Its imports would slow every other start.

            self._disaggregation = Disaggregation(config)
        # Tokenizing takes some hundred bytes a character, so the very large take turns, in a line of their own.
        self._large_jobs = ThreadPoolExecutor(1, thread_name_prefix="large-prompts")

    @property
    def preparer(self) -> Preparer:
        return Preparer(
            self.config, self.spec, self.tokenizer, self.sampling_defaults, self.controller.status().pool_tokens
        )

    async def generate(self, requests: Sequence[Generation], *, streaming: bool) -> Stream:
        """Validates and submits all the prompts or none. Raises RequestError or UnavailableError."""
        if self.bounded:
            _check_counts(requests)
        if self._disaggregation is None:
            return await self._submit(requests, streaming=streaming)
        requests = self._disaggregation.pair(requests)
        try:
            return await self._submit(requests, streaming=streaming)
        except (RequestError, UnavailableError) as error:
            self._disaggregation.decline(
                (kv_transfer for request in requests for kv_transfer in request.kv_transfers), str(error)
            )
            raise

    async def _submit(self, requests: Sequence[Generation], *, streaming: bool) -> Stream:
        preparer, seeds = self.preparer, [self._seeds.getrandbits(64) for _ in requests]
        dp_ranks = len(self.controller.status().reports)
        for request in requests:
            _check_rank(request, dp_ranks)
            if isinstance(request.prompt, str):
                preparer.refuse_hopeless(len(request.prompt), request.name("prompt"))
        prompts = await self.run_sized(sum(map(_cost_in_chars, requests)), lambda: preparer.prepare(requests, seeds))
        if self.bounded:
            check_size(prompts)
        key, sequences = next(self._keys), [sequence for prompt in prompts for sequence in prompt.sequences()]
        stream = self._streams[key] = Stream(
            prompts, self.tokenizer, partial(self._abort, key), streaming=streaming, bounded=self.bounded
        )
        rids, ranks = [choice.prompt.rid for choice in stream.choices], None
        try:
            ranks = await self.controller.submit(SubmitRequest(self._number, key, sequences, rids, streaming))
        finally:
            if not ranks:
                del self._streams[key]
        if ranks is None:  # The pool has shrunk meanwhile.
            return await self._submit(requests, streaming=streaming)
        for choice, rank in zip(stream.choices, ranks, strict=True):
            choice.dp_rank = rank
        return stream

    async def run_sized(self, chars: int, job: Callable[[], T]) -> T:
        """Runs a job that costs as much as tokenizing this much text, off the event loop unless it is tiny."""
        if chars <= _INLINE_CHARS:
            return job()
        executor = None if chars <= _ORDINARY_CHARS else self._large_jobs
        return await asyncio.get_running_loop().run_in_executor(executor, job)

    def _abort(self, key: int, indices: list[int], complete: bool) -> None:
        self.controller.abort(AbortSequences(self._number, key, indices, complete))

    def _hear(self, key: int, index: int, event: Event) -> None:
        stream = self._streams[key]
        stream.hear(index, event)
        if not stream.running:
            del self._streams[key]
            if self._disaggregation is not None:
                self._disaggregation.decline_unstarted(stream)


def _check_counts(requests: Sequence[Generation]) -> None:
    if (sequences := sum(request.n for request in requests)) > MAX_SEQUENCES:
        param = requests[0].name("n")
        raise RequestError(f"Prompts times `{param}` is {sequences}, and the limit is {MAX_SEQUENCES}.", param)


def _check_rank(request: Generation, ranks: int) -> None:
    if request.dp_rank is not None and request.dp_rank >= ranks:
        param, have = request.name("dp_rank"), f"ranks 0 to {ranks - 1}" if ranks > 1 else "only rank 0"
        raise RequestError(f"`{param}` is {request.dp_rank}, but this server has {have}.", param)


def _cost_in_chars(request: Generation) -> int:
    prompt = len(request.prompt) if isinstance(request.prompt, str) else len(request.prompt) // 8
    return 32 + prompt + len(request.logit_bias or ()) + (_INLINE_CHARS if request.stop_regex else 0)
