"""Scores from a model that generates: how likely each of a few tokens is to come next."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ledgerserve.frontend.frontend import Frontend
from ledgerserve.frontend.generation import Generation, GenerationError
from ledgerserve.protocol.errors import RequestError


class LabelLogprobs(NamedTuple):
    rid: str
    prompt_tokens: int
    cached_tokens: int
    values: list[float]  # In the order of `token_ids_logprob`.


async def label_logprobs(frontend: Frontend, prompts: Sequence[Generation]) -> list[LabelLogprobs]:
    """The labels of a prompt are its `token_ids_logprob`."""
    if (side := frontend.config.disaggregation_mode) != "null":
        raise RequestError(f"A {side} server gives no scores. Ask one without --disaggregation-mode.")
    asked = [replace(prompt, max_tokens=1, temperature=0, logprobs=True) for prompt in prompts]
    stream = await frontend.generate(asked, streaming=False)
    deltas = await stream.collect()
    if not all(delta.scores for delta in deltas):
        raise GenerationError("The request was aborted. Send it again if it is still wanted.", 400)
    return [
        LabelLogprobs(prompt.rid, len(prompt.tokens), delta.cached_tokens, delta.scores[0].of_token_ids)
        for prompt, delta in zip(stream.prompts, deltas, strict=True)
    ]


def softmax(logits: Sequence[float], temperature: float = 1.0) -> list[float]:
    top = max(logits)
    weights = [math.exp((logit - top) / temperature) for logit in logits]
    total = sum(weights)
    return [weight / total for weight in weights]


def sigmoid(logit: float) -> float:
    return softmax((logit, 0.0))[0]
