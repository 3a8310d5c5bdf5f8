"""The stated limits on a request, and the field types that carry them into every dialect's body."""

from typing import Annotated, Any

from msgspec import Meta

from ledgerserve.protocol.errors import RequestError

MAX_BODY_BYTES = 32 * 2**20
SMALL_BODY_BYTES = 2**16
MAX_JSON_DEPTH = 128
MAX_JSON_CONTAINERS = 2**18
MAX_JSON_VALUES = 2**21  # In the fields that we read, but for prompts of token ids.
MAX_N = 128
MAX_PROMPTS = 1024
MAX_SEQUENCES = 2048  # Prompts times n, or inputs to embed or score.
MAX_REQUEST_VALUES = 2**24  # Prompt tokens, bias entries and grammar bytes, summed over the sequences.
MAX_LOGPROBS = 2**22  # Alternatives included: of a request's prompts, and of an output that is not streamed.
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_STOP_REGEXES = 16
MAX_STOP_REGEX_REPEATS = 10_000  # The product of a pattern's counted repeats.
MAX_STOP_REGEX_PARTS = 2**18  # Of all a request's patterns, with their repeats written out.
MAX_LISTED_IDS = 1024
MAX_TOP_LOGPROBS = 128
MAX_OPENAI_TOP_LOGPROBS = 20
MAX_TOKENIZE_CHARS = 2**21  # Or what could fit the context, if that is more.
MAX_DETOKENIZE_TOKENS = 2**20  # Or the context length, if that is more.
MAX_UNREAD_VALUES = 2**18  # Tokens and logprobs that a streaming client has left unread.
MAX_TENSOR_BODY_BYTES = 2**31  # Of /update_weights_from_tensor.
MAX_TENSOR_ELEMENTS = 2**40  # That one call announces.
MAX_IMAGE_PIXELS = 2**26
MAX_REQUEST_IMAGE_BYTES = 2**30  # Decoded and resized.
MAX_IMAGE_FETCH_S, MAX_IMAGE_REDIRECTS = 10, 5
MAX_IMAGE_DECODE_S = 60

# For all open requests together.
BODY_QUOTA_BYTES, BODY_BYTES_PER_TOKEN = 2 * MAX_BODY_BYTES, 16  # For each token of the queue and the pool.
OUTPUT_QUOTA_BYTES, OUTPUT_BYTES_PER_TOKEN = 64 * 2**20, 512  # For each token of the pool.
SMALL_SHARE_BYTES = 2**20
STALLED_AFTER_S = 5.0  # A slow client's system asks for more only now and then.

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
CountOrAll = Annotated[int, Meta(ge=-1, le=2**31 - 1)]
TokenId = Count
TokenIds = Annotated[list[TokenId], Meta(max_length=MAX_LISTED_IDS)]
Choices = Annotated[int, Meta(ge=1, le=MAX_N)]
Temperature = Annotated[float, Meta(ge=0, le=100)]
TopP = Annotated[float, Meta(ge=0, le=1)]
TopK = Annotated[int, Meta(ge=-1, le=2**31 - 1, description="-1 and 0 keep every token.")]
MinP = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Meta(ge=0.001, le=2)]
LogitBias = dict[str, Annotated[float, Meta(ge=-100, le=100)]]
Seed = Annotated[int, Meta(description="At most 64 bits, signed or not.")]
Priority = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
OpenAITopLogprobs = Annotated[int, Meta(ge=0, le=MAX_OPENAI_TOP_LOGPROBS)]
Room = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Host = Annotated[str, Meta(max_length=255)]
Rooms = Room | Annotated[list[Room], Meta(max_length=MAX_SEQUENCES)]
Ports = Port | Annotated[list[Port | None], Meta(max_length=MAX_SEQUENCES)]
Hosts = Host | Annotated[list[Host | None], Meta(max_length=MAX_SEQUENCES)]
Label = Annotated[str, Meta(max_length=1024)]
LoraPath = Label | Annotated[list[Label | None], Meta(max_length=MAX_SEQUENCES)]
Stop = Annotated[str, Meta(max_length=MAX_STOP_CHARS)]
Stops = Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)]
StopRegexes = Stop | Annotated[list[Stop], Meta(max_length=MAX_STOP_REGEXES)]
Unsupported = Annotated[Any, Meta(description="Not supported: refused unless it is null, false or empty.")]


def check_prompt_count(count: int, param: str, most: int = MAX_PROMPTS) -> None:
    if count > most:
        raise RequestError(f"`{param}` holds {count} prompts, and the limit is {most}. Split it.", param)
