"""Checks a request against the model and the pool, and turns it into what a scheduler runs."""

import uuid
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from ledgerserve.architectures.gguf.config import gguf_generation_config
from ledgerserve.architectures.gguf.header import read_header
from ledgerserve.architectures.gguf.names import is_gguf
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.frontend import limits
from ledgerserve.frontend.generation import Generation
from ledgerserve.frontend.stop_patterns import StopPatterns
from ledgerserve.frontend.stops import Stops
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.protocol.errors import ConfigError, RequestError
from ledgerserve.protocol.inputs import Image, Inputs
from ledgerserve.protocol.messages import SequenceRequest
from ledgerserve.protocol.sampling import Sampling, pack_biases

# Below these, sampling is greedy in all but rounding, and dividing by the temperature could overflow.
_LEAST_TEMPERATURE = 1e-5
_LEAST_TOP_P = 1e-6


class SamplingDefaults(msgspec.Struct, omit_defaults=True):
    """The fields of generation_config.json that chat honours."""

    temperature: limits.Temperature | None = None
    top_p: limits.TopP | None = None
    top_k: limits.TopK | None = None
    min_p: limits.MinP | None = None
    repetition_penalty: limits.RepetitionPenalty | None = None


def read_sampling_defaults(config: Config, model_folder: Path) -> SamplingDefaults:
    path = model_folder if is_gguf(model_folder) else model_folder / "generation_config.json"
    if config.sampling_defaults == "openai" or not path.is_file():
        return SamplingDefaults()
    try:
        if path == model_folder:
            return msgspec.convert(gguf_generation_config(read_header(path)), SamplingDefaults)
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=SamplingDefaults)
    except (OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
        raise ConfigError(f"{path} cannot be used: {error}. Mend it, or give --sampling-defaults openai.") from error


@dataclass(frozen=True)
class Prepared:
    """A prompt that is known to be servable."""

    request: Generation
    rid: str
    tokens: "array[int]"
    max_new_tokens: int
    sampling: Sampling
    stops: Stops
    images: tuple[Image, ...] = ()
    priority: int = 0
    stream_interval: int = 1

    @property
    def values(self) -> int:
        """As `MAX_REQUEST_VALUES` counts them."""
        request = self.request
        return request.n * (len(self.tokens) + len(request.logit_bias or ()) + len(request.grammar or ""))

    @property
    def scored_tokens(self) -> int:
        """Of the prompt, over all its choices."""
        start = self.request.score_from
        return 0 if start is None else self.request.n * max(0, len(self.tokens) - start)

    @property
    def prompt_logprobs(self) -> int:
        return self.scored_tokens * (1 + self.sampling.top_logprobs + len(self.sampling.token_ids_logprob))

    def sequences(self) -> list[SequenceRequest]:
        score_from, kv_transfers = self.request.score_from, self.request.kv_transfers
        return [
            SequenceRequest(
                tokens=self.tokens,
                max_new_tokens=self.max_new_tokens,
                sampling=msgspec.structs.replace(self.sampling, choice=choice),
                score_from=None if score_from is None else min(max(score_from, 1), len(self.tokens)),
                cache_salt=self.request.cache_salt or "",
                images=self.images,
                priority=self.priority,
                dp_rank=self.request.dp_rank,
                kv_transfer=kv_transfers[choice] if kv_transfers else None,
            )
            for choice in range(self.request.n)
        ]


@dataclass(frozen=True)
class Shared:
    """What the prompts of one request have only one of."""

    patterns: StopPatterns
    biases: dict[int, bytes] = field(default_factory=dict)  # By the `id` of the mapping that was given.
    stop_token_ids: dict[frozenset[int], frozenset[int]] = field(default_factory=dict)

    @classmethod
    def of(cls, requests: Sequence[Generation]) -> "Shared":
        return cls(StopPatterns({one: r.name("stop_regex") for r in requests for one in _listed(r.stop_regex)}))


@dataclass(frozen=True)
class Preparer:
    """Touches no other request's state, so that it can run on any thread."""

    config: Config
    spec: ModelSpec
    tokenizer: Tokenizer
    defaults: SamplingDefaults
    pool_tokens: int
    wanted_tokens: int = 0  # As in `ModelStatus`.

    @property
    def max_tokens(self) -> int:
        """Of prompt and output together."""
        return min(self.spec.context_length, self.pool_tokens)

    @property
    def end_token_ids(self) -> frozenset[int]:
        """A chat fine-tune often names its end of turn only in the tokenizer's files."""
        own = self.tokenizer.eos_token_id
        return frozenset(self.spec.eos_token_ids) | ({own} if own is not None and own < self.spec.vocab_size else set())

    def prepare(self, request: Generation, prompt: Inputs, fresh_seed: int, shared: Shared) -> Prepared:
        """`prompt` is the request's, tokenized. Its length has been checked."""
        sampling, tokens = self._sampling(request, fresh_seed, shared), array("i", prompt.tokens)
        self.check_ids(tokens, request.name("prompt"))
        if request.experts_from is not None:
            self._check_experts(request.experts_from, len(tokens))
        stops = Stops(_listed(request.stop), _listed(request.stop_regex), shared.patterns)
        max_new_tokens = self._output_limit(request, len(tokens))
        rid, interval = request.rid or uuid.uuid4().hex, request.stream_interval or self.config.stream_interval
        priority = self.config.default_priority_value if request.priority is None else request.priority
        return Prepared(request, rid, tokens, max_new_tokens, sampling, stops, prompt.images, priority, interval)

    def refuse_hopeless(self, chars: int, param: str) -> None:
        """Refuses a text that cannot fit however it is tokenized."""
        if chars > self.max_tokens * self.tokenizer.longest_token:
            raise self.too_long(f"at least {-(-chars // self.tokenizer.longest_token)}", self.max_tokens, param)

    def check_ids(self, token_ids: Sequence[int], param: str) -> None:
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < self.spec.vocab_size:
                raise RequestError(
                    f"`{param}` holds the token id {token_id}, but this model's run from 0 to "
                    f"{self.spec.vocab_size - 1}.",
                    param,
                )

    def check_length(self, request: Generation, tokens: int) -> None:
        param = request.name("prompt")
        if not tokens:
            raise RequestError(f"`{param}` is empty. Give at least one token.", param)
        if tokens > (most := self.max_tokens - (request.max_tokens != 0)):
            raise self.too_long(str(tokens), most, param)

    def too_long(self, tokens: str, most: int, param: str) -> RequestError:
        # Anthropic's words, from which Claude Code reads both numbers.
        cause = f"The prompt is too long: {tokens} tokens > {most} maximum"
        remedy = f"`{param}` with its output is longer than the model's context length. Shorten it"
        return self._overflow(f"{cause}. {remedy}", param, int(tokens.removeprefix("at least ")) + 1)

    def _check_experts(self, first: int, tokens: int) -> None:
        if not self.config.enable_return_routed_experts:
            param = "return_routed_experts"
            raise RequestError(f"`{param}` needs a server started with --enable-return-routed-experts.", param)
        if first > tokens:
            param = "routed_experts_start_len"
            raise RequestError(f"`{param}` is {first}, beyond the prompt's {tokens} tokens. Lower it.", param)

    def _overflow(self, cause: str, param: str, needed: int) -> RequestError:
        """LiteLLM looks for OpenAI's sentence, and LangChain for the code in the text."""
        if needed <= min(self.wanted_tokens, self.spec.context_length):
            room = f"there is room for only {self.pool_tokens} tokens"
            return RequestError(f"While other programs hold memory (--min-free-memory), {room}. Try again.", status=503)
        code = "context_length_exceeded"
        message = f"{cause}. This model's maximum context length is {self._limit_in_words()} ({code})."
        return RequestError(message, param, code=code)

    def _limit_in_words(self) -> str:
        if self.pool_tokens < self.spec.context_length:
            return f"{self.pool_tokens} tokens, the size of this server's KV pool"
        return f"{self.spec.context_length} tokens"

    def _output_limit(self, request: Generation, prompt_tokens: int) -> int:
        room, asked, param = self.max_tokens - prompt_tokens, request.max_tokens, request.name("max_tokens")
        least = request.min_tokens or 0
        if asked is None:
            asked = room if request.default_max_tokens is None else min(max(request.default_max_tokens, least), room)
        elif asked > room and not (request.lowers_max_tokens or self.config.allow_auto_truncate):
            raise self._overflow(
                f"The request needs {prompt_tokens + asked} tokens: {prompt_tokens} for the prompt and {asked} for the "
                f"output. Lower `{param}` to {room}, or shorten the prompt",
                param,
                prompt_tokens + asked,
            )
        if least > asked:
            param = request.name("min_tokens")
            raise RequestError(f"`{param}` is {least}, but the output limit is {asked}. Lower it.", param)
        return min(asked, room)

    def _sampling(self, request: Generation, fresh_seed: int, shared: Shared) -> Sampling:
        if request.seed is not None and not -(2**63) <= request.seed < 2**64:
            raise RequestError(f"`{request.name('seed')}` is wider than 64 bits.", request.name("seed"))
        self.check_ids(request.token_ids_logprob, request.name("token_ids_logprob"))
        defaults = self.defaults if request.use_model_defaults else SamplingDefaults()
        temperature = _first(request.temperature, defaults.temperature, 1.0)
        top_p = _first(request.top_p, defaults.top_p, 1.0)
        top_k = int(_first(request.top_k, defaults.top_k, 0))
        greedy = temperature < _LEAST_TEMPERATURE or top_p < _LEAST_TOP_P
        if id(request.logit_bias) not in shared.biases:
            shared.biases[id(request.logit_bias)] = self._logit_bias(request)
        stop_token_ids = self._stop_token_ids(request)
        return Sampling(
            temperature=0.0 if greedy else temperature,
            top_k=top_k if 0 < top_k < self.spec.vocab_size else 0,
            top_p=1.0 if greedy else top_p,
            min_p=_first(request.min_p, defaults.min_p, 0.0),
            seed=fresh_seed if request.seed is None else request.seed % 2**64,
            frequency_penalty=request.frequency_penalty or 0.0,
            presence_penalty=request.presence_penalty or 0.0,
            repetition_penalty=_first(request.repetition_penalty, defaults.repetition_penalty, 1.0),
            logit_bias=shared.biases[id(request.logit_bias)],
            stop_token_ids=shared.stop_token_ids.setdefault(stop_token_ids, stop_token_ids),
            min_new_tokens=request.min_tokens or 0,
            grammar=request.grammar,
            logprobs=request.logprobs,
            experts_from=request.experts_from,
            top_logprobs=min(request.top_logprobs, self.spec.vocab_size),
            token_ids_logprob=tuple(request.token_ids_logprob),
        )

    def _logit_bias(self, request: Generation) -> bytes:
        param, biases = request.name("logit_bias"), {}
        for key, bias in (request.logit_bias or {}).items():
            if not (len(key) < 20 and key.isascii() and key.removeprefix("-").isdigit()):
                raise RequestError(f"The keys of `{param}` are token ids, and {key[:40]!r} is not one.", param)
            biases[int(key)] = bias
        self.check_ids(list(biases), param)
        return pack_biases(biases)

    def _stop_token_ids(self, request: Generation) -> frozenset[int]:
        self.check_ids(request.stop_token_ids or (), request.name("stop_token_ids"))
        # A complete grammar allows nothing but a stop token, so it needs the model's own.
        ends: Iterable[int] = () if request.ignore_eos and request.grammar is None else self.end_token_ids
        return frozenset((*ends, *(request.stop_token_ids or ())))


def check_size(values: int, prompt_logprobs: int, param: str) -> None:
    for count, limit, what in (
        (values, limits.MAX_REQUEST_VALUES, "prompt tokens, bias entries and grammar bytes"),
        (prompt_logprobs, limits.MAX_LOGPROBS, "prompt logprobs"),
    ):
        if count > limit:
            raise RequestError(f"Over all its choices the request comes to more than {limit} {what}. Split it.", param)


def _first(given: float | None, from_model: float | None, standard: float) -> float:
    return given if given is not None else from_model if from_model is not None else standard


def _listed(texts: str | Sequence[str] | None) -> Sequence[str]:
    return [text for text in ([texts] if isinstance(texts, str) else texts or ()) if text]
