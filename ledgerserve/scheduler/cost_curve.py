"""What a model's passes cost, learned from the steps that have run."""

import math
from collections.abc import Sequence

_FIRST_GUESS = (1.0, 1 / 8, 1 / 20_000)  # Only its shape counts: the first measurement sets the scale.
_FIRST_VARIANCE = 2.0  # These three are of logarithms.
_DRIFT = 0.0005
NOISE = 0.03
_STRIDE = 0.5


class CostCurve:
    """A pass takes hypot(flat, per_token * tokens) + per_context * context seconds.

    That is flat while reading the weights hides the arithmetic, for a few tokens on a CPU and a hundred on a GPU, and
    then linear. A Kalman filter follows the logarithms of the three terms, so each learns where it matters.
    """

    def __init__(self) -> None:
        self._terms = [0.0, 0.0, 0.0]
        self._variances = [_FIRST_VARIANCE] * 3

    @property
    def per_token(self) -> float:
        """0 until something has been measured, as are all costs."""
        return self._terms[1]

    def seconds(self, tokens: float, context: float) -> float:
        """`context` is the sum of the rows' positions."""
        flat, per_token, per_context = self._terms
        return math.hypot(flat, per_token * tokens) + per_context * context

    def observe(self, passes: Sequence[tuple[float, float]], seconds: float, noise: float = NOISE) -> None:
        """`passes` each have their tokens and context, and took `seconds` together."""
        if seconds <= 0:
            return
        if not self.per_token:
            self._terms = list(_FIRST_GUESS)
            scale = seconds / sum(self._parts(passes))
            self._terms = [term * scale for term in self._terms]
        parts = self._parts(passes)
        # Bounded, so that one step which lost its processor is soon forgotten.
        bound = 2 * math.sqrt(self._spread(parts, noise))
        error = min(max(math.log(seconds / sum(parts)), -bound), bound)
        # Far from the truth, the blame moves from term to term on the way there.
        for _ in range(strides := int(abs(error) / _STRIDE) + 1):
            spread, expected = self._spread(parts, noise), sum(parts)
            gains = [variance * part / expected / spread for variance, part in zip(self._variances, parts, strict=True)]
            self._terms = [
                term * math.exp(gain * error / strides) for term, gain in zip(self._terms, gains, strict=True)
            ]
            if strides > 1:
                parts = self._parts(passes)
        for index, gain in enumerate(gains):
            learned = gain * parts[index] / expected if strides == 1 else 0  # A surprise is no reason to be surer.
            self._variances[index] = min(self._variances[index] * (1 - learned) + _DRIFT, _FIRST_VARIANCE)

    def _spread(self, parts: list[float], noise: float) -> float:
        """The variance of the logarithm of their sum."""
        return noise + sum(v * part**2 for v, part in zip(self._variances, parts, strict=True)) / sum(parts) ** 2

    def _parts(self, passes: Sequence[tuple[float, float]]) -> list[float]:
        """The seconds that are due to each term."""
        flat, per_token, per_context = self._terms
        parts = [0.0, 0.0, 0.0]
        for tokens, context in passes:
            both = math.hypot(flat, per_token * tokens)
            parts[0] += flat**2 / both
            parts[1] += (per_token * tokens) ** 2 / both
            parts[2] += per_context * context
        return parts
