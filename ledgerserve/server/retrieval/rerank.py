"""Sorts documents by how well they answer a query: in SGLang's shape on /v1/rerank, and else in Cohere's."""

from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Request, Response

from ledgerserve.frontend import limits
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.protocol.errors import RequestError
from ledgerserve.server.retrieval.fields import TextItem, meta_info, read_fields, text_of
from ledgerserve.server.retrieval.pairs import PairFields, PairScore, score_pairs
from ledgerserve.server.rows import Rows
from ledgerserve.server.wire import Json, json_response, takes


class RerankRequest(PairFields, kw_only=True):
    query: str
    documents: Annotated[list[str | TextItem], msgspec.Meta(min_length=1)]
    top_n: limits.Count | None = None  # 0 is all, as under vLLM.
    return_documents: bool | None = None
    rank_fields: limits.Unsupported = None
    max_chunks_per_doc: limits.Unsupported = None


def rerank_router(frontend: Frontend) -> APIRouter:
    router = APIRouter(tags=["retrieval"])

    async def rank(body: RerankRequest, unnamed: Literal["identity", "sigmoid"]) -> tuple[list[PairScore], list[int]]:
        """The score of each document, and the indices of the best."""
        if not body.query or body.query.isspace():
            raise RequestError("`query` is empty or blank. Give it some text.", "query")
        pairs = [(body.query, text_of(document, "documents")) for document in body.documents]
        scores = await score_pairs(frontend, body, pairs, unnamed)
        return scores, sorted(range(len(scores)), key=lambda index: -scores[index].logit)[: body.top_n or None]

    @router.post("/v1/rerank", openapi_extra=takes(RerankRequest))
    @router.put("/v1/rerank", openapi_extra=takes(RerankRequest))
    async def rerank_as_sglang(request: Request) -> Response:
        """A bare list, best first."""
        body = await read_fields(request, RerankRequest)
        scores, best = await rank(body, "identity")

        def entry(index: int) -> Json:
            shown = {} if body.return_documents is False else {"document": text_of(body.documents[index], "documents")}
            return {"score": scores[index].score, "index": index, **shown, "meta_info": meta_info(scores[index].result)}

        return json_response(Rows(entry, best))

    @router.post("/rerank", openapi_extra=takes(RerankRequest))
    @router.post("/v2/rerank", openapi_extra=takes(RerankRequest))
    async def rerank_as_cohere(request: Request) -> Response:
        """`results`, best first."""
        body = await read_fields(request, RerankRequest)
        scores, best = await rank(body, "sigmoid")

        def entry(index: int) -> Json:
            document = {"text": text_of(body.documents[index], "documents")}
            shown = {} if body.return_documents is False else {"document": document}
            return {"index": index, "relevance_score": scores[index].score, **shown}

        return json_response(body.envelope(frontend, [one.result for one in scores]) | {"results": Rows(entry, best)})

    return router
