"""Rotary embeddings, as config.json describes them."""

from typing import Annotated, Any

import msgspec

from ledgerserve.architectures.files import OVERRIDE, Positive, Size, convert, present
from ledgerserve.protocol.errors import ConfigError

_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
}
_KEPT = ("rope_theta", "partial_rotary_factor")  # When an override replaces the scaling.


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    """Rotary embedding parameters, under the names that config.json gives them."""

    rope_type: str = "default"
    rope_theta: Annotated[float, msgspec.Meta(gt=1, le=1e30)] = 10000.0
    original_max_position_embeddings: Size
    partial_rotary_factor: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1.0  # The share of a head that turns.
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    attention_factor: Positive | None = None
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True
    paired: bool = False  # Neighbouring elements turn together, and not those half the turning part apart.
    frequency_divisors: tuple[Positive, ...] = ()  # For each pair. GGUF files hold Llama 3's scaling in this form.


def read_rope(sources: list[dict[str, Any]], max_positions: int, theta: float, head_dim: int, turning: float) -> Rope:
    """Reads `rope_scaling` beside `rope_theta`, or `rope_parameters`. A later source may use the other form.

    `theta` and `turning` are the family's `rope_theta` and `partial_rotary_factor`. If `turning` is 0 or 1, the
    family's code knows no other.
    """
    if not turning:
        return Rope(original_max_position_embeddings=max_positions, partial_rotary_factor=0)
    given: dict[str, Any] = {"rope_theta": theta, "partial_rotary_factor": turning}
    for source in sources:
        if "rope_scaling" in source or "rope_parameters" in source:
            given = {key: given[key] for key in _KEPT if key in given}
        given |= present(source, *_KEPT)
        given |= present(convert(source.get("rope_parameters") or {}, dict[str, Any]), *_KEPT)
        scaling = convert(source.get("rope_scaling") or source.get("rope_parameters") or {}, dict[str, Any])
        given |= present(scaling, *scaling) | present(source, "original_max_position_embeddings")
    kind = str(given.get("rope_type", given.get("type", "default")))
    if kind not in _NEEDS:
        raise ConfigError(f"The rope type {kind} is not supported. Choose a model with {', '.join(_NEEDS)}.")
    by_layer = any(isinstance(value, dict) for value in given.values())
    if by_layer or (given["partial_rotary_factor"] != 1 and turning == 1):
        raise ConfigError("Rotary embeddings on part of a head, or by layer, are not supported. Choose another model.")
    if missing := [key for key in _NEEDS[kind] if key not in given]:
        raise ConfigError(f"The rope type {kind} needs {', '.join(missing)}. Mend config.json, or use {OVERRIDE}.")
    rope = convert({"original_max_position_embeddings": max_positions} | given | {"rope_type": kind}, Rope, "rope")
    if (turned := int(head_dim * rope.partial_rotary_factor)) % 2:
        raise ConfigError(f"Rotary embeddings need an even head size, not {turned}. Mend head_dim in config.json.")
    if (divisors := len(rope.frequency_divisors)) not in (0, turned // 2):
        raise ConfigError(f"The rope has {divisors} factors for {turned // 2} frequencies. Convert the model again.")
    if kind == "yarn" and "factor" not in given:
        return msgspec.structs.replace(rope, factor=max_positions / rope.original_max_position_embeddings)
    return rope
