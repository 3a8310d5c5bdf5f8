"""Rotary frequencies. They are computed in float32, as in training: far positions magnify a change in the last bit."""

import math

import torch

from ledgerserve.architectures.rope import Rope


def rotary_frequencies(rope: Rope, head_dim: int) -> tuple[torch.Tensor, float]:
    """The angle per position of each pair of a head's elements that turns, and the factor on cos and sin."""
    turning = head_dim if rope.rope_type == "proportional" else int(head_dim * rope.partial_rotary_factor)
    powers = rope.rope_theta ** (torch.arange(0, turning, 2, dtype=torch.float32) / turning)
    plain = 1.0 / powers / torch.tensor(rope.frequency_divisors or 1.0)
    match rope.rope_type:
        case "default" | "dynamic":  # Dynamic scaling changes nothing within the context that we allow.
            return plain, 1.0
        case "linear":
            return plain / rope.factor, 1.0
        case "llama3":
            return _slow_down(plain, rope.factor, _llama3_share(plain, rope)), 1.0
        case "yarn":
            return _slow_down(plain, rope.factor, _yarn_share(turning, rope)), _yarn_scale(rope)
        case "longrope":
            factors = torch.tensor(rope.long_factor if rope.long else rope.short_factor)
            return 1.0 / (factors * powers), _longrope_scale(rope)
        case "proportional":  # The pairs are those of the whole head, and the slower ones stand still.
            plain[int(head_dim * rope.partial_rotary_factor) // 2 :] = 0
            return plain / rope.factor, 1.0
    raise AssertionError(f"read_rope let the rope type {rope.rope_type} through")


def turning_order(rope: Rope, head_dim: int, offset: int = 0) -> list[range]:
    """The elements of a stored head that begins at `offset`, in the order that `Rotary` turns.

    Queries and keys that are reordered alike have the same products.
    """
    if not rope.paired:
        return [range(offset, offset + head_dim)]
    end = offset + int(head_dim * rope.partial_rotary_factor)
    return [part for part in (range(offset, end, 2), range(offset + 1, end, 2), range(end, offset + head_dim)) if part]


def _slow_down(plain: torch.Tensor, factor: float, share: torch.Tensor) -> torch.Tensor:
    """Pairs that turn often within the trained context keep their speed (share 0); the slowest are stretched (1)."""
    share = share.clamp(0, 1)
    return plain * (1 - share) + plain / factor * share


def _llama3_share(plain: torch.Tensor, rope: Rope) -> torch.Tensor:
    turns = plain * (rope.original_max_position_embeddings / math.tau)
    return (rope.high_freq_factor - turns) / max(rope.high_freq_factor - rope.low_freq_factor, 1e-9)


def _yarn_share(turning: int, rope: Rope) -> torch.Tensor:
    def pair_that_makes(turns: float) -> float:
        return turning / 2 * math.log(rope.original_max_position_embeddings / (turns * math.tau), rope.rope_theta)

    first, last = pair_that_makes(rope.beta_fast), pair_that_makes(rope.beta_slow)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, turning - 1)
    return (torch.arange(turning // 2, dtype=torch.float32) - first) / (last - first or 1e-3)


def _longrope_scale(rope: Rope) -> float:
    growth = math.log(max(rope.factor, 1.0), max(rope.original_max_position_embeddings, 2))
    return rope.attention_factor or math.sqrt(1 + growth)


def _yarn_scale(rope: Rope) -> float:
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(rope.factor, 1.0))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
