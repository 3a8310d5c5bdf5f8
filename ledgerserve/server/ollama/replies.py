"""A reply as Ollama writes it: lines of JSON, or one object that joins them."""

import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from starlette.responses import Response

from ledgerserve.frontend.chat.blocks import BlockSplitter
from ledgerserve.frontend.chat.chat import ChatReply
from ledgerserve.frontend.generation import Delta, GenerationError, Score
from ledgerserve.frontend.parsing.reply import CallStart, Content, Reasoning
from ledgerserve.frontend.parsing.scanner import load
from ledgerserve.frontend.stream import WRITTEN_LOGPROB_BYTES, Stream
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.server.openai.logprobs import logprob_rows
from ledgerserve.server.wire import JSON_LINES_HEADERS, EventStream, Json, json_line, json_response, ollama_error


@dataclass
class Said:
    """What has not been sent yet."""

    content: list[str] = field(default_factory=list)
    thinking: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)

    def as_message(self) -> Json:
        extras = _unless_empty(thinking="".join(self.thinking), tool_calls=self.calls)
        return {"message": {"role": "assistant", "content": "".join(self.content), **extras}}

    def as_response(self) -> Json:
        return {"response": "".join(self.content), **_unless_empty(thinking="".join(self.thinking))}


Shape = Callable[[Said], Json]


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def head(model: str) -> Json:
    return {"model": model, "created_at": timestamp(time.time())}


class ReplyWriter:
    """The source streams even for a whole reply, whose durations need the time of the first token."""

    def __init__(
        self, source: ChatReply | Stream, tokenizer: Tokenizer, model: str, shape: Shape, began_ns: int
    ) -> None:
        self._stream = source if isinstance(source, Stream) else source.stream
        self._blocks = None if isinstance(source, Stream) else BlockSplitter(source)
        self._tokenizer, self._model, self._shape = tokenizer, model, shape
        self._began_ns, self._submitted_ns, self._first_ns = began_ns, time.monotonic_ns(), 0
        self._said, self._calls, self._output = Said(), 0, list[int]()

    async def respond(self, *, streams: bool, with_context: bool = False) -> Response:
        if streams:
            return EventStream(self._lines(with_context), self._stream.close, _failure, JSON_LINES_HEADERS)
        async for delta in self._stream:
            self._stream.reserve(WRITTEN_LOGPROB_BYTES * (len(delta.token_ids) + delta.logprob_count()))
            self._hear(delta)
        return json_response(self._take() | self._ending(delta, with_context))

    async def _lines(self, with_context: bool) -> AsyncGenerator[bytes, None]:
        async for delta in self._stream:
            self._hear(delta)
            if self._said != Said():
                yield json_line(self._take() | {"done": False})
            if delta.finish:
                yield json_line(self._take() | self._ending(delta, with_context))

    def _hear(self, delta: Delta) -> None:
        said, self._first_ns = self._said, self._first_ns or time.monotonic_ns()
        said.scores += delta.scores
        self._output += delta.token_ids
        if self._blocks is None:
            if delta.finish and delta.finish.reason == "abort":
                raise GenerationError(delta.finish.message or "The request was aborted.", 503)
            said.content += filter(None, [delta.text])
            return
        for change, block in self._blocks.feed(delta):
            match change, block.head:
                case "grow", Content():
                    said.content.append(block.parts[-1])
                case "grow", Reasoning():
                    said.thinking.append(block.parts[-1])
                # A call is sent whole. One that was cut off is left out, and `done_reason` says so.
                case "close", CallStart(id=id, name=name) if isinstance(arguments := load(block.text), dict):
                    said.calls.append(
                        {"id": id, "function": {"index": self._calls, "name": name, "arguments": arguments}}
                    )
                    self._calls += 1

    def _take(self) -> Json:
        said, self._said = self._said, Said()
        logprobs = said.scores and logprob_rows(said.scores, self._tokenizer, self._tokenizer.token_text)
        return head(self._model) | self._shape(said) | _unless_empty(logprobs=logprobs)

    def _ending(self, last: Delta, with_context: bool) -> Json:
        assert last.finish is not None
        now, prompt = time.monotonic_ns(), self._stream.prompts[0].tokens
        return {
            "done": True,
            "done_reason": last.finish.reason,
            **({"context": [*prompt, *self._output]} if with_context else {}),
            "total_duration": now - self._began_ns,
            "load_duration": self._submitted_ns - self._began_ns,
            "prompt_eval_count": len(prompt),
            "prompt_eval_duration": self._first_ns - self._submitted_ns,
            "eval_count": last.completion_tokens,
            "eval_duration": now - self._first_ns,
        }


def _failure(error: GenerationError) -> bytes:
    return json_line(ollama_error(error))


def _unless_empty(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}
