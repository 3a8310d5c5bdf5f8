"""Where every request enters, from a route or from `Engine`. It knows no HTTP, and all that it holds is its own."""

import asyncio
import itertools
import math
import random
import time
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeVar

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.frontend.backlog import Backlog
from ledgerserve.frontend.generation import Generation
from ledgerserve.frontend.images.marks import ImageSource
from ledgerserve.frontend.limits import MAX_SEQUENCES, MAX_TOKENIZE_CHARS
from ledgerserve.frontend.long_text import LongText, TooManyTokensError
from ledgerserve.frontend.lora.choice import AdapterChooser
from ledgerserve.frontend.pooling.pooling import PoolingFrontend
from ledgerserve.frontend.pooling.request import PoolRequest, PoolResult
from ledgerserve.frontend.prepare import Prepared, Preparer, SamplingDefaults, Shared, check_size
from ledgerserve.frontend.quota import current_account
from ledgerserve.frontend.stop_patterns import BYTES_PER_PART
from ledgerserve.frontend.stream import Stream
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.frontend.watched import WatchedStream
from ledgerserve.observability.observer import Observer
from ledgerserve.protocol.control import AbortSequences, Controller, SubmitRequest
from ledgerserve.protocol.errors import RequestError, UnavailableError
from ledgerserve.protocol.inputs import Inputs
from ledgerserve.protocol.messages import Event

if TYPE_CHECKING:
    from ledgerserve.frontend.images.prompts import ImagePrompts

T = TypeVar("T")

_INLINE_CHARS = 2048  # About a millisecond of tokenizing.
_ORDINARY_CHARS = 2**16
_BYTES_PER_CHOICE = 2048
_BYTES_PER_TOKEN = 8  # Here, and in the scheduler.


