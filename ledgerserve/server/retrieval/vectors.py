"""The routes that give a vector for each input: /v1/embeddings, /v1/classify, and SGLang's /encode and /classify."""

from collections.abc import Sequence
from typing import Any, Literal

from fastapi import APIRouter, Request, Response

from ledgerserve.architectures.pooling.spec import Pooling
from ledgerserve.frontend import limits
from ledgerserve.frontend.fields import split_prompts
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.frontend.labels import sigmoid, softmax
from ledgerserve.frontend.pooling.request import Input, PoolResult, TokenIds
from ledgerserve.protocol.errors import RequestError
from ledgerserve.server.retrieval.fields import Inputs, RetrievalFields, inputs_of, meta_info, read_fields
from ledgerserve.server.rows import Rows
from ledgerserve.server.wire import Json, json_response, takes

_Ids = list[limits.TokenId | list[limits.TokenId]]


class _VectorFields(RetrievalFields, kw_only=True):
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: limits.Count | None = None

    def written(self, result: PoolResult) -> bytes | list[float]:
        """msgspec writes bytes as base64."""
        return result.packed if self.encoding_format == "base64" else result.values


class EmbeddingRequest(_VectorFields, kw_only=True):
    input: Inputs
    # vLLM's
    normalize: bool | None = None
    use_activation: bool | None = None
    embed_dtype: Literal["float32"] | None = None
    endianness: Literal["native", "little"] | None = None
    messages: limits.Unsupported = None
    input_type: limits.Unsupported = None

    id_fields = ("input",)


class EncodeRequest(_VectorFields, kw_only=True):
    """Give `text` or `input_ids`. A list of two texts inside `text` is a pair."""

    text: str | list[str | tuple[str, str]] | None = None
    input_ids: _Ids | None = None
    token_type_ids: _Ids | None = None
    input_embeds: limits.Unsupported = None
    image_data: limits.Unsupported = None
    audio_data: limits.Unsupported = None
    video_data: limits.Unsupported = None
    return_prompt_token_ids: limits.Unsupported = None

    id_fields = ("input_ids",)

    def inputs(self) -> Sequence[Input]:
        if (self.text is None) == (self.input_ids is None):
            raise RequestError("Give either `text` or `input_ids`.", "text")
        if self.text is not None:
            self.refuse("`text`", "token_type_ids")
            return [self.text] if isinstance(self.text, str) else self.text
        ids: list[Any] = split_prompts(self.input_ids or [], "input_ids")
        if self.token_type_ids is None:
            return list(map(TokenIds, ids))
        types: list[Any] = split_prompts(self.token_type_ids, "token_type_ids")
        if len(types) != len(ids):
            raise RequestError("`token_type_ids` must have the shape of `input_ids`.", "token_type_ids")
        return list(map(TokenIds, ids, types))


class ClassifyRequest(RetrievalFields, kw_only=True):
    input: Inputs
    use_activation: bool | None = None
    messages: limits.Unsupported = None

    id_fields = ("input",)


def vectors_router(frontend: Frontend) -> APIRouter:
    router = APIRouter(tags=["retrieval"])

    @router.post("/v1/embeddings", openapi_extra=takes(EmbeddingRequest))
    async def embeddings(request: Request) -> Response:
        """Embeds texts or lists of token ids."""
        body, normalizes = await read_fields(request, EmbeddingRequest), _pooling(frontend).normalizes
        for name in "normalize", "use_activation":
            if getattr(body, name) not in (None, normalizes):
                own = f"The model's files decide, and its vectors are {'' if normalizes else 'not '}normalized."
                raise RequestError(f"`{name}` cannot be honoured. {own} Leave it out.", name)
        results = await frontend.pool(body.pool_request(inputs_of(body.input, "input"), "input", body.dimensions))

        def entry(index: int) -> Json:
            return {"object": "embedding", "index": index, "embedding": body.written(results[index])}

        data = Rows(entry, range(len(results)))
        return json_response({"object": "list", **body.envelope(frontend, results), "data": data})

    @router.post("/encode", openapi_extra=takes(EncodeRequest))
    @router.put("/encode", openapi_extra=takes(EncodeRequest))
    @router.post("/classify", openapi_extra=takes(EncodeRequest))
    @router.put("/classify", openapi_extra=takes(EncodeRequest))
    async def encode(request: Request) -> Response:
        """Gives an embedding, or a classifier's number for each label."""
        body = await read_fields(request, EncodeRequest)
        inputs, param = body.inputs(), "input_ids" if body.text is None else "text"
        results = await frontend.pool(body.pool_request(inputs, param, body.dimensions))

        def entry(result: PoolResult) -> Json:
            return {"embedding": body.written(result), "meta_info": meta_info(result)}

        is_one = isinstance(body.text, str) or (isinstance(one := inputs[0], TokenIds) and one.ids is body.input_ids)
        return json_response(entry(results[0]) if is_one else Rows(entry, results))

    @router.post("/v1/classify", openapi_extra=takes(ClassifyRequest))
    async def classify(request: Request) -> Response:
        """Gives the likeliest label of each input, and the probabilities of all."""
        body, pooling = await read_fields(request, ClassifyRequest), _pooling(frontend)
        results = await frontend.pool(body.pool_request(inputs_of(body.input, "input"), "input"))

        def entry(index: int) -> Json:
            logits = results[index].values
            probs = logits if body.use_activation is False else probabilities(logits, pooling)
            label = pooling.labels[logits.index(max(logits))]
            return {"index": index, "label": label, "probs": probs, "num_classes": len(probs)}

        data = Rows(entry, range(len(results)))
        return json_response({"object": "list", **body.envelope(frontend, results), "data": data})

    return router


def _pooling(frontend: Frontend) -> Pooling:
    assert frontend.spec.pooling is not None
    return frontend.spec.pooling


def probabilities(logits: list[float], pooling: Pooling) -> list[float]:
    """As transformers' pipeline gives them. A softmax over one label would always be 1."""
    if pooling.problem_type == "regression":
        return logits
    if pooling.problem_type == "multi_label_classification" or len(logits) == 1:
        return list(map(sigmoid, logits))
    return softmax(logits)
