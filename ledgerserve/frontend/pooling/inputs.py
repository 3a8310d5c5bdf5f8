"""Tokenizes inputs as sentence-transformers does, and checks them against the model."""

from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from tokenizers import Encoding

from ledgerserve.architectures.pooling.spec import Pooling
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.frontend.pooling.request import Input, PoolRequest, TokenIds
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.protocol.errors import RequestError
from ledgerserve.protocol.sampling import Pool

LANGCHAIN = (
    "If they are OpenAI's ids from LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False, and it sends text"
)
_CHARS_PER_TOKEN, _LEAST_CHARS = 32, 2**16  # Of a longer text, the rest is taken not to fit, and is never tokenized.


class Tokenized(NamedTuple):
    ids: "array[int]"
    pool: Pool


@dataclass(frozen=True)
class InputReader:
    """For one request. It touches no other's state, so it can run on any thread."""

    request: PoolRequest
    spec: ModelSpec
    pooling: Pooling
    tokenizer: Tokenizer
    model_limit: int
    always_truncates: bool

    @cached_property
    def limit(self) -> int:
        asked, param = self.request.truncate, self.request.name("truncate")
        if asked is not None and not (asked == -1 or 0 < asked <= self.model_limit):
            raise RequestError(f"`{param}` is {asked}. Give 1 to {self.model_limit}, or -1 for the most.", param)
        return self.model_limit if asked in (None, -1) else asked or 0

    @cached_property
    def dimensions(self) -> int | None:
        asked, sizes, width = self.request.dimensions, self.pooling.matryoshka, self.pooling.width
        if asked is None:
            return self.pooling.default_dimensions
        param = self.request.name("dimensions")
        if sizes is None and (asked != width or self.pooling.labels):
            raise RequestError(
                f"This model does not support matryoshka `{param}`: it gives {width} numbers. Leave the field out, "
                "or for a model trained for it, start with --json-model-override-args '{\"is_matryoshka\": true}'.",
                param,
            )
        if not 1 <= asked <= width or (sizes and asked not in sizes):
            allowed = f"one of {', '.join(map(str, sizes))}, within {width}" if sizes else f"1 to {width}"
            raise RequestError(f"`{param}` is {asked}, and this model takes {allowed}.", param)
        return asked

    @cached_property
    def prompt(self) -> str:
        name, prompts, param = self.request.prompt_name, self.pooling.prompts, self.request.name("prompt_name")
        if name is not None and name not in prompts:
            have = ", ".join(map(repr, prompts)) or "none"
            raise RequestError(f"`{param}` is {name[:100]!r}, and this model's prompts are {have}.", param)
        return self.pooling.default_prompt if name is None else prompts[name]

    def size(self, one: Input) -> int:
        """What reading it costs, in characters."""
        if isinstance(one, TokenIds):
            return len(one.ids) // 8
        return sum(min(len(text), self._most_chars) for text in ([one] if isinstance(one, str) else one))

    def read(self, indices: range) -> list[Tokenized]:
        inputs = {index: self.request.inputs[index] for index in indices}
        texts = [self._text(index, one) for index, one in inputs.items() if not isinstance(one, TokenIds)]
        encodings = iter(self.tokenizer.backend.encode_batch_fast(texts) if texts else ())
        return [
            self._from_ids(index, one) if isinstance(one, TokenIds) else self._from_text(index, next(encodings))
            for index, one in inputs.items()
        ]

    @property
    def _most_chars(self) -> int:
        return max(_CHARS_PER_TOKEN * self.model_limit, _LEAST_CHARS)

    @property
    def _truncates(self) -> bool:
        return self.always_truncates or self.request.truncate is not None or bool(self.request.document_tokens)

    @cached_property
    def _unpooled_tokens(self) -> int:
        if self.pooling.pools_prompt or not self.prompt:
            return 0
        ids = self.tokenizer.encode(self.prompt.lower() if self.pooling.lowercases else self.prompt)
        return len(ids) - (ids[-1] in self.tokenizer.special_ids) if ids else 0

    def _text(self, index: int, one: str | tuple[str, str]) -> str | tuple[str, str]:
        def fitted(text: str) -> str:
            if len(text) > (most := self._most_chars):
                if not self._truncates:
                    raise self._too_long(index, f"{len(text)} characters")
                text = text[:most] if self.request.truncation_side == "right" else text[-most:]
            return text.lower() if self.pooling.lowercases else text

        if isinstance(one, str):
            return fitted(self.prompt + one)
        return fitted(self.prompt + one[0]), fitted(one[1])

    def _from_text(self, index: int, encoding: Encoding) -> Tokenized:
        ids, types = encoding.ids, encoding.type_ids if self.tokenizer.gives_types else []
        if len(ids) > self.limit or self.request.document_tokens:
            kept = self._kept(index, encoding.sequence_ids)
            ids, types = [ids[at] for at in kept], [types[at] for at in kept if types]
        # Transformers would fail on a second type where the model has one. Its own tokenizers never send it.
        has_types = self.spec.encoder is not None and self.spec.encoder.token_types > 1
        return self._checked(index, ids, types if has_types else [], self._unpooled_tokens, "")

    def _from_ids(self, index: int, one: TokenIds) -> Tokenized:
        ids, types, known = one.ids, one.types or [], self.spec.encoder.token_types if self.spec.encoder else 1
        if types and (len(types) != len(ids) or not 0 <= min(types) <= max(types) < min(known, 256)):
            param = self.request.name("types")
            raise RequestError(f"`{param}` needs a type from 0 to {known - 1} for each token of input {index}.", param)
        if len(ids) > self.limit:
            if not self._truncates:
                raise self._too_long(index, f"{len(ids)} tokens")
            ids, types = self._ends(ids), self._ends(types)
            ends = {at for at in (0, len(ids) - 1) if ids[at] in self.tokenizer.special_ids}
            kept = self._kept(index, [None if at in ends else 0 for at in range(len(ids))])
            ids, types = [ids[at] for at in kept], [types[at] for at in kept if types]
        return self._checked(index, list(ids), types, 0, f" {LANGCHAIN}.")

    def _ends(self, values: Sequence[int]) -> list[int]:
        """Without the middle, which no truncation keeps. They may be millions, and still JSON text."""
        rest = iter(values)
        return [*islice(rest, self.limit), *deque(rest, maxlen=self.limit)]

    def _kept(self, index: int, parts: Sequence[int | None]) -> list[int]:
        """The places that stay. `parts` says which text each token is of, and the special ones all stay."""
        room = self.limit - parts.count(None)
        if not self._truncates:
            raise self._too_long(index, f"{len(parts)} tokens")
        if room < 0:
            param = self.request.name("truncate")
            raise RequestError(f"`{param}` is {self.limit}, which leaves no room for the special tokens.", param)
        special, first, second = ([at for at, part in enumerate(parts) if part == which] for which in (None, 0, 1))
        shorter, longer = sorted([first, self._cut(second, self.request.document_tokens or len(second))], key=len)
        shorter = self._cut(shorter, room // 2)
        return sorted(special + shorter + self._cut(longer, room - len(shorter)))

    def _cut(self, places: list[int], most: int) -> list[int]:
        return places[:most] if self.request.truncation_side == "right" else places[max(len(places) - most, 0) :]

    def _checked(self, index: int, ids: Sequence[int], types: Sequence[int], unpooled: int, hint: str) -> Tokenized:
        param, vocab_size = self.request.name("inputs"), self.spec.vocab_size
        if len(ids) <= unpooled:
            raise RequestError(f"Input {index} of `{param}` has no tokens to pool. Give it some text.", param)
        if (wrong := min(ids)) < 0 or (wrong := max(ids)) >= vocab_size:
            raise RequestError(
                f"Input {index} of `{param}` holds the token id {wrong}, but this model's run from 0 to "
                f"{vocab_size - 1}.{hint}",
                param,
            )
        tokens, whole = array("i", ids), self.spec.is_bidirectional
        while not whole and len(tokens) > 1 and tokens[-1] == self.pooling.padding_id:
            tokens.pop()
        first = len(tokens) - 1 if self.pooling.modes == ("lasttoken",) else unpooled
        return Tokenized(tokens, Pool(first, whole, bytes(list(types)) if any(types) else b"", self.dimensions))

    def _too_long(self, index: int, length: str) -> RequestError:
        """LiteLLM looks for OpenAI's sentence, and LangChain for the code in the text."""
        param, code = self.request.name("inputs"), "context_length_exceeded"
        return RequestError(
            f"Input {index} of `{param}` is too long: {length}. This model's maximum context length is "
            f"{self.model_limit} tokens ({code}). Shorten it, send `{self.request.name('truncate')}`: -1 to have its "
            'end cut (or with `truncation_side`: "left" its start), or start the server with --allow-auto-truncate.',
            param,
            code=code,
        )
