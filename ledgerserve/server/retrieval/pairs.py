"""How well documents answer queries, by a cross-encoder or by a decoder that says yes or no."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from ledgerserve.frontend import limits
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.frontend.labels import label_logprobs, sigmoid
from ledgerserve.protocol.errors import RequestError
from ledgerserve.server.retrieval.fields import Result, RetrievalFields, reserve_repeats

_CHARS_PER_RENDER = 256  # What a template costs beside its texts.


class PairFields(RetrievalFields, kw_only=True):
    instruct: str | None = None
    instruction: str | None = None  # vLLM's name for it.
    use_activation: bool | None = None
    max_tokens_per_query: limits.Unsupported = None
    max_tokens_per_doc: limits.Count | None = None  # 0 is no limit, as under vLLM.


class PairScore(NamedTuple):
    logit: float  # Ranks by this, since good scores may tie after a sigmoid.
    score: float
    result: Result


async def score_pairs(
    frontend: Frontend, body: PairFields, pairs: Sequence[tuple[str, str]], unnamed: Literal["identity", "sigmoid"]
) -> list[PairScore]:
    """`unnamed` is the activation of a cross-encoder whose files name none."""
    instruct = body.instruct or body.instruction or ""
    reserve_repeats(sum(len(query) + len(instruct) for query, _ in pairs), len(pairs), "documents")
    results: Sequence[Result]
    if pooling := frontend.spec.pooling:
        body.refuse("a cross-encoder", "instruct", "instruction")
        request = body.pool_request(pairs, "documents")
        results = await frontend.pool(replace(request, document_tokens=body.max_tokens_per_doc))
        logits, activation = [result.values[0] for result in results], pooling.score_activation or unnamed
    else:
        body.refuse("a model that generates", "max_tokens_per_doc")
        results = await _ask_yes_or_no(frontend, body, pairs, instruct)
        logits, activation = [result.values[0] - result.values[1] for result in results], "sigmoid"
    is_raw = activation == "identity" or body.use_activation is False
    return [PairScore(x, x if is_raw else sigmoid(x), result) for x, result in zip(logits, results, strict=True)]


async def _ask_yes_or_no(
    frontend: Frontend, body: PairFields, pairs: Sequence[tuple[str, str]], instruct: str
) -> Sequence[Result]:
    tokenizer = frontend.tokenizer
    yes, no = (tokenizer.encode(word, add_special_tokens=False) for word in ("yes", "no"))
    if len(yes + no) != 2:
        raise RequestError('This model cannot rerank: "yes" and "no" are not one token each. Choose another.', "model")
    # SGLang's template goes by position and reads a variable. Those of vLLM and sentence-transformers go by role.
    variables = {"instruct": instruct} if instruct else {}
    system = [{"role": "system", "content": instruct}] if instruct else []

    def render(query: str, document: str) -> str:
        messages = [{"role": "query", "content": query}, {"role": "document", "content": document}, *system]
        return tokenizer.render_chat(messages, variables=variables)

    chars = sum(len(query) + len(document) + _CHARS_PER_RENDER for query, document in pairs)
    prompts = await frontend.run_sized(chars, lambda: [render(*pair) for pair in pairs])
    labels = [yes + no] * len(pairs)
    return await label_logprobs(frontend, body.generations(prompts, labels, "documents", add_special_tokens=False))
