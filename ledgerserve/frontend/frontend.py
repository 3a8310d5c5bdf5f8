"""Where every request enters, from a route or from `Engine`. Knows nothing of HTTP."""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.controller.client import SchedulerClient
from ledgerserve.controller.model_memory import ModelMemory
from ledgerserve.controller.pending import longest_of
from ledgerserve.controller.weight_update import Fetch, WeightUpdater
from ledgerserve.frontend.generation import Generation
from ledgerserve.frontend.limits import MAX_SEQUENCES
from ledgerserve.frontend.prepare import Preparer, check_size, read_sampling_defaults
from ledgerserve.frontend.stream import Stream
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.protocol.errors import RequestError, UnavailableError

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
        client: SchedulerClient,
        fetch: Fetch,
        *,
        bounded: bool = True,
    ) -> None:
        """`bounded` False lifts the limits on a request's size, which only protect one client from another."""
        self.bounded = bounded
        self.config, self.spec, self.tokenizer, self.client = config, spec, tokenizer, client
        self.sampling_defaults = read_sampling_defaults(config, model_folder)
        self.memory = ModelMemory(config, client)
        self.weights = WeightUpdater(config, spec, client, self.memory, fetch)
        self.created_s = int(time.time())
        self._seeds = random.Random(config.random_seed)
        self._live: dict[str, Stream] = {}
        self._disaggregation = None
        if config.disaggregation_mode != "null":
            from ledgerserve.frontend.disaggregation import Disaggregation  # Its imports would slow every other start.

            self._disaggregation = Disaggregation(config)
        # Tokenizing takes some hundred bytes a character, so the very large take turns, in a line of their own.
        self._large_jobs = ThreadPoolExecutor(1, thread_name_prefix="large-prompts")

    @property
    def preparer(self) -> Preparer:
        return Preparer(self.config, self.spec, self.tokenizer, self.sampling_defaults, self.memory.pool_tokens)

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
        for request in requests:
            _check_rank(request, len(self.client.reports))
            if isinstance(request.prompt, str):
                preparer.refuse_hopeless(len(request.prompt), request.name("prompt"))
        prompts = await self.run_sized(sum(map(_cost_in_chars, requests)), lambda: preparer.prepare(requests, seeds))
        if self.bounded:
            check_size(prompts)
        aborted = await self.memory.admit(prompts)
        if longest_of(prompts) > self.memory.pool_tokens:  # The pool has shrunk meanwhile.
            return await self._submit(requests, streaming=streaming)
        for prompt in prompts:
            if prompt.rid in self._live:
                raise RequestError(f"A request with the `rid` {prompt.rid!r} is still running. Use another.", "rid")
        stream = Stream(
            prompts, self.tokenizer, self.client, streaming=streaming, bounded=self.bounded, on_end=self._forget
        )
        self._live.update((prompt.rid, stream) for prompt in prompts)
        self.memory.pending.enter(prompts)
        for rid in aborted:
            stream.abort(rid)
        return stream

    def abort(self, rid: str) -> None:
        self.memory.pending.abort(rid)
        if stream := self._live.get(rid):
            stream.abort(rid)

    def abort_all(self) -> None:
        self.memory.pending.abort(None)
        for stream in set(self._live.values()):
            stream.abort()

    async def run_sized(self, chars: int, job: Callable[[], T]) -> T:
        """Runs a job that costs as much as tokenizing this much text, off the event loop unless it is tiny."""
        if chars <= _INLINE_CHARS:
            return job()
        executor = None if chars <= _ORDINARY_CHARS else self._large_jobs
        return await asyncio.get_running_loop().run_in_executor(executor, job)

    def _forget(self, stream: Stream) -> None:
        for rid in {prompt.rid for prompt in stream.prompts}:
            del self._live[rid]
        self.memory.pending.leave(stream.prompts)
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
