"""/v1/score. SGLang's gives the probabilities of labels as the next token, and vLLM's a score for each pair."""

import math
from array import array
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
from fastapi import APIRouter, Request, Response

from ledgerserve.frontend import limits
from ledgerserve.frontend.body import needed
from ledgerserve.frontend.fields import split_prompts
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.frontend.labels import LabelLogprobs, label_logprobs, softmax
from ledgerserve.protocol.errors import RequestError
from ledgerserve.server.abilities import Abilities
from ledgerserve.server.retrieval.fields import Result, read_fields, reserve_repeats
from ledgerserve.server.retrieval.pairs import PairFields, score_pairs
from ledgerserve.server.rows import Rows
from ledgerserve.server.wire import Json, json_response, takes

_Texts = str | Annotated[list[str], msgspec.Meta(min_length=1)]
_OF_SGLANG = "query", "items", "label_token_ids", "apply_softmax", "item_first", "temperature", "return_token_logprobs"
_OF_VLLM = "queries", "documents", "text_1", "text_2"
_OF_RERANKERS = "instruct", "instruction", "use_activation", "max_tokens_per_doc"


class ScoreRequest(PairFields, kw_only=True):
    """Give SGLang's `query`, `items` and `label_token_ids`, or vLLM's `queries` and `documents`."""

    query: str | list[limits.TokenId] | None = None
    items: str | list[str | list[limits.TokenId]] | None = None
    label_token_ids: list[limits.TokenId | limits.TokenIds] | None = None
    apply_softmax: bool | None = None
    item_first: bool | None = None
    temperature: Annotated[float, msgspec.Meta(gt=0)] | None = None
    return_token_logprobs: bool | None = None
    query_embed_overrides: limits.Unsupported = None
    item_embed_overrides: limits.Unsupported = None
    score_extraction_token: limits.Unsupported = None

    queries: _Texts | None = None
    documents: _Texts | None = None
    text_1: _Texts | None = None  # The older names of those two.
    text_2: _Texts | None = None


def score_router(frontend: Frontend, abilities: Abilities) -> APIRouter:
    router, model = APIRouter(tags=["retrieval"]), frontend.config.model_name

    @router.post("/v1/score", openapi_extra=takes(ScoreRequest))
    @router.post("/score", openapi_extra=takes(ScoreRequest))
    async def score(request: Request) -> Response:
        body = await read_fields(request, ScoreRequest)
        if any(getattr(body, name) is not None for name in _OF_VLLM):
            abilities.require(model, ("rerank", "embed"))
            return json_response(await _score_pairs(frontend, body))
        abilities.require(model, ("generate",), " To score pairs instead, send `queries` and `documents`.")
        return json_response(await _score_labels(frontend, body))

    return router


async def _score_labels(frontend: Frontend, body: ScoreRequest) -> Json:
    body.refuse("`items`", *_OF_RERANKERS)
    query, given, temperature = needed(body.query, "query"), needed(body.items, "items"), body.temperature or 1.0
    if temperature != 1 and not body.apply_softmax:
        raise RequestError("`temperature` does nothing without `apply_softmax`. Add that, or drop it.", "temperature")
    items = [given] if isinstance(given, str) else given
    if any(isinstance(item, str) != isinstance(query, str) for item in items):
        raise RequestError("`query` and `items` must both be text, or both be token ids.", "items")
    reserve_repeats(len(query) * len(items), len(items), "items")
    parts: list[Any] = [one if isinstance(one, str) else array("i", one) for one in (query, *items)]
    prompts = [item + parts[0] if body.item_first else parts[0] + item for item in parts[1:]]
    generations = body.generations(prompts, _labels(body, len(items)), "items")
    results = await label_logprobs(frontend, generations) if items else []

    def row(result: LabelLogprobs) -> list[float]:
        return softmax(result.values, temperature) if body.apply_softmax else list(map(math.exp, result.values))

    logprobs = Rows(lambda result: result.values, results) if body.return_token_logprobs else None
    scores = {"scores": Rows(row, results), "token_logprobs": logprobs}
    return {"object": "scoring", **body.envelope(frontend, results), **scores}


def _labels(body: ScoreRequest, count: int) -> list[Sequence[int]]:
    """One list for all items, or one for each."""
    param = "label_token_ids"
    given = needed(body.label_token_ids, param)
    lists: list[Any] = split_prompts(given, param)
    if not all(0 < len(labels) <= limits.MAX_LISTED_IDS for labels in lists):
        raise RequestError(f"`{param}` needs 1 to {limits.MAX_LISTED_IDS} token ids for an item.", param)
    if lists[0] is given:
        return lists * count
    if len(lists) != count:
        raise RequestError(f"`{param}` has {len(lists)} lists for {count} items. Give one each, or a flat list.", param)
    return lists


async def _score_pairs(frontend: Frontend, body: ScoreRequest) -> Json:
    body.refuse("`queries` and `documents`", *_OF_SGLANG)
    queries = _listed(needed(body.text_1 if body.queries is None else body.queries, "queries"))
    documents = _listed(needed(body.text_2 if body.documents is None else body.documents, "documents"))
    if len(queries) not in (1, len(documents)):
        counts = f"`queries` has {len(queries)} texts, and `documents` {len(documents)}."
        raise RequestError(f"{counts} Give one query, or one for each document.", "queries")
    results: Sequence[Result]
    if frontend.spec.task == "embed":
        body.refuse("an embedding model", *_OF_RERANKERS)
        # Documents come first, so that an error gives their own indices.
        results = vectors = await frontend.pool(body.pool_request([*documents, *queries], "documents"))
        packed = b"".join(vector.packed for vector in vectors)
        scores = await frontend.run_sized(len(packed) // 256, lambda: _cosines(packed, len(documents), len(queries)))
    else:
        pairs = list(zip(queries * (len(documents) // len(queries)), documents, strict=True))
        _, scores, results = zip(*await score_pairs(frontend, body, pairs, "sigmoid"), strict=True)
    data = [{"index": index, "object": "score", "score": score} for index, score in enumerate(scores)]
    return {"object": "list", **body.envelope(frontend, results), "data": data}


def _listed(texts: str | list[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else texts


def _cosines(packed: bytes, documents: int, queries: int) -> Sequence[float]:
    vectors = np.frombuffer(packed, np.float32).reshape(documents + queries, -1)
    units = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    cosines: list[float] = (units[:documents] * units[documents:]).sum(axis=1).tolist()
    return cosines
