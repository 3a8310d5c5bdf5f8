"""Takes a request's inputs to the controller, and gathers their vectors."""

import asyncio
import itertools
import logging
import math
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from ledgerserve.frontend.generation import GenerationError
from ledgerserve.frontend.limits import MAX_SEQUENCES
from ledgerserve.frontend.pooling.inputs import LANGCHAIN, InputReader, Tokenized
from ledgerserve.frontend.pooling.request import PoolRequest, PoolResult, TokenIds
from ledgerserve.frontend.prepare import check_size
from ledgerserve.frontend.quota import current_account
from ledgerserve.observability.observer import Watch
from ledgerserve.observability.records import Record
from ledgerserve.protocol.control import AbortSequences, SubmitRequest
from ledgerserve.protocol.errors import RequestError
from ledgerserve.protocol.messages import Event, Finished, Pooled, SequenceRequest, Started

if TYPE_CHECKING:
    from ledgerserve.frontend.frontend import Frontend

logger = logging.getLogger(__name__)

_CHARS_AT_ONCE, _CHARS_PER_INPUT = 2**15, 64  # The second is what an input costs beside its text.
_BYTES_PER_INPUT, _BYTES_PER_TOKEN = 1024, 8  # Here, and in the scheduler.
_BULK_TOKENS = 2048
_WARNING_INTERVAL_S = 600


@dataclass(slots=True)
class _Open:
    results: list[PoolResult]
    running: set[int]
    ended: "asyncio.Future[Finished | None]"  # With the first that did not succeed.
    watch: Watch | None


class PoolingFrontend:
    def __init__(self, frontend: "Frontend") -> None:
        self._frontend, self._controller = frontend, frontend.controller
        self._number, self._keys = frontend.controller.attach(self._hear), itertools.count()
        self._open: dict[int, _Open] = {}
        self._warned_s = -math.inf

    async def pool(self, request: PoolRequest) -> list[PoolResult]:
        adapters = self._frontend.adapters.choose(request.model, request.lora_path, len(request.inputs))
        began_s = time.monotonic()
        tokenized = await self._tokenize(request)
        in_bulk = len(tokenized) > 1 and sum(len(one.ids) for one in tokenized) > _BULK_TOKENS
        priority = self._frontend.config.default_priority_value if request.priority is None else request.priority
        sequences = [
            SequenceRequest(
                tokens=ids,
                max_new_tokens=0,
                pool=pool,
                in_bulk=in_bulk,
                cache_salt=request.cache_salt or "",
                priority=priority,
                dp_rank=request.dp_rank,
            )
            for ids, pool in tokenized
        ]
        rids, key = list(request.rids or [uuid.uuid4().hex] * len(sequences)), next(self._keys)
        results = [PoolResult(rid, len(one.ids)) for rid, one in zip(rids, tokenized, strict=True)]
        watch = None
        if (settings := self._controller.status().log_settings).watches_requests:
            watch = Watch(self._frontend.observer, settings, _records(request, rids, sequences, adapters), began_s)
        own = self._open[key] = _Open(
            results, set(range(len(results))), asyncio.get_running_loop().create_future(), watch
        )
        try:
            submitting = self._controller.submit(SubmitRequest(self._number, key, sequences, rids, False, adapters))
            if await (watch.submitted(submitting) if watch else submitting) is None:
                return await self.pool(request)  # The pool has shrunk meanwhile.
            failed = await own.ended
        finally:
            del self._open[key]
            if watch:
                watch.end_all()
            if own.running:
                self._controller.abort(AbortSequences(self._number, key, list(own.running)))
        if failed is None:
            return results
        if failed.reason == "abort":
            raise GenerationError("The request was aborted. Send it again if it is still wanted.", 400)
        raise GenerationError(failed.message, failed.status)

    async def _tokenize(self, request: PoolRequest) -> list[Tokenized]:
        frontend, account, param = self._frontend, current_account(), request.name("inputs")
        count, spec, truncates = len(request.inputs), frontend.spec, frontend.config.allow_auto_truncate
        assert spec.pooling is not None
        if not count or (frontend.bounded and count > MAX_SEQUENCES):
            raise RequestError(f"`{param}` holds {count} inputs. Give 1 to {MAX_SEQUENCES}.", param)
        reader = InputReader(request, spec, spec.pooling, frontend.tokenizer, frontend.preparer.max_tokens, truncates)
        account.output.reserve(4 * count * (reader.dimensions or spec.pooling.width))
        tokenized, total = list[Tokenized](), 0
        for indices, chars in _groups(reader):
            group = await frontend.run_sized(chars, partial(reader.read, indices))
            tokenized, tokens = tokenized + group, sum(len(one.ids) for one in group)
            account.input.reserve(_BYTES_PER_INPUT * len(group) + _BYTES_PER_TOKEN * tokens)
            total += tokens
            if frontend.bounded:
                check_size(total, 0, param)
        if spec.encoder and time.monotonic() > self._warned_s + _WARNING_INTERVAL_S:
            self._warn_of_foreign_ids(request, tokenized)
        return tokenized

    def _warn_of_foreign_ids(self, request: PoolRequest, tokenized: list[Tokenized]) -> None:
        given = [read.ids for one, read in zip(request.inputs, tokenized, strict=True) if isinstance(one, TokenIds)]
        ends = self._frontend.tokenizer.encode("") if given else []
        if ends and any((ids[0], ids[-1]) != (ends[0], ends[-1]) for ids in given):
            self._warned_s = time.monotonic()
            logger.warning(
                "%s got token ids without its special tokens, so their vectors may mean nothing. %s.",
                self._frontend.config.model_name,
                LANGCHAIN,
            )

    def _hear(self, key: int, index: int, event: Event) -> None:
        if (own := self._open.get(key)) is None:
            return
        if own.watch:
            own.watch.hear(index, event)
        if isinstance(event, Started):
            own.results[index].cached_tokens = event.cached_tokens
        elif isinstance(event, Pooled):
            own.results[index].packed = event.values
        elif isinstance(event, Finished):
            own.running.remove(index)
            if not own.ended.done() and (event.reason != "length" or not own.running):
                own.ended.set_result(None if event.reason == "length" else event)


def _records(
    request: PoolRequest, rids: list[str], sequences: list[SequenceRequest], adapters: Sequence[str | None]
) -> list[Record]:
    texts = [None if isinstance(one, TokenIds) else one for one in request.inputs]
    return list(map(Record, rids, texts, sequences, adapters))


def _groups(reader: InputReader) -> Iterator[tuple[range, int]]:
    """Runs of inputs that are tokenized in one call, each with its cost."""
    inputs, first, chars = reader.request.inputs, 0, 0
    for end, one in enumerate(inputs, 1):
        chars += reader.size(one) + _CHARS_PER_INPUT
        if chars >= _CHARS_AT_ONCE or end == len(inputs):
            yield range(first, end), chars
            first, chars = end, 0
