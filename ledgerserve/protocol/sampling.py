"""How one sequence is sampled, and what is reported about each token."""

import msgspec


class Sampling(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Validated by the front end: every number is finite and in range, every id is in the vocabulary."""

    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0
    min_p: float = 0.0
    # Noise is a function of (seed, choice, position, token id), and of nothing else.
    seed: int = 0  # Unsigned, 64 bits.
    choice: int = 0
    frequency_penalty: float = 0.0  # This and the presence penalty count output tokens only.
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0  # Counts the prompt too.
    logit_bias: dict[int, float] = {}
    stop_token_ids: frozenset[int] = frozenset()  # The model's end tokens are among them, unless ignored.
    min_new_tokens: int = 0  # Stop tokens are masked until this many are out.
    grammar: str | None = None  # In llguidance's form. Once it is complete, only stop tokens are allowed.
    logprobs: bool = False  # For output tokens.
    top_logprobs: int = 0  # Alternatives at each scored position, of the prompt too.
    token_ids_logprob: tuple[int, ...] = ()  # Ids to score at each scored position, of the prompt too.


class Logprobs(msgspec.Struct, array_like=True, gc=False):
    """One position under the model's own distribution, before temperature, penalties and masks."""

    logprob: float
    top: list[tuple[int, float]]  # (token id, logprob), likeliest first; the lower id wins a tie.
    of_token_ids: list[float]  # In the order of `Sampling.token_ids_logprob`.
