"""POST /v1/completions."""

from dataclasses import replace

from fastapi import APIRouter, Request, Response

from ledgerserve.frontend import limits
from ledgerserve.frontend.fields import split_prompts
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.frontend.generation import Delta, Generation, Score
from ledgerserve.frontend.grammar.builder import output_grammar
from ledgerserve.frontend.prepare import Prepared
from ledgerserve.frontend.quota import current_account
from ledgerserve.frontend.stream import Utf8Decoder
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.protocol.errors import RequestError
from ledgerserve.server.openai.common import Envelope, OpenAIFields
from ledgerserve.server.openai.logprobs import token_names
from ledgerserve.server.rows import Rows
from ledgerserve.server.wire import Json, read_body, takes

DEFAULT_MAX_TOKENS = 16


class CompletionRequest(OpenAIFields, kw_only=True):
    prompt: str | list[str | limits.TokenId | list[limits.TokenId]]
    echo: bool | None = None
    logprobs: limits.OpenAITopLogprobs | None = None
    best_of: limits.Choices | None = None
    add_special_tokens: bool | None = None
    suffix: limits.Unsupported = None

    id_fields = ("prompt",)


def completions_router(frontend: Frontend) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])

    @router.post("/v1/completions", openapi_extra=takes(CompletionRequest, streams=True))
    async def completions(request: Request) -> Response:
        """Continues texts or lists of token ids."""
        body = await read_body(request, CompletionRequest)
        if body.echo and not body.stream:  # Each choice holds the prompt, as text and as JSON.
            current_account().output.reserve(2 * (body.n or 1) * len(await request.body()))
        stream = await frontend.generate(await _generations(body), streaming=bool(body.stream))
        writers = [_CompletionWriter(body, choice.prompt, frontend.tokenizer) for choice in stream.choices]
        envelope = Envelope(frontend, body, stream)
        if not body.stream:
            return await envelope.whole("text_completion", lambda delta: writers[delta.index].write(delta))
        return envelope.streamed("text_completion", lambda delta: writers[delta.index].chunks(delta))

    return router


async def _generations(body: CompletionRequest) -> list[Generation]:
    body.refuse_unsupported()
    if (body.best_of or 1) > (body.n or 1):
        raise RequestError("`best_of` above `n` is not supported. Ask for `n` choices and pick one.", "best_of")
    prompts, common = (
        split_prompts(body.prompt, "prompt"),
        body.openai_generation("cmpl-", "prompt", DEFAULT_MAX_TOKENS),
    )
    limits.check_prompt_count(len(prompts), "prompt")
    output = body.asked_format()
    common.grammar = None if output is None else await output_grammar(output)
    common.logprobs, common.top_logprobs = body.logprobs is not None, body.logprobs or 0
    common.score_from = 0 if body.echo and body.logprobs is not None else None
    common.prompt = prompts[0]
    return [common, *(replace(common, prompt=prompt) for prompt in prompts[1:])]


class _CompletionWriter:
    """Turns one choice's deltas into OpenAI's choices. The first carries the echo."""

    def __init__(self, body: CompletionRequest, prompt: Prepared, tokenizer: Tokenizer) -> None:
        self._body, self._prompt, self._tokenizer = body, prompt, tokenizer
        self._token_name = token_names(tokenizer, as_ids=body.return_tokens_as_token_ids)
        self._first = True
        self._utf8 = Utf8Decoder(errors="replace")
        self._offset = 0

    def chunks(self, delta: Delta) -> list[Json]:
        choice = self.write(delta)
        return [choice] if choice["text"] or delta.scores or delta.finish or self._body.return_token_ids else []

    def write(self, delta: Delta) -> Json:
        echo = self._echo() if self._first and self._body.echo else ""
        choice = {
            "index": delta.index,
            "text": echo + delta.text,
            "logprobs": None if self._body.logprobs is None else self._logprobs(delta, echo),
            "finish_reason": delta.finish.reason if delta.finish else None,
            "matched_stop": delta.finish.matched if delta.finish else None,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = delta.token_ids
            if self._first:
                choice["prompt_token_ids"] = self._prompt.tokens
        self._first = False
        return choice

    def _echo(self) -> str:
        request = self._prompt.request
        if isinstance(request.prompt, str):
            return request.prompt
        return self._tokenizer.decode(self._prompt.tokens, skip_special_tokens=request.skip_special_tokens)

    def _logprobs(self, delta: Delta, echo: str) -> Json:
        offsets = _offsets_in(echo, delta.prompt_scores)
        self._offset += len(echo)
        for score in delta.scores:
            offsets.append(self._offset)
            self._offset += len(self._utf8.decode(score.raw))
        scores, text = delta.prompt_scores + delta.scores, self._token_name
        return {
            "tokens": [text(score.token_id) for score in scores],
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": Rows(lambda score: None if score.logprob is None else self._alternatives(score), scores),
            "text_offset": offsets,
        }

    def _alternatives(self, score: Score) -> dict[str, float]:
        alternatives: dict[str, float] = {}
        for token_id, logprob in score.top:
            # Two tokens may have one spelling. Scorers take the greatest value for the greedy choice, so it must stay.
            alternatives.setdefault(self._token_name(token_id), logprob)
        return alternatives


def _offsets_in(text: str, scores: list[Score]) -> list[int]:
    """Where each token begins. Tokenizers add what the text lacks: a start token, or a space before the first word."""
    offsets, at, utf8 = [], 0, Utf8Decoder(errors="replace")
    for score in scores:
        offsets.append(at)
        piece = utf8.decode(score.raw)
        at += next((len(one) for one in (piece, piece.removeprefix(" ")) if text.startswith(one, at)), 0)
    return offsets