class Frontend:
    def __init__(
        self,
        config: Config,
        spec: ModelSpec,
        sampling_defaults: SamplingDefaults,
        tokenizer: Tokenizer,
        controller: Controller,
        *,
        bounded: bool = True,
    ) -> None:
        """`bounded` False lifts the limits on a request's size, which only protect one client from another."""
        self.config, self.spec, self.sampling_defaults = config, spec, sampling_defaults
        self.tokenizer, self.controller, self.bounded = tokenizer, controller, bounded
        self._number, self._keys = controller.attach(self._hear), itertools.count()
        self._streams: dict[int, Stream] = {}
        self.adapters = AdapterChooser(config, controller)
        self._searches = Backlog()
        self.observer = Observer(config, tokenizer.decode, self._number)
        self._image_prompts: ImagePrompts | None = None
        self.served_beside: Sequence[Frontend] = ()  # The server's other models.
        self._pooling = PoolingFrontend(self) if spec.pooling else None
        # No two front ends draw the same seeds, and --random-seed is below 2**63.
        self._seeds = random.Random(None if config.random_seed is None else config.random_seed + (self._number << 63))
        self._disaggregation = None
        if config.disaggregation_mode != "null":
            from ledgerserve.frontend.disaggregation import Disaggregation  # Its imports would slow every other start.

            self._disaggregation = Disaggregation(config)
        # Jobs take some hundred bytes a character, so the very large take turns, in a line of their own.
        self._large_jobs = ThreadPoolExecutor(1, thread_name_prefix="large-prompts")

    @property
    def preparer(self) -> Preparer:
        status = self.controller.status()
        return Preparer(
            self.config, self.spec, self.tokenizer, self.sampling_defaults, status.pool_tokens, status.wanted_tokens
        )

    @cached_property
    def no_images(self) -> str:
        """Why the model takes none, or nothing."""
        workers, vision = self.controller.status().workers, self.spec.vision
        worker = next((one for one in workers if one.tower is None), workers[0])
        if vision is None or worker.tower is None:
            return worker.no_tower or "The model has no vision tower."
        lacks_token = len(self.tokenizer.encode(vision.wording.token, add_special_tokens=False)) != 1
        return f"Its tokenizer lacks the token {vision.wording.token}." * lacks_token

    def close(self) -> None:
        self.observer.close()
        if self._image_prompts:
            self._image_prompts.close()

    def check_images(self, sources: Sequence[ImageSource]) -> None:
        """Those of one prompt, before any is read."""
        if sources and self.no_images:
            message = (
                f"`{sources[0].param}` is an image, and {self.config.model_name} takes none here. {self.no_images}"
            )
            if able := [repr(other.config.model_name) for other in self.served_beside if not other.no_images]:
                message += f" Set `model` to {' or '.join(able)}, which can."
            raise RequestError(message, sources[0].param)
        if len(sources) > (most := self.config.most_images):
            message = (
                f"The prompt has {len(sources)} images, and --limit-mm-data-per-request allows {most}. Send fewer."
            )
            raise RequestError(message, sources[most].param)

    async def inputs(self, request: Generation, *, only_counted: bool = False) -> Inputs:
        """Its tokens and images. A prompt that is `only_counted` need not fit the context."""
        prompt, param = request.prompt, request.name("prompt")

        async def encode(text: str) -> "array[int]":
            if only_counted:
                return (await self.tokenize([text], param, add_special_tokens=request.add_special_tokens))[0]
            return await self.encode(text, param, add_special_tokens=request.add_special_tokens, must_fit=True)

        if not request.images:
            return Inputs(await encode(prompt) if isinstance(prompt, str) else prompt)
        if not isinstance(prompt, str):
            self.preparer.check_length(request, len(prompt))
        if self._image_prompts is None:
            from ledgerserve.frontend.images.prompts import ImagePrompts  # Its imports would slow every start.

            assert self.spec.vision is not None
            self._image_prompts = ImagePrompts(self.spec.vision, self.tokenizer)
        return await self._image_prompts.inputs(request, self.preparer, encode, only_counted=only_counted)

    async def generate(self, requests: Sequence[Generation], *, streaming: bool) -> Stream:
        """Validates and submits all the prompts or none. Raises RequestError or UnavailableError."""
        if self._pooling is not None:
            raise RequestError(f"{self.config.model_name} can {self.spec.task} text, and not generate it.", "model")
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

    async def pool(self, request: PoolRequest) -> list[PoolResult]:
        """A result for each input, or RequestError, UnavailableError or GenerationError. Cancelling it aborts them."""
        if self._pooling is None:
            raise RequestError(
                f"{self.config.model_name} generates text. To embed with it, start it with --is-embedding.", "model"
            )
        _check_rank(request, self.config.topology.dp_ranks)
        return await self._pooling.pool(request)

    async def _submit(self, requests: Sequence[Generation], *, streaming: bool) -> Stream:
        chosen = self.adapters.choose(requests[0].model, requests[0].lora_path, len(requests))
        adapters = [name for name, request in zip(chosen, requests, strict=True) for _ in range(request.n)]
        began_s = time.monotonic()
        prompts = await self._prepare(requests)
        key, sequences = next(self._keys), [sequence for prompt in prompts for sequence in prompt.sequences()]
        settings = self.controller.status().log_settings
        stream = self._streams[key] = (WatchedStream if settings.watches_requests else Stream)(
            prompts, self.tokenizer, partial(self._abort, key), streaming=streaming, bounded=self.bounded
        )
        rids, ranks = [choice.prompt.rid for choice in stream.choices], None
        try:
            submitting = self.controller.submit(SubmitRequest(self._number, key, sequences, rids, streaming, adapters))
            if isinstance(stream, WatchedStream):
                submitting = stream.begin(self.observer, settings, began_s, chosen).submitted(submitting)
            ranks = await submitting
        finally:
            if not ranks:
                self._streams.pop(key, None)
        if ranks is None:  # The pool has shrunk meanwhile.
            return await self._submit(requests, streaming=streaming)
        for choice, rank in zip(stream.choices, ranks, strict=True):
            choice.dp_rank = rank
        return stream

    async def _prepare(self, requests: Sequence[Generation]) -> list[Prepared]:
        """Prompt by prompt, so that a batch ends at its first fault and other requests get their turns."""
        preparer, seeds = self.preparer, [self._seeds.getrandbits(64) for _ in requests]
        dp_ranks, share, shared = self.config.topology.dp_ranks, current_account().input, Shared.of(requests)
        for request in requests:
            _check_rank(request, dp_ranks)
            self.check_images(request.images)
        if any(request.stop_regex for request in requests):
            share.reserve(BYTES_PER_PART * await asyncio.to_thread(shared.patterns.measure))
            await asyncio.to_thread(shared.patterns.compile)
        prompts, values, logprobs = list[Prepared](), 0, 0
        for request, seed in zip(requests, seeds, strict=True):
            inputs = await self.inputs(request)
            tokens, param = inputs.tokens, request.name("prompt")
            preparer.check_length(request, len(tokens))
            share.reserve(_BYTES_PER_CHOICE * request.n + _BYTES_PER_TOKEN * len(tokens))
            cost = len(tokens) // 8 + len(request.logit_bias or ()) * (id(request.logit_bias) not in shared.biases)
            prompts.append(await self.run_sized(cost, partial(preparer.prepare, request, inputs, seed, shared)))
            values, logprobs = values + prompts[-1].values, logprobs + prompts[-1].prompt_logprobs
            if self.bounded:
                check_size(values, logprobs, param)
            if len(requests) > 1:
                await asyncio.sleep(0)
        return prompts

    async def encode(self, text: str, param: str, *, add_special_tokens: bool, must_fit: bool) -> "array[int]":
        """If the text `must_fit` the context, it is refused as soon as it is clear that it cannot."""
        tokenizer = self.tokenizer
        if len(text) <= _ORDINARY_CHARS:
            encode = partial(tokenizer.encode, text, add_special_tokens=add_special_tokens)
            return array("i", await self.run_sized(len(text), encode))
        preparer = self.preparer
        if must_fit:
            preparer.refuse_hopeless(len(text), param)
        try:
            ids = await LongText(tokenizer, text, self.run_sized).encode(preparer.max_tokens if must_fit else math.inf)
        except TooManyTokensError as error:
            raise preparer.too_long(f"at least {error.at_least}", preparer.max_tokens, param) from None
        return tokenizer.with_special_tokens(ids) if add_special_tokens else ids

    async def tokenize(self, texts: Sequence[str], param: str, *, add_special_tokens: bool) -> "list[array[int]]":
        """For texts that are not to be continued. Up to a length, they need not fit the context."""
        chars, lists = sum(map(len, texts)), []
        if must_fit := chars > MAX_TOKENIZE_CHARS:
            self.preparer.refuse_hopeless(chars, param)
        for text in texts:
            lists.append(await self.encode(text, param, add_special_tokens=add_special_tokens, must_fit=must_fit))
            current_account().output.reserve(lists[-1].itemsize * len(lists[-1]))
            await asyncio.sleep(0)
        return lists

    async def run_sized(self, chars: int, job: Callable[[], T]) -> T:
        """Runs a job that costs as much as tokenizing this much text, off the event loop unless it is tiny."""
        if chars <= _INLINE_CHARS:
            return job()
        executor = None if chars <= _ORDINARY_CHARS else self._large_jobs
        return await asyncio.get_running_loop().run_in_executor(executor, job)

    def _abort(self, key: int, indices: list[int], complete: bool) -> None:
        self.controller.abort(AbortSequences(self._number, key, indices, complete))

    def _hear(self, key: int, index: int, event: Event) -> None:
        if (stream := self._streams.get(key)) is None:  # Its caller left while it was being submitted.
            return
        if stream.has_patterns:
            self._searches.add(key, partial(self._pass_on, stream, key, index, event, stream.hold(event)))
        else:
            self._pass_on(stream, key, index, event)

    def _pass_on(self, stream: Stream, key: int, index: int, event: Event, held: int = 0) -> None:
        stream.hear(index, event, held)
        if not stream.running and self._streams.pop(key, None) is stream and self._disaggregation is not None:
            self._disaggregation.decline_unstarted(stream)


def introduce(frontends: Sequence[Frontend]) -> None:
    """Those of one server, so that each can say which other takes what it cannot."""
    for frontend in frontends:
        frontend.served_beside = [other for other in frontends if other is not frontend]


def _check_counts(requests: Sequence[Generation]) -> None:
    if (sequences := sum(request.n for request in requests)) > MAX_SEQUENCES:
        param = requests[0].name("n")
        raise RequestError(f"Prompts times `{param}` is {sequences}, and the limit is {MAX_SEQUENCES}.", param)


def _check_rank(request: Generation | PoolRequest, ranks: int) -> None:
    if request.dp_rank is not None and request.dp_rank >= ranks:
        param, have = request.name("dp_rank"), f"ranks 0 to {ranks - 1}" if ranks > 1 else "only rank 0"
        raise RequestError(f"`{param}` is {request.dp_rank}, but this server has {have}.", param)
